"""Prompt files: a JSON array or JSON Lines."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rota.config.text import read_text
from rota.config.train import Records
from rota.errors import RotaError

_INSTRUCTION_KEYS = ("instruction", "prompt", "question", "problem")
_LABEL_KEYS = ("label", "answer")
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Record:
    instruction: str
    label: str | None
    fields: Mapping[str, Any]  # the record as the user wrote it
    where: str  # the file and line, for messages


def read_records(source: str | Records, flag: str) -> list[Record]:
    """`source` is a file's path, or the records themselves; `flag` names it in messages."""
    if isinstance(source, str):
        located = ((value, f"{source}, line {line}") for value, line in _json_values(Path(source)))
    else:
        located = ((value, f"{flag}, record {number}") for number, value in enumerate(source, 1))
    records = [_record(value, where) for value, where in located]
    if not records:
        raise RotaError(f"--{flag} {source} holds no records.")
    return records


def _json_values(path: Path) -> Iterator[tuple[Any, int]]:
    """Each record with the line that it starts on, which `json.load` would not tell."""
    text, decoder = read_text(path), json.JSONDecoder()

    def skip_space(position: int) -> int:
        space = _SPACE.match(text, position)
        assert space
        return space.end()

    position = skip_space(0)
    in_array = text.startswith("[", position)
    position = skip_space(position + in_array)
    line, counted = 1, 0
    try:
        while not text.startswith("]", position) if in_array else position < len(text):
            line, counted = line + text.count("\n", counted, position), position
            value, end = decoder.raw_decode(text, position)
            yield value, line
            position = skip_space(end)
            if in_array and text.startswith(",", position):
                position = skip_space(position + 1)
            elif in_array and not text.startswith("]", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
        if in_array and skip_space(position + 1) < len(text):
            raise json.JSONDecodeError("Text follows the array", text, skip_space(position + 1))
    except json.JSONDecodeError as error:
        start = f" in the record that starts on line {line}" if line != error.lineno else ""
        raise RotaError(
            f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}){start}. "
            "Rota reads a JSON array or JSON Lines."
        ) from None


def _record(fields: Any, where: str) -> Record:
    if not isinstance(fields, Mapping):
        raise RotaError(f'{where}: a record should be an object such as {{"instruction": "..."}}.')
    key = _first_present(fields, _INSTRUCTION_KEYS)
    if key is None:
        raise RotaError(
            f"{where}: the record has no prompt. Name that field {' or '.join(_INSTRUCTION_KEYS)}; "
            f"it has {', '.join(map(str, fields)) or 'no fields'}."
        )
    instruction = fields[key]
    if not isinstance(instruction, str) or not instruction.strip():
        raise RotaError(f"{where}: '{key}' should be text that is not empty, but is {instruction!r:.60}.")
    if key == "instruction" and isinstance(fields.get("input"), str) and fields["input"].strip():
        instruction = f"{instruction}\n\n{fields['input']}"  # Alpaca's form
    try:
        instruction.encode()
    except UnicodeEncodeError:
        raise RotaError(f"{where}: '{key}' holds half of a surrogate pair, which is not text.") from None
    return Record(instruction, _label(fields), fields, where)


def _label(fields: Mapping[str, Any]) -> str | None:
    key = _first_present(fields, _LABEL_KEYS)
    if key is None:
        return None
    # GSM8K's answers are worked solutions that end in "#### 18".
    return str(fields[key]).rpartition("####")[2].strip() or None


def _first_present(fields: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if fields.get(key) is not None), None)
