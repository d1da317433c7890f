"""Prepares the report's sample rollouts: splits them into tokens, and shades each by advantage, value and KL."""

import codecs
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean
from typing import NamedTuple

from rota.data.tokenizers import SentencePieceTokenizer, Tokenizer
from rota.monitoring.health import Line, finite_value

# A long response is shown as its first and its last tokens. The end matters because it holds the answer.
_HEAD_TOKENS = 260
_TAIL_TOKENS = 100
# A character has up to four bytes, and some tokens hold the end of one character and the start of the next.
_MAX_TOKENS_PER_CHARACTER = 6
_SHADES = 4  # on each side of the middle shade
_MEASURES = {"advantage": "advantages", "value": "values", "KL": "kl"}  # display name: key in a rollout record
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Piece(NamedTuple):
    """The text of the tokens `ids[start:stop]`: one token, or the few that together make a character."""

    text: str
    start: int
    stop: int


class Span(NamedTuple):
    """One HTML span of a response: its text, its CSS classes and its tooltip."""

    text: str
    classes: str
    title: str


@dataclass(frozen=True)
class Scale:
    """The colour scale of one per-token measure, which runs from `low` to `high`."""

    name: str
    low: float
    high: float

    @property
    def key(self) -> str:
        """The letter that starts this scale's CSS classes."""
        return self.name[0].lower()

    def shade(self, value: float) -> str:
        """Return the CSS class for `value`, from "a0" to "a8" for the advantage."""
        # The position on the scale is -1 at `low` and 1 at `high`.
        position = 2 * (value - self.low) / (self.high - self.low) - 1 if self.high > self.low else 0
        if self.low == -self.high:  # take the square root, or a few large values would leave all others blank
            position = math.copysign(math.sqrt(abs(position)), position)
        position = min(max(position, -1), 1)
        return f"{self.key}{_SHADES + round(_SHADES * position)}"


@dataclass(frozen=True)
class Rollout:
    """A rollout's record, with its response as coloured spans."""

    record: Line
    spans: list[Span]


def pick(records: Sequence[Line], count: int) -> list[Line]:
    """Return up to `count` records, evenly spaced through the ranking by reward, from the best to the worst."""
    usable = [record for record in records if _ids(record)]
    ranked = sorted(usable, key=lambda record: -(finite_value(record, "reward") or 0))
    if len(ranked) <= count:
        return ranked
    return [ranked[round(index * (len(ranked) - 1) / (count - 1))] for index in range(count)]


def fit_scales(records: Sequence[Line]) -> list[Scale]:
    """Return a colour scale for each measure that the records have.

    A scale ignores the lowest and the highest 2% of the values. Those of advantage and KL are symmetric around 0.
    """
    scales = []
    for name, key in _MEASURES.items():
        values = sorted(value for record in records for value in _token_values(record, key))
        if not values:
            continue
        outliers = len(values) // 50
        low = values[outliers]
        high = values[-1 - outliers]
        if low == high:  # only the outliers differ, so they are all there is to see
            low = values[0]
            high = values[-1]
        if name == "value":
            scales.append(Scale(name, low, high))
        else:
            limit = max(abs(low), abs(high), 0.01)  # at least 0.01, so that rounding errors get no colour
            scales.append(Scale(name, -limit, limit))
    return scales


def colour(record: Line, tokenizer: Tokenizer | None, scales: Sequence[Scale]) -> Rollout:
    """Split a record's response into shaded spans."""
    actions = list(compress(_ids(record), action_mask(record)))
    return Rollout(record, shaded_spans(actions, measures(record, scales), tokenizer))


def measures(record: Line, scales: Sequence[Scale]) -> dict[Scale, list[float]]:
    """Return the values of each action on those of the scales that the record has."""
    return {scale: row for scale in scales if (row := _token_values(record, _MEASURES[scale.name]))}


def shaded_spans(ids: Sequence[int], rows: Mapping[Scale, Sequence[float]], tokenizer: Tokenizer | None) -> list[Span]:
    """Split tokens into spans that are shaded by `rows`. The middle of a long text is replaced by a token count."""
    if len(ids) <= _HEAD_TOKENS + _TAIL_TOKENS:
        return [_span(piece, rows) for piece in split(ids, tokenizer)]
    # Both parts are decoded from a little beyond their cuts, because a cut may fall inside a character.
    margin = 2 * _MAX_TOKENS_PER_CHARACTER
    head = [piece for piece in split(ids[: _HEAD_TOKENS + margin], tokenizer) if piece.stop <= _HEAD_TOKENS]
    offset = len(ids) - _TAIL_TOKENS - margin
    tail = [
        Piece(piece.text, offset + piece.start, offset + piece.stop)
        for piece in split(ids[offset:], tokenizer)
        if piece.start >= margin
    ]
    spans = [_span(piece, rows) for piece in head]
    spans.append(Span(f"{tail[0].start - head[-1].stop:,} more tokens", "gap", ""))
    spans += [_span(piece, rows) for piece in tail]
    return spans


def split(ids: Sequence[int], tokenizer: Tokenizer | None) -> Iterator[Piece]:
    """Split token ids into pieces whose texts join up to the response, including its special tokens."""
    if tokenizer is None:
        return (Piece(f"{id_} ", index, index + 1) for index, id_ in enumerate(ids))
    if isinstance(tokenizer, SentencePieceTokenizer):
        return _split_by_bytes(ids, tokenizer)
    return _split_in_context(ids, tokenizer)


def _split_by_bytes(ids: Sequence[int], tokenizer: Tokenizer) -> Iterator[Piece]:
    """Split SentencePiece tokens, joining byte tokens such as <0xE2> until they make a whole character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    start = 0
    text = ""
    for stop, id_ in enumerate(ids, 1):
        token = tokenizer.spell([id_])
        byte = _BYTE_PIECE.fullmatch(token)
        data = bytes.fromhex(byte[1]) if byte else token.encode()
        text += decoder.decode(data, final=stop == len(ids))
        pending_bytes, _ = decoder.getstate()
        if not pending_bytes or stop - start == _MAX_TOKENS_PER_CHARACTER:
            yield Piece(text, start, stop)
            start = stop
            text = ""


def _split_in_context(ids: Sequence[int], tokenizer: Tokenizer) -> Iterator[Piece]:
    """Split tokens by decoding each piece after the one before it, since alone it may lose its leading space."""
    previous_start = 0
    previous_text = ""  # the previous piece, decoded alone
    start = 0
    for stop in range(1, len(ids) + 1):
        alone = tokenizer.spell(ids[start:stop])
        ends_mid_character = alone.endswith("\ufffd")
        if ends_mid_character and stop < len(ids) and stop - start < _MAX_TOKENS_PER_CHARACTER:
            continue
        joined = tokenizer.spell(ids[previous_start:stop])
        text = joined[len(previous_text) :] if joined.startswith(previous_text) else alone
        yield Piece(text, start, stop)
        previous_start = start
        previous_text = alone
        start = stop


def _span(piece: Piece, rows: Mapping[Scale, Sequence[float]]) -> Span:
    """Shade one piece. If it has several tokens, their KL is summed and the other measures are averaged."""
    values = {}
    for scale, row in rows.items():
        per_token = row[piece.start : piece.stop]
        values[scale] = sum(per_token) if scale.name == "KL" else fmean(per_token)
    title = ", ".join(f"{scale.name} {value:z.3f}" for scale, value in values.items())
    count = piece.stop - piece.start
    return Span(
        piece.text.replace("\n", "\u21b5\n") or "\u2205",  # so that every piece has something to colour
        " ".join(scale.shade(value) for scale, value in values.items()),
        f"{title} ({count} tokens)" if count > 1 else title,
    )


def _ids(record: Line) -> list[int]:
    """Return the response's token ids, or an empty list if they are missing or invalid."""
    ids = record.get("response_ids")
    return ids if isinstance(ids, list) and all(isinstance(id_, int) and 0 <= id_ < 2**31 for id_ in ids) else []


def action_mask(record: Line) -> list[bool]:
    """Return for each token of the response whether it is an action. Without a valid mask, all are."""
    mask = record.get("action_mask")
    count = len(_ids(record))
    return list(map(bool, mask)) if isinstance(mask, list) and len(mask) == count else [True] * count


def _token_values(record: Line, key: str) -> list[float]:
    """Return a measure's values for each action, or an empty list unless every action has a finite one."""
    row = record.get(key)
    if not isinstance(row, list) or len(row) != sum(action_mask(record)):
        return []
    return row if all(isinstance(value, int | float) and math.isfinite(value) for value in row) else []
