"""The KV cache, and the two kinds of attention that use it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rota.model.attention import PackedAttention
from rota.model.packing import PackedBatch


class KVCache:
    """A slot for each running sequence, allocated once."""

    def __init__(self, layers: int, slots: int, kv_heads: int, length: int, head_width: int, like: Tensor) -> None:
        # Zeros, since a masked NaN would still poison its row.
        self.keys = like.new_zeros(layers, slots, kv_heads, length, head_width)
        self.values = torch.zeros_like(self.keys)

    def write(self, layer: int, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> None:
        """[T], [T], [T, K, d], [T, K, d]."""
        self.keys[layer][slots, :, positions] = key
        self.values[layer][slots, :, positions] = value

    def copy(self, source: int, target: int, length: int) -> None:
        for store in (self.keys, self.values):
            store[:, target, :, :length] = store[:, source, :, :length]


class PrefillAttention:
    """Attends within packed prompts, and leaves each prompt's keys and values in its slot."""

    def __init__(self, cache: KVCache, batch: PackedBatch, slots: Sequence[int]) -> None:
        self._cache, self._packed = cache, PackedAttention(batch)
        self._positions = self._packed.unshare(batch.positions)
        self._slots = torch.tensor(slots).repeat_interleave(torch.tensor(batch.lengths)).to(batch.tokens.device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._packed.unshare(key), self._packed.unshare(value)
        self._cache.write(layer, self._slots, self._positions, keys, values)
        return self._packed.attend(query, keys, values)


class DecodeAttention:
    """One new token for each of the first N slots. `span` is at least the longest of their sequences."""

    def __init__(self, cache: KVCache, positions: Tensor, span: int) -> None:
        self._cache, self._positions, self._span = cache, positions, span
        self._slots = torch.arange(len(positions), device=positions.device)
        self._mask = torch.arange(span, device=positions.device) <= positions[:, None, None, None]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._cache.write(layer, self._slots, self._positions, key, value)
        rows, kv_heads, _ = key.shape
        keys = self._cache.keys[layer, :rows, :, : self._span]
        values = self._cache.values[layer, :rows, :, : self._span]
        # A group's query heads stand in for query positions, so its keys are read once and never copied.
        grouped = query.unflatten(1, (kv_heads, -1))
        return scaled_dot_product_attention(grouped, keys, values, attn_mask=self._mask).flatten(1)
