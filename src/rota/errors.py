"""The errors that Rota raises on purpose, and helpers for their messages."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

SKIP_ADVICE = "With --on_reward_error skip, the run leaves such samples out and goes on."


class RotaError(Exception):
    """A problem that the user can mend. The message names the cause and the cure."""


class UnsupportedError(RotaError):
    """A checkpoint has a feature that Rota's own code does not implement."""


class DeviceMemoryError(RotaError):
    """The device's memory does not suffice."""


class FunctionError(RotaError):
    """A function of the user's has failed. The run may resume after the function that `flag` names has been mended."""

    flag: ClassVar[str]


class RewardError(FunctionError):
    """A source of reward has raised an exception, or has given something other than finite numbers."""

    flag = "reward_fn"


class EnvError(FunctionError):
    """An environment has raised an exception, has taken too long, or has returned something that cannot be used."""

    flag = "env"


class AdvantageError(FunctionError):
    """An advantage function has raised an exception, or has returned something other than finite advantages."""

    flag = "advantage_fn"


class LossError(FunctionError):
    """A loss has raised an exception, or has returned something other than one finite loss for each action."""

    flag = "loss_fn"


@contextlib.contextmanager
def explaining_paths() -> Iterator[None]:
    """Turn an `OSError` into a message that names the path. Even asking whether a path exists can fail."""
    try:
        yield
    except OSError as error:
        raise RotaError(f"{error.filename!s:.200} cannot be used: {error.strerror}.") from error


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that offers the closest known word, or nothing if none is close."""
    known = list(known)
    word = word.lower()
    close = difflib.get_close_matches(word, known, n=1) or [name for name in known if word and word in name]
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def first_few(items: Sequence[str], limit: int = 4) -> str:
    """Return the items as a list that is short enough for a message."""
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more
