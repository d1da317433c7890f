"""Bases that are derived from another, each tensor at the moment when it is read."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rota.model.adapter import LoraWeights
from rota.model.layout import EMBEDDING, OUTPUT
from rota.weights.base import BaseWeights
from rota.weights.files import StoredTensor


def merged(base: BaseWeights, loras: Mapping[str, LoraWeights], dtype: torch.dtype) -> BaseWeights:
    """Summed in fp32, and then rounded to `dtype`. An output that is adapted is no longer the embedding."""

    def read(name: str, stored: StoredTensor) -> Tensor:
        lora = loras.get(name.removesuffix(".weight"))
        if lora is None:
            return stored.read().to(dtype)
        return torch.addmm(stored.read().float(), lora.b, lora.a, alpha=lora.alpha / lora.rank).to(dtype)

    base = untied(base) if OUTPUT in loras else base
    tensors = {name: StoredTensor(stored.shape, partial(read, name, stored)) for name, stored in base.tensors.items()}
    return replace(base, tensors=tensors)


def untied(base: BaseWeights) -> BaseWeights:
    if not base.spec.tied_output:
        return base
    tensors = {**base.tensors, f"{OUTPUT}.weight": base.tensors[f"{EMBEDDING}.weight"]}
    return replace(base, spec=replace(base.spec, tied_output=False), tensors=tensors)


def with_body(base: BaseWeights, body: Mapping[str, Tensor]) -> BaseWeights:
    return replace(base, tensors={name: StoredTensor(tuple(t.shape), t.detach) for name, t in body.items()})
