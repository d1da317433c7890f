"""GPTQ's packed matrices: the original layout, and today's with `g_idx`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rota.errors import RotaError
from rota.model.layout import Matrix, matrices
from rota.model.quantised import Codes
from rota.model.spec import ModelSpec
from rota.weights.base import check_shape
from rota.weights.families import Family
from rota.weights.files import StoredTensor
from rota.weights.settings import Settings

_CURE = "Check that the file is GPTQ's, and of this model."


def take_packed(
    stored: dict[str, StoredTensor], spec: ModelSpec, family: Family, config: Settings, group_size: int | None
) -> dict[str, StoredTensor]:
    """Remove every packed matrix from a file's tensors, and return them by the layout's names."""
    described = Settings(config.values.get("quantization_config") or {}, config.where)
    described.require("quant_method", "gptq")
    zero_offset = int(described.require("checkpoint_format", "gptq", "gptq_v2") == "gptq")
    group_size, packed = described.values.get("group_size", group_size), {}
    for name, matrix in matrices(spec).items():
        module = family.names.module(name)
        if f"{module}.qweight" not in stored:
            continue
        keys = {kind: f"{module}.{kind}" for kind in ("qweight", "qzeros", "scales", "g_idx")}
        parts = {kind: stored.pop(key) for kind, key in keys.items() if key in stored}
        bits = _checked_bits(module, parts, matrix)
        if not matrix.has_bias and (bias := stored.pop(f"{module}.bias", None)) and bias.read().any():
            raise RotaError(f"{module}.bias is not zero, but {config.where} gives it no bias. {_CURE}")
        groups = _groups(module, parts, matrix.inputs, group_size)
        source = _Packed(parts, bits, groups, zero_offset, partial(family.rows_to_layout, name, spec=spec))
        packed[f"{name}.weight"] = StoredTensor((matrix.outputs, matrix.inputs), source.matrix, source.codes)
    return packed


@dataclass(frozen=True)
class _Packed:
    parts: Mapping[str, StoredTensor]
    bits: int
    groups: Tensor
    zero_offset: int  # the first format stores each zero point less one
    to_layout: Callable[[Tensor], Tensor]

    def codes(self) -> Codes:
        codes = _unpack(self.parts["qweight"].read(), self.bits).T
        zeros = _unpack(self.parts["qzeros"].read().T, self.bits).half() + self.zero_offset
        return Codes(codes, zeros, self.parts["scales"].read().T, self.groups, self.bits).with_rows(self.to_layout)

    def matrix(self) -> Tensor:
        return self.codes().matrix()


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Along dim 0, lowest bits first. Every `bits` words hold 32 numbers, and three bits run on across words."""
    words = words.unflatten(0, (-1, bits // math.gcd(bits, 32)))
    numbers = []
    for start in range(0, 32 * words.shape[1], bits):
        word, shift = divmod(start, 32)
        here = min(bits, 32 - shift)
        number = words[:, word] >> shift & 2**here - 1
        if here < bits:
            number |= (words[:, word + 1] & 2 ** (bits - here) - 1) << here
        numbers.append(number.to(torch.uint8))
    return torch.stack(numbers, 1).flatten(0, 1)


def _checked_bits(module: str, parts: Mapping[str, StoredTensor], matrix: Matrix) -> int:
    if missing := [kind for kind in ("qzeros", "scales") if kind not in parts]:
        raise RotaError(f"The checkpoint lacks {module}.{missing[0]}. {_CURE}")
    bits, groups = parts["qweight"].shape[0] * 32 / matrix.inputs, parts["scales"].shape[0]
    if bits not in (2, 3, 4, 8):
        raise RotaError(f"{module}.qweight holds {bits:g} bits for each weight, and not 2, 3, 4 or 8. {_CURE}")
    shapes = {
        "qweight": (matrix.inputs * bits / 32, matrix.outputs),
        "qzeros": (groups, matrix.outputs * bits / 32),
        "scales": (groups, matrix.outputs),
        "g_idx": (matrix.inputs,),
    }
    for kind, part in parts.items():
        check_shape(f"{module}.{kind}", part.shape, shapes[kind], _CURE)
    return int(bits)


def _groups(module: str, parts: Mapping[str, StoredTensor], inputs: int, group_size: int | None) -> Tensor:
    """The group of each input. Where only the count of groups is known, it must leave no doubt of their size."""
    count = parts["scales"].shape[0]
    if "g_idx" in parts:
        groups = parts["g_idx"].read().to(torch.long, copy=True)
        if groups.min() < 0 or groups.max() >= count:
            raise RotaError(f"{module}.g_idx names groups that its {count} scales do not have. {_CURE}")
        return groups
    guesses = [*(2**power for power in range(16)), inputs // count]
    candidates = [inputs] if count == 1 else [group_size] if group_size else guesses
    size = next((size for size in candidates if size > 0 and math.ceil(inputs / size) == count), None)
    if size is None:
        raise RotaError(f"{module} has {count} groups for {inputs} inputs. Give group_size in quantize_config.json.")
    return torch.arange(inputs) // size
