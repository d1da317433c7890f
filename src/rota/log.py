"""The logger named "rota", through which all of Rota's messages go.

By default it prints information to stdout and warnings to stderr, and passes nothing on to the root logger. A caller
can raise its level to silence it, or replace its handler to route the messages elsewhere.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator


class ConsoleHandler(logging.Handler):
    """Prints each message to whatever `sys.stdout` or `sys.stderr` is at that moment."""

    uses_stdout = True

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or a full log is no reason to end a run
            if record.levelno < logging.WARNING:
                print(self.format(record), file=sys.stdout if self.uses_stdout else sys.stderr, flush=True)
            else:
                print(f"rota: warning: {self.format(record)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Print information to stderr during the block, for a command whose result goes to stdout."""
    ConsoleHandler.uses_stdout = False
    try:
        yield
    finally:
        ConsoleHandler.uses_stdout = True


def is_first_rank() -> bool:
    """Return whether this process speaks for the run. All ranks reach the same messages, so the others are silent."""
    return os.environ.get("RANK", "0") == "0"


logger = logging.getLogger("rota")
logger.addFilter(lambda record: is_first_rank())
if not logger.handlers:  # the caller may have set the logger up before importing Rota
    logger.addHandler(ConsoleHandler())
    logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
