"""ColossalChat's flags and defaults, translated into Rota's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, create_model

from rota.config.detached import DetachedConfig
from rota.config.flags import Flags, Section, borrowed
from rota.config.resolve import merge, resolve
from rota.config.values import Count, GroupSize, Lowercase, PathText
from rota.errors import RotaError

# These stand in for what only the command can supply.
RANDOM_PROMPTS = "random prompts"
UNUSED_LOG_DIR = "runs/detached"

Family = Annotated[Literal["gpt2", "bloom", "opt", "llama"], Lowercase]
_COLOSSAL_DEFAULTS = {"lora_rank": 0, "kl_coef": 0.1, "clip_range": 0.2, "value_clip": 0.4, "top_k": 50}
# For each flag of ColossalChat's, the one of Rota's that it sets.
_COUNTERPARTS = {
    "pretrain": "actor_ckpt_dir",
    "critic_pretrain": "critic_ckpt_dir",
    "prompt_path": "train_file",
    "experience_steps": "prompts_per_epoch",
    "train_batch_size": "max_batch_size",
    "update_steps": "rollout_size",
    "train_epochs": "inner_epochs",
}


class _OwnFlags(Flags):
    """The flags that only ColossalChat has."""

    pretrain: PathText | None = Section.COLOSSAL.flag(
        None,
        "The model to train. Giving it in place of --actor_ckpt_dir switches to ColossalChat's flags and defaults.",
    )
    critic_pretrain: PathText | None = Section.COLOSSAL.flag(
        None, "The model that the critic starts from. It is also the reward model, if no other reward is given."
    )
    model: Family | None = Section.COLOSSAL.flag(
        None, "The actor's family: gpt2, bloom, opt or llama. It is only checked against --pretrain."
    )
    critic_model: Family | None = Section.COLOSSAL.flag(
        None, "The critic's family. It is only checked against --critic_pretrain."
    )
    prompt_path: PathText | None = Section.COLOSSAL.flag(
        None, "The file of prompts. Default: Rota runs a throughput benchmark on random weights."
    )
    experience_steps: Count = Section.COLOSSAL.flag(
        4,
        "The number of batches that each maker samples. A batch has --experience_batch_size prompts, which is then "
        "8 by default.",
    )
    train_batch_size: Count = Section.COLOSSAL.flag(8, "The number of responses in one optimizer step of one trainer.")
    update_steps: Count = Section.COLOSSAL.flag(
        2, "The number of new batches in a round, which ColossalChat calls an episode."
    )
    train_epochs: Count = Section.COLOSSAL.flag(1, "The number of training passes over the batches of a round.")


class _Layout(_OwnFlags):
    """Also the flags that both have, with ColossalChat's defaults and meanings."""

    num_makers: Count = 1
    num_trainers: Count = 1
    experience_batch_size: Count = 8
    samples_per_prompt: Count = 1
    quant_bits: Annotated[Literal["2", "3", "4", "8"], BeforeValidator(str)] | None = Field(None)
    quant_group_size: GroupSize | None = None


DetachedFlags = create_model(
    "DetachedFlags", __base__=_OwnFlags, **borrowed(DetachedConfig, DetachedConfig.model_fields)
)


@dataclass(frozen=True)
class DetachedJob:
    """A config, and what ColossalChat's flags say beside it."""

    config: DetachedConfig
    is_benchmark: bool = False
    has_log_dir: bool = True
    model: str | None = None
    critic_model: str | None = None
    gptq_bits: int | None = None


def detached_job(flags: Mapping[str, Any]) -> DetachedJob:
    """Validate the flags of `rota detached`. With --pretrain they are ColossalChat's, and are translated."""
    given = merge(DetachedFlags, flags)
    if "pretrain" not in given:
        for name in given.keys() & _OwnFlags.model_fields.keys():
            ours = f", or --{_COUNTERPARTS[name]} in its place" if name in _COUNTERPARTS else ", or leave it out"
            from_trl = " For what TRL calls model, use --actor_ckpt_dir." if name == "model" else ""
            raise RotaError(f"--{name} is one of ColossalChat's flags. Give --pretrain with it{ours}.{from_trl}")
        return DetachedJob(resolve(DetachedConfig, given))
    for name, ours in _COUNTERPARTS.items():
        if name in given and ours in given:
            raise RotaError(f"--{name} and --{ours} set the same thing. Give one.")

    theirs = resolve(_Layout, {name: value for name, value in given.items() if name in _Layout.model_fields})
    rest = {name: value for name, value in given.items() if name not in (*_OwnFlags.model_fields, "quant_bits")}
    if "initial_model_quant_ckpt" not in rest:
        rest.pop("quant_group_size", None)
    is_benchmark = not (theirs.prompt_path or "train_file" in rest or "env" in rest)
    config = resolve(DetachedConfig, rest, _COLOSSAL_DEFAULTS | _sizes(theirs) | _inputs(theirs, rest, is_benchmark))
    bits = int(theirs.quant_bits) if theirs.quant_bits and config.initial_model_quant_ckpt else None
    return DetachedJob(config, is_benchmark, "log_dir" in rest, theirs.model, theirs.critic_model, bits)


def _sizes(theirs: _Layout) -> dict[str, Any]:
    per_step = theirs.train_batch_size * theirs.num_trainers
    return {
        "experience_batch_size": theirs.experience_batch_size,
        "prompts_per_epoch": theirs.num_makers * theirs.experience_steps * theirs.experience_batch_size,
        "max_batch_size": per_step,
        "rollout_size": max(theirs.update_steps * per_step // theirs.samples_per_prompt, 1),
        "inner_epochs": theirs.train_epochs,
    }


def _inputs(theirs: _Layout, rest: Mapping[str, Any], is_benchmark: bool) -> dict[str, Any]:
    sources = "reward_model_ckpt_dir", "reward_fn", "task", "judge_url", "teacher_ckpt_dir", "env"
    rewards = [name for name in sources if name in rest]
    if is_benchmark and (real := [*rewards, *(["label_file"] if "label_file" in rest else [])]):
        raise RotaError(f"Without --prompt_path this is a benchmark on random weights, and --{real[0]} has no use.")
    if not (is_benchmark or rewards or theirs.critic_pretrain):
        raise RotaError(
            "With --prompt_path a run needs a real source of reward: --critic_pretrain with a trained head, "
            "--reward_model_ckpt_dir, --reward_fn or --task."
        )
    return {
        "actor_ckpt_dir": theirs.pretrain,
        "critic_ckpt_dir": theirs.critic_pretrain,
        "reward_model_ckpt_dir": None if rewards else theirs.critic_pretrain or theirs.pretrain,
        "train_file": RANDOM_PROMPTS if is_benchmark else theirs.prompt_path,
        "log_dir": UNUSED_LOG_DIR,
    }
