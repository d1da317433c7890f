"""Columns: data that has one number for each trajectory, or one tensor for each with an entry per action."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rota.errors import RotaError
from rota.trajectory import Trajectory

Column = Sequence[float] | Sequence[Tensor] | Tensor

LARGEST_REWARD = 1e15  # its square must be finite in fp32 too


def read_column(name: str, column: Column, trajectories: Sequence[Trajectory]) -> list[Tensor]:
    """Check a column, and return its entries as fp32 tensors on the host. A number becomes a tensor of shape []."""
    if not isinstance(column, Iterable) or isinstance(column, str | dict) or getattr(column, "ndim", 1) == 0:
        raise RotaError(f"{name} should have one entry for each trajectory, but is {column!r:.60}.")
    entries = list(column)
    if len(entries) != len(trajectories):
        raise RotaError(f"{name} has {len(entries)} entries for {len(trajectories)} trajectories.")
    return [_read_entry(f"{name}[{at}]", entries[at], trajectory) for at, trajectory in enumerate(trajectories)]


def on_every_action(name: str, column: Column, trajectories: Sequence[Trajectory]) -> list[Tensor]:
    """Return a column with one entry per action. A trajectory's number is repeated for each of its actions."""
    entries = read_column(name, column, trajectories)
    return [entry.expand(t.num_actions).clone() for entry, t in zip(entries, trajectories, strict=True)]


def on_last_action(value: float, num_actions: int) -> Tensor:
    """Return a tensor of zeros whose last entry is `value`. This is where a whole response's reward is earned."""
    row = torch.zeros(num_actions)
    row[-1:] = value
    return row


def _read_entry(name: str, entry: object, trajectory: Trajectory) -> Tensor:
    try:
        tensor = torch.as_tensor(entry).detach().to("cpu", torch.float32)
    except (TypeError, ValueError, RuntimeError):
        raise RotaError(f"{name} should be a number or a tensor, but is {entry!r:.60}.") from None
    if tensor.shape not in ((), (trajectory.num_actions,)):
        raise RotaError(
            f"{name} has the shape {list(tensor.shape)}. It should be one number, or have one entry for each of "
            f"its trajectory's {trajectory.num_actions} actions."
        )
    if not tensor.isfinite().all():
        raise RotaError(f"{name} holds {tensor[~tensor.isfinite()][0].item()}, but must be finite.")
    return tensor
