"""Calling the user's code: awaiting it, limiting its time, and undoing what it changes in the process."""

import asyncio
import contextlib
import functools
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from rota.errors import RotaError
from rota.functions import Function, module_name

# Not SIGALRM, which code that runs generated programs often uses for limits of its own.
_TIMEOUT_SIGNAL = signal.SIGVTALRM
_SECONDS_BETWEEN_INTERRUPTS = 0.2
_SECONDS_FOR_THE_LOOP_TO_ANSWER = 1.0

_working_dirs: dict[str, Path] = {}  # by module name, for the modules that change directory as they are imported


class TimeLimitExceeded(BaseException):
    """Interrupts a function that has run for too long. It is no `Exception`, since the function may catch those."""


@contextlib.contextmanager
def importing(name: str) -> Iterator[None]:
    """Guard the import of a module. If it changes the working directory, its functions will be called there."""
    before = Path.cwd()
    _working_dirs.pop(name, None)
    with keeping_process_state():
        yield
        if Path.cwd() != before:
            _working_dirs[name] = Path.cwd()


@contextlib.contextmanager
def keeping_process_state(function: Function | None = None) -> Iterator[None]:
    """Restore the working directory and the standard streams after the block, in which `function` is called."""
    folder = _working_dirs.get(module_name(function), os.curdir) if function else os.curdir
    with contextlib.chdir(folder), contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr):
        yield


def wait_for(result: Any) -> Any:
    """Return what a function has returned, or for an `async` function its result."""
    if not inspect.isawaitable(result):
        return result
    future = start_awaiting(result)
    try:
        return future.result()
    finally:
        future.cancel()  # a stop or a time limit may have interrupted the wait


def start_awaiting(awaitable: Awaitable[Any]) -> Future[Any]:
    """Run an awaitable on the event loop that all of the user's `async` functions share."""

    async def awaited() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(awaited(), _event_loop(os.getpid()))


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise `TimeLimitExceeded` in the block once it has run for so long, and again until it has ended."""
    if seconds is None:
        yield
        return
    if threading.current_thread() is not threading.main_thread():
        raise RotaError("--reward_timeout works only in Python's main thread. Train there, or leave the flag out.")
    deadline = time.monotonic() + seconds
    ended = threading.Event()
    was_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal was_interrupted
        if time.monotonic() >= deadline and not ended.is_set():
            was_interrupted = True
            raise TimeLimitExceeded

    def send_signals() -> None:
        ended.wait(seconds)
        while not ended.is_set():
            signal.pthread_kill(threading.main_thread().ident or 0, _TIMEOUT_SIGNAL)
            ended.wait(_SECONDS_BETWEEN_INTERRUPTS)

    # The thread interrupts code that waits. The CPU timer interrupts code that blocks all threads, as 9**9**9 does.
    previous = signal.signal(_TIMEOUT_SIGNAL, interrupt)
    thread = threading.Thread(target=send_signals, daemon=True)
    thread.start()
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_BETWEEN_INTERRUPTS, _SECONDS_BETWEEN_INTERRUPTS)
    try:
        yield
    finally:
        ended.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        thread.join()
        # A signal may still be on its way, and by default it would end the process.
        signal.signal(_TIMEOUT_SIGNAL, previous or signal.SIG_IGN)
        if was_interrupted:
            leave_a_blocked_loop()
    if was_interrupted:  # the code has caught the interruption, so its result cannot be trusted
        raise TimeLimitExceeded


def leave_a_blocked_loop() -> None:
    """Make later calls use a new event loop, if an `async` function blocks this one with code that never awaits."""
    if _event_loop.cache_info().currsize:
        answered = threading.Event()
        _event_loop(os.getpid()).call_soon_threadsafe(answered.set)
        if not answered.wait(_SECONDS_FOR_THE_LOOP_TO_ANSWER):
            _event_loop.cache_clear()


@functools.cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Return the one event loop of a process, since a client that a function keeps is bound to its first loop.

    It has a thread of its own, because a notebook already runs a loop in the main thread.
    """
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # whoever awaits the task gets these too
                loop.run_forever()

    threading.Thread(target=run, name="rota-async", daemon=True).start()
    return loop
