"""The user's own reward function: loading it, and holding it to its contract."""

import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rota.config.values import RewardFunction
from rota.errors import RotaError, did_you_mean

_SIGNATURE = "NAME(prompts, responses, records), returning one number per response"


class RewardFailure(RotaError):
    """The source of reward is at fault. If that is a function, the run may resume with a mended one."""


def describe_reward_function(source: str | RewardFunction) -> str:
    """Its name and its source code, as far as that can be had: what must not change in the middle of a run."""
    if isinstance(source, str):
        file, _, name = source.rpartition(":")
        return f"{name}\n{Path(file).read_text(errors='replace')}"
    if isinstance(source, functools.partial):
        bound = [*enumerate(source.args), *sorted(source.keywords.items())]
        plain = [(key, value) for key, value in bound if isinstance(value, str | int | float | None)]
        return f"{describe_reward_function(source.func)}\n{plain}"
    named: Any = source if hasattr(source, "__name__") else type(source)
    try:
        return f"{named.__name__}\n{inspect.getsource(named)}"
    except (OSError, TypeError):
        return named.__name__


def load_reward_function(source: str | RewardFunction) -> RewardFunction:
    function = _import(source) if isinstance(source, str) else source
    try:
        inspect.signature(function).bind([], [], [])
    except (TypeError, ValueError) as error:
        raise RotaError(f"--reward_fn should be {_SIGNATURE}: {error}.") from None
    return function


def call_reward_function(
    function: RewardFunction,
    prompts: list[str],
    responses: list[str],
    records: list[dict[str, Any]],
    where: Sequence[str],
) -> list[float]:
    """`where` names each record in messages."""
    try:
        result = function(prompts, responses, records)
        result = list(result) if isinstance(result, Iterator) else result
    except Exception as error:
        raise RewardFailure(f"The reward function raised {_describe(error)}") from error
    rewards = result.tolist() if hasattr(result, "tolist") else result  # an array or a tensor
    if not isinstance(rewards, list | tuple):
        raise RewardFailure(f"The reward function returned {result!r:.60}. It should be {_SIGNATURE}.")
    if len(rewards) != len(where):
        raise RewardFailure(f"The reward function returned {len(rewards)} rewards for {len(where)} responses.")
    return [_number(reward, place) for reward, place in zip(rewards, where, strict=True)]


def _number(reward: Any, where: str) -> float:
    try:
        return float(reward)
    except (TypeError, ValueError, OverflowError):
        raise RewardFailure(f"The reward function gave {reward!r:.60} for {where}, which is not a number.") from None


def _import(source: str) -> RewardFunction:
    file, _, name = source.rpartition(":")
    spec = importlib.util.spec_from_file_location("rota_reward_fn", file)
    if not Path(file).is_file() or spec is None or spec.loader is None:
        raise RotaError(f"--reward_fn: there is no Python file {file}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(file).resolve().parent))  # so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise RotaError(f"--reward_fn: importing {file} raised {_describe(error)}") from error
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise RotaError(f"--reward_fn: {file} has no function {name}.{did_you_mean(name, functions)}")
    return functions[name]


def _describe(error: Exception) -> str:
    """With the first line of the user's code that the error passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if not f.filename.startswith("<frozen")]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}."
