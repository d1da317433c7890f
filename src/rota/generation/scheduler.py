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
            elif self._continuing and not self.running:
                self._evict_one()
            else:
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

    def _evict_one(self) -> None:
        """Free the pages of the row that will need them last. Its tokens are computed again when it goes on."""
        _, *behind_the_first = self._continuing
        holders = [row for row in (*behind_the_first, *self._paused.values()) if row.pages]
        self._release(holders[-1])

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
