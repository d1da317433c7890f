"""Opening a reward model, and finding the form in which it reads a response."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rota.config.evaluate import EvaluateConfig
from rota.config.prompting import template_fields
from rota.config.text import read_json_object
from rota.config.train import TrainConfig
from rota.config.values import Pooling
from rota.data.prompts import Prompt, PromptFormat, Response, choose_format
from rota.data.records import Record
from rota.data.tokenizer_loading import has_tokenizer, load_tokenizer
from rota.data.tokenizers import Tokenizer
from rota.data.transcripts import Transcript, classifier_transcript, token_transcript, verifier_transcript
from rota.engine.loading import Pins, open_scorer, own_tokenizer
from rota.errors import RotaError
from rota.log import logger
from rota.rewards.classifier import ClassifierReading
from rota.rewards.model import RewardReading
from rota.trajectory import Trajectory
from rota.weights.checkpoint import Checkpoint
from rota.weights.classifier import Classifier, open_classifier

_FLAG = "reward_model_ckpt_dir"
_POSITIONS = ("max_position_embeddings", "n_positions")


@dataclass(frozen=True)
class RewardModelSource:
    """A reward model that Rota's own decoder runs, before its weights are loaded."""

    checkpoint: Checkpoint
    reading: RewardReading
    tokenizer: Tokenizer
    shares_tokenizer: bool
    form: PromptFormat


@dataclass(frozen=True)
class ClassifierSource:
    """A reward model that transformers runs, before its weights are loaded."""

    classifier: Classifier
    reading: ClassifierReading
    tokenizer: Tokenizer
    form: PromptFormat


def open_reward_model(
    config: TrainConfig | EvaluateConfig, actor: Checkpoint, actor_tokenizer: Tokenizer, pins: Pins
) -> RewardModelSource | ClassifierSource | None:
    """Open the run's reward model, if it has one."""
    if (name := config.reward_model_ckpt_dir) is None:
        return None
    try:
        is_described = config.reward_model_config_file is not None
        classifier = None if is_described else open_classifier(pins.locator.locate(name), config.reward_label)
    except RotaError as error:
        raise RotaError(f"--{_FLAG}: {error}") from error.__cause__
    if classifier:
        return _open_classifier_source(config, classifier, actor_tokenizer, pins.prompt_rules)
    checkpoint = open_scorer(_FLAG, name, config.reward_model_config_file, pins)
    if checkpoint.adapter.head is None:
        raise RotaError(
            f"--{_FLAG} {name} has no value head (v_head.weight or score.weight). "
            "Give a trained reward model: a fresh head would score at random."
        )
    if config.reward_label:
        raise RotaError(f"{name} gives one score, and has no classes. Leave --reward_label out.")
    tokenizer = own_tokenizer("reward model", checkpoint, actor, actor_tokenizer)
    shares_tokenizer = tokenizer.agrees_with(actor_tokenizer)
    pooling = config.reward_pooling or checkpoint.pooling
    if pooling == "dense" and not shares_tokenizer:
        raise RotaError("--reward_pooling dense needs a reward model with the actor's tokenizer. Use last or mean.")

    wording = config.system_prompt, config.prompt_template, config.chat_template_kwargs
    allow_special_tokens = config.allow_special_tokens
    if (manifest := checkpoint.manifest) and manifest.pooling:  # `rota reward` trained it
        trained = manifest.prompting
        wording = trained.get("system_prompt"), trained.get("prompt_template"), trained.get("chat_template_kwargs")
        if template_fields(wording[1] or "") and wording[1] != config.prompt_template:
            logger.warning(
                f"{name} was trained with --prompt_template {wording[1]!r}. Any columns in it are filled only if this "
                "run has the same template."
            )
        allow_special_tokens = trained.get("allow_special_tokens", allow_special_tokens)
    template = None if checkpoint.is_verifier else tokenizer.chat_template
    form = PromptFormat(tokenizer, template, *wording, allow_special_tokens, pins.prompt_rules)
    transcribe = transcriber(checkpoint, form, pooling, actor_tokenizer, is_verifier=checkpoint.is_verifier)
    reading = RewardReading(_checked(transcribe, form, actor_tokenizer), pooling)
    return RewardModelSource(checkpoint, reading, tokenizer, shares_tokenizer, form)


def transcriber(
    checkpoint: Checkpoint, form: PromptFormat, pooling: Pooling, actor_tokenizer: Tokenizer, *, is_verifier: bool
) -> Callable[[Response], Transcript]:
    """Return the function that makes a reward model's input. Training that model and asking it use the same."""
    if pooling == "dense" or (is_verifier and form.tokenizer.agrees_with(actor_tokenizer)):
        return partial(token_transcript, form)
    if is_verifier:
        return partial(verifier_transcript, form)
    return partial(classifier_transcript, form, actor_tokenizer, checkpoint.base.config.values.get("pad_token_id"))


def _open_classifier_source(
    config: TrainConfig | EvaluateConfig, classifier: Classifier, actor_tokenizer: Tokenizer, rules: int
) -> ClassifierSource:
    name = classifier.location.name
    folder = classifier.location.folder
    if config.reward_pooling:
        raise RotaError(f"transformers runs {name}, which pools its scores itself. Leave --reward_pooling out.")
    if not has_tokenizer(folder):
        raise RotaError(f"--{_FLAG} {name} has no tokenizer. Save it beside the weights.")
    tokenizer = load_tokenizer(folder, actor_tokenizer.today)
    wording = config.system_prompt, config.prompt_template, config.chat_template_kwargs
    form = PromptFormat(tokenizer, tokenizer.chat_template, *wording, config.allow_special_tokens, rules)
    seam = (
        "\n\n" if choose_format(config, actor_tokenizer).chat_template else ""
    )  # a chat's answer continues no sentence
    # Reward trainers close a text with EOS. A model of classes, or with a closing token of its own, never saw that.
    adds_eos = len(classifier.labels) == 1 and tokenizer.encode("A")[-1:] == tokenizer.encode_bare("A")[-1:]
    transcribe = _checked(
        partial(classifier_transcript, form, actor_tokenizer, None, seam=seam, adds_eos=adds_eos), form, actor_tokenizer
    )
    settings = read_json_object(file) if (file := folder / "tokenizer_config.json").is_file() else {}
    limits = settings.get("model_max_length"), *map(classifier.config.values.get, _POSITIONS)
    limit = int(min((limit for limit in limits if limit and limit > 0), default=sys.maxsize))
    return ClassifierSource(classifier, ClassifierReading(transcribe, classifier.rewards, limit), tokenizer, form)


def _checked(
    transcribe: Callable[[Response], Transcript], form: PromptFormat, actor_tokenizer: Tokenizer
) -> Callable[[Response], Transcript]:
    """Return `transcribe` after one trial, so that a template that fails does so before any weights load."""
    prompt = Prompt(0, Record("A", None, {}, ""), actor_tokenizer.encode("A"), 1)
    try:
        transcribe(Response(prompt, Trajectory.from_response(prompt.ids, [0], text="A", finished=False)))
    except RotaError as error:
        raise RotaError(
            f"--{_FLAG}: {error} A reward model reads each conversation, with any --system_prompt, "
            f"in its own template, which is in {form.tokenizer.path}."
        ) from None
    return transcribe
