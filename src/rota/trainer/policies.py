"""Opening the models that `rota evaluate` and `rota chat` run, each with the settings that it was trained with."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from rota.config.chat import ChatConfig
from rota.config.evaluate import EvaluateConfig
from rota.config.groups.sampling import DecodingFlags
from rota.data.prompts import PromptFormat, choose_format
from rota.engine.loading import Pins, find_tokenizer, open_policy, sampling_stop_ids
from rota.engine.model import Model
from rota.engine.session import Session
from rota.errors import RotaError
from rota.generation.sampling import Sampling
from rota.log import logger
from rota.model.adapter import AdapterWeights
from rota.weights.checkpoint import Checkpoint

Config = TypeVar("Config", EvaluateConfig, ChatConfig)

_BASE = "base"  # as the value of --compare
_LENGTHS = {"max_seq_len", "max_new_tokens"}
_WORDING = {"system_prompt", "prompt_template", "chat_template_kwargs", "allow_special_tokens"}
_NEED_A_CHAT_TEMPLATE = {"system_prompt", "chat_template_kwargs"}


@dataclass(frozen=True)
class Policy(Generic[Config]):
    """A language model and the way it is prompted, before its weights are loaded."""

    name: str  # as the user gave it
    checkpoint: Checkpoint
    config: Config  # with the settings of the model's run, where no flag gives them
    pins: Pins
    prompt_format: PromptFormat
    stop_ids: frozenset[int]

    def add_to(self, session: Session) -> Model:
        weights = self.checkpoint.adapter.as_policy()
        return session.add_frozen("model", self.checkpoint.base, weights, self.prompt_format, self.stop_ids)


def open_policies(config: Config) -> list[Policy[Config]]:
    """Open the model of --ckpt_dir, and after it that of --compare if there is one."""
    if "," in config.ckpt_dir and not Path(config.ckpt_dir).exists():
        raise RotaError(f"There is no folder {config.ckpt_dir}. To compare two models, give the second as --compare.")
    pins = Pins(model_impl=config.model_impl)
    checkpoint = open_policy("ckpt_dir", config.ckpt_dir, config.config_file, pins)
    pins = _with_date_of(checkpoint, pins)
    settled = config.model_copy(update=_trained_settings(config, checkpoint))
    tokenizer = find_tokenizer(config.tokenizer_path, checkpoint, config.ckpt_dir, pins)
    prompt_format = choose_format(settled, tokenizer)
    stop_ids = sampling_stop_ids(prompt_format, checkpoint)
    first = Policy(config.ckpt_dir, checkpoint, settled, pins, prompt_format, stop_ids)
    return [first, _open_compared(config.compare, config, first)] if config.compare else [first]


def sampling_of(flags: DecodingFlags) -> Sampling | None:
    """Return the distribution that the flags ask for, or None for greedy decoding."""
    temperature = flags.settled_temperature
    return Sampling(temperature, flags.top_k, flags.top_p, flags.min_p) if temperature else None


def _open_compared(name: str, given: Config, first: Policy[Config]) -> Policy[Config]:
    """Open the second model. It gets the first one's settings, apart from a wording that it was itself trained with.

    If both models have a chat template, each keeps its own. Otherwise the second gets the first one's, or none.
    """
    if name == _BASE and not Path(name).exists():
        checkpoint = _without_adapter(first)
        name = checkpoint.base.location.name
    else:
        checkpoint = open_policy("compare", name, None, first.pins)
    pins = _with_date_of(checkpoint, first.pins)
    own = _trained_settings(given, checkpoint)
    config = first.config.model_copy(update={flag: own[flag] for flag in own.keys() & _WORDING})
    trained = checkpoint.manifest.prompting if checkpoint.manifest else {}
    for flag in sorted(trained.keys() & {"quant_bits", *_WORDING}):
        if trained[flag] != getattr(config, flag):
            logger.warning(f"{name} was trained with another --{flag} than it now gets. Both models get the same.")
    tokenizer = find_tokenizer(given.tokenizer_path, checkpoint, name, pins)
    template = first.prompt_format.chat_template
    if not checkpoint.manifest and not (template and tokenizer.chat_template):
        tokenizer.chat_template = template
    if not tokenizer.chat_template and config.chat_template.lower() == "auto":
        config = config.model_copy(update={flag: getattr(given, flag) for flag in _NEED_A_CHAT_TEMPLATE})
    prompt_format = choose_format(config, tokenizer)
    return Policy(name, checkpoint, config, pins, prompt_format, sampling_stop_ids(prompt_format, checkpoint))


def _without_adapter(policy: Policy[Config]) -> Checkpoint:
    """Return the base of a policy's adapter, whose own tokenizer is preferred to the adapter's."""
    checkpoint = policy.checkpoint
    if not checkpoint.adapter.loras:
        raise RotaError(f"{policy.name} is a whole model, and has no base. Give --compare a folder or a hub id.")
    own_folder, *of_base = checkpoint.folders
    return Checkpoint(checkpoint.base, AdapterWeights(), (*of_base, own_folder))


def _trained_settings(config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings that one of Rota's checkpoints was trained with, apart from those that flags give."""
    given = set(config.model_fields_set)
    if isinstance(config, ChatConfig):  # a conversation may be longer than the run's prompts were
        given.add("max_seq_len")
    elif given & _LENGTHS:  # or the run's max_seq_len would cap a new max_new_tokens
        given |= _LENGTHS
    if config.chat_template.lower() == "none":
        given |= _NEED_A_CHAT_TEMPLATE
    trained = checkpoint.manifest.prompting if checkpoint.manifest else {}
    return {flag: value for flag, value in trained.items() if flag not in given}


def _with_date_of(checkpoint: Checkpoint, pins: Pins) -> Pins:
    """Pin the date that the checkpoint's chat template was given in training."""
    return replace(pins, today=(checkpoint.manifest and checkpoint.manifest.today) or pins.today)
