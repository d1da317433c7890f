"""What an environment is, and checking what it returns."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rota.algorithms.columns import LARGEST_REWARD
from rota.data.conversations import read_turns
from rota.data.records import PROMPT_RULES, is_text
from rota.errors import EnvError, RotaError
from rota.functions import Function, check_signature, function_name, without_partials
from rota.trajectory import Message

Observation = str | list[Message]

_STEP_RESULTS = "(observation, reward, done), or (observation, reward, terminated, truncated, info) as in Gymnasium"


class Environment(Protocol):
    """A task of several turns. Each episode gets an instance of its own, and both methods may be `async`.

    A class need not inherit from this one. If it has a `close` method, that is called when the episode has ended.
    """

    def reset(self, record: dict[str, Any], seed: int) -> Any:
        """Start an episode, and return its prompt as a text or as messages. None keeps the record's prompt."""

    def step(self, text: str) -> Any:
        """Take the policy's turn, and return `(observation, reward, done)` or Gymnasium's five values."""


@dataclass(frozen=True)
class Step:
    """What an environment, or the tools, answer to one turn."""

    observation: Observation
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False  # whether the environment has cut the episode off at a limit of its own
    success: bool | None = None


def check_environment(make: Function) -> None:
    """Refuse a value of --env that cannot make environments. Only a class shows its methods before it is called."""
    expected = "a class that takes no arguments, with the methods reset(record, seed) and step(text)"
    check_signature(make, "env", expected)
    if not isinstance(kind := without_partials(make), type):
        return
    for name, arguments in ("reset", ["self", "record", "seed"]), ("step", ["self", "text"]):
        if not callable(method := getattr(kind, name, None)):
            raise RotaError(f"--env should be {expected}, but {function_name(make)} has no method {name}.")
        check_signature(method, "env", f"{expected}, but its {name} differs", *arguments)


def read_opening(result: Any) -> Observation | None:
    """Return the prompt that `reset` has given. Gymnasium's `(observation, info)` is taken too."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping) and "role" not in result[1]:
        result = result[0]
    if result is None:
        return None
    opening = _read_observation(result, "reset")
    if not opening or (not isinstance(opening, str) and opening[-1]["role"] != "user"):
        raise EnvError(
            f"returned {result!r:.60} from reset. It should return a text, messages that end with a user's turn, or "
            "None to keep the record's prompt."
        )
    return opening


def read_step(result: Any) -> Step:
    """Return what `step` has given, which is three values, Gym's four, or Gymnasium's five."""
    if not isinstance(result, tuple | list) or len(result) not in (3, 4, 5):
        raise EnvError(f"returned {result!r:.60} from step. It should return {_STEP_RESULTS}.")
    observation, reward, *flags = result
    info = (flags.pop() if len(result) > 3 else None) or {}
    if not isinstance(info, Mapping) or not all(map(_is_flag, flags)):
        raise EnvError(f"returned {result!r:.100} from step. It should return {_STEP_RESULTS}.")
    success = info.get("success")
    if success is not None and not _is_flag(success):
        raise EnvError(f"returned {success!r:.60} as info['success'], which should be True or False.")
    if observation is None and any(flags):
        observation = ""
    return Step(
        _read_observation(observation, "step"),
        _read_reward(reward),
        terminated=bool(flags[0]),
        truncated=any(flags[1:]),
        success=None if success is None else bool(success),
    )


def _is_flag(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 0 and value in (True, False)


def _read_reward(reward: Any) -> float:
    try:
        number = math.nan if isinstance(reward, str | bytes) else float(reward)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= LARGEST_REWARD:
        raise EnvError(f"returned the reward {reward!r:.60}. A reward must be a finite number of ordinary size.")
    return number


def _read_observation(value: Any, method: str) -> Observation:
    observation: Observation
    if isinstance(value, str):
        observation = str(value)
    else:
        messages = [value] if isinstance(value, Mapping) else value
        try:
            observation = read_turns(messages, method, PROMPT_RULES) if isinstance(messages, Sequence) else []
        except RotaError:
            observation = []
        if not observation or (method == "step" and any(turn["role"] == "assistant" for turn in observation)):
            raise EnvError(
                f"returned the observation {value!r:.60} from {method}. It should be a text, or a list of messages "
                "that each have a role and a text as their content. Only the policy has the assistant's turns."
            )
    if not is_text(observation):
        raise EnvError(f"returned half of a surrogate pair from {method}, which is not text.")
    # A message's other keys may hold anything, and episodes are written to files.
    return json.loads(json.dumps(observation, default=str, skipkeys=True), parse_constant=str)
