"""The two ways to call a reward function: Rota's, with three lists, and TRL's, with a keyword for each column."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from rota.config.iterables import with_missing_values
from rota.data.prompts import Response
from rota.data.records import Record
from rota.errors import RotaError, did_you_mean, first_few
from rota.functions import Function, function_name, parameters_of, signature_of
from rota.log import logger

SIGNATURES = "NAME(prompts, responses, records), or as in TRL NAME(prompts, completions, **columns)"

_TRL_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_OWN_KEYWORDS = ("round_number", "is_evaluation", "truncated", "episodes")
_WITHHELD_COLUMNS = ("prompt", "completion")  # TRL does not pass these, so Rota does only if they are asked for


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that reward functions read. A step is one round."""

    global_step: int  # the rounds that have been trained
    max_steps: int
    epoch: float


@dataclass(frozen=True)
class CallContext:
    """What a reward function may ask for, apart from the responses and their records."""

    round_number: int
    is_evaluation: bool
    trainer_state: TrainerState
    log_metric: Callable[[str, float], None]
    log_extra: Callable[[str, Sequence[Any]], None]


def column_names(records: Sequence[Record]) -> list[str]:
    """Return the name of every field that any of the records has, even if it is always empty."""
    names = (name for record in records for name in (*record.fields, *getattr(record.fields, "missing", ())))
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def follows_trl(function: Function, columns: Collection[str]) -> bool:
    """Return whether a function is called as TRL calls it, and not with three lists by position."""
    if _unknown_parameters(function, columns):
        return False
    names = list(parameters_of(function))
    is_third_records = names[1:3] == ["completions", "records"] and "records" not in columns
    return not _takes_three_lists(function) or ("completions" in names and not is_third_records)


def gets_all_columns(function: Function, columns: Collection[str]) -> bool:
    """Return whether a function gets whole records or every column, and not only those that it names."""
    parameters = parameters_of(function)
    takes_all = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
    return takes_all or "records" in parameters or not follows_trl(function, columns)


def check_reward_function(function: Function, columns: Collection[str], held_out: Sequence[Record] = ()) -> None:
    """Refuse a function that fits neither convention, and warn of one that would not get what it seems to expect."""
    if follows_trl(function, columns):
        _check_call_by_keyword(function, columns, held_out)
    else:
        _check_call_by_position(function, columns)


def _check_call_by_keyword(function: Function, columns: Collection[str], held_out: Sequence[Record]) -> None:
    name = function_name(function)
    parameters = parameters_of(function)
    if not parameters:
        raise RotaError(f"--reward_fn should be {SIGNATURES}, but {name} has no parameters.")
    present = column_names(held_out) if held_out else columns
    if missing := [column for column in parameters if column in columns and column not in present]:
        logger.warning(f"The reward function {name} gets None as '{missing[0]}' for --label_file, which lacks it.")


def _check_call_by_position(function: Function, columns: Collection[str]) -> None:
    name = function_name(function)
    parameters = parameters_of(function)
    unknown = _unknown_parameters(function, columns)
    if "completions" in parameters and unknown:
        lacking = f"has the parameter '{unknown[0]}', but the records have only {first_few(list(columns), 12)}."
        if not _takes_three_lists(function) or list(parameters).index("completions") != 1:
            raise RotaError(f"The reward function {name} {lacking}{did_you_mean(unknown[0], columns)}")
        if "record" not in unknown[0]:
            logger.warning(
                f"The reward function {name} {lacking} So it is called as {name}(prompts, responses, records), and "
                "gets whole records there. If that is meant, call the parameter records."
            )
    elif not _takes_three_lists(function):
        raise RotaError(f"--reward_fn should be {SIGNATURES}, but is {name}({', '.join(parameters)}).")
    elif [p.kind for p in parameters.values()] == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]:
        logger.warning(
            f"The reward function {name} names no parameters, so it is called as {name}(prompts, responses, records). "
            "If it wraps a function in TRL's convention, add @functools.wraps to the decorator."
        )


def call(function: Function, responses: Sequence[Response], columns: Collection[str], context: CallContext) -> Any:
    """Call a function in its convention. It gets copies of the records, which it may change."""
    records = [response.prompt.record for response in responses]
    parameters = parameters_of(function)
    offered = {**vars(context), "truncated": [not response.finished for response in responses]}
    if "episodes" in parameters:
        offered["episodes"] = [deepcopy(response.trajectory.episode) for response in responses]
    if not follows_trl(function, columns):
        prompts = [record.instruction for record in records]
        fields = [deepcopy(dict(record.fields)) for record in records]
        return function(prompts, [r.text for r in responses], fields, **_only(offered, list(parameters)[3:]))

    takes_all = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
    if "records" in parameters:
        offered["records"] = [deepcopy(dict(record.fields)) for record in records]
    for column in columns:
        is_wanted = column in parameters or (takes_all and column not in _WITHHELD_COLUMNS)
        if is_wanted and column not in _TRL_KEYWORDS:
            offered[column] = [deepcopy(with_missing_values(record.fields.get(column))) for record in records]
    offered["prompts"] = list(map(_prompt, records))
    offered["completions"] = list(map(_completion, responses))
    offered["completion_ids"] = [response.ids for response in responses]
    fixed = getattr(function, "keywords", {})  # by functools.partial
    return function(**_only(offered, offered.keys() - fixed.keys() if takes_all else parameters))


def _prompt(record: Record) -> str | list[dict[str, Any]]:
    if not record.is_conversation:
        return record.instruction
    return [deepcopy(dict(turn)) for turn in record.turns]


def _completion(response: Response) -> str | list[dict[str, Any]]:
    if not response.prompt.record.is_conversation:
        return response.text
    episode = response.trajectory.episode
    return deepcopy(episode.messages) if episode else [{"role": "assistant", "content": response.text}]


def _only(keywords: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in names}


def _unknown_parameters(function: Function, columns: Collection[str]) -> list[str]:
    """Return the required parameters that a call by keyword could not fill."""
    known = {*_TRL_KEYWORDS, *_OWN_KEYWORDS, *columns}
    return [
        name
        for name, parameter in parameters_of(function).items()
        if parameter.default is Parameter.empty
        and parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        and (name not in known or parameter.kind is Parameter.POSITIONAL_ONLY)
    ]


def _takes_three_lists(function: Function) -> bool:
    further = list(parameters_of(function))[3:]
    offered = dict.fromkeys([*_OWN_KEYWORDS, *_TRL_KEYWORDS[3:]])
    try:
        signature_of(function).bind([], [], [], **_only(offered, further))
    except (TypeError, ValueError):
        return False
    return True
