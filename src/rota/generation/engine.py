"""The generation loop."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rota.generation.sampling import Sampling, draw_noise
from rota.generation.scheduler import Request, Row, Scheduler
from rota.model.cache import DecodeAttention, KVCache, PrefillAttention
from rota.model.decoder import Decoder
from rota.model.packing import pack
from rota.ppo.records import Sample


@dataclass(frozen=True)
class Engine:
    model: Decoder
    sampling: Sampling
    stop_ids: Collection[int]
    max_rows: int
    max_prefill_tokens: int

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], progress: Callable[[int], object] = int) -> list[Sample]:
        """A row leaves as soon as it is done, and a waiting one takes its slot. `progress` counts those done."""
        if not requests:
            return []
        rows = [Row(request) for request in requests]
        slots = min(self.max_rows, len(rows))
        cache = self.model.new_cache(slots, max(len(r.prompt_ids) + r.max_new_tokens - 1 for r in requests))
        scheduler = Scheduler(rows, slots)
        while scheduler.has_work:
            hidden = [self._decode(scheduler.running, cache)] if scheduler.running else []
            first_free = len(scheduler.running)
            if admitted := scheduler.admit():
                hidden.append(self._prefill(admitted, first_free, cache))
            self._extend(scheduler.running, torch.cat(hidden))
            progress(sum(row.is_done for row in scheduler.running))
            for source, target in scheduler.retire():
                cache.copy(source, target, scheduler.running[target].cached_length)
        return [_sample(row) for row in rows]

    def _prefill(self, rows: Sequence[Row], first_slot: int, cache: KVCache) -> Tensor:
        """Run the prompts, and return the hidden state [N, D] at the end of each."""
        hidden = cache.keys.new_empty(len(rows), self.model.spec.width)
        prompts = [row.request.prompt_ids for row in rows]
        for batch in pack(prompts, self.max_prefill_tokens, self.max_rows, hidden.device):
            attention = PrefillAttention(cache, batch, [first_slot + member for member in batch.members])
            last = batch.tails([1] * len(batch.members))
            hidden[batch.members] = self.model(batch.tokens, batch.positions, attention, last)
        return hidden

    def _decode(self, rows: Sequence[Row], cache: KVCache) -> Tensor:
        """Run each row's newest token, and return its hidden state [N, D]."""
        lengths = [row.cached_length for row in rows]
        tokens, positions = torch.tensor([[row.tokens[-1] for row in rows], lengths], device=cache.keys.device)
        return self.model(tokens, positions, DecodeAttention(cache, positions, max(lengths) + 1))

    def _extend(self, rows: Sequence[Row], hidden: Tensor) -> None:
        streams = [row.request.stream for row in rows if row.request.stream]
        assert len(streams) in (0, len(rows)), "greedy and sampled requests cannot be mixed"
        noise = draw_noise(streams, self.model.spec.vocab_size).to(hidden.device) if streams else None
        choice = self.sampling.choose(self.model.logits(hidden), noise)
        chosen = zip(rows, choice.tokens.tolist(), choice.logprobs.tolist(), choice.entropies.tolist(), strict=True)
        for row, token, logprob, entropy in chosen:
            row.tokens.append(token)
            row.logprobs.append(logprob)
            row.entropies.append(entropy)
            row.stopped = token in self.stop_ids


def _sample(row: Row) -> Sample:
    logprobs, entropies = torch.tensor(row.logprobs), torch.tensor(row.entropies)
    return Sample(row.request.prompt_ids, row.tokens, row.stopped, logprobs, entropies)
