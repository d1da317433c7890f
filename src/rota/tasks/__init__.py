"""Graders: whether a response's answer is the label's."""

from collections.abc import Callable
from dataclasses import dataclass

from rota.errors import RotaError, did_you_mean
from rota.tasks.numbers import final_number


@dataclass(frozen=True)
class Grade:
    correct: bool
    predict: str | None  # the answer that was read; None if there was none


# Each task reads a text's answer in a canonical form, so that equal values are equal strings.
_READERS: dict[str, Callable[[str], str | None]] = {"gsm8k": final_number}


def read_answer(task: str, text: str) -> str | None:
    if task.lower() not in _READERS:
        hint = did_you_mean(task, _READERS) or f" The tasks are: {', '.join(_READERS)}."
        raise RotaError(f"There is no task '{task}'.{hint}")
    return _READERS[task.lower()](text)


def grade(task: str, output: str, label: str | float) -> Grade:
    """Compare the answer in `output` with `label`, as the grader of `task` does."""
    expected = read_answer(task, str(label))
    if expected is None:
        raise RotaError(f"The {task} grader finds no answer in the label {label!r}.")
    predict = read_answer(task, output)
    return Grade(correct=predict == expected, predict=predict)
