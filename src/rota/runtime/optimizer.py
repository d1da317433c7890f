"""Adam for one adapter, across ranks."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from rota.model.adapter import Adapter
from rota.parallel.mesh import Mesh

_MAX_GRAD_NORM = 1.0
_FIRST_LOSS_SCALE = 2.0**14
_STEPS_BEFORE_DOUBLING = 500


class AdapterOptimizer:
    """With `scale_loss`, for fp16, a step that overflows is repeated at half the scale, so no data is lost."""

    def __init__(self, adapter: Adapter, lr: float, mesh: Mesh, *, scale_loss: bool = False) -> None:
        self.lr = lr
        self.has_moved = False  # whether any step has changed a weight
        self._trainables, self._mesh = list(adapter.trainables()), mesh
        self._fused = _can_fuse(mesh.device)  # the plain Adam wants its step counts on the host
        self._adam = torch.optim.Adam([trainable.parameter for trainable in self._trainables], fused=self._fused)
        self._scale_loss, self._loss_scale = scale_loss, _FIRST_LOSS_SCALE if scale_loss else 1.0
        self._steps_at_this_scale = 0

    def step(self, backward: Callable[[float], None]) -> float | None:
        """Returns the gradient's norm before clipping, or None if it was not finite and nothing was changed."""
        norm = self._gradient_norm(backward)
        while not math.isfinite(norm) and self._loss_scale > 1:
            self._set_loss_scale(self._loss_scale / 2)
            norm = self._gradient_norm(backward)
        if math.isfinite(norm):
            torch._foreach_mul_(self._gradients(), min(1.0, _MAX_GRAD_NORM / (norm + 1e-6)) / self._loss_scale)
            self._adam.param_groups[0]["lr"] = self.lr
            self._adam.step()
            self.has_moved |= norm > 0 and self.lr > 0
            self._steps_at_this_scale += 1
            if self._scale_loss and self._steps_at_this_scale == _STEPS_BEFORE_DOUBLING:
                self._set_loss_scale(self._loss_scale * 2)
        self._adam.zero_grad()
        return norm if math.isfinite(norm) else None

    def to(self, device: torch.device) -> None:
        for state in self._adam.state.values():
            state.update({key: tensor.to(device) for key, tensor in state.items() if self._fused or key != "step"})

    def whole_state(self) -> dict[str, Tensor]:
        """Adam's moments and step count, gathered from the tensor-parallel ranks, all of which must call this."""
        tensors = {"has_moved": torch.tensor(self.has_moved)}
        if self._scale_loss:
            tensors["loss_scale"] = torch.tensor(self._loss_scale)
            tensors["steps_at_this_scale"] = torch.tensor(self._steps_at_this_scale)
        for trainable in self._trainables:
            for key, part in self._adam.state[trainable.parameter].items():
                whole = part if key == "step" else trainable.layout.join(part, self._mesh.tensor)
                tensors[f"{trainable.name}.{key}"] = whole.cpu()
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """From a `whole_state`, whatever the ranks that made it."""
        self.has_moved = bool(tensors["has_moved"])
        if self._scale_loss and "loss_scale" in tensors:
            self._loss_scale, self._steps_at_this_scale = (
                tensors["loss_scale"].item(),
                int(tensors["steps_at_this_scale"]),
            )
        for trainable in self._trainables:
            state = self._adam.state[trainable.parameter] = {"step": tensors[f"{trainable.name}.step"].clone()}
            for key in "exp_avg", "exp_avg_sq":
                part = trainable.layout.take(tensors[f"{trainable.name}.{key}"], self._mesh.tensor)
                state[key] = part.clone(memory_format=torch.contiguous_format)
        self.to(self._trainables[0].parameter.device)

    def _gradient_norm(self, backward: Callable[[float], None]) -> float:
        """Leave the whole minibatch's gradient, times the loss scale, on every rank."""
        self._adam.zero_grad()
        backward(self._loss_scale)
        gradients, tensor_group = self._gradients(), self._mesh.tensor
        self._mesh.data.sum_each_(gradients)
        tensor_group.sum_each_([g for g, t in zip(gradients, self._trainables, strict=True) if t.has_partial_gradient])
        # What every rank holds whole counts once, on the first.
        counted = [
            g for g, t in zip(gradients, self._trainables, strict=True) if t.layout.split or tensor_group.rank == 0
        ]
        squares = torch.stack(torch._foreach_norm(counted)).square().sum()
        return math.sqrt(tensor_group.sum_(squares).item()) / self._loss_scale

    def _gradients(self) -> list[Tensor]:
        """Zeros on a replica that had no share of the minibatch."""
        gradients = []
        for trainable in self._trainables:
            if trainable.parameter.grad is None:
                trainable.parameter.grad = torch.zeros_like(trainable.parameter)
            gradients.append(trainable.parameter.grad)
        return gradients

    def _set_loss_scale(self, scale: float) -> None:
        self._loss_scale, self._steps_at_this_scale = scale, 0


def _can_fuse(device: torch.device) -> bool:
    """Whether this build of PyTorch has Adam as one kernel for the device."""
    probe = torch.zeros(1, device=device, requires_grad=True)
    probe.grad = torch.zeros_like(probe)
    try:
        torch.optim.Adam([probe], fused=True).step()
    except RuntimeError:
        return False
    return True
