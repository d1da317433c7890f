"""Tensors of which FSDP may have left this rank only a part. Any other tensor passes through unchanged."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # importing DTensor would cost every run a second


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def unsharded(tensor: Any) -> Tensor:
    """All ranks must call this. An offloaded part travels by way of the device."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor


def sharded_like(whole: Tensor, like: Any) -> Tensor:
    """Every rank has the `whole`, so nothing is sent."""
    if not is_sharded(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to(like.device)
