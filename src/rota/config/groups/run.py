"""The flags of any training run: how long it lasts, and how it is watched, stopped and resumed."""

import sys
from typing import Any, Self

from pydantic import field_validator, model_validator

from rota.config.flags import Section
from rota.config.groups.data import DataFlags
from rota.config.values import (
    Count,
    Names,
    Seconds,
    Sinks,
)


class RunFlags(DataFlags):
    """What the training loop and the checkpoint manager need to know."""

    epochs: Count = Section.RUN.flag(1, "The number of passes over the training file.", "free")
    max_rounds: Count | None = Section.RUN.flag(
        None,
        "End the run after this many rounds. If you do not give --epochs, the run takes as many epochs as it needs "
        "for them. Default: no limit.",
        "free",
    )
    eval_every: Count | None = Section.RUN.flag(
        None, "Also evaluate after every this many rounds. Default: only before training and after each epoch.", "free"
    )
    report_to: Sinks | None = Section.OUTPUT.flag(
        None,
        "Also send the metrics to tensorboard, to wandb, or to both, as in tensorboard,wandb. Default: neither.",
        "free",
    )
    max_time: Seconds | None = Section.RUN.flag(
        None,
        "Stop after this long, in a state from which the same command resumes. Give seconds, or a time such as 90m, "
        "1h30m or 1:30:00. Default: no limit.",
        "free",
    )
    keep_last: Count | None = Section.OUTPUT.flag(
        None, "Keep only this many of the newest epoch-<k> checkpoints. Default: all are kept.", "free"
    )
    allow_changes: Names | None = Section.RUN.flag(
        None,
        "When a run resumes, allow these settings to differ from those that it had, as in lr,kl_coef. Default: none.",
        "free",
    )

    def total_rounds(self, rounds_per_epoch: int) -> int:
        """Return the number of rounds that --epochs and --max_rounds allow."""
        if self.max_rounds and not self.was_given("epochs"):
            return self.max_rounds
        return min(self.epochs * rounds_per_epoch, self.max_rounds or sys.maxsize)

    def recorded(self) -> dict[str, Any]:
        """Return the flags as config.json holds them. `epochs` is null if only --max_rounds sets the run's length."""
        return super().recorded() | ({"epochs": None} if self.max_rounds and not self.was_given("epochs") else {})

    @field_validator("allow_changes")
    @classmethod
    def _check_changes(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if not set(names or ()) <= set(cls.changeable()):
            raise ValueError(f"should name some of {', '.join(cls.changeable())}")
        return names

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        self._refuse_without("label_file", "eval_every")
        return self
