"""Find the tool calls in a turn of the policy."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from rota.data.tokenizers import Tokenizer
from rota.reasoning import split_at_markers

# How models begin a call. Llama has no marker, and begins its turn with the call's object.
_CALL_START = re.compile(r'<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|^\s*\{\s*"name":\s*"\w+",\s*"parameters"')


@dataclass(frozen=True)
class ToolCall:
    """A tool's name and its arguments, as the policy wrote them."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ParsedTurn:
    """A turn of the policy, split into its tool calls and its other text."""

    content: str
    calls: Sequence[ToolCall] = ()
    is_malformed: bool = False  # whether it begins a call that cannot be read


class CallParser:
    """Reads tool calls with transformers if that has a response template for the model, and else as JSON objects."""

    def __init__(self, tokenizer: Tokenizer, model_type: str | None, schemas: Sequence[Mapping[str, Any]]) -> None:
        self._template = tokenizer.response_template or _known_template(model_type)
        self._schemas: list[Any] = list(map(dict, schemas))

    def parse(self, text: str, prefix: str) -> ParsedTurn:
        """Parse the text of a turn. `prefix` is the text before it, in which the chat template may have begun it."""
        try:
            return self._parse_by_template(text, prefix) if self._template else _parse_json(text)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return ParsedTurn(text, is_malformed=True)

    def _parse_by_template(self, text: str, prefix: str) -> ParsedTurn:
        from transformers.utils.chat_parsing import parse_response

        message = parse_response(text, dict(self._template or {}), prefix=prefix, tools=self._schemas)
        calls = [_read_call(call.get("function", call)) for call in message.get("tool_calls") or ()]
        return ParsedTurn(message.get("content") or "", calls) if calls else ParsedTurn(text)


def _known_template(model_type: str | None) -> Mapping[str, Any] | None:
    """Return the response template that newer versions of transformers keep for families that ship without one."""
    try:
        from transformers.cli.serving.utils import get_response_template
    except ImportError:
        return None
    config: Any = SimpleNamespace(model_type=model_type)
    return get_response_template(None, config)


def _parse_json(text: str) -> ParsedTurn:
    """Return the objects after any reasoning that have a name and arguments. Granite, Llama and Mistral write those."""
    answer = split_at_markers(text)[-1]
    starts = [match.start() for match in _CALL_START.finditer(answer)]
    found = [(at, value) for at, value in _json_objects(answer) if _is_a_call(value, is_marked=bool(starts))]
    if len(found) < len(starts):
        return ParsedTurn(text, is_malformed=True)
    if not found:
        return ParsedTurn(text)
    start = len(text) - len(answer) + min([found[0][0], *starts])
    return ParsedTurn(text[:start].strip(), [_read_call(value) for _, value in found])


def _json_objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each outermost JSON object in a text, with its position."""
    decoder = json.JSONDecoder(strict=False)  # models write line breaks inside strings, as in a program's code
    start = text.find("{")
    while start >= 0:
        end = start + 1
        with contextlib.suppress(ValueError):
            value, end = decoder.raw_decode(text, start)
            yield start, value
        start = text.find("{", end)


def _is_a_call(value: Mapping[str, Any], *, is_marked: bool) -> bool:
    if "arguments" in value or "parameters" in value:
        return "name" in value
    return is_marked and value.keys() == {"name"}


def _read_call(value: Mapping[str, Any]) -> ToolCall:
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments, strict=False)
    if not isinstance(value["name"], str) or not isinstance(arguments, dict):
        raise TypeError
    json.dumps([value["name"], arguments], ensure_ascii=False, allow_nan=False).encode()  # it must fit in a file
    return ToolCall(value["name"], arguments)
