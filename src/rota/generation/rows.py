"""The requests that the engine takes, and the state of each while it is generated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from rota.model.attention.cache import pages_for
from rota.trajectory import Trajectory

# Is called after each token, with the response so far.
TokenListener = Callable[[Sequence[int]], None]


@dataclass(frozen=True)
class Turn:
    """What continues a paused sequence: tokens to append, and how many tokens may be sampled after them."""

    tokens: list[int]
    max_new_tokens: int


class Turns(Protocol):
    """Decides how sequences go on after each response. A sequence is known by the index of its request."""

    def submit(self, index: int, response: list[int]) -> None:
        """Take a response that has ended. Its sequence is paused until `collect` returns its index."""

    def collect(self, *, block: bool) -> Mapping[int, Turn | None]:
        """Return the next turns that are ready, where None ends a sequence. With `block`, wait for at least one.

        Tensor-parallel ranks must take the same steps, so they must all get the same result.
        """


@dataclass(frozen=True)
class Request:
    """A prompt that waits for one response, or for several if the engine is given `Turns`."""

    prompt_ids: list[int]
    max_new_tokens: int
    stream: np.random.Generator | None = None  # None for greedy decoding
    ends_response: Callable[[Sequence[int]], bool] | None = None  # asked after each token, with the response so far
    max_tokens: int = 0  # of the whole sequence, if it may have several turns
    on_token: TokenListener | None = None

    @property
    def max_length(self) -> int:
        """The most tokens that it can have in the cache. The last one never goes through the model."""
        return max(len(self.prompt_ids) + self.max_new_tokens, self.max_tokens) - 1

    @property
    def page_count(self) -> int:
        return pages_for(self.max_length)


@dataclass
class Row:
    """A request and what has been generated for it. The lists of numbers have an entry for each sampled token."""

    request: Request
    index: int = 0  # of its request
    pages: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # of the current response
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    untruncated_tokens: list[int] = field(default_factory=list)
    untruncated_logprobs: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)  # stays empty unless the model has a value head
    stopped: bool = False
    kept_length: int = 0  # how many tokens of the prompt its pages hold from earlier turns

    def __post_init__(self) -> None:
        self.prompt = self.request.prompt_ids  # all tokens before the current response
        self.max_new_tokens = self.request.max_new_tokens
        self._prompt_mask = [False] * len(self.prompt)

    @property
    def is_done(self) -> bool:
        """Whether the current response has ended."""
        return self.stopped or len(self.tokens) == self.max_new_tokens

    @property
    def cached_length(self) -> int:
        """The number of its tokens in the cache. The newest has been chosen, but has not been through the model."""
        return len(self.prompt) + len(self.tokens) - 1

    @property
    def pages_to_read(self) -> int:
        """The number of pages that its next decode step attends to, which includes the newest token's."""
        return pages_for(self.cached_length + 1)

    @property
    def page_count(self) -> int:
        """The number of pages that it needs until the current response ends."""
        return pages_for(len(self.prompt) + self.max_new_tokens - 1)

    def start_turn(self, turn: Turn) -> None:
        """Make the response and the turn's tokens part of the prompt."""
        prompt = [*self.prompt, *self.tokens, *turn.tokens]
        assert len(prompt) < len(prompt) + turn.max_new_tokens <= self.request.max_tokens
        self.stopped = False
        self.kept_length = self.cached_length if self.pages else 0
        self._prompt_mask += [True] * len(self.tokens) + [False] * len(turn.tokens)
        self.prompt = prompt
        self.max_new_tokens = turn.max_new_tokens
        self.tokens = []

    def trajectory(self) -> Trajectory:
        return Trajectory(
            [*self.prompt, *self.tokens],
            self._prompt_mask + [True] * len(self.tokens),
            logprobs=torch.tensor(self.logprobs),
            entropies=torch.tensor(self.entropies),
            finished=self.stopped,
            untruncated_tokens=self.untruncated_tokens or None,
            untruncated_logprobs=torch.tensor(self.untruncated_logprobs) if self.untruncated_tokens else None,
            values=torch.tensor(self.values) if self.values else None,
        )
