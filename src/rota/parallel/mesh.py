"""How the ranks of a run are arranged: data-parallel replicas, each of which is a tensor-parallel group."""

import atexit
import contextlib
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from fairscale.nn.model_parallel import initialize as fairscale_groups
from torch import Tensor

from rota.errors import RotaError
from rota.parallel.device import claim
from rota.parallel.group import Group, TensorGroup

Item = TypeVar("Item")
Result = TypeVar("Result")

# Ranks wait this long for a slow replica or reward function. A dead rank is noticed at once.
HOST_TIMEOUT = timedelta(hours=24)


@dataclass(frozen=True)
class Mesh:
    """This rank's device and process groups, with collectives for Python objects. The default is a single CPU rank.

    Every rank holds all of a round's records, which are small. Each replica computes its share of the next records,
    and `map` or `join` then gives all of them to every rank.
    """

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    tensor: TensorGroup = field(default_factory=TensorGroup)  # the ranks of this replica
    data: Group = field(default_factory=Group)  # the ranks that hold the same part of the model, one per replica
    hosts: Group = field(default_factory=Group)  # all ranks, on gloo, for Python objects

    @property
    def is_lead(self) -> bool:
        return self.hosts.rank == 0

    def describe(self, dtype: str) -> str:
        """Return the parallel sizes, device type and dtype as text. A run's budgets are chosen for exactly these."""
        return f"{self.tensor.size} x {self.data.size} on {self.device.type} in {dtype}"

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this replica's share of the items. It is a contiguous slice, because neighbours may share a prompt."""
        rank, size = self.data.rank, self.data.size
        start = len(items) * rank // size
        end = len(items) * (rank + 1) // size
        return items[start:end]

    def join(self, results: list[Result]) -> list[Result]:
        """Return all replicas' results on every rank, concatenated in the order of their shares."""
        if self.data.size == 1:
            return results
        # The ranks of a replica all have the same results, so only the first of them sends its own.
        per_rank = self.gather(results if self.tensor.rank == 0 else [])
        return [result for part in per_rank for result in part]

    def map(self, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
        """Run `work` on each replica's share of the items, which may be empty, and return all results on all ranks."""
        return self.join(work(self.share(items)))

    def gather(self, item: Item) -> list[Item]:
        """Return every rank's `item`, in the order of the ranks."""
        items = [item] * self.hosts.size
        if self.hosts.size > 1:
            dist.all_gather_object(items, item, group=self.hosts.handle)
        return items

    def send_to_lead(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return all ranks' tensors on the first rank's host, and nothing on the others. They are sent one by one."""
        kinds = self.gather({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
        if not self.is_lead:
            for tensor in tensors.values():
                dist.send(tensor.cpu().contiguous(), dst=0, group=self.hosts.handle)
            return {}
        received = {name: tensor.cpu() for name, tensor in tensors.items()}
        for rank in range(1, self.hosts.size):
            for name, (shape, dtype) in kinds[rank].items():
                received[name] = torch.empty(shape, dtype=dtype)
                dist.recv(received[name], src=rank, group=self.hosts.handle)
        return received

    def on_lead(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first rank only. Every rank returns its result, or raises its `RotaError`."""
        if self.hosts.size == 1:
            return work()
        outcome: Any = None
        if self.is_lead:
            try:
                outcome = work()
            except RotaError as error:
                outcome = error
        outcome = self.hosts.broadcast(outcome)
        if isinstance(outcome, RotaError):
            raise outcome
        return outcome


def world_size() -> int:
    """Return the number of ranks. If the caller has started them without torchrun, also set RANK as torchrun does."""
    if not dist.is_initialized():
        return int(os.environ.get("WORLD_SIZE", 1))
    os.environ["RANK"] = str(dist.get_rank())
    return dist.get_world_size()


def valid_tensor_sizes(ranks: int, kv_heads: Mapping[str, int]) -> list[int]:
    """Return the tensor-parallel sizes that `choose_tensor_size` accepts, from the smallest to the largest."""
    largest = max(min([ranks, *kv_heads.values()]), 1)
    return [size for size in range(1, largest + 1) if ranks % size == 0]


def choose_tensor_size(requested: int | None, ranks: int, kv_heads: Mapping[str, int]) -> int:
    """Return the tensor-parallel size: `requested` if it is valid, or by default the largest that splits evenly.

    `kv_heads` maps each model's name to its number of KV heads. Attention cannot be split over more ranks than that.
    A model that cannot be split at all has 0.
    """
    if requested is None:
        counts = [ranks, *(count or 1 for count in kv_heads.values())]
        common_divisors = [size for size in range(1, ranks + 1) if all(count % size == 0 for count in counts)]
        return max(common_divisors)
    if ranks % requested:
        raise RotaError(
            f"--tensor_parallel_size {requested} does not divide the number of ranks, {ranks}. "
            f"Start a multiple of it: torchrun --nproc_per_node {requested} ppo_train.py ..."
        )
    for model_name, count in kv_heads.items():
        if count == 0 and requested > 1:
            raise RotaError(
                f"--tensor_parallel_size {requested} cannot split the {model_name}, because transformers' modules run "
                "it. Leave the flag out, and the ranks are data parallel. To fit it on one device, give --quant_bits."
            )
        if 0 < count < requested:
            raise RotaError(
                f"--tensor_parallel_size {requested} is more than the {count} KV heads of the {model_name}. "
                "Lower it; the other ranks are then data parallel."
            )
    return requested


@contextlib.contextmanager
def open_mesh(device: torch.device, tensor_size: int) -> Iterator[Mesh]:
    """Set up the process groups of the ranks that torchrun started, if any, and yield this rank's mesh."""
    claim(device)
    if world_size() == 1:
        yield Mesh(device)
        return
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_close)  # only at exit, so that one process can run several trainings
    hosts = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
    all_ranks = Group(hosts.rank(), hosts.size(), hosts)
    _require_one_tensor_size(Mesh(hosts=all_ranks).gather(tensor_size))
    with contextlib.redirect_stdout(io.StringIO()):  # fairscale prints each group's size
        fairscale_groups.initialize_model_parallel(tensor_size)
    tensor = fairscale_groups.get_model_parallel_group()
    data = fairscale_groups.get_data_parallel_group()
    mesh = Mesh(
        device,
        tensor=TensorGroup(tensor.rank(), tensor.size(), tensor),
        data=Group(data.rank(), data.size(), data),
        hosts=all_ranks,
    )
    try:
        yield connected(mesh)
        dist.barrier(hosts)
    except BaseException:
        # Closing would hang: NCCL would wait for ranks that are themselves waiting for this one.
        atexit.unregister(_close)
        raise
    finally:
        fairscale_groups.destroy_model_parallel()


def _require_one_tensor_size(sizes: Sequence[int]) -> None:
    """Refuse tensor-parallel sizes that differ between the ranks, which would hang while forming their groups."""
    if min(sizes) != max(sizes):
        raise RotaError(
            f"The ranks have chosen tensor-parallel sizes from {min(sizes)} to {max(sizes)}. Their machines may have "
            "different amounts of memory, or may not all see the run's folder. "
            f"Give all of them --tensor_parallel_size {max(sizes)}."
        )


def connected(mesh: Mesh) -> Mesh:
    """Run a first collective on each group. NCCL allocates then, which must be before the free memory is measured."""
    for group in mesh.tensor, mesh.data:
        group.sum_(torch.zeros(1, device=mesh.device))
    return mesh


def _close() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
