"""Losses. A loss takes a `LossBatch`, and returns one entry for each action.

The optimizer step minimises the mean of those entries over the whole minibatch.
"""

import torch
from torch import Tensor

from rota.algorithms.batch import LossBatch
from rota.functions import Function, without_partials

# exp(20) is far outside any clip range, and its square is still finite in fp32.
_MAX_LOG_RATIO = 20.0


def ppo_clip(batch: LossBatch, clip_range: float = 0.2, clip_range_high: float | None = None) -> Tensor:
    """Return PPO's clipped policy loss, `-min(r A, clip(r, 1 - e, 1 + e) A)`. It needs the column `advantages`.

    `clip_range_high` sets the upper bound apart from the lower one, as DAPO does.
    """
    return _clipped_loss(batch, probability_ratio(batch), clip_range, clip_range_high or clip_range)


def gspo(batch: LossBatch, clip_range: float = 3e-4, clip_range_high: float | None = 4e-4) -> Tensor:
    """Return GSPO's loss, which is `ppo_clip` with one ratio for a whole trajectory: `exp(mean log r)`."""
    # The value is the trajectory's, and the gradient is the action's own. Summed over a trajectory with one advantage,
    # that is the gradient of the mean, and it stays right if the advantages differ from action to action.
    log_ratio = batch.logprobs - batch.sampler_logprobs
    log_ratio = batch.sequence_mean(log_ratio.detach()) + (log_ratio - log_ratio.detach())
    ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    return _clipped_loss(batch, ratio, clip_range, clip_range_high or clip_range)


def cispo(batch: LossBatch, clip_range_high: float = 4.0) -> Tensor:
    """Return CISPO's loss, `-min(r, 1 + e) A log p` with no gradient through r. No action loses its gradient."""
    ratio = probability_ratio(batch).detach()
    batch.log("clip_fraction", ratio > 1 + clip_range_high)
    return -ratio.clamp(max=1 + clip_range_high) * batch.advantages * batch.logprobs


def ratio_mask(batch: LossBatch, clip_range: float = 0.2, clip_range_high: float | None = None) -> Tensor:
    """Return `-r A log p` with no gradient through r, and 0 wherever r is outside `[1 - e, 1 + e]`.

    `ppo_clip` keeps the gradient of an action whose ratio has moved against its advantage. This loss drops both sides.
    """
    ratio = probability_ratio(batch).detach()
    is_inside = ratio == ratio.clamp(1 - clip_range, 1 + (clip_range_high or clip_range))
    batch.log("clip_fraction", ~is_inside)
    return -(ratio * is_inside) * batch.advantages * batch.logprobs


def clipped_value(batch: LossBatch, value_clip: float = 0.2) -> Tensor:
    """Return PPO's clipped value loss for a critic. It needs the columns `returns` and `old_values`."""
    clipped = batch.values.clamp(batch.old_values - value_clip, batch.old_values + value_clip)
    return 0.5 * torch.maximum((batch.values - batch.returns).square(), (clipped - batch.returns).square())


def sft(batch: LossBatch) -> Tensor:
    """Return the loss of supervised fine-tuning, which is the negative log-probability of each action."""
    return -batch.logprobs


def probability_ratio(batch: LossBatch) -> Tensor:
    """Return each action's probability under the policy divided by its probability under the sampler."""
    return (batch.logprobs - batch.sampler_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def is_zero_without_advantage(loss: Function) -> bool:
    """Return whether a loss is known to be 0, with no gradient, wherever the advantage is 0."""
    is_built_in = without_partials(loss) in (ppo_clip, gspo, cispo, ratio_mask)
    return is_built_in or getattr(loss, "is_zero_without_advantage", False)


def _clipped_loss(batch: LossBatch, ratio: Tensor, low: float, high: float) -> Tensor:
    clipped = ratio.clamp(1 - low, 1 + high)
    batch.log("clip_fraction", clipped != ratio)
    return -torch.minimum(ratio * batch.advantages, clipped * batch.advantages)
