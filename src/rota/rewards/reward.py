"""What every source of reward has in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from torch import Tensor

from rota.algorithms.columns import LARGEST_REWARD, on_last_action
from rota.data.prompts import Response
from rota.errors import RewardError

KINDS = ("model", "function", "grader", "judge", "teacher", "env")

Failure = Literal["failed", "unreadable"]


@dataclass(frozen=True)
class ScoringStep:
    """The point in a run at which responses are scored."""

    round: int  # for an evaluation, the round that it follows, which is 0 before training
    is_evaluation: bool = False


@dataclass(frozen=True)
class Score:
    """What one source says of one response."""

    values: Tensor | None  # for each action, before the weight; None if the source does not apply, or has failed
    failure: Failure | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # that a function logged in the call that scored it
    extra: dict[str, Any] = field(default_factory=dict)  # that a function logged for this response


@dataclass(frozen=True)
class Reward(ABC):
    """One source of reward. A run has a list of them, and logs each as `reward_<name>`."""

    kind: ClassVar[str]  # one of KINDS, which is also the name of every source but a function

    name: str
    weight: float

    @abstractmethod
    def score(self, responses: Sequence[Response], when: ScoringStep) -> Sequence[Tensor | Score]:
        """Return a score for each response. A tensor alone stands for a `Score` with those values."""


def on_last_actions(totals: Sequence[float], responses: Sequence[Response], source: str) -> list[Tensor]:
    """Check one score for each response, and place it on the response's last action."""
    for total, response in zip(totals, responses, strict=True):
        if not math.isfinite(total) or abs(total) > LARGEST_REWARD:
            raise RewardError(
                f"{source} gave {total} for the response {response.text!r:.80} to {response.prompt.record.where}. "
                "A reward must be a finite number of ordinary size, so this one was not used."
            )
    return [on_last_action(total, r.trajectory.num_actions) for total, r in zip(totals, responses, strict=True)]
