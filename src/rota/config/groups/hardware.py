"""The flags that say where and how models run."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from rota.config.flags import Flags, Section
from rota.config.values import (
    Count,
    Device,
    Dtype,
    GroupSize,
    Lowercase,
    ModelImpl,
    QuantBits,
    Seed,
)

_ROWS_PER_GPU_REPLICA = 256


class DeviceFlags(Flags):
    """The devices, and the number type of the weights on them."""

    device: Device = Section.HARDWARE.flag(
        "auto", "The device to use: auto, cpu, cuda or cuda:N. auto takes a GPU if there is one.", "free"
    )
    dtype: Dtype = Section.HARDWARE.flag(
        "auto",
        "The number type of the frozen weights: auto, fp32, bf16 or fp16. auto means fp32 on a CPU and bf16 on a "
        "GPU, or fp16 if the GPU lacks bf16.",
        "changeable",
    )
    model_impl: Annotated[ModelImpl, Lowercase] = Section.HARDWARE.flag(
        "auto",
        "The code that runs the models. native is Rota's own decoder, and transformers uses the modules of that "
        "library. auto takes Rota's decoder for each model that it supports.",
    )
    quant_bits: QuantBits | None = Section.HARDWARE.flag(
        None, "Quantise the frozen weights to 8 or 4 bits. Default: they are kept in --dtype."
    )
    quant_group_size: GroupSize | None = Section.HARDWARE.flag(
        None,
        "The number of quantised weights that share one scale. With -1, a whole row shares one. Default: 32, or the "
        "group size of a GPTQ file.",
    )
    tensor_parallel_size: Count | None = Section.HARDWARE.flag(
        None,
        "Under torchrun, the number of processes that split one model between them. Each such group is one "
        "data-parallel replica. Default: on GPUs, the smallest number at which every model fits. On CPUs, the "
        "largest number that divides both the processes and every model's attention heads.",
        "free",
    )
    max_micro_tokens: Count | None = Section.HARDWARE.flag(
        None,
        "The most tokens in one pass through a model. It affects memory and speed, but not the results. Default: it "
        "is chosen for the device.",
        "free",
    )
    fast_kernels: bool = Section.HARDWARE.flag(
        True,
        "Use those fast kernels that pass a self-check on this machine. With false, only plain PyTorch operators run.",
        "free",
    )

    def _quantises(self) -> bool:
        return bool(self.quant_bits)

    @model_validator(mode="after")
    def _check_quantisation(self) -> Self:
        if self.quant_group_size and not self._quantises():
            raise ValueError("--quant_group_size does nothing without --quant_bits. Give both or neither.")
        return self


class GenerationFlags(Flags):
    """The hardware flags of a command that samples."""

    max_buffer_size: Count = Section.HARDWARE.flag(
        96,
        "The most sequences that are sampled or scored at once, over all processes. On GPUs, the default is instead "
        f"{_ROWS_PER_GPU_REPLICA} for each data-parallel replica.",
        "free",
    )
    max_cache_tokens: Count | None = Section.HARDWARE.flag(
        None,
        "The size of each process's KV cache, in tokens. It limits how many sequences are sampled at once. Default: "
        "it is chosen for the device.",
        "free",
    )
    cuda_graphs: bool = Section.HARDWARE.flag(
        True,
        "Run decoding steps as CUDA graphs, if those pass the self-check. It has no effect with tensor parallelism.",
        "free",
    )

    def with_buffer_size(self, size: int) -> Self:
        return self.model_copy(update={"max_buffer_size": size})

    def for_replicas(self, device_type: str, replicas: int) -> Self:
        """Return the flags with the default of --max_buffer_size settled. On GPUs it grows with the replicas."""
        if device_type == "cuda" and not self.was_given("max_buffer_size"):
            return self.with_buffer_size(_ROWS_PER_GPU_REPLICA * replicas)
        return self


class TrainingFlags(Flags):
    """The hardware flags of a command that trains, and its seed."""

    recompute: Annotated[Literal["auto", "on", "off"], Lowercase] = Section.HARDWARE.flag(
        "auto",
        "Gradient checkpointing. With on, activations are computed again in the backward pass, which saves much "
        "memory. auto turns it on if a GPU is short of memory, and off never does.",
        "free",
    )
    seed: Seed = Section.RUN.flag(
        0, "The random seed. It fixes the samples, the order of the data and the first values of new adapters."
    )


class SessionConfig(TrainingFlags, GenerationFlags, DeviceFlags):
    """All the settings of a `Session`."""

    overlap_uploads: bool = Section.HARDWARE.flag(
        True,
        "When models take turns on a GPU, copy a model's later layers to the GPU while its first layers already "
        "run. This keeps the host's copy of each model in pinned memory.",
        "free",
    )


def session_config(command: Flags) -> SessionConfig:
    """Return a command's settings for its session, with defaults for the flags that the command does not have."""
    values = {name: value for name, value in command if name in SessionConfig.model_fields}
    return SessionConfig.model_construct(command.model_fields_set & values.keys(), **values)
