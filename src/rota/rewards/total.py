"""A response's total reward: the weighted sum of its sources' scores, less any penalties for its length."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rota.algorithms.columns import on_last_action
from rota.config.groups.reward import RewardFlags
from rota.data.prompts import Response
from rota.rewards.reward import Reward, Score


def weighted_sum(rewards: Sequence[Reward], scores: Mapping[str, Score]) -> Tensor | None:
    """Return the sum of one response's scores at each action. `scores` holds them by the rewards' names.

    A source that does not apply adds nothing. There is no sum if none that has a weight applies, or if one has failed.
    """
    weighted = [(reward.weight, scores[reward.name]) for reward in rewards if reward.weight]
    terms = [weight * score.values for weight, score in weighted if score.values is not None]
    if not terms or any(score.failure for _, score in weighted):
        return None
    return torch.stack(terms).sum(0)


def sums_by_kind(rewards: Sequence[Reward], scores: Mapping[str, Score]) -> dict[str, Tensor]:
    """Return one response's scores by the kind of their source, without weights. Several functions are added up."""
    sums: dict[str, Tensor] = {}
    for reward in rewards:
        if (values := scores[reward.name].values) is not None:
            sums[reward.kind] = sums[reward.kind] + values if reward.kind in sums else values
    return sums


def with_length_penalties(score: Tensor, response: Response, flags: RewardFlags) -> Tensor:
    """Take the penalties for being cut off and for being nearly too long off the last action's score."""
    penalty = 0.0 if response.finished else flags.truncation_penalty
    if buffer := flags.overlong_buffer:
        # DAPO's penalty is 0 up to `buffer` tokens before the limit, and rises in a straight line to 1 at the limit.
        room = response.prompt.max_new_tokens - max(response.trajectory.turn_lengths, default=0)
        penalty += max(0.0, 1 - room / buffer)
    return score - on_last_action(penalty, len(score))
