"""The rewards that an environment gave during an episode."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rota.data.prompts import Response
from rota.rewards.reward import Reward, ScoringStep


@dataclass(frozen=True)
class EnvironmentReward(Reward):
    """Each turn's reward, on that turn's last action."""

    kind = "env"

    def score(self, responses: Sequence[Response], when: ScoringStep) -> list[Tensor]:
        return [response.trajectory.action_rewards for response in responses]
