"""What a critic reads, which may be more than the actor has seen."""

from collections.abc import Sequence
from dataclasses import replace

from rota.config.train import TrainConfig
from rota.data.tokenizers import Tokenizer
from rota.rollout.rollout import Rollout
from rota.trajectory import Trajectory


def critic_trajectories(rollouts: Sequence[Rollout], tokenizer: Tokenizer, config: TrainConfig) -> list[Trajectory]:
    """Return the rollouts' trajectories. With --critic_reads_label, each has its record's label in front."""
    return [_with_label(r, tokenizer) if config.critic_reads_label else r.trajectory for r in rollouts]


def _with_label(rollout: Rollout, tokenizer: Tokenizer) -> Trajectory:
    trajectory = rollout.trajectory
    label = rollout.response.prompt.record.label
    ids = [] if label is None else tokenizer.encode(f"The right answer is {label}.\n\n")
    return replace(trajectory, tokens=ids + trajectory.tokens, action_mask=[False] * len(ids) + trajectory.action_mask)
