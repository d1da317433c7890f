"""Frozen matrices in 8 or 4 bits, unpacked for each product. It is the same arithmetic on every device."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from rota.model.layout import Weight
from rota.parallel.group import Group

_GROUP_SIZE = 32


@dataclass(frozen=True)
class Quantisation:
    bits: int
    group_size: int

    @classmethod
    def of(cls, bits: int | None, group_size: int | None) -> Self | None:
        """From the flags."""
        return cls(bits, sys.maxsize if group_size == -1 else group_size or _GROUP_SIZE) if bits else None

    def bytes_per_weight(self) -> float:
        return self.bits / 8 + 4 / self.group_size


@dataclass(frozen=True)
class Codes:
    """W[o, i] = (codes[o, i] - zeros[o, g]) * scales[o, g], where g = groups[i]."""

    codes: Tensor  # [outputs, inputs], uint8
    zeros: Tensor  # [outputs, groups], whole numbers
    scales: Tensor  # [outputs, groups]
    groups: Tensor  # [inputs]
    bits: int

    @classmethod
    def of(cls, matrix: Tensor, quantisation: Quantisation) -> Self:
        """Rounded to the nearest of evenly spaced levels, which span each group and include 0."""
        inputs, top = matrix.shape[1], 2**quantisation.bits - 1
        size = min(quantisation.group_size, inputs)
        grouped = pad(matrix.float(), (0, -inputs % size)).unflatten(1, (-1, size))
        low, high = grouped.amin(2).clamp_max(0), grouped.amax(2).clamp_min(0)
        scales = ((high - low) / top).clamp_min(2**-24).half()
        zeros = (-low / scales).round().clamp(0, top)
        codes = (grouped / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, top)
        codes = codes.flatten(1)[:, :inputs].to(torch.uint8)
        return cls(codes, zeros.half(), scales, torch.arange(inputs) // size, quantisation.bits)

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, codes=change(self.codes), zeros=change(self.zeros), scales=change(self.scales))

    def take(self, layout: Weight, group: Group) -> Self:
        """Sliced after rounding, so that every number of ranks has the same weights, wherever it cuts the groups."""
        if layout.split is None or layout.split.dim == 0:
            return self.with_rows(lambda rows: layout.take(rows, group))
        used, groups = layout.take(self.groups[None], group)[0].unique(return_inverse=True)
        codes = layout.take(self.codes, group)
        return replace(self, codes=codes, zeros=self.zeros[:, used], scales=self.scales[:, used], groups=groups)

    def matrix(self) -> Tensor:
        return (self.codes - self.zeros.float()[:, self.groups]) * self.scales[:, self.groups]


@dataclass(frozen=True)
class _Part:
    packed: Tensor  # in 4 bits, the second half of each row is in the high bits of the first
    zeros: Tensor
    scales: Tensor
    groups: Tensor | None  # None if they are of one size and in order
    has_halves: bool

    @classmethod
    def of(cls, source: Codes) -> Self:
        packed, (inputs, count) = source.codes, (len(source.groups), source.scales.shape[1])
        if source.bits <= 4:
            low, high = pad(packed, (0, inputs % 2)).chunk(2, 1)
            packed = low | high << 4
        is_even = inputs % count == 0 and torch.equal(source.groups, torch.arange(inputs) // (inputs // count))
        own = (part.clone(memory_format=torch.contiguous_format) for part in (packed, source.zeros, source.scales))
        return cls(next(own), next(own), next(own), None if is_even else source.groups.clone(), source.bits <= 4)

    def unpack_into(self, matrix: Tensor) -> None:
        half = self.packed.shape[1]
        if not self.has_halves:
            matrix.copy_(self.packed)
        else:
            matrix[:, :half], matrix[:, half:] = self.packed & 15, self.packed[:, : matrix.shape[1] - half] >> 4
        zeros, scales = self.zeros.to(matrix.dtype), self.scales
        scales = scales.float() if matrix.dtype == torch.float32 else scales  # mixed types are slow on a CPU
        if self.groups is None:
            matrix.unflatten(1, (scales.shape[1], -1)).sub_(zeros[..., None]).mul_(scales[..., None])
        else:
            matrix.sub_(zeros.index_select(1, self.groups)).mul_(scales.index_select(1, self.groups))

    def tensors(self) -> dict[str, Any]:
        return {name: tensor for name, tensor in vars(self).items() if isinstance(tensor, Tensor)}


@dataclass(frozen=True)
class PackedWeight:
    """Matrices with the same inputs, one above another."""

    parts: Sequence[_Part]
    inputs: int
    dtype: torch.dtype

    @classmethod
    def stack(cls, matrices: Sequence[Codes], dtype: torch.dtype) -> Self:
        return cls([_Part.of(matrix) for matrix in matrices], len(matrices[0].groups), dtype)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for part in self.parts for tensor in part.tensors().values())

    def to(self, device: torch.device) -> Self:
        moved = [replace(p, **{name: tensor.to(device) for name, tensor in p.tensors().items()}) for p in self.parts]
        return replace(self, parts=moved)

    def unpack(self) -> Tensor:
        rows = [len(part.packed) for part in self.parts]
        matrix = self.parts[0].packed.new_empty(sum(rows), self.inputs, dtype=self.dtype)
        for part, place in zip(self.parts, matrix.split(rows), strict=True):
            part.unpack_into(place)
        return matrix
