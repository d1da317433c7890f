"""The metrics of a round."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

import torch

from rota.algorithms.advantages import explained_variance
from rota.algorithms.experience import Experience
from rota.errors import RotaError
from rota.rollout.rollout import Rollout
from rota.rollout.statistics import episode_metrics, mean_kl, mean_or_none, reward_means

Step = Mapping[str, float]  # what `Model.update` returns

# A model that did not train in a round has nulls for these.
UNTRAINED: dict[str, Any] = {
    **dict.fromkeys(["value_loss", "critic_grad_norm", "critic_skipped_steps", "policy_loss", "clip_fraction"]),
    **dict.fromkeys(["first_ratio_gap", "first_ratio_mean_gap", "actor_grad_norm", "actor_skipped_steps"]),
}
# A loss may not log these, since they join a round's metrics after it has run. It may log its own clip_fraction.
RESERVED_NAMES = frozenset(
    {*UNTRAINED, "skipped_steps", "seconds", "peak_memory_mb", "phase_memory_mb", "staleness_mean", "staleness_max"}
    - {"clip_fraction"}
)
_NOT_LOGGED_BY_A_LOSS = ("loss", "count", "grad_norm", "skipped", "ratio_gap", "max_ratio_gap")


def rollout_metrics(rollouts: Sequence[Rollout], experiences: Sequence[Experience]) -> dict[str, Any]:
    """Return the metrics that describe a round's samples, with those that are not trained on."""
    trajectories = [rollout.trajectory for rollout in rollouts]
    rewards_by_group = defaultdict(list)
    for rollout in rollouts:
        if (reward := rollout.total_reward) is not None:
            rewards_by_group[rollout.trajectory.group].append(reward)
    rewards = [reward for group in rewards_by_group.values() for reward in group]
    entropies = torch.cat([t.entropies for t in trajectories if t.entropies is not None])
    has_groups = len(rewards_by_group) < len(rewards)
    trained = [experience for rollout, experience in zip(rollouts, experiences, strict=True) if not rollout.left_out]
    return {
        "reward_mean": mean_or_none(rewards),
        "reward_std": pstdev(rewards) if rewards else None,
        "equal_groups": fmean(len(set(group)) == 1 for group in rewards_by_group.values()) if has_groups else None,
        "kl": mean_kl(rollouts),
        "entropy": entropies.mean().item() if len(entropies) else None,
        "explained_variance": _explained_variance(trained) if trained and rollouts[0].values is not None else None,
        "truncated_fraction": fmean(not trajectory.finished for trajectory in trajectories),
        "samples": len(trajectories),
        "prompt_tokens": sum(len(trajectory.tokens) - trajectory.num_actions for trajectory in trajectories),
        "response_tokens": sum(trajectory.num_actions for trajectory in trajectories),
        **reward_means(rollouts),
        **episode_metrics(trajectories),
        **(
            {"win_rate": fmean(t.episode.won for t in trajectories if t.episode)} if "env" in rollouts[0].totals else {}
        ),
    }


def _explained_variance(experiences: Sequence[Experience]) -> float:
    return explained_variance(torch.cat([e.values for e in experiences]), torch.cat([e.returns for e in experiences]))


def step_metrics(model: str, steps: Sequence[Step]) -> dict[str, Any]:
    """Return the means over those of a model's steps that were applied, and the number that were skipped.

    The loss and the gradient's norm are means over steps, and what a loss has logged is a mean over actions or pairs.
    """
    applied = [step for step in steps if not step["skipped"]]
    if not applied:
        raise RotaError(
            f"No gradient of the {model} in this round was finite, so none was applied. "
            "Lower the learning rate, or use a wider --dtype."
        )
    metrics: dict[str, Any] = {"loss": fmean(step["loss"] for step in applied)}
    for name in dict.fromkeys(name for step in applied for name in step if name not in _NOT_LOGGED_BY_A_LOSS):
        having = [step for step in applied if name in step]
        mean = fmean([step[name] for step in having], [step["count"] for step in having])
        metrics[name] = mean if math.isfinite(mean) else None
    metrics["grad_norm"] = fmean(step["grad_norm"] for step in applied)
    metrics["skipped_steps"] = len(steps) - len(applied)
    return metrics


def update_metrics(model: str, steps: Sequence[Step]) -> dict[str, Any]:
    """Return `step_metrics` under the names that the actor's or the critic's have in metrics.jsonl."""
    metrics = step_metrics(model, steps)
    metrics["policy_loss" if model == "actor" else "value_loss"] = metrics.pop("loss")
    metrics[f"{model}_grad_norm"] = metrics.pop("grad_norm")
    metrics[f"{model}_skipped_steps"] = metrics.pop("skipped_steps")
    if model == "actor":
        first = next(step for step in steps if not step["skipped"])
        metrics["first_ratio_gap"] = first["max_ratio_gap"]
        metrics["first_ratio_mean_gap"] = first["ratio_gap"]
    return metrics


def shared_update_metrics(steps: Sequence[Step], *, trains_actor: bool) -> dict[str, Any]:
    """Return the actor's and the critic's `update_metrics` for steps on the sum of their losses.

    Without `trains_actor` only the value head has trained, and the actor has no metrics.
    """
    actor_steps = []
    critic_steps = []
    for step in steps:
        of_actor = dict(step)
        of_actor["loss"] = of_actor.pop("policy_loss")
        of_critic = {"loss": of_actor.pop("value_loss"), "grad_norm": of_actor.pop("critic_grad_norm")}
        actor_steps.append(of_actor)
        critic_steps.append(of_critic | {"count": step["count"], "skipped": step["skipped"]})
    return (update_metrics("actor", actor_steps) if trains_actor else {}) | update_metrics("critic", critic_steps)


def on_same_questions(evaluations: Sequence[Mapping[str, Any]], newest: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the evaluations that used the same held-out file as the newest. One that names no file counts too."""
    return [line for line in evaluations if line.get("questions") in (None, newest.get("questions"))]
