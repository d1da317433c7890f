"""Read CSV and TSV files as spreadsheets save them.

The header and the delimiter are found by looking for known column names, so neither has to be guessed.
"""

import contextlib
import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import multimode
from typing import Any

from rota.config.text import plain_name
from rota.data.fields import Keys
from rota.data.formats.decimals import with_decimal_points
from rota.data.formats.limits import MAX_RECORD_CHARACTERS, too_large
from rota.errors import RotaError
from rota.log import logger

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_MMLU_COLUMNS = ["question", "A", "B", "C", "D", "answer"]
_HEADER_WITHIN_CHARACTERS = 100_000

Row = tuple[int, list[str]]  # the line on which it starts, and its cells


@dataclass(frozen=True)
class Header:
    """A table's header row: its line number, its delimiter and its column names."""

    line: int
    delimiter: str
    names: list[str]
    known: int  # how many of the names are known as prompt or label columns


def find_header(text: str, keys: Keys, prompt_columns: Sequence[str]) -> Header | None:
    """Return the table's header, or None if none of the first lines names one of the `prompt_columns`.

    The header is the first line with the most known column names. If several delimiters give that many, the one that
    gives the most cells wins.
    """
    candidates = []
    first_lines = text[:_HEADER_WITHIN_CHARACTERS].split("\n")[:_HEADER_WITHIN_LINES]
    for line, content in enumerate(first_lines, 1):
        for delimiter in _DELIMITERS:
            names = _cells(content, delimiter)
            plain = {plain_name(name) for name in names}
            if plain & set(prompt_columns):
                known = len(plain & {*prompt_columns, *keys.labels})
                candidates.append(Header(line, delimiter, names, known))
    if not candidates:
        return None
    best = max(candidates, key=lambda header: header.known)
    tied = [header for header in candidates if header.line == best.line and header.known == best.known]
    return max(tied, key=lambda header: len(header.names))


def table_records(text: str, path: Path, keys: Keys) -> Iterator[tuple[dict[str, str], str]]:
    """Yield each row below the header as a dict by column name, with its file and line."""
    header = _mmlu_header(text) if keys.rules >= 2 and not keys.prompt_key else None
    if header:
        logger.info(f"note    {path} has no header, and is read as MMLU's are: {', '.join(header.names)}.")
    header = header or find_header(text, keys, keys.prompt_columns) or find_header(text, keys, keys.fallback_prompts)
    if header is None and keys.prompt_is_optional:
        header = _unknown_header(text)
        if header is None:
            raise RotaError(f"{path} has no header. Add a first line with a name for each column.")
    if header is None:
        first = text.lstrip()[:200].partition("\n")[0]
        raise RotaError(
            f"{path}, line 1: no header names a prompt's column ({' or '.join(keys.prompt_columns)}). "
            f"Add one, or give --prompt_key. The file starts with {first!r}."
        )
    *above, body = f"{text}\n".split("\n", header.line)
    if title := next((line for line in above[:-1] if line.strip(f' "{_DELIMITERS}')), None):
        logger.warning(f"{path}: the header is on line {header.line}. What is above it is skipped: {title[:60]!r}.")
    columns = _columns(header, path)
    rows = []
    for line, cells in _parse(body, header, path):
        repeats_header = [cell.strip() for cell in cells[: len(header.names)]] == header.names
        if repeats_header and len(columns) > 1:
            logger.warning(f"{path}, line {line} repeats the header, and is skipped.")
        else:
            fields = {name: cells[index] for name, index in columns.items() if index < len(cells)}
            rows.append((fields, f"{path}, line {line}"))
    for name in columns:
        if plain_name(name) in keys.labels:
            with_decimal_points(rows, name, may_be_european=header.delimiter == ";")
    yield from rows


def _unknown_header(text: str) -> Header | None:
    """Return the header of a table whose columns only an environment knows, or None if it seems to have none.

    It is the first line that has as many cells as most of the first lines. A line with a number in it is no header.
    """
    lines = text[:_HEADER_WITHIN_CHARACTERS].split("\n")[:_HEADER_WITHIN_LINES]
    candidates = []
    for delimiter in _DELIMITERS:
        rows = {line: _cells(content, delimiter) for line, content in enumerate(lines, 1) if content.strip()}
        width = max(multimode(map(len, rows.values())), default=0)
        filled = (line for line, cells in rows.items() if len(cells) == width and 2 * sum(map(bool, cells)) > width)
        if line := next(filled, None):
            candidates.append(Header(line, delimiter, rows[line], 0))
    header = max(candidates, key=lambda header: len(header.names), default=None)
    return None if header is None or any(name.isdecimal() for name in header.names) else header


def _cells(line: str, delimiter: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _mmlu_header(text: str) -> Header | None:
    """Return the header that MMLU's own files lack, if every row has their six cells, with a letter in the last."""
    letters = _MMLU_COLUMNS[1:5]
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader if any(map(str.strip, row)))
        with contextlib.suppress(csv.Error):
            first = next(rows, [""])
            is_header = plain_name(first[0]) in Keys().prompts or first[2:6] == letters
            if not is_header and all(len(r) > 5 and r[5] in letters and not any(r[6:]) for r in chain([first], rows)):
                return Header(0, delimiter, _MMLU_COLUMNS, known=2)
    return None


def _columns(header: Header, path: Path) -> dict[str, int]:
    """Return the index of each column, under both its own name and its normalised name.

    A reward function can then ask for `label` even if the column is named `Label`.
    """
    columns: dict[str, int] = {}
    for index, name in enumerate(header.names):
        if plain_name(name) in columns:
            raise RotaError(f"{path}, line {header.line}: two columns are named '{name}'. Rename one.")
        if name:
            columns |= {name: index, plain_name(name): index}
    return columns


def _parse(body: str, header: Header, path: Path) -> list[Row]:
    """Return the rows of `body`, from the first combination of delimiter and quoting that parses it.

    There can be several to try: a header with one column does not show the delimiter, and TSV is often written without
    quoting. If all of them fail, the first one's error is raised.
    """
    delimiters = _DELIMITERS if len(header.names) == 1 else header.delimiter
    attempts = [(delimiter, True) for delimiter in delimiters]  # (delimiter, has_quoting)
    if header.delimiter == "\t" or path.suffix.lower() == ".tsv":
        attempts.append(("\t", False))
    errors = []
    previous_limit = csv.field_size_limit(MAX_RECORD_CHARACTERS)
    try:
        for delimiter, has_quoting in attempts:
            try:
                rows = list(_rows(body, header, path, delimiter, has_quoting))
            except RotaError as error:
                errors.append(error)
            else:
                if delimiter == "\t" and has_quoting:
                    _refuse_swallowed_rows(rows, header, path)
                return rows
    finally:
        csv.field_size_limit(previous_limit)
    raise errors[0]


def _refuse_swallowed_rows(rows: list[Row], header: Header, path: Path) -> None:
    """Raise if a quoted TSV cell that spans lines could also be several rows.

    If the quotes were meant as text, one at the start of a cell makes the parser run on to the next quote that ends a
    cell, which merges the rows in between.
    """
    if len(header.names) <= 1:
        return
    for line, cells in rows:
        lines = "\t".join(cells).split("\n")
        if len(lines) > 1 and all(text.count("\t") == len(header.names) - 1 for text in lines):
            raise RotaError(
                f"{path}, line {line}: this could be one row with a quoted cell, or {len(lines)} rows with quotes "
                "in their text. Save the file as CSV or JSON Lines."
            )


def _rows(body: str, header: Header, path: Path, delimiter: str, has_quoting: bool) -> Iterator[Row]:
    """Yield the non-blank rows of `body`. Raise if a row does not fit the header or has an unclosed quote."""
    quoting: Any = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    column_count = max(number for number, name in enumerate(header.names, 1) if name)  # up to the last named one
    line = header.line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                too_many = any(map(str.strip, islice(cells, column_count, None)))
                too_few = len(cells) < column_count and not has_quoting
                if too_many or too_few:
                    raise RotaError(
                        f"{path}, line {line}: the row has {len(cells)} cells, but the header names {column_count}. "
                        f"Put quotes around a cell that holds {delimiter!r}."
                    )
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{path}, line {line}") from None
        raise RotaError(
            f'{path}, line {line}: a quote in this row is not closed ({error}). Write a quote inside a cell as "".'
        ) from None
