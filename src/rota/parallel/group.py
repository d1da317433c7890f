"""Process groups and their collective operations on tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.distributed as dist
from fairscale.nn.model_parallel import mappings
from torch import Tensor

# The approximate number of elements in one all-reduce. Concatenating all of a model's gradients would hold them twice.
_BUCKET_SIZE = 2**26


@dataclass(frozen=True)
class Group:
    """A process group, and this rank's place in it.

    Every rank of the group must call each collective. In a group of one, the default, they do nothing and cost nothing.
    """

    rank: int = 0
    size: int = 1
    handle: "dist.ProcessGroup | None" = None

    def sum_(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over the ranks in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def max_(self, tensor: Tensor) -> Tensor:
        """Take the elementwise maximum over the ranks in place, and return the tensor."""
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.handle)
        return tensor

    def broadcast(self, item: Any) -> Any:
        """Return the first rank's Python object on every rank."""
        box = [item]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.handle, group_src=0)
        return box[0]

    def sum_each_(self, tensors: Sequence[Tensor]) -> None:
        """Sum each tensor over the ranks in place, with one all-reduce for each bucket of tensors."""
        if self.size == 1:
            return
        for bucket in _buckets(tensors):
            total = self.sum_(torch.cat([tensor.flatten() for tensor in bucket]))
            sizes = [tensor.numel() for tensor in bucket]
            for tensor, part in zip(bucket, total.split(sizes), strict=True):
                tensor.copy_(part.view_as(tensor))

    def concatenate(self, part: Tensor, dim: int, lengths: Sequence[int]) -> Tensor:
        """Gather every rank's `part`, and concatenate them along `dim`. Their `lengths` along it may differ."""
        if self.size == 1:
            return part
        shape = list(part.shape)
        shape[dim] = max(lengths)
        # NCCL sends only GPU tensors, and the weights of an offloaded model are on the host.
        device = "cuda" if dist.get_backend(self.handle) == "nccl" else part.device
        padded = part.new_zeros(shape, device=device)
        padded.narrow(dim, 0, part.shape[dim]).copy_(part)
        gathered = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(gathered, padded, group=self.handle)
        unpadded = [tensor.narrow(dim, 0, length) for tensor, length in zip(gathered, lengths, strict=True)]
        return torch.cat(unpadded, dim)


class TensorGroup(Group):
    """A tensor-parallel group: the ranks that split one model between them."""

    def enter(self, replicated: Tensor) -> Tensor:
        """Mark the input of a column-parallel layer, in which each rank computes some of the outputs.

        The forward pass is the identity, and the backward pass sums the ranks' gradients. fairscale sums them in place,
        so the result must go straight into a matmul.
        """
        return mappings.copy_to_model_parallel_region(replicated) if self.size > 1 else replicated

    def leave(self, partial: Tensor) -> Tensor:
        """Sum the ranks' partial outputs, as after a row-parallel layer. The backward pass is the identity."""
        return mappings.reduce_from_model_parallel_region(partial) if self.size > 1 else partial


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield runs of consecutive tensors. A run ends when the running count of elements passes a bucket's boundary."""
    ends = accumulate(tensor.numel() for tensor in tensors)
    bucket_indices = [end // _BUCKET_SIZE for end in ends]
    for _, pairs in groupby(zip(bucket_indices, tensors, strict=True), key=lambda pair: pair[0]):
        yield [tensor for _, tensor in pairs]
