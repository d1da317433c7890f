"""Advantage functions, which say how much better than expected each action was.

An advantage function takes `(trajectories, rewards)`, where `rewards` has a number for each trajectory. It returns a
number for each trajectory, or a tensor for each with one entry per action.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from rota.algorithms.columns import Column, on_every_action, on_last_action, read_column
from rota.errors import RotaError
from rota.trajectory import Trajectory

# A smaller standard deviation is rounding error, and dividing by it would turn that error into a training signal.
_SMALLEST_STD = 1e-5

Scaling = Literal["group", "batch", "none"]
DiscountBy = Literal["token", "turn"]


def grpo(trajectories: Sequence[Trajectory], rewards: Column, scale_advantages: Scaling = "group") -> list[float]:
    """Return GRPO's advantages: `(r - mean) / std` within each group. A group of equal rewards gets zeros.

    With `scale_advantages="batch"` the std is that of all rewards. With "none" there is no division, as in Dr. GRPO.
    """
    scale = _scale(trajectories, rewards, scale_advantages)
    return within_groups(trajectories, rewards, lambda r: (r - r.mean()) / scale(r))


def rloo(trajectories: Sequence[Trajectory], rewards: Column, scale_advantages: Scaling = "none") -> list[float]:
    """Return RLOO's advantages: each reward minus the mean of the other rewards in its group."""
    scale = _scale(trajectories, rewards, scale_advantages)
    return within_groups(trajectories, rewards, lambda r: (r - r.mean()) * len(r) / (len(r) - 1) / scale(r))


def reinforce_pp(
    trajectories: Sequence[Trajectory],
    rewards: Column,
    gamma: float = 1.0,
    action_rewards: Column | None = None,
    *,
    discount_by: DiscountBy = "token",
    whiten_advantages: bool = True,
) -> list[Tensor]:
    """Return REINFORCE++'s advantages: the discounted sum of the rewards from each action on, after `whiten`."""
    returns = gae(trajectories, rewards, [0.0] * len(trajectories), gamma, 1.0, action_rewards, discount_by=discount_by)
    return whiten(returns) if whiten_advantages else returns


def immediate(trajectories: Sequence[Trajectory], rewards: Column, action_rewards: Column) -> list[Tensor]:
    """Return each action's own reward as its advantage, as on-policy distillation does."""
    return on_every_action("action_rewards", action_rewards, trajectories)


def within_groups(
    trajectories: Sequence[Trajectory], rewards: Column, compare: Callable[[Tensor], Tensor]
) -> list[float]:
    """Return advantages that `compare` computes from the rewards of one group at a time.

    A group whose rewards are all equal, up to rounding, says nothing about which response is better. It gets zeros.
    """
    totals = _totals(trajectories, rewards)
    groups = _groups(trajectories)
    if len(groups) == len(trajectories):
        raise RotaError("Group advantages compare the samples of a prompt, but no prompt has two. Sample more of each.")
    advantages = torch.zeros_like(totals)
    for members in groups:
        if varies(totals[members]):
            advantages[members] = torch.as_tensor(compare(totals[members]), dtype=totals.dtype)
    return advantages.tolist()


def gae(
    trajectories: Sequence[Trajectory],
    rewards: Column,
    values: Column,
    gamma: float = 1.0,
    gae_lambda: float = 1.0,
    action_rewards: Column | None = None,
    *,
    discount_by: DiscountBy = "token",
    final_values: Sequence[float] | None = None,
) -> list[Tensor]:
    """Return generalised advantage estimates. Adding `values` to them gives the returns that a critic is trained on.

    A trajectory's reward is earned at its last action, unless `action_rewards` says how it is spread over the actions.
    Tokens that are not actions are stepped over. With `discount_by="turn"`, gamma and lambda apply only between turns.
    Nothing is earned after the last action, unless `final_values` has the value of the state that follows it.
    """
    if discount_by not in ("token", "turn"):
        raise RotaError(f"discount_by should be token or turn, but is {discount_by!r}.")
    finals = read_column(
        "final_values", [0.0] * len(trajectories) if final_values is None else final_values, trajectories
    )
    earned = read_column("rewards", rewards if action_rewards is None else action_rewards, trajectories)
    advantages = []
    rows = zip(trajectories, earned, on_every_action("values", values, trajectories), finals, strict=True)
    for trajectory, reward, value, final_value in rows:
        per_action = reward if reward.ndim else on_last_action(reward.item(), len(value))
        step_lengths = trajectory.turn_lengths if discount_by == "turn" else [1] * len(value)
        advantages.append(_gae_of_one(per_action, value, final_value.item(), step_lengths, gamma, gae_lambda))
    return advantages


def whitened_gae(
    trajectories: Sequence[Trajectory],
    rewards: Column,
    values: Column,
    gamma: float = 1.0,
    gae_lambda: float = 1.0,
    action_rewards: Column | None = None,
    *,
    discount_by: DiscountBy = "token",
    final_values: Sequence[float] | None = None,
    whiten_advantages: bool = True,
) -> list[Tensor]:
    """Return PPO's advantages, which are those of `gae` after `whiten`."""
    advantages = gae(
        trajectories,
        rewards,
        values,
        gamma,
        gae_lambda,
        action_rewards,
        discount_by=discount_by,
        final_values=final_values,
    )
    return whiten(advantages) if whiten_advantages else advantages


def minus_mean_return(trajectories: Sequence[Trajectory], returns: Sequence[Tensor]) -> list[Tensor]:
    """Return each action's return minus the mean return of its group, or of all trajectories if it is alone in it."""
    means = torch.stack([row.mean() for row in returns])
    baselines = means.mean().repeat(len(means))
    for members in _groups(trajectories):
        if len(members) > 1:
            baselines[members] = means[members].mean()
    return [row - baseline for row, baseline in zip(returns, baselines, strict=True)]


def whiten(advantages: Column) -> list[Tensor]:
    """Return `(a - mean) / std`, with the mean and the standard deviation taken over all entries together."""
    rows = [torch.as_tensor(row) for row in advantages]
    entries = torch.hstack(rows).double()
    if not varies(entries):
        return [torch.zeros_like(row) for row in rows]
    mean = entries.mean().item()
    std = entries.std(correction=0).item()
    return [(row - mean) / std for row in rows]


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """Return `1 - var(returns - values) / var(returns)`, or 0 if the returns are constant."""
    variance = returns.var(correction=0).item()
    if variance <= _SMALLEST_STD**2:
        return 0.0
    return 1 - (returns - values).var(correction=0).item() / variance


def varies(numbers: Tensor) -> bool:
    """Return whether the numbers differ by more than rounding."""
    return numbers.std(correction=0).item() > _SMALLEST_STD * max(1.0, abs(numbers.mean().item()))


def _groups(trajectories: Sequence[Trajectory]) -> list[list[int]]:
    """Return the indices of the trajectories in each group."""
    groups = defaultdict(list)
    for index, trajectory in enumerate(trajectories):
        groups[trajectory.round, trajectory.group].append(index)
    return list(groups.values())


def _gae_of_one(
    rewards: Tensor, values: Tensor, final_value: float, step_lengths: Sequence[int], gamma: float, gae_lambda: float
) -> Tensor:
    """Return one trajectory's advantages. Gamma and lambda apply after each step, which is a token or a turn."""
    ends_step = [at == length - 1 for length in step_lengths for at in range(length)]
    next_values = torch.full_like(values, final_value)
    next_values[:-1] = values[1:]
    deltas = rewards + torch.tensor([gamma if ends else 1.0 for ends in ends_step]) * next_values - values
    advantages = []
    running = 0.0
    for delta, ends in zip(reversed(deltas.tolist()), reversed(ends_step), strict=True):
        running = delta + (gamma * gae_lambda if ends else 1.0) * running
        advantages.append(running)
    return torch.tensor(advantages[::-1])


def _totals(trajectories: Sequence[Trajectory], rewards: Column) -> Tensor:
    return torch.tensor([entry.double().sum() for entry in read_column("rewards", rewards, trajectories)])


def _scale(trajectories: Sequence[Trajectory], rewards: Column, scaling: Scaling) -> Callable[[Tensor], Tensor | float]:
    """Return the function that gives the divisor for a group's rewards."""
    if scaling == "group":
        return lambda group: group.std(correction=0)
    if scaling not in ("batch", "none"):
        raise RotaError(f"scale_advantages should be group, batch or none, but is {scaling!r}.")
    divisor = _totals(trajectories, rewards).std(correction=0) if scaling == "batch" else 1.0
    return lambda _: divisor
