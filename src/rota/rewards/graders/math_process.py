"""Runs math-verify in a subprocess, so that a comparison that takes too long can be killed."""

import atexit
import importlib.util
import json
import select
import subprocess
import sys
import threading
from pathlib import Path

from rota.errors import RotaError
from rota.extras import missing_extra

_TIMEOUT_SECONDS = 120  # only a fallback: the subprocess limits its own CPU time


class MathProcess:
    """A thread-safe client for math_worker.py, which it starts on first use and again whenever it has died."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._kill)

    def check_installed(self) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise missing_extra("The math grader", "math")

    def are_equal(self, expected: str, answer: str) -> bool | None:
        """Return whether two LaTeX answers have the same value, or None if the comparison failed or timed out."""
        with self._lock:
            try:
                if self._child is None or self._child.poll() is not None:
                    self._start()
                reply = self._request(expected, answer)
            except BaseException:  # a late reply would be mistaken for the reply to the next request
                self._kill()
                raise
            if not reply:
                self._kill()
                return None
            return json.loads(reply)

    def _start(self) -> None:
        """Start a new subprocess, and check it on a comparison whose result is known."""
        self.check_installed()
        self._kill()
        # multiprocessing is avoided because its spawn method would run the user's script again.
        self._child = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("math_worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        if self._request("0.5", r"\frac{1}{2}").strip() != b"true":
            raise RotaError("math-verify does not work here. Try `python -c 'import math_verify'`, and reinstall it.")

    def _request(self, expected: str, answer: str) -> bytes:
        """Send one pair of answers and return the reply line, which is empty if the subprocess died or timed out."""
        child = self._child
        assert child and child.stdin and child.stdout  # noqa: PT018
        try:
            child.stdin.write(json.dumps([expected, answer]).encode() + b"\n")
        except BrokenPipeError:
            return b""
        replies = select.poll()
        replies.register(child.stdout, select.POLLIN)
        return child.stdout.readline() if replies.poll(_TIMEOUT_SECONDS * 1000) else b""

    def _kill(self) -> None:
        if self._child:
            with self._child as child:
                child.kill()
            self._child = None
