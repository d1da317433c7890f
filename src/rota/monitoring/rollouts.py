"""A round's rollouts as files keep them: readable lines, and llama-rlhf's padded arrays."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rota.algorithms.experience import Experience
from rota.rewards.reward import KINDS
from rota.rollout.rollout import Rollout
from rota.rollout.statistics import episode_fields


def rollout_line(rollout: Rollout, experience: Experience) -> dict[str, Any]:
    """Return one line of rollouts/round-<n>.jsonl."""
    prompt = rollout.response.prompt
    trajectory = rollout.trajectory
    line = {
        "index": prompt.index,
        "instruction": prompt.record.instruction,
        "output": trajectory.text,
        "label": prompt.record.label,
        "reward": rollout.total_reward,
        "reward_parts": _reward_parts(rollout),
        "version": rollout.version,
        "finished": trajectory.finished,
        "prompt_ids": trajectory.prompt_ids,
        "response_ids": trajectory.response_ids,
        "logprobs": _rounded(trajectory.sampler_logprobs),
        "kl": None if rollout.reference_logprobs is None else _rounded(experience.kl),
        "values": None if rollout.values is None else _rounded(experience.values),
        "advantages": _rounded(experience.advantages),
    }
    if episode := trajectory.episode:
        line["action_mask"] = trajectory.response_mask
        line["group"] = trajectory.group
        line |= episode_fields(episode)
    if rollout.left_out:
        line["left_out"] = rollout.left_out
    if rollout.extra:
        line["extra"] = rollout.extra
    return line


def buffer_file(experiences: Sequence[Experience], length: int | None) -> bytes:
    """Return the content of buffer_<e>.bin, in which position t describes the action that follows token t.

    Its rows are padded to `length`, or else to the longest of them.
    """
    shape = len(experiences), length or max(len(experience.trajectory.tokens) for experience in experiences)
    arrays = {
        "obs": np.zeros(shape, np.int64),
        "actions": np.zeros(shape, np.int64),
        "action_masks": np.zeros(shape, bool),
        **{name: np.zeros(shape, np.float32) for name in ("values", "rewards", "advantages", "returns")},
    }
    for row, experience in enumerate(experiences):
        tokens = experience.trajectory.tokens
        positions = experience.trajectory.read_positions
        arrays["obs"][row, : len(tokens)] = tokens
        arrays["action_masks"][row, positions] = True
        arrays["values"][row, positions] = experience.values.numpy()
        arrays["rewards"][row, positions] = experience.rewards.numpy()
        arrays["returns"][row, positions] = experience.returns.numpy()
    arrays["actions"][:, :-1] = arrays["obs"][:, 1:]
    arrays["advantages"] = arrays["returns"] - arrays["values"]  # as they were before whitening
    file = io.BytesIO()
    torch.save(arrays, file)
    return file.getvalue()


def _reward_parts(rollout: Rollout) -> dict[str, float | None]:
    """Return the score of each kind of source, and if there are several functions, also the score of each."""
    parts = {kind: scores.sum().item() for kind, scores in rollout.scores.items()}
    functions = {name: total for name, total in rollout.totals.items() if name not in KINDS}
    return parts | functions if len(functions) > 1 else {**parts}


def _rounded(row: Tensor) -> list[float]:
    return [round(value, 6) for value in row.tolist()]
