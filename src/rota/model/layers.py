"""The embedding and the blocks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rota.model.attention import Attention
from rota.model.elementwise import Gate, RmsNorm, rms_norm
from rota.model.frozen import FrozenModule
from rota.model.layout import EMBEDDING, matrices
from rota.model.positions import Rotation
from rota.model.projection import Projection
from rota.model.spec import ModelSpec
from rota.parallel.group import TensorGroup


class Embedding(FrozenModule):
    """Each rank holds the rows of `vocabulary`, and contributes zeros for other tokens."""

    def __init__(self, vocabulary: range, group: TensorGroup) -> None:
        super().__init__({"weight": [f"{EMBEDDING}.weight"]})
        self._vocabulary, self._group = vocabulary, group

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens - self._vocabulary.start
        held = rows.clamp(0, len(self._vocabulary) - 1)
        return self._group.leave(functional.embedding(held, self.weight) * (held == rows)[:, None])


class Norm(FrozenModule):
    def __init__(self, name: str, eps: float) -> None:
        super().__init__({"weight": [f"{name}.weight"]})
        self._eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.requires_grad and torch.is_grad_enabled():
            return RmsNorm.apply(hidden, self.weight, self._eps)
        return rms_norm(hidden, self.weight, self._eps)[0]


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int, group: TensorGroup) -> None:
        super().__init__()

        def projection(*parts: str) -> Projection:
            names = [f"layers.{layer}.{part}" for part in parts]
            return Projection({name: matrices(spec)[name] for name in names}, group)

        self.attention_norm = Norm(f"layers.{layer}.attention_norm", spec.norm_eps)
        self.query_key_value = projection("query", "key", "value")
        self.attention_out = projection("attention_out")
        self.mlp_norm = Norm(f"layers.{layer}.mlp_norm", spec.norm_eps)
        self.gate_up = projection("gate", "up")
        self.down = projection("down")
        self._layer, self._head_width = layer, spec.head_width
        self.heads, self.kv_heads, _ = (width // spec.head_width for width in self.query_key_value.widths)

    def forward(self, hidden: Tensor, rotation: Rotation, attention: Attention, wanted: Tensor | None) -> Tensor:
        """[T, D] -> [T, D], or only the `wanted` rows: the others are then needed for their keys and values alone."""
        heads = self.query_key_value(hidden, self.attention_norm).unflatten(1, (-1, self._head_width))
        query_key, value = heads.split([self.heads + self.kv_heads, self.kv_heads], 1)
        query, key = rotation.apply(query_key).split([self.heads, self.kv_heads], 1)
        mixed = attention(self._layer, query, key, value)
        if wanted is not None:
            hidden, mixed = hidden.index_select(0, wanted), mixed.index_select(0, wanted)
        hidden = hidden + self.attention_out(mixed)
        return hidden + self.down(self.gate_up(hidden, self.mlp_norm), Gate.apply)
