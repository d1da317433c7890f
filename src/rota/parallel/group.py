"""A group of ranks and its tensor collectives. A group of one does nothing, at no cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
import torch.distributed as dist
from fairscale.nn.model_parallel import mappings
from torch import Tensor

_MESSAGE_SIZE = 2**26  # numbers; joining a whole model's gradients would hold them twice


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: "dist.ProcessGroup | None" = None

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def max_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.handle)
        return tensor

    def sum_each_(self, tensors: Sequence[Tensor]) -> None:
        """`sum_` for many tensors, in few messages."""
        if self.size == 1:
            return
        ends = accumulate(tensor.numel() for tensor in tensors)
        for _, bucket in groupby(tensors, key=lambda _: next(ends) // _MESSAGE_SIZE):
            members = list(bucket)
            total = self.sum_(torch.cat([tensor.flatten() for tensor in members]))
            for tensor, part in zip(members, total.split([t.numel() for t in members]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def concatenate(self, part: Tensor, dim: int, lengths: Sequence[int]) -> Tensor:
        """Every rank's part, joined along `dim`. The parts' lengths may differ."""
        if self.size == 1:
            return part
        shape = list(part.shape)
        shape[dim] = max(lengths)
        # NCCL carries only what is on the GPU, and a role that is off the stage is on the host.
        padded = part.new_zeros(shape, device="cuda" if dist.get_backend(self.handle) == "nccl" else part.device)
        padded.narrow(dim, 0, part.shape[dim]).copy_(part)
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, group=self.handle)
        return torch.cat([p.narrow(dim, 0, length) for p, length in zip(parts, lengths, strict=True)], dim)


class TensorGroup(Group):
    """The ranks that split one model between them."""

    def enter(self, replicated: Tensor) -> Tensor:
        """Before each rank computes its own part of an output: the backward pass sums the gradients.

        fairscale sums them in place, so the result must go straight into a matrix product.
        """
        return mappings.copy_to_model_parallel_region(replicated) if self.size > 1 else replicated

    def leave(self, partial: Tensor) -> Tensor:
        """After each rank has computed its own term of a sum: the forward pass adds them up."""
        return mappings.reduce_from_model_parallel_region(partial) if self.size > 1 else partial
