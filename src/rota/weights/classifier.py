"""Sequence classifiers that Rota's decoder cannot run, and that transformers therefore does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rota.errors import RotaError, did_you_mean, first_few
from rota.weights.families import family_of
from rota.weights.files import TensorFile
from rota.weights.hub import Location
from rota.weights.huggingface import weight_files
from rota.weights.settings import Settings


@dataclass(frozen=True)
class Classifier:
    location: Location
    config: Settings
    files: Sequence[TensorFile]
    label: int

    def size(self, dtype: torch.dtype) -> int:
        return dtype.itemsize * sum(math.prod(t.shape) for file in self.files for t in file.tensors().values())

    @property
    def labels(self) -> list[str]:
        return _labels(self.config.values)

    def describe(self) -> str:
        return self.location.name + (f", the probability of {self.labels[self.label]}" if len(self.labels) > 1 else "")

    def rewards(self, logits: Tensor) -> Tensor:
        """[N, classes] -> [N]: the only score as it is, or the label's probability."""
        kind = self.config.values.get("problem_type")
        if logits.shape[1] > 1 and kind != "regression":
            logits = logits.sigmoid() if kind == "multi_label_classification" else logits.softmax(1)
        return logits[:, self.label]

    def read(self, dtype: torch.dtype) -> Any:
        """On the host."""
        import transformers

        shows_bars = transformers.logging.is_progress_bar_enabled()
        transformers.logging.disable_progress_bar()  # it is read in every round
        try:
            model, found = transformers.AutoModelForSequenceClassification.from_pretrained(
                self.location.folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:  # transformers raises many kinds
            raise RotaError(f"transformers cannot load the reward model {self.location.name}: {error}") from error
        finally:
            if shows_bars:
                transformers.logging.enable_progress_bar()
        if missing := sorted(found["missing_keys"]):
            raise RotaError(
                f"The reward model {self.location.name} lacks {first_few(missing)}. "
                "Give a trained classifier: fresh weights would score at random."
            )
        return model.eval().requires_grad_(False)


def open_classifier(location: Location, label: str | None) -> Classifier | None:
    """None if the checkpoint is for Rota's own readers: one score from a family that they know, or no classifier."""
    if not (weight_files(location.folder) and (location.folder / "config.json").is_file()):
        return None
    config = Settings.read(location.folder / "config.json")
    kinds, labels = config.values.get("architectures") or [], _labels(config.values)
    if not any(str(kind).endswith("ForSequenceClassification") for kind in kinds):
        return None
    files = [TensorFile(path) for path in weight_files(location.folder)]
    heads = (stored.shape[0] for file in files for key, stored in file.tensors().items() if key == "score.weight")
    if _is_ours(config) and next(heads, 1) == 1:
        return None
    return Classifier(location, config, files, _choose(label, labels, location.name))


def _is_ours(config: Settings) -> bool:
    try:
        family_of(config).read_spec(config)
    except RotaError:
        return False
    return True


def _labels(config: Mapping[str, Any]) -> list[str]:
    """transformers saves no names for its default, which is two classes."""
    named = {int(number): str(name) for number, name in (config.get("id2label") or {}).items()}
    return [named.get(number, f"LABEL_{number}") for number in range(len(named) or config.get("num_labels") or 2)]


def _choose(wanted: str | None, labels: Sequence[str], name: str) -> int:
    choices = {str(at): at for at in range(len(labels))} | {label.lower(): at for at, label in enumerate(labels)}
    if wanted is None and len(labels) == 1:
        return 0
    if wanted is None or wanted.lower() not in choices:
        problem = f"has no class '{wanted}'.{did_you_mean(wanted, choices)}" if wanted else "has several classes."
        raise RotaError(f"{name} {problem} Name the one to reward with --reward_label: {first_few(labels, 12)}.")
    return choices[wanted.lower()]
