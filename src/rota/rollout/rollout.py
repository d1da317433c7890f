"""A rollout: one response, together with what the rewards and the other models say of it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from rota.data.prompts import Response
from rota.rewards.reward import Failure
from rota.trajectory import Trajectory

# Why a rollout is not trained on: a reward has failed, none applies, or dynamic sampling has replaced its group.
LeftOut = Failure | Literal["no_reward", "equal_rewards"]


@dataclass(frozen=True)
class Rollout:
    """A response, and what the frozen models and the rewards say of it. Each tensor has one entry per action."""

    response: Response
    version: int  # the number of rounds that the sampler's weights had been trained for
    reference_logprobs: Tensor | None  # None if nothing needs the KL
    scores: dict[str, Tensor]  # by the kind of each source that applies, before its weight
    score: Tensor  # their weighted sum, or zeros if there is none
    reward: Tensor  # that sum less the penalties for its length, before scaling and the KL penalty
    values: Tensor | None = None  # the critic's
    final_value: float = 0.0  # the critic's, of the state after the last action
    kl_estimates: Tensor | None = None  # of the KL from the reference, for the metrics
    left_out: LeftOut | None = None
    totals: dict[str, float | None] = field(default_factory=dict)  # by each source's name, before its weight
    metrics: dict[str, float] = field(default_factory=dict)  # from the functions' `log_metric`
    extra: dict[str, Any] = field(default_factory=dict)  # from the functions' `log_extra`

    @property
    def trajectory(self) -> Trajectory:
        return self.response.trajectory

    @property
    def sample(self) -> Trajectory:
        """The trajectory, under the name that callbacks know it by."""
        return self.trajectory

    @property
    def total_reward(self) -> float | None:
        """The response's reward as one number, or None if it has none."""
        return self.reward.sum().item() if self.left_out in (None, "equal_rewards") else None

    def in_group(self, group: int) -> "Rollout":
        """Return this rollout with another group id."""
        return replace(self, response=replace(self.response, trajectory=replace(self.trajectory, group=group)))
