"""The generation loop."""

import heapq
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from rota.generation.graphs import DecodeGraphs
from rota.generation.rows import Request, Row, Turns
from rota.generation.runner import ModelRunner, Runner
from rota.generation.sampling import Sampling, draw_noise
from rota.generation.scheduler import Scheduler
from rota.model.attention.cache import PAGE_SIZE
from rota.model.decoder import Decoder
from rota.model.native import NativeDecoder
from rota.parallel.device import upload
from rota.trajectory import Trajectory

_LOGITS_AT_ONCE = 2**25  # sampling makes up to eight tensors of this size, which fit in a GPU's `memory.workspace`


@dataclass(frozen=True)
class Engine:
    """Generates responses with a paged KV cache and continuous batching."""

    model: Decoder
    sampling: Sampling
    stop_ids: Collection[int]
    max_rows: int
    max_prefill_tokens: int
    max_cache_tokens: int = sys.maxsize
    graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def generate(
        self, requests: Sequence[Request], progress: Callable[[int], object] | None = None, turns: Turns | None = None
    ) -> list[Trajectory]:
        """Return a trajectory for each request. After each step, `progress` is told how many rows have ended.

        A row leaves the cache as soon as it is done, and waiting ones take its pages. While a row waits for its next
        turn, the others go on.
        """
        if not requests:
            return []
        rows = [Row(request, index) for index, request in enumerate(requests)]
        pages = self._page_count(requests)
        scheduler = Scheduler(rows, self.max_rows, pages, turns, shares_prefixes=self.model.spec.shares_prefixes)
        runner = self._runner(pages)
        while scheduler.has_work:
            ended = scheduler.ended
            decoding = list(scheduler.running)
            prompts = scheduler.admit()  # adds their rows to the end of `running`
            if scheduler.running:
                self._extend(scheduler.running, runner.step(decoding, prompts))
                scheduler.retire()
            else:
                scheduler.wait_for_a_turn()
            if progress:
                progress(scheduler.ended - ended)
        return [row.trajectory() for row in rows]

    def _page_count(self, requests: Sequence[Request]) -> int:
        """Return the size of the cache: what the requests can use, within the budget, but enough for the longest."""
        largest = heapq.nlargest(self.max_rows, (request.page_count for request in requests))
        # A group's samples are neighbours. They share the prompt up to its last token, which each one runs itself.
        repeats = (second for first, second in pairwise(requests) if first.prompt_ids == second.prompt_ids)
        shared = sum((len(request.prompt_ids) - 1) // PAGE_SIZE for request in repeats)
        all_at_once = sum(request.page_count for request in requests) - (
            shared if self.model.spec.shares_prefixes else 0
        )
        return max(min(sum(largest), all_at_once, self.max_cache_tokens // PAGE_SIZE), largest[0])

    def _runner(self, pages: int) -> Runner:
        model = self.model
        if not isinstance(model, NativeDecoder):
            from rota.generation.transformers_runner import transformers_runner

            return transformers_runner(model, pages, self.max_prefill_tokens)
        cache = model.new_cache(pages + 1 if self.graphs else pages)  # the padding rows of a graph need a page
        if self.graphs:
            return self.graphs.runner(model, cache, self.max_prefill_tokens)
        return ModelRunner(model, cache, self.max_prefill_tokens)

    def _extend(self, rows: Sequence[Row], hidden: Tensor) -> None:
        """Choose the next token of each row from its newest hidden state."""
        size = max(_LOGITS_AT_ONCE // self.model.spec.vocab_size, 1)
        parts = [self._choose(rows[at : at + size], hidden[at : at + size]) for at in range(0, len(rows), size)]
        # The one place where the host waits for the device, once between two steps.
        chosen = [numbers for part in parts for numbers in part.tolist()]
        for row, numbers in zip(rows, chosen, strict=True):
            token, logprob, entropy, untruncated_token, untruncated_logprob, *value = numbers
            row.tokens.append(int(token))
            row.logprobs.append(logprob)
            row.entropies.append(entropy)
            row.values.extend(value)
            if self.sampling.truncates:
                row.untruncated_tokens.append(int(untruncated_token))
                row.untruncated_logprobs.append(untruncated_logprob)
            if row.request.on_token:
                row.request.on_token(row.tokens)
            ends_response = row.request.ends_response
            row.stopped = int(token) in self.stop_ids or bool(ends_response and ends_response(row.tokens))

    def _choose(self, rows: Sequence[Row], hidden: Tensor) -> Tensor:
        """Return the fields of each row's `Choice`, and any value, side by side. fp32 holds any token id exactly."""
        model = self.model
        logits = model.logits(hidden)
        # The noise is drawn last, so that a GPU is busy with the step meanwhile.
        streams = [row.request.stream for row in rows if row.request.stream]
        assert len(streams) in (0, len(rows)), "greedy and sampled requests cannot be mixed"
        noise = upload(draw_noise(streams, model.spec.vocab_size), hidden.device) if streams else None
        columns = list(vars(self.sampling.choose(logits, noise)).values())
        if model.value_head:
            columns.append(model.values(hidden))
        chosen = torch.stack([column.float() for column in columns], 1)
        # Sums on a GPU are not repeatable, so ranks could choose different tokens. All take those of the first.
        return model.group.sum_(chosen.zero_() if model.group.rank else chosen)
