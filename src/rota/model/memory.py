"""How many bytes one rank needs for a model, calculated from its shape."""

import math
from dataclasses import dataclass, replace
from typing import Self

from rota.model.layout import OUTPUT, base_weights, matrices
from rota.model.logprobs import LOGITS_PER_CHUNK
from rota.model.spec import ModelSpec
from rota.parallel.group import Group


def workspace(device_type: str) -> int:
    """Chunks of logits, their exponentials and their gradient, in fp32."""
    return 4 * 4 * LOGITS_PER_CHUNK[device_type]


@dataclass(frozen=True)
class Footprint:
    weights: int
    training_state: int  # fp32 factors, their gradients and Adam's two moments, and the copy that products use
    cache_per_token: int
    prefill_per_token: int
    kept_per_token: int  # for the backward pass
    kept_per_token_recomputing: int

    def without_training(self) -> Self:
        """For a model that only scores. It still holds its factors, which are half of the state at most."""
        passing = self.prefill_per_token
        return replace(
            self, training_state=self.training_state // 2, kept_per_token=passing, kept_per_token_recomputing=passing
        )


def footprint(spec: ModelSpec, lora_rank: int, item_size: int, tensor_size: int = 1) -> Footprint:
    """For the last rank of a tensor-parallel group, whose share is the largest."""
    group = Group(tensor_size - 1, tensor_size)
    blocks = [matrix for name, matrix in matrices(spec).items() if name != OUTPUT]
    factors = [factor for matrix in blocks for factor in (matrix.lora_a(lora_rank), matrix.lora_b(lora_rank))]
    queries, keys, mlp = (
        matrices(spec)[f"layers.0.{name}"].weight.local_shape(group)[0] for name in ("query", "key", "up")
    )
    # A block keeps both norms' inputs; the rotated queries and keys; each sequence's keys and values; the attention's
    # result, as the kernel gives it and as it is joined; the gate's input; and LoRA's narrow products.
    block = 2 * spec.width + (queries + keys) + 2 * keys + 2 * queries + 2 * mlp + 7 * lora_rank
    in_flight = 2 * block  # the gradients of the block that the backward pass is in
    return Footprint(
        weights=item_size * sum(math.prod(weight.local_shape(group)) for weight in base_weights(spec).values()),
        training_state=(4 * 4 + item_size) * sum(math.prod(factor.local_shape(group)) for factor in factors),
        cache_per_token=item_size * spec.layers * 2 * keys,
        prefill_per_token=item_size * 2 * block,
        kept_per_token=item_size * (spec.layers * block + in_flight),
        kept_per_token_recomputing=item_size * (spec.layers * spec.width + block + in_flight),
    )
