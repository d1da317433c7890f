"""The decoder: a frozen base that wears one adapter at a time."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rota.model.adapter import Adapter, ValueHead
from rota.model.attention import Attention
from rota.model.cache import KVCache
from rota.model.frozen import FrozenModule
from rota.model.layers import Block, Embedding, Norm
from rota.model.layout import EMBEDDING, FINAL_NORM, OUTPUT, matrices
from rota.model.positions import rotation_at
from rota.model.projection import Projection
from rota.model.spec import ModelSpec
from rota.parallel.group import TensorGroup


class Decoder(nn.Module):
    """It starts without weights. `with_output` is False for a base that only ever scores."""

    def __init__(self, spec: ModelSpec, group: TensorGroup, *, with_output: bool) -> None:
        super().__init__()
        self.spec, self.group = spec, group
        output = matrices(spec)[OUTPUT]
        self.vocabulary = output.split.span(group.rank, group.size)  # this rank's tokens
        self.embedding = Embedding(self.vocabulary, group)
        self.blocks = nn.ModuleList(Block(spec, layer, group) for layer in range(spec.layers))
        self.norm = Norm(FINAL_NORM, spec.norm_eps)
        if with_output:
            self.output = Projection({OUTPUT: output}, group, EMBEDDING if spec.tied_output else None)
        self.value_head: ValueHead | None = None

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Attention,
        wanted: Tensor | None = None,
        *,
        recompute: bool = False,
    ) -> Tensor:
        """[T], [T] -> the final hidden states [N, D] at the `wanted` places, or at all of them.

        With `recompute`, only each block's input is kept, and the backward pass runs the block again.
        """
        hidden = self.embedding(tokens)
        rotation = rotation_at(positions, self.spec.rotary, self.spec.head_width, hidden.dtype)
        for layer, block in enumerate(self.blocks, 1):
            run = partial(checkpoint, block, use_reentrant=False) if recompute and torch.is_grad_enabled() else block
            hidden = run(hidden, rotation, attention, wanted if layer == self.spec.layers else None)
        return self.norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, D] -> [N, V] in fp32, on every rank. Not for gradients: see `logprobs`."""
        return matrices(self.spec)[OUTPUT].split.join(self.output(hidden), self.group, dim=1).float()

    def values(self, hidden: Tensor) -> Tensor:
        """[N, D] -> [N] in fp32."""
        assert self.value_head is not None, "this role has no value head"
        return self.value_head(hidden)

    def new_cache(self, slots: int, length: int, *, positions_last: bool = False) -> KVCache:
        kv_heads = next(block.kv_heads for block in self.blocks if isinstance(block, Block))
        shape = self.spec.layers, slots, kv_heads, length, self.spec.head_width
        return KVCache(*shape, self.norm.weight, positions_last)

    def wear(self, adapter: Adapter | None) -> None:
        loras = {lora.name: lora for lora in adapter.loras} if adapter else {}
        for module in self._frozen():
            if isinstance(module, Projection):
                module.wear(loras)
        self.value_head = adapter.head if adapter else None

    def prepare_to_generate(self, rows: int, *, merge: bool) -> None:
        """Do once what each decode step would repeat. `wear` undoes it, but merged weights must be loaded anew."""
        assert not merge or self.norm.weight.dtype == torch.float32, "16 bits would round the training away"
        for module in self._frozen():
            if isinstance(module, Projection) and merge:
                module.merge(rows)
            elif isinstance(module, Projection):
                module.fuse_factors()

    def sources(self) -> list[tuple[str, ...]]:
        """What `load` needs: for each tensor, the layout's weights that it stacks."""
        return list(dict.fromkeys(names for module in self._frozen() for names in module.sources.values()))

    def load(self, tensors: Mapping[tuple[str, ...], Tensor]) -> None:
        for module in self._frozen():
            module.load(tensors)

    def unload(self) -> None:
        for module in self._frozen():
            module.unload()

    def _frozen(self) -> list[FrozenModule]:
        return [module for module in self.modules() if isinstance(module, FrozenModule)]
