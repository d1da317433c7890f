"""Finding the run that wrote a checkpoint, and the round after which it did."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rota.checkpointing.run_record import RunRecord
from rota.errors import RotaError
from rota.monitoring.health import Line
from rota.monitoring.html.folder import read_about, read_evaluations, read_metrics, read_settings
from rota.monitoring.metrics import on_same_questions
from rota.run_dir.paths import BEST, STATE_DIR


@dataclass(frozen=True)
class Origin:
    """What a run's folder says of one of its checkpoints."""

    command: str  # train, sft, reward or dpo
    settings: dict[str, Any]
    about: dict[str, Any]
    round: int | None  # None if the checkpoint's folder has been renamed
    is_best: bool  # whether the run picked it for its held-out score
    before: Line | None  # the evaluation before training
    after: Line | None  # the evaluation of this checkpoint, on the same questions
    hub_models: frozenset[str]  # the names of those of the run's models that came from the hub

    @property
    def start(self) -> str:
        """The model that the run started from."""
        return str(self.settings.get("actor_ckpt_dir") or self.settings.get("ckpt_dir"))


def find_origin(checkpoint: Path, run_id: str | None, run_dir: Path | None = None) -> Origin | None:
    """Return the checkpoint's origin, if `run_dir` or else a folder above the checkpoint holds the run with this id."""
    checkpoint = checkpoint.resolve()
    for folder in [run_dir] if run_dir else checkpoint.parents:
        with contextlib.suppress(RotaError, OSError):
            record = RunRecord.read(folder / STATE_DIR)
            if record and record.run_id == run_id:
                return _read_origin(folder, record, checkpoint)
    if run_dir:
        raise RotaError(f"--run_dir {run_dir} is not the folder of the run that wrote {checkpoint}.")
    return None


def _read_origin(folder: Path, record: RunRecord, checkpoint: Path) -> Origin:
    metrics = read_metrics(folder)
    evaluations = read_evaluations(folder, metrics)
    number = _round_of(checkpoint, metrics)
    after = next((line for line in evaluations if line["round"] == number), None)
    comparable = on_same_questions(evaluations, after) if after else []
    before = next((line for line in comparable if line["round"] == 0), None)
    return Origin(
        command=record.command,
        settings=read_settings(folder),
        about=read_about(folder),
        round=number,
        is_best=(checkpoint.parent / BEST).resolve() == checkpoint,
        before=before,
        after=after,
        hub_models=frozenset(record.revisions),
    )


def _round_of(checkpoint: Path, metrics: list[Line]) -> int | None:
    """Return the round that a checkpoint's place in its run shows: epoch-<k>, round-<n>, or round-<n>/<model>."""
    if match := re.fullmatch(r"epoch-(\d+)", checkpoint.name):
        return max((line["round"] for line in metrics if line.get("epoch") == int(match[1])), default=None)
    for name in checkpoint.name, checkpoint.parent.name:
        if match := re.fullmatch(r"round-(\d+)", name):
            return int(match[1])
    return None
