"""Which checkpoint plays which role, and whether they can work together."""

from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path

from rota.config.train import TrainConfig
from rota.data.prompts import Prompt, PromptFormat, Response
from rota.data.records import Record
from rota.data.tokenizers import Tokenizer, has_tokenizer, load_tokenizer
from rota.data.transcripts import classifier_transcript, token_transcript, verifier_transcript
from rota.drivers.targets import check_targets
from rota.errors import RotaError
from rota.model.adapter import AdapterWeights
from rota.model.layout import body_size
from rota.phases.score import RewardReading
from rota.report.console import warn
from rota.weights.checkpoint import Checkpoint, open_checkpoint, open_gptq_file
from rota.weights.hub import Locator

_DEFAULT_TOKENIZER = Path("config/tokenizer.model")


@dataclass(frozen=True)
class RewardModel:
    checkpoint: Checkpoint
    reading: RewardReading
    tokenizer: Tokenizer
    shares_tokenizer: bool


@dataclass(frozen=True)
class Cast:
    tokenizer: Tokenizer
    actor: Checkpoint
    critic: Checkpoint
    reward_model: RewardModel | None
    reference: Checkpoint | None = None  # if it is not the actor as it starts

    @property
    def checkpoints(self) -> dict[str, Checkpoint]:
        reward = {"reward model": self.reward_model.checkpoint} if self.reward_model else {}
        return {"actor": self.actor, "critic": self.critic, **reward} | (
            {"reference": self.reference} if self.reference else {}
        )


@dataclass(frozen=True)
class Pins:
    """What the world could change between two starts of one run."""

    locator: Locator = field(default_factory=Locator)
    today: date = field(default_factory=date.today)


def choose_cast(config: TrainConfig, pins: Pins) -> Cast:
    actor = open_policy("actor_ckpt_dir", config.actor_ckpt_dir, config.actor_config_file, pins)
    tokenizer = find_tokenizer(config.tokenizer_path, actor, config.actor_ckpt_dir, pins)
    reward_model = _reward_model(config, actor, tokenizer, pins)
    critic = _critic(config, actor, tokenizer, reward_model, pins)
    _refuse_contradicting_flags(config, "actor", actor)
    if config.critic_ckpt_dir:
        _refuse_contradicting_flags(config, "critic", critic)
    if (bits := actor.manifest and actor.manifest.prompting.get("quant_bits")) and bits != config.quant_bits:
        warn(f"The actor's adapter was trained with --quant_bits {bits}, and now gets another base.")
    fresh = {role: c.base for role, c in [("actor", actor), ("critic", critic)] if not c.adapter.loras}
    if config.lora_targets and not fresh:
        raise RotaError("--lora_targets is for fresh adapters, and a loaded adapter keeps its own. Leave the flag out.")
    check_targets(config.lora_targets, fresh)
    return Cast(tokenizer, actor, critic, reward_model, _reference(config, actor, tokenizer, pins))


def open_policy(flag: str, name: str, config_file: str | None, pins: Pins) -> Checkpoint:
    actor = open_flag(flag, name, config_file, pins)
    is_classifier = actor.adapter.head is not None and not actor.base.is_meta  # a tied one still has an output
    if is_classifier or not actor.base.has_output:
        raise RotaError(
            f"--{flag} {name} lacks the output weights (lm_head or output), or has a "
            "score head in their place. Give a language model, not a critic or reward model."
        )
    return actor


def open_flag(flag: str, name: str, config_file: str | None, pins: Pins) -> Checkpoint:
    try:
        return open_checkpoint(name, config_file, pins.locator)
    except RotaError as error:
        raise RotaError(f"--{flag}: {error}") from error.__cause__


def find_tokenizer(name: str | None, actor: Checkpoint, ckpt_dir: str, pins: Pins) -> Tokenizer:
    """`name` is --tokenizer_path."""
    if name:
        if not Path(name).exists() and Path(name).suffix in (".model", ".json"):
            raise RotaError(f"--tokenizer_path {name} does not exist.")
        path = Path(name) if Path(name).exists() else pins.locator.locate(name, with_weights=False).folder
    else:
        path = _folder_with_tokenizer(actor) or _DEFAULT_TOKENIZER
        if not path.exists():
            raise RotaError(f"There is no tokenizer in {ckpt_dir} or at {path}. Give --tokenizer_path.")
    tokenizer = load_tokenizer(path, pins.today)
    _check_size(tokenizer, "actor", actor)
    return tokenizer


def stop_ids(tokenizer: Tokenizer, actor: Checkpoint) -> frozenset[int]:
    ids = frozenset(id_ for id_ in (tokenizer.eos_id, *tokenizer.turn_ends, *actor.stop_ids) if id_ is not None)
    if not ids:
        warn("Neither the tokenizer nor the model names an EOS token, so every response will be cut off.")
    return ids


def _folder_with_tokenizer(checkpoint: Checkpoint) -> Path | None:
    return next(filter(has_tokenizer, checkpoint.folders), None)


def _own_tokenizer(role: str, checkpoint: Checkpoint, actor: Checkpoint, actors: Tokenizer) -> Tokenizer:
    """A checkpoint without a tokenizer borrows the actor's, if their vocabularies are of one size."""
    folder, vocab_size = _folder_with_tokenizer(checkpoint), checkpoint.base.spec.vocab_size
    if folder is not None:
        tokenizer = (
            actors if actors.path in (folder, folder / "tokenizer.model") else load_tokenizer(folder, actors.today)
        )
        _check_size(tokenizer, role, checkpoint)
        return tokenizer
    if vocab_size not in (actor.base.spec.vocab_size, actors.size):
        raise RotaError(
            f"The {role} has a vocabulary of {vocab_size} tokens and the actor one of {actor.base.spec.vocab_size}, "
            f"and {checkpoint.folders[0]} holds no tokenizer. A critic needs the actor's "
            "vocabulary; a reward model may have another, with its tokenizer beside its weights."
        )
    return actors


def _check_size(tokenizer: Tokenizer, role: str, checkpoint: Checkpoint) -> None:
    """A model's vocabulary may be padded a little beyond its tokenizer's."""
    vocab_size = checkpoint.base.spec.vocab_size
    problem = (
        f"The tokenizer {tokenizer.path} has {tokenizer.size} tokens, but the {role}'s vocabulary has {vocab_size}. "
        "Give the tokenizer that the model was trained with."
    )
    if tokenizer.size > vocab_size:
        raise RotaError(problem)
    if len(tokenizer.vocabulary) < 0.9 * vocab_size:
        warn(problem)


def _reward_model(config: TrainConfig, actor: Checkpoint, actors: Tokenizer, pins: Pins) -> RewardModel | None:
    if config.reward_model_ckpt_dir is None:
        return None
    checkpoint = open_flag("reward_model_ckpt_dir", config.reward_model_ckpt_dir, config.reward_model_config_file, pins)
    if checkpoint.adapter.head is None:
        raise RotaError(
            f"--reward_model_ckpt_dir {config.reward_model_ckpt_dir} has no value head (v_head.weight or "
            "score.weight). Give a trained reward model: a fresh head would score at random."
        )
    tokenizer = _own_tokenizer("reward model", checkpoint, actor, actors)
    shares_tokenizer, is_verifier = tokenizer.agrees_with(actors), checkpoint.is_verifier
    pooling = config.reward_pooling or ("mean" if is_verifier else "last")
    if pooling == "dense" and not shares_tokenizer:
        raise RotaError("--reward_pooling dense needs a reward model with the actor's tokenizer. Use last or mean.")

    template = None if is_verifier else tokenizer.chat_template
    form = PromptFormat(tokenizer, template, config.system_prompt, config.prompt_template)
    if pooling == "dense" or (is_verifier and shares_tokenizer):
        transcribe = partial(token_transcript, form)
    elif is_verifier:
        transcribe = partial(verifier_transcript, form)
    else:
        transcribe = partial(classifier_transcript, form, actors, checkpoint.base.config.values.get("pad_token_id"))
    try:
        transcribe(Response(Prompt(0, Record("A", None, {}, ""), actors.encode("A"), 1), [0], "A", finished=False))
    except RotaError as error:
        raise RotaError(
            f"--reward_model_ckpt_dir: {error} A reward model reads each conversation, with any --system_prompt, "
            f"in its own template, which is in {tokenizer.path}."
        ) from None
    return RewardModel(checkpoint, RewardReading(transcribe, pooling), tokenizer, shares_tokenizer)


def _critic(
    config: TrainConfig, actor: Checkpoint, actors: Tokenizer, reward_model: RewardModel | None, pins: Pins
) -> Checkpoint:
    if config.critic_ckpt_dir:
        critic = open_flag("critic_ckpt_dir", config.critic_ckpt_dir, config.critic_config_file, pins)
        if not _own_tokenizer("critic", critic, actor, actors).agrees_with(actors):
            raise RotaError(
                f"--critic_ckpt_dir {config.critic_ckpt_dir} has another vocabulary than the actor, but a critic "
                "values the actor's own tokens. Give one with the actor's tokenizer, or leave the flag out."
            )
        return critic
    if reward_model and reward_model.shares_tokenizer:
        is_no_larger = body_size(reward_model.checkpoint.base.spec) <= body_size(actor.base.spec)
        if is_no_larger:
            return reward_model.checkpoint
    return replace(actor, adapter=AdapterWeights())


def _reference(config: TrainConfig, actor: Checkpoint, actors: Tokenizer, pins: Pins) -> Checkpoint | None:
    reference = None
    if config.reference_ckpt_dir:
        reference = open_policy("reference_ckpt_dir", config.reference_ckpt_dir, None, pins)
    if name := config.initial_model_quant_ckpt:
        original = reference or actor
        try:
            if Path(name).is_file():
                packed = open_gptq_file(Path(name), original, config.quant_group_size)
            else:
                packed = open_checkpoint(name, None, pins.locator)
        except RotaError as error:
            raise RotaError(f"--initial_model_quant_ckpt: {error}") from None
        if not (packed.base.is_quantised and packed.base.has_output):
            raise RotaError(f"--initial_model_quant_ckpt {name} is no GPTQ language model. See --reference_ckpt_dir.")
        if packed.base.spec.layers != original.base.spec.layers or packed.base.spec.width != original.base.spec.width:
            raise RotaError(f"--initial_model_quant_ckpt {name} is of another shape. Give it as --reference_ckpt_dir.")
        reference = replace(packed, adapter=original.adapter)
    if reference and not _own_tokenizer("reference", reference, actor, actors).agrees_with(actors):
        raise RotaError("The reference has another vocabulary than the actor, but the KL compares them token by token.")
    if reference and reference.base.spec.vocab_size < actor.base.spec.vocab_size:
        raise RotaError(
            f"The reference has {reference.base.spec.vocab_size} tokens, but the actor may sample any of "
            f"{actor.base.spec.vocab_size}. Give a reference whose vocabulary is at least as large."
        )
    return reference


def _refuse_contradicting_flags(config: TrainConfig, role: str, checkpoint: Checkpoint) -> None:
    for flag, attribute in ("lora_rank", "rank"), ("lora_alpha", "alpha"):
        found = {getattr(lora, attribute) for lora in checkpoint.adapter.loras.values()}
        if found and config.was_given(flag) and getattr(config, flag) not in found:
            raise RotaError(
                f"--{flag} is {getattr(config, flag):g}, but the {role}'s adapter has {max(found):g}, and a loaded "
                "adapter keeps its own. Leave the flag out."
            )
