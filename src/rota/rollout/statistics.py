"""The means over some rollouts that both a round and an evaluation report."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rota.environments.tools import ERROR_KEY
from rota.errors import RewardError
from rota.rollout.rollout import Rollout
from rota.trajectory import Episode, Trajectory


def mean_or_none(values: Iterable[float | None]) -> float | None:
    """Return the mean of those values that are not None, or None if there are none."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def reference_kl(rollout: Rollout) -> Tensor | None:
    """Return each action's log-probability under the sampler minus that under the reference, if there is one."""
    reference = rollout.reference_logprobs
    return None if reference is None else rollout.trajectory.sampler_logprobs - reference


def mean_kl(rollouts: Sequence[Rollout]) -> float | None:
    """Return the KL from the reference per action, or None if the reference was not run."""
    rows = [rollout.kl_estimates for rollout in rollouts if rollout.kl_estimates is not None]
    return torch.cat(rows).mean().item() if rows else None


def reward_means(rollouts: Sequence[Rollout]) -> dict[str, float | None]:
    """Return the mean of each source over the responses that it applies to, and how many responses have no reward."""
    means = {f"reward_{name}": mean_or_none(r.totals[name] for r in rollouts) for name in rollouts[0].totals}
    if sums := [r.scores["function"].sum().item() for r in rollouts if "function" in r.scores]:
        means["reward_function"] = fmean(sums)
    reasons = Counter(rollout.left_out for rollout in rollouts)
    counts = {"failed_samples": reasons["failed"], "samples_without_reward": reasons["no_reward"]}
    if "judge" in rollouts[0].totals:
        counts["unreadable_verdicts"] = sum("judge_reply" in rollout.extra for rollout in rollouts)
    return means | counts


def episode_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """Return the mean number of turns, tool calls and tool errors of the trajectories that are episodes."""
    episodes = [trajectory.episode for trajectory in trajectories if trajectory.episode]
    if not episodes:
        return {}
    results = [message for episode in episodes for message in episode.messages if message["role"] == "tool"]
    return {
        "turns": fmean(len(episode.turn_lengths) for episode in episodes),
        "tool_calls": len(results) / len(episodes),
        "tool_errors": sum(ERROR_KEY in message for message in results) / len(episodes),
    }


def episode_fields(episode: Episode) -> dict[str, Any]:
    """Return an episode as the files of rollouts and results hold it."""
    return {
        "messages": episode.messages,
        "turn_lengths": episode.turn_lengths,
        "turn_rewards": episode.rewards,
        "ending": episode.ending,
        "won": episode.won,
        **({"failure": episode.failure} if episode.failure else {}),
    }


def logged_metrics(rollouts: Sequence[Rollout], taken_names: Iterable[str]) -> dict[str, Any]:
    """Return what the reward functions have logged, as means over the calls, weighted by their responses."""
    names = dict.fromkeys(name for rollout in rollouts for name in rollout.metrics)
    if taken := sorted(names.keys() & taken_names):
        raise RewardError(f"A reward function logs '{taken[0]}', which is Rota's own metric. Choose another name.")
    return {name: mean_or_none(rollout.metrics.get(name) for rollout in rollouts) for name in names}
