"""Calling the user's code in a thread, so that sampling goes on meanwhile, with random generators of its own."""

import contextlib
import ctypes
import inspect
import queue
import random
import threading
import time
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from rota.user_code.calling import TimeLimitExceeded, leave_a_blocked_loop, start_awaiting

_State = tuple[Any, Any, torch.Tensor]


class GlobalGenerators:
    """The global random generators of Python, NumPy and PyTorch, which many games seed and draw from.

    Episodes that are played side by side would disturb each other's numbers. So each keeps its own state of the
    generators, and only one at a time runs with its state in place. That is needed only if `are_used` is True.
    """

    def __init__(self) -> None:
        self.are_used: bool | None = None  # None until the first call has shown it
        self._holder: _Thread | None = None
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def held_by(self, thread: "_Thread") -> Iterator[None]:
        """Wait until no other thread uses the generators. One that has been abandoned does not count."""
        with self._changed:
            self._changed.wait_for(lambda: thread.is_abandoned or not self._holder or self._holder.is_abandoned)
            if thread.is_abandoned:
                raise TimeLimitExceeded
            self._holder = thread
        try:
            yield
        finally:
            with self._changed:
                if self._holder is thread:
                    self._holder = None
                self._changed.notify()

    def abandon(self, thread: "_Thread") -> None:
        """Mark a thread as abandoned, so that others may use the generators even if it never gives them back."""
        with self._changed:
            thread.is_abandoned = True
            self._changed.notify_all()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put the generators back as they were before the block."""
        state = _get_state()
        try:
            yield
        finally:
            _set_state(state)


class Caller:
    """Runs the calls of one episode, one after another, in a thread of its own. A call may be `async`."""

    def __init__(self, generators: GlobalGenerators, seed: int) -> None:
        self._generators = generators
        self._seed = seed
        self._state: _State | None = None
        self._thread: _Thread | None = None

    @property
    def seconds_running(self) -> float:
        """How long the current call has run, without the time in which it waited for the generators."""
        started = self._thread and self._thread.call_started
        return time.monotonic() - started if started else 0.0

    def start(self, work: Callable[[Callable[..., Any]], Any]) -> Future[Any]:
        """Start `work(call)`, which calls each function of the user's as `call(function, *arguments, **keywords)`."""
        thread = self._thread = self._thread or _Thread()
        future: Future[Any] = Future()

        def call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            if thread.is_abandoned:
                raise TimeLimitExceeded
            try:
                with self._own_generators(thread):
                    thread.call_started = time.monotonic()
                    result = function(*arguments, **keywords)
                if not inspect.isawaitable(result):
                    return result
                thread.awaited = start_awaiting(self._with_own_generators(result, thread))
                return thread.awaited.result()
            finally:
                thread.call_started = None

        thread.jobs.put((lambda: work(call), future))
        return future

    def abandon(self) -> None:
        """Give up on the current call, and interrupt it as far as Python can. Later calls get another thread."""
        thread = self._thread
        if thread is None:
            return
        self.close()
        self._thread = None
        self._generators.abandon(thread)
        if thread.awaited and thread.awaited.cancel():
            leave_a_blocked_loop()
        elif thread.call_started:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimeLimitExceeded)
            )

    def close(self) -> None:
        """Let the thread end when it has finished its calls."""
        if self._thread:
            self._thread.jobs.put(None)

    @contextlib.contextmanager
    def _own_generators(self, thread: "_Thread") -> Iterator[None]:
        generators = self._generators
        if generators.are_used is False:
            yield
            return
        with generators.held_by(thread):
            _set_state(self._state or _seeded_state(self._seed))
            before = _get_state()
            try:
                yield
            finally:
                if not thread.is_abandoned:
                    self._state = _get_state()
                    if not generators.are_used and not _are_equal(before, self._state):
                        generators.are_used = True

    @types.coroutine
    def _with_own_generators(self, awaitable: Awaitable[Any], thread: "_Thread") -> Generator[Any, Any, Any]:
        """Await something, with the episode's generators in place from each of its pauses to the next."""
        steps = awaitable.__await__()
        error = None
        while True:
            try:
                with self._own_generators(thread):
                    waits_for = steps.throw(error) if error else next(steps)
            except StopIteration as end:
                return end.value
            error = None
            try:
                yield waits_for
            except BaseException as thrown:  # a cancellation, which belongs to the awaitable
                error = thrown


class _Thread(threading.Thread):
    """A thread that runs jobs until it gets None. As a daemon, it cannot keep the process alive if one hangs."""

    def __init__(self) -> None:
        super().__init__(name="rota-episode", daemon=True)
        self.jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self.call_started: float | None = None
        self.awaited: Future[Any] | None = None
        self.is_abandoned = False
        self.start()

    def run(self) -> None:
        with contextlib.suppress(TimeLimitExceeded):
            for job, future in iter(self.jobs.get, None):
                try:
                    result = job()
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)


def _get_state() -> _State:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_state(state: _State) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


def _seeded_state(episode_seed: int) -> _State:
    seed = episode_seed + 1  # or a game that only seeds the generators would seem not to use them
    of_torch = torch.Generator().manual_seed(seed).get_state()
    return random.Random(seed).getstate(), np.random.RandomState(seed).get_state(), of_torch


def _are_equal(first: _State, second: _State) -> bool:
    numpy_is_equal = all(map(np.array_equal, first[1], second[1]))
    return first[0] == second[0] and numpy_is_equal and first[2].equal(second[2])
