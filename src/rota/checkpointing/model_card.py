"""The model card of an export: what the model is, how to load it, how it was trained, and its held-out results."""

import json
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import ModelCardData

from rota.algorithms.table import defaults_of
from rota.checkpointing.origin import Origin
from rota.config.flags import Flags, is_free_on_resume
from rota.config.supervised import DpoConfig, RewardModelConfig, SftConfig
from rota.config.train import TrainConfig
from rota.monitoring.health import Line, finite_value
from rota.monitoring.settings import shareable, what_is_graded

CARD_FILE = "README.md"

_CONFIGS: Mapping[str, type[Flags]] = {
    "train": TrainConfig,
    "sft": SftConfig,
    "reward": RewardModelConfig,
    "dpo": DpoConfig,
}
_ALSO_IN_A_RECIPE = ("epochs", "max_rounds", "judge_url")  # although a resumed run may change them
_NOT_IN_A_RECIPE = ("tokenizer_path", "save_dir")  # the export has the tokenizer
# The keys of an evaluation that a card shows, with their names and formats.
_MEASURES = {
    "accuracy": ("Accuracy", ".1%"),
    "pair_accuracy": ("Pair accuracy", ".1%"),
    "reward_mean": ("Mean reward", "z.3f"),
    "teacher_kl": ("KL to the teacher, per token", "z.3f"),
    "loss": ("Loss", ".3f"),
    "cut_off": ("Responses that were cut off", ".0f"),
    "response_length": ("Mean length in tokens", ".1f"),
}


@dataclass(frozen=True)
class ModelCard:
    """What is known of an export, for its README.md."""

    name: str  # by which it is loaded: its id on the hub, or its folder
    format: str
    base: str | None  # a hub id or a path, or None if it is not known
    base_is_on_hub: bool
    is_policy: bool  # as opposed to a reward model or a critic
    origin: Origin | None
    notes: list[str]  # on what other programs will do differently from Rota

    def text(self) -> str:
        sections = [
            f"---\n{self._metadata().to_yaml()}\n---",
            f"# {Path(self.name).name}",
            self._introduction(),
            *self._usage(),
            *(_training(self.origin) if self.origin else ()),
            *(_results(self.origin, is_policy=self.is_policy) if self.origin else ()),
        ]
        return "\n\n".join(sections) + "\n"

    def _metadata(self) -> ModelCardData:
        method = self.origin and self.origin.settings.get("algorithm", self.origin.command)
        return ModelCardData(
            base_model=self.base if self.base_is_on_hub else None,  # the hub refuses a path
            library_name={"hf": "transformers", "peft": "peft"}.get(self.format),
            pipeline_tag="text-generation" if self.is_policy else "text-classification",
            tags=["rota", *([method] if method else [])],
        )

    def _introduction(self) -> str:
        what = "a language model" if self.is_policy else "a model that scores responses"
        if self.base is None:
            return f"This is {what}, exported by Rota."
        base = f"`{Path(self.base).name}`"
        if self.base_is_on_hub:
            base = f"[{self.base}](https://huggingface.co/{self.base})"
        form = "a LoRA adapter for" if self.format == "peft" else "based on"
        return f"This is {what}, exported by Rota. It is {form} {base}, whose licence applies."

    def _usage(self) -> Iterator[str]:
        yield "## Use"
        if self.format == "meta":
            yield "The weights are in Meta's format: `consolidated.*.pth` and `params.json`."
        else:
            library, prefix = ("peft", "AutoPeftModel") if self.format == "peft" else ("transformers", "AutoModel")
            kind = f"{prefix}For{'CausalLM' if self.is_policy else 'SequenceClassification'}"
            arguments = json.dumps(self.name, ensure_ascii=False) + ("" if self.is_policy else ", num_labels=1")
            yield _code(f"from {library} import {kind}\n\nmodel = {kind}.from_pretrained({arguments})")
        if self.is_policy:
            yield "To talk to it with the prompt settings of its training, run:"
            yield _code(shlex.join(["rota", "chat", "--ckpt_dir", self.name]))
        if self.notes:  # as code, since they quote the user's templates, which Markdown would interpret
            yield "Other programs do not treat it exactly as Rota does:"
            yield _code("\n".join(self.notes))


def _training(origin: Origin) -> Iterator[str]:
    yield "## Training"
    when = f" The checkpoint is from after round {origin.round}." if origin.round else ""
    yield f"These are the settings of its run, apart from the hardware, the folders and the defaults.{when}"
    yield _code(" \\\n    ".join([f"rota {origin.command}", *_recipe(origin)]))


def _recipe(origin: Origin) -> Iterator[str]:
    """Yield each flag that affects the result and differs from its default."""
    fields = _CONFIGS[origin.command].model_fields
    settings = shareable(origin.settings)
    defaults = {flag: field.default for flag, field in fields.items()}
    if origin.command == "train":
        defaults |= defaults_of({flag: settings.get(flag) for flag in ("algorithm", "policy_loss", "loss_fn")})
        defaults["critic_lr"] = settings.get("lr")
        if settings.get("algorithm", "ppo") != "ppo":
            defaults["first_round_lr_scale"] = 1.0
    for flag, value in settings.items():
        matters = flag in fields and (flag in _ALSO_IN_A_RECIPE or not is_free_on_resume(fields[flag]))
        if matters and flag not in _NOT_IN_A_RECIPE and value != defaults[flag]:
            for item in value if isinstance(value, list) else [value]:
                yield f"--{flag} {shlex.quote(item if isinstance(item, str) else json.dumps(item, ensure_ascii=False))}"


def _results(origin: Origin, *, is_policy: bool) -> Iterator[str]:
    """Yield the run's evaluation of this checkpoint. A critic has none, since its run evaluates only the actor."""
    after = origin.after
    if after is None or (origin.command == "train" and not is_policy):
        return
    columns = {"Before training": origin.before, "This checkpoint": after} if origin.before else {"Result": after}
    rows = [["Held out", *columns], ["---"] * (len(columns) + 1)]
    for key, (name, style) in _MEASURES.items():
        if finite_value(after, key) is not None:
            title = "Episodes won" if key == "accuracy" and origin.settings.get("env") else name
            rows.append([title, *(_cell(line, key, style) for line in columns.values())])
    yield "## Results"
    yield _method(origin, after)
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if origin.is_best:
        yield "These results are optimistic, because the run picked this checkpoint by them."
    if note := origin.about.get("note"):
        yield str(note)


def _method(origin: Origin, after: Line) -> str:
    file = str(shareable(origin.settings).get("label_file"))
    source = origin.about.get("task") or ("a list from Python" if file.startswith("<") else f"`{file}`")
    records = f"{after['records']} held-out records" if "records" in after else "held-out records"
    sentences = [f"Before it was exported, the run evaluated this checkpoint on {records} from {source}."]
    if origin.command == "train":
        graded = what_is_graded(origin.settings) if "accuracy" in after else None
        sentences.append(f"The answers were greedy{f', and were graded by {graded}' if graded else ''}.")
    return " ".join([*sentences, "A range in brackets is a 95% confidence interval."])


def _cell(line: Line, key: str, style: str) -> str:
    value, low, high = (finite_value(line, f"{key}{ending}") for ending in ("", "_low", "_high"))
    if value is None:
        return "not measured"
    return f"{value:{style}}" if low is None or high is None else f"{value:{style}} ({low:{style}} to {high:{style}})"


def _code(text: str) -> str:
    """Return an indented block of code, which no text inside it can end."""
    return textwrap.indent(text, "    ")
