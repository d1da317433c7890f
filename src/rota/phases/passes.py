"""Running sequences through a model in packed micro-batches, and reading it at their responses."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from rota.model.attention import PackedAttention
from rota.model.decoder import Decoder
from rota.model.logprobs import token_logprobs
from rota.model.packing import pack
from rota.phases.context import Context
from rota.ppo.records import Sample


class Readable(Protocol):
    """The model is read at the last `response_length` of the `inputs`."""

    @property
    def inputs(self) -> list[int]: ...

    @property
    def response_length(self) -> int: ...


Item = TypeVar("Item", bound=Readable)


def micro_batches(model: Decoder, items: Sequence[Readable], context: Context) -> Iterator[tuple[list[int], Tensor]]:
    """For each micro-batch: which items it holds, and their responses' hidden states [sum of R, D]."""
    sequences = [item.inputs for item in items]
    for batch in pack(sequences, context.budgets.max_micro_tokens, context.max_rows, context.mesh.device):
        wanted = batch.tails([items[member].response_length for member in batch.members])
        attention = PackedAttention(batch, model.kernel(context.kernel))
        yield (
            batch.members,
            model(batch.tokens, batch.positions, attention, wanted, recompute=context.budgets.recompute),
        )


@torch.no_grad()
def read_responses(
    phase: str,
    model: Decoder,
    items: Sequence[Item],
    read: Callable[[Tensor, Sequence[Item]], Tensor],
    context: Context,
) -> list[Tensor]:
    """One [R] tensor for each item, on the host. `read` turns hidden states into one number each."""

    def read_share(share: Sequence[Item]) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        with context.progress(phase, share) as bar:
            for members, hidden in micro_batches(model, share, context):
                held = [share[member] for member in members]
                rows = read(hidden, held).cpu().split([item.response_length for item in held])
                results.update(zip(members, (row.clone() for row in rows), strict=True))
                bar.update(len(members))
        return [results[index] for index in range(len(share))]

    return context.within_memory("scoring", lambda: context.mesh.map(read_share, items))


def response_logprobs(model: Decoder, hidden: Tensor, samples: Sequence[Sample], temperature: float) -> Tensor:
    targets = torch.tensor([token for sample in samples for token in sample.response_ids], device=hidden.device)
    return token_logprobs(model, hidden, targets, temperature)
