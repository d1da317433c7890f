"""From a round's rollouts to what its models train on: rewards with their KL penalty, advantages, and minibatches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rota.algorithms.advantages import explained_variance, gae, minus_mean_return, whiten
from rota.algorithms.aggregation import loss_weights
from rota.algorithms.checked import call_advantage_fn
from rota.algorithms.columns import Column
from rota.algorithms.experience import Experience
from rota.algorithms.kl import estimate_kl
from rota.config.train import TrainConfig
from rota.functions import Function
from rota.parallel.mesh import Mesh
from rota.rewards.scaling import RewardScale
from rota.rng import Purpose, stream
from rota.rollout.rollout import Rollout
from rota.rollout.statistics import reference_kl
from rota.trajectory import Trajectory


@dataclass(frozen=True)
class TrainBatch:
    """Rollouts with their experiences: those of a whole round, or of one minibatch."""

    rollouts: Sequence[Rollout]
    experiences: list[Experience]
    falls_back: bool = False  # whether --critic_fallback has replaced the critic's baseline

    @property
    def trajectories(self) -> list[Trajectory]:
        return [experience.trajectory for experience in self.experiences]

    def columns(self, config: TrainConfig) -> dict[str, Column]:
        """Return the columns that a loss can read."""
        max_length = config.max_new_tokens or config.max_seq_len
        references = [r.reference_logprobs for r in self.rollouts if r.reference_logprobs is not None]
        return {
            "advantages": [experience.advantages for experience in self.experiences],
            "returns": [experience.returns for experience in self.experiences],
            "old_values": [experience.values for experience in self.experiences],
            "rewards": [_total(experience.rewards) for experience in self.experiences],
            "loss_weights": loss_weights(self.trajectories, config.loss_aggregation, max_length),
            **({"reference_logprobs": references} if references else {}),
        }

    def trained_indices(self, config: TrainConfig) -> list[int]:
        """Return the indices of the rollouts that the models train on."""
        return [
            index
            for index, rollout in enumerate(self.rollouts)
            if not rollout.left_out and (rollout.trajectory.finished or not config.mask_truncated)
        ]

    def minibatches(self, config: TrainConfig, round_: int, inner_epoch: int) -> list["TrainBatch"]:
        """Shuffle the trained rollouts for one inner epoch, and cut them up. A last, smaller minibatch is kept."""
        trained = self.trained_indices(config)
        order = stream(config.seed, Purpose.MINIBATCH_ORDER, round_, inner_epoch).permutation(len(trained))
        size = config.max_batch_size
        cuts = [[trained[at] for at in order[start : start + size]] for start in range(0, len(order), size)]
        return [TrainBatch([self.rollouts[i] for i in cut], [self.experiences[i] for i in cut]) for cut in cuts]


def make_train_batch(
    rollouts: Sequence[Rollout],
    reward_scale: RewardScale,
    kl_coef: float,
    advantage_fn: Function,
    config: TrainConfig,
    mesh: Mesh,
) -> TrainBatch:
    """Scale the rewards, take `kl_coef` times the KL off them, and compute the advantages and the critic's returns.

    A rollout that is left out has no part in any baseline, and gets advantages of 0.
    """
    experiences = [_before_advantages(rollout, reward_scale, kl_coef, config) for rollout in rollouts]
    kept = [index for index, rollout in enumerate(rollouts) if not rollout.left_out]
    trajectories = [experiences[index].trajectory for index in kept]
    rewards = [experiences[index].rewards for index in kept]
    values = [experiences[index].values for index in kept]
    groups_are_gone = len({trajectory.group for trajectory in trajectories}) == len(kept) < len(rollouts)
    if not kept or (groups_are_gone and config.algorithm_row.needs_groups and config.samples_per_prompt > 1):
        return TrainBatch(rollouts, experiences)

    # The function gets copies, since it may change them in place. It runs on one rank, since it may be random.
    final_values = [rollouts[index].final_value for index in kept]
    optional: dict[str, Column] = {"action_rewards": _copies(rewards)}
    if config.has_critic:
        optional |= {"values": _copies(values), "final_values": list(final_values)}
    advantages = mesh.on_lead(
        lambda: call_advantage_fn(advantage_fn, trajectories, list(map(_total, rewards)), **optional)
    )

    def returns_at(lambda_: float) -> list[Tensor]:
        estimates = gae(
            trajectories,
            rewards,
            values,
            config.gamma,
            lambda_,
            discount_by=config.discount_by,
            final_values=final_values,
        )
        return [estimate + value for estimate, value in zip(estimates, values, strict=True)]

    returns = advantages
    if config.has_critic:
        returns = returns_at(config.gae_lambda if config.critic_lambda is None else config.critic_lambda)
    falls_back = False
    if config.critic_fallback:
        earned = returns_at(1.0)  # those of a lower lambda hold the critic's own values, and would flatter it
        falls_back = explained_variance(torch.cat(values), torch.cat(earned)) <= 0
        if falls_back:
            advantages = minus_mean_return(trajectories, earned)
            advantages = whiten(advantages) if config.whiten_advantages else advantages
    for index, own_returns, own_advantages in zip(kept, returns, advantages, strict=True):
        experiences[index] = replace(experiences[index], returns=own_returns, advantages=own_advantages)
    return TrainBatch(rollouts, experiences, falls_back)


def _before_advantages(rollout: Rollout, reward_scale: RewardScale, kl_coef: float, config: TrainConfig) -> Experience:
    zeros = torch.zeros_like(rollout.reward)
    kl = reference_kl(rollout)
    kl = zeros if kl is None else kl
    rewards = reward_scale.apply(rollout.reward) - kl_coef * estimate_kl(kl, config.chosen_kl_estimator)
    values = zeros if rollout.values is None else rollout.values
    return Experience(rollout.trajectory, kl, rewards, values, returns=values, advantages=zeros)


def _total(rewards: Tensor) -> float:
    return rewards.double().sum().item()


def _copies(rows: Sequence[Tensor]) -> list[Tensor]:
    return [row.clone() for row in rows]
