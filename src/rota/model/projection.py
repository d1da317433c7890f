"""Linear maps that share an input, fused into one product, each with or without LoRA."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from rota.model.adapter import Lora
from rota.model.frozen import FrozenModule
from rota.model.layout import Matrix
from rota.model.products import linear
from rota.parallel.group import TensorGroup


class Projection(FrozenModule):
    def __init__(self, parts: Mapping[str, Matrix], group: TensorGroup, weight_of: str | None = None) -> None:
        """`weight_of` names the module whose weight this one is tied to."""
        first = next(iter(parts.values()))
        sources = {"weight": [f"{name}.weight" for name in ([weight_of] if weight_of else parts)]}
        super().__init__(sources | ({"bias": [f"{name}.bias" for name in parts]} if first.has_bias else {}))
        self._group, self._splits_outputs, self._has_bias = group, first.splits_outputs, first.has_bias
        self.widths = [matrix.weight.local_shape(group)[0] for matrix in parts.values()]
        ends = list(accumulate(self.widths))
        self._columns = {
            name: slice(end - width, end) for name, width, end in zip(parts, self.widths, ends, strict=True)
        }
        self.wear({})

    def wear(self, loras: Mapping[str, Lora]) -> None:
        self._loras = [loras[name] for name in self._columns if name in loras]
        self._registered = nn.ModuleList(self._loras)

    def forward(self, inputs: Tensor) -> Tensor:
        """[T, inputs] -> [T, the parts' outputs side by side]."""
        if self._splits_outputs:
            inputs = self._group.enter(inputs)
        placements = [(self._columns[lora.name], lora.scale) for lora in self._loras]
        factors = [factor.to(inputs.dtype) for lora in self._loras for factor in (lora.a, lora.b)]
        outputs = _AdaptedLinear.apply(inputs, self.weight, placements, *factors)
        if not self._splits_outputs:
            outputs = self._group.leave(outputs)
        return outputs + self.bias if self._has_bias else outputs


class _AdaptedLinear(torch.autograd.Function):
    """x W' plus, in each part's columns, scale * x A' B'.

    Written by hand so that LoRA's products accumulate straight into the base's, in both directions.
    Autograd would allocate, scale and add a full-width tensor for every part.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, placements: Sequence[tuple[slice, float]], *factors: Tensor
    ) -> Tensor:
        outputs = linear(inputs, weight)
        lows = [inputs @ a.T for a in factors[::2]]
        for (columns, scale), low, b in zip(placements, lows, factors[1::2], strict=True):
            outputs[:, columns].addmm_(low, b.T, alpha=scale)
        ctx.placements = placements
        ctx.save_for_backward(inputs if factors else None, weight, *factors, *lows)
        return outputs

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, *saved = ctx.saved_tensors
        count = 2 * len(ctx.placements)
        input_grad = linear(output_grad, weight.T) if ctx.needs_input_grad[0] else None
        factor_grads = []
        parts = zip(ctx.placements, saved[:count:2], saved[1:count:2], saved[count:], strict=True)
        for (columns, scale), a, b, low in parts:
            low_grad = (output_grad[:, columns] @ b).mul_(scale)
            factor_grads += [low_grad.T @ inputs, output_grad[:, columns].T @ (low * scale)]
            if input_grad is not None:
                input_grad.addmm_(low_grad, a)
        return input_grad, None, None, *factor_grads
