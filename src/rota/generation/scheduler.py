"""Which sequences are running, and which pages of the KV cache each of them has."""

import bisect
from collections import deque
from collections.abc import Iterable

from rota.generation.pages import PagePool
from rota.generation.rows import Row, Turns
from rota.model.attention.cache import PAGE_SIZE
from rota.model.attention.prefill import NewPrompt
from rota.model.packing import shared_length


class Scheduler:
    """Admits the waiting rows, in order, as soon as there is room for them.

    A row gets the pages for its longest possible response at once, so a running row never has to wait for one.
    Between two turns a row is paused and keeps its pages. It then goes on ahead of the rows that have not started.
    If the cache is too small for all of them, the oldest rows go on, and the youngest give up their pages.
    Without `shares_prefixes` every prompt runs from its start, as a model with a recurrent state needs it to.
    """

    def __init__(
        self,
        rows: Iterable[Row],
        max_rows: int,
        pages: int,
        turns: Turns | None = None,
        *,
        shares_prefixes: bool = True,
    ) -> None:
        self.running: list[Row] = []  # longest first, and then any that have just been admitted
        self.ended = 0  # the number of rows that will not run again
        self._waiting = deque(rows)
        self._continuing: deque[Row] = deque()  # rows that have got their next turn
        self._paused: dict[int, Row] = {}  # by their indices
        self._turns = turns
        self._max_rows = max_rows
        self._shares_prefixes = shares_prefixes
        self._pool = PagePool(pages)
        self._by_prompt: list[Row] = []  # the running rows, sorted by their prompts

    @property
    def has_work(self) -> bool:
        return bool(self.running or self._waiting or self._continuing or self._paused)

    def admit(self) -> list[NewPrompt]:
        """Add the rows that fit to the end of `running`, and return their prompts."""
        self._collect_turns(block=False)
        prompts = []
        while (queue := self._continuing or self._waiting) and len(self.running) < self._max_rows:
            prompt = self._allocate(queue[0])
            if prompt:
                self.running.append(queue.popleft())
                bisect.insort(self._by_prompt, self.running[-1], key=_prompt_of)
                prompts.append(prompt)
            elif not (self._continuing and self._evict_for(queue[0])):
                break
        return prompts

    def wait_for_a_turn(self) -> None:
        """Block until a paused row can go on. Call it when `admit` has left nothing to run."""
        self._collect_turns(block=True)

    def retire(self) -> None:
        """Take out the rows whose responses have ended. Those that may get another turn are paused."""
        for row in self.running:
            if row.is_done and self._turns:
                self._paused[row.index] = row
                self._turns.submit(row.index, list(row.tokens))
            elif row.is_done:
                self._end(row)
        self._by_prompt = [row for row in self._by_prompt if not row.is_done]
        self.running = sorted((row for row in self.running if not row.is_done), key=lambda row: -row.cached_length)

    def _collect_turns(self, *, block: bool) -> None:
        """Queue or end each paused row whose answer has come."""
        if not (self._turns and self._paused):
            return
        for index, turn in self._turns.collect(block=block).items():
            row = self._paused.pop(index)
            if turn:
                row.start_turn(turn)
                self._continuing.append(row)
            else:
                self._end(row)
        self._continuing = deque(sorted(self._continuing, key=lambda row: (not row.pages, row.index)))

    def _allocate(self, row: Row) -> NewPrompt | None:
        """Give a row the pages for its next response, and return what to prefill, or None if too few are free."""
        if row.pages:
            added = self._pool.take(max(row.page_count - len(row.pages), 0), shared=[])
            if added is None:
                return None
            row.pages = row.pages + added
            return NewPrompt(row.prompt, row.pages, row.kept_length if self._shares_prefixes else 0)
        shared, prefix_pages = self._longest_prefix(row.prompt) if self._shares_prefixes else (0, [])
        row.pages = self._pool.take(row.page_count, prefix_pages[: shared // PAGE_SIZE]) or []
        return NewPrompt(row.prompt, row.pages, shared, prefix_pages) if row.pages else None

    def _evict_for(self, row: Row) -> bool:
        """Free the pages of the youngest row that is not running, if `row` may take them. Return whether it did.

        While others run, only a row that has kept its own pages may take those of a younger one. If any row could take
        any other's, all would lose their pages in every turn. An evicted row's tokens are computed again later.
        """
        holders = [other for other in (*self._continuing, *self._paused.values()) if other.pages and other is not row]
        if self.running:
            holders = [other for other in holders if row.pages and other.index > row.index]
        if holders:
            self._release(max(holders, key=lambda other: other.index))
        return bool(holders)

    def _end(self, row: Row) -> None:
        self._release(row)
        self.ended += 1

    def _release(self, row: Row) -> None:
        self._pool.release(row.pages)
        row.pages = []

    def _longest_prefix(self, prompt: list[int]) -> tuple[int, list[int]]:
        """Return how many tokens a prompt can take from a running row, and that row's pages.

        The best row is always one of the prompt's two neighbours in sorted order.
        """
        index = bisect.bisect(self._by_prompt, prompt, key=_prompt_of)
        neighbours = self._by_prompt[max(index - 1, 0) : index + 1]
        return max(((shared_length(row.prompt, prompt), row.pages) for row in neighbours), default=(0, []))


def _prompt_of(row: Row) -> list[int]:
    return row.prompt
