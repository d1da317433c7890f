"""Benchmarks keep a question's choices apart from it, each in a way of its own."""

from collections.abc import Mapping, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from rota.data.fields import find
from rota.errors import RotaError


def with_choices(
    question: str, label: str | None, fields: Mapping[str, Any], key: str, where: str
) -> tuple[str, str | None]:
    """The question with a line for each choice, unless it lists them already, and the label as their letter."""
    beside = [f"{key.rpartition('.')[0]}.choices"] if "." in key else []
    choices = next(iter(find(fields, [*beside, "choices", "options"]).values()), None) or _in_columns(fields)
    if not choices:
        return question, label
    if isinstance(choices, str):
        return question if choices in question else f"{question}\n{choices}", label
    names, texts = _names_and_texts(choices, counts_from_zero=type(fields.get("answer")) is int)
    if not isinstance(names, Sequence) or not isinstance(texts, list | tuple) or len(texts) > len(ascii_uppercase):
        raise RotaError(f"{where}: the choices should be a list of at most 26, but are {choices!r:.60}.")
    letters = ascii_uppercase[: len(texts)]
    lines = [
        text if text.startswith((f"({letter})", f"{letter}. ", f"{letter})")) else f"{letter}. {text}"
        for letter, text in zip(letters, map(str, texts), strict=True)
    ]
    is_listed = all(str(text) in question for text in texts) and any(mark in question for mark in ("B.", "B)", "B:"))
    label = dict(zip(map(str, names), letters, strict=False)).get(str(label), label)
    return question if is_listed else "\n".join([question, *lines]), label


def _in_columns(fields: Mapping[str, Any]) -> list[Any]:
    """MMLU's tables have A, B, C and D. Two such columns are more likely a sum's operands."""
    if len(fields) < 4:
        return []
    columns = find(fields, ascii_lowercase[:10])
    return list(columns.values()) if len(columns) > 3 and "".join(columns) == ascii_lowercase[: len(columns)] else []


def _names_and_texts(choices: Any, *, counts_from_zero: bool) -> tuple[Any, Any]:
    if isinstance(choices, Mapping):  # ARC's and CSQA's two lists, or a text for each name
        return (
            (choices.get("label") or [], choices["text"])
            if "text" in choices
            else (list(choices), list(choices.values()))
        )
    if isinstance(choices, list) and all(isinstance(choice, Mapping) and "text" in choice for choice in choices):
        return [choice.get("label") for choice in choices], [choice["text"] for choice in choices]
    return range(len(ascii_uppercase) if counts_from_zero else 0), choices  # MMLU's answer is a place in the list
