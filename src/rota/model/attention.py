"""Causal attention within each sequence of a packed batch."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rota.model.packing import PackedBatch


class Attention(Protocol):
    """Decides which tokens see which. It is all that differs between training, prefill and decoding."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[T, Q, d], [T, K, d], [T, K, d] -> [T, Q * d]."""


class PackedAttention:
    def __init__(self, batch: PackedBatch) -> None:
        self._own_lengths, self._lengths = batch.own_lengths, batch.lengths
        self._places = None if self._own_lengths == self._lengths else batch.tails(self._lengths)
        self._masks = [
            _after_prefix(own, length, batch.tokens.device) if own < length else None
            for own, length in zip(self._own_lengths, self._lengths, strict=True)
        ]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.attend(query, self.unshare(key), self.unshare(value))

    def unshare(self, packed: Tensor) -> Tensor:
        """[T, ...] -> every sequence in full, one after another."""
        return packed if self._places is None else packed.index_select(0, self._places)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`keys` and `values` are unshared."""
        parts = query.split(self._own_lengths), keys.split(self._lengths), values.split(self._lengths)
        return torch.cat([_attend_one(*sequence) for sequence in zip(*parts, self._masks, strict=True)])


def _after_prefix(own: int, length: int, device: torch.device) -> Tensor:
    return torch.ones(own, length, dtype=torch.bool, device=device).tril(length - own)


def _attend_one(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    # With KV heads as the batch, a group's query heads read one key through a view, in every kernel.
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    key, value = (part.transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for part in (key, value))
    mixed = scaled_dot_product_attention(query, key, value, attn_mask=mask, is_causal=mask is None)
    return mixed.permute(2, 0, 1, 3).flatten(1)
