"""Choosing how much work goes through the device at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rota.config.groups.hardware import SessionConfig
from rota.engine.context import Budgets, Context
from rota.engine.lora_targets import lora_targets
from rota.errors import DeviceMemoryError
from rota.model.layout import body_size
from rota.model.memory import Footprint, footprint, workspace
from rota.model.quantised import Quantisation
from rota.parallel.device import DTYPES
from rota.weights.checkpoint import Checkpoint

# A CPU's matrix products reach full speed at this many tokens, so more would only cost memory.
_CPU_MICRO_TOKENS = 864
_CPU_CACHE_TOKENS = 12288
_MAX_MICRO_TOKENS = 16384
_MIN_MICRO_TOKENS = 1024  # fewer would not keep a GPU busy
_USABLE_SHARE = 0.85  # of the memory beside the weights; the rest is for fragmentation and libraries
_RESIDENT_SHARE = 0.6  # all models stay on a GPU if together they take no more of its free memory than this


@dataclass(frozen=True)
class PlannedModel:
    """A model that a session will run, before its weights are loaded."""

    checkpoint: Checkpoint
    lora_rank: int | None = None  # of a fresh adapter; 0 if all weights are trained, and None if the model is frozen
    lora_targets: str | None = None  # the value of --lora_targets

    def footprint(self, dtype: str, tensor_size: int, quantisation: Quantisation | None) -> Footprint:
        base = self.checkpoint.base
        loaded_ranks = [lora.rank for lora in self.checkpoint.adapter.loras.values()]
        needs = footprint(
            base.spec,
            max(loaded_ranks, default=self.lora_rank or 0),
            DTYPES[dtype].itemsize,
            tensor_size,
            packed_item_size=base.packed_item_size or (quantisation.bytes_per_weight() if quantisation else None),
            adapted=self.checkpoint.adapter.loras.keys() or lora_targets(self.lora_targets, base),
            trains_all=self.lora_rank == 0 and not loaded_ranks,
        )
        return needs.without_training() if self.lora_rank is None else needs


def largest_first(samplers: Iterable[Checkpoint]) -> list[PlannedModel]:
    """Return frozen models that all sample, with the largest first, since a workload sizes its KV cache for that."""
    return sorted(map(PlannedModel, samplers), key=lambda model: -body_size(model.checkpoint.base.spec))


@dataclass(frozen=True)
class Workload:
    """All that the budgets depend on, apart from the device."""

    config: SessionConfig
    models: Sequence[PlannedModel]  # the first is the one that samples
    dtype: str
    longest_sequence: int
    share_of_gpu: float = 1.0

    def footprints(self, tensor_size: int) -> list[Footprint]:
        """Return the memory that each model needs on one rank while it has its turn."""
        quantisation = Quantisation.of(self.config.quant_bits, self.config.quant_group_size)
        return [model.footprint(self.dtype, tensor_size, quantisation) for model in self.models]

    def resident_size(self, tensor_size: int, free_on_gpu: int | None) -> int | None:
        """Return the bytes that all models take if they stay on the GPU together, or None if they must take turns."""
        if free_on_gpu is None or len(self.models) < 2:
            return None
        footprints = self.footprints(tensor_size)
        bases: dict[object, int] = {}
        for model, needs in zip(self.models, footprints, strict=True):
            identity = model.checkpoint.base.identity
            bases[identity] = max(bases.get(identity, 0), needs.weights)
        size = sum(bases.values()) + sum(needs.training_state for needs in footprints)
        return size if size + workspace("cuda") <= _RESIDENT_SHARE * free_on_gpu else None

    def budgets(self, tensor_size: int, free_on_gpu: int | None) -> Budgets:
        """Return the budgets for a GPU with this many free bytes, or for a CPU if that is None."""
        config = self.config
        if free_on_gpu is not None and self.models:
            models = self.footprints(tensor_size)
            if resident := self.resident_size(tensor_size, free_on_gpu):
                models = [replace(model, weights=resident, training_state=0) for model in models]
            return fit_budgets(config, models, free_on_gpu, self.longest_sequence)
        return Budgets(
            config.max_micro_tokens or _CPU_MICRO_TOKENS,
            config.max_cache_tokens or _CPU_CACHE_TOKENS,
            recompute=config.recompute == "on",
        )


def restore_budgets(context: Context, saved: Mapping[str, Any], config: SessionConfig) -> None:
    """Take the budgets of the run that is resumed, since others would change its rounding. Flags still win."""
    budgets = context.budgets
    fitted = replace(budgets)
    budgets.max_micro_tokens = config.max_micro_tokens or saved["max_micro_tokens"]
    budgets.max_cache_tokens = config.max_cache_tokens or saved["max_cache_tokens"]
    budgets.recompute = (saved["recompute"] if config.recompute == "auto" else config.recompute) == "on"
    # Budgets that were chosen for one base at a time leave no room for the others.
    if budgets.max_cache_tokens * _USABLE_SHARE > fitted.max_cache_tokens:
        context.make_room()


def fit_budgets(config: SessionConfig, models: Sequence[Footprint], free: int, longest: int) -> Budgets:
    """Return the largest budgets that fit `free` bytes. The first model is the one that samples. Flags are kept."""
    fixed = [model.weights + model.training_state + workspace("cuda") for model in models]
    if max(fixed) >= free:
        raise DeviceMemoryError(
            f"A model and its optimizer need {max(fixed) / 2**30:.1f} GB, but the GPU has {free / 2**30:.1f} GB free. "
            "Split the model over more GPUs with --tensor_parallel_size, or use a smaller one."
        )
    spare = [_USABLE_SHARE * (free - size) for size in fixed]
    tokens_that_fit = min(size // model.kept_per_token for size, model in zip(spare, models, strict=True))
    is_short = tokens_that_fit < max(longest, config.max_micro_tokens or _MIN_MICRO_TOKENS)
    recompute = is_short if config.recompute == "auto" else config.recompute == "on"
    if recompute:
        tokens_that_fit = min(size // m.kept_per_token_recomputing for size, m in zip(spare, models, strict=True))
    micro_tokens = config.max_micro_tokens or int(min(tokens_that_fit, _MAX_MICRO_TOKENS))
    cache_bytes = max(spare[0] - micro_tokens * models[0].prefill_per_token, 0)
    cache_per_token = models[0].cache_per_token + models[0].state_per_row / longest
    cache_tokens = config.max_cache_tokens or int(cache_bytes // max(cache_per_token, 1))
    return Budgets(max(micro_tokens, 1), max(cache_tokens, 1), recompute)
