"""Generalised advantage estimation over a round."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rota.ppo.records import Experience, Sample

# A smaller spread is rounding error, which whitening would blow up into a training signal.
_NO_SIGNAL = 1e-5


def generalised_advantages(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """[R], [R] -> [R]. Nothing is earned after the last token, whether or not the response was cut off."""
    next_values = torch.cat([values[1:], values.new_zeros(1)])
    surprises = (rewards + gamma * next_values - values).tolist()
    advantages, running = [], 0.0
    for surprise in reversed(surprises):
        running = surprise + gamma * gae_lambda * running
        advantages.append(running)
    return torch.tensor(advantages[::-1])


def whiten(advantages: Sequence[Tensor]) -> list[Tensor]:
    """Mean 0 and deviation 1 over all tokens together."""
    tokens = torch.cat(list(advantages)).double()
    mean, deviation = tokens.mean().item(), tokens.std(correction=0).item()
    if deviation <= _NO_SIGNAL * max(1.0, abs(mean)):
        return [torch.zeros_like(row) for row in advantages]
    return [(row - mean) / deviation for row in advantages]


def make_experiences(
    samples: Sequence[Sample],
    reference_logprobs: Sequence[Tensor],
    scores: Sequence[Tensor],
    values: Sequence[Tensor],
    *,
    kl_coef: float,
    gamma: float,
    gae_lambda: float,
) -> list[Experience]:
    """Each sequence holds one [R] tensor per sample."""
    kls = [s.sampler_logprobs - reference for s, reference in zip(samples, reference_logprobs, strict=True)]
    rewards = [score - kl_coef * kl for score, kl in zip(scores, kls, strict=True)]
    advantages = [generalised_advantages(r, v, gamma, gae_lambda) for r, v in zip(rewards, values, strict=True)]
    returns = [advantage + value for advantage, value in zip(advantages, values, strict=True)]
    rows = zip(samples, kls, rewards, values, returns, whiten(advantages), strict=True)
    return [Experience(*row) for row in rows]


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 if the values predict the returns, 0 if they are no better than a constant (or the returns are one)."""
    variance = returns.var(correction=0).item()
    return 1 - (returns - values).var(correction=0).item() / variance if variance > _NO_SIGNAL**2 else 0.0
