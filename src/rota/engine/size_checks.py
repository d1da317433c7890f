"""Refuse sizes that cannot fit into memory under any budgets, before they are allocated.

Only sizes far beyond the usual ones are checked, because Ray's workers may have more memory than this machine.
"""

from collections.abc import Iterable

import torch

from rota.errors import RotaError
from rota.model.memory import footprint
from rota.model.spec import ModelSpec
from rota.parallel.device import DTYPES, free_memory
from rota.weights.checkpoint import Checkpoint

_HOST = torch.device("cpu")
_USUAL_LORA_RANK = 1024
_CURE_FOR_A_ROUND = "Lower --rollout_size, --samples_per_prompt or --inner_epochs."
_USUAL_SAMPLES = 100_000  # in a round, counted once for each pass over them
_BYTES_PER_SAMPLE = 2048  # at least, for its tokens, tensors and Python objects
_BYTES_PER_PASS = 64  # at least, for a sample's place in the minibatches of one pass


def check_lora_rank(rank: int, models: Iterable[Checkpoint]) -> None:
    """Refuse a rank at which the fresh adapters of these models, with their optimizers, exceed the host's memory."""
    if rank > _USUAL_LORA_RANK:
        specs = [model.base.spec for model in models if not model.adapter.loras]
        size = sum(footprint(spec, rank, item_size=2).training_state for spec in specs)
        _require(size, _HOST, f"Training with --lora_rank {rank}", "Lower it, or give 0 to train all weights.")


def check_cache(longest: int, spec: ModelSpec, dtype: str, device: torch.device, tensor_size: int) -> None:
    """Refuse a length beyond the model's context at which the KV cache of one sequence exceeds the device's memory."""
    if longest > spec.context:
        size = longest * footprint(spec, 0, DTYPES[dtype].itemsize, tensor_size).cache_per_token
        what = f"The KV cache of one sequence of {longest:,} tokens"
        _require(size, device, what, "Lower --max_seq_len, or limit the responses with --max_new_tokens.")


def check_round(samples: int, passes: int, cure: str = _CURE_FOR_A_ROUND) -> None:
    """Refuse a round whose samples and minibatches exceed the host's memory."""
    if samples * passes > _USUAL_SAMPLES:
        size = samples * (_BYTES_PER_SAMPLE + passes * _BYTES_PER_PASS)
        what = f"A round of {samples:,} samples and {passes:,} pass(es) over them"
        _require(size, _HOST, what, cure)


def _require(size: int, device: torch.device, what: str, cure: str) -> None:
    free = free_memory(device)
    if free is not None and size > free:
        name = "the GPU" if device.type == "cuda" else "the host"
        raise RotaError(f"{what} needs {size / 2**30:,.1f} GB, but {name} has {free / 2**30:,.1f} GB free. {cure}")
