"""Read prompts that are given as lists of chat messages."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rota.data.cells import parse_cell
from rota.errors import RotaError
from rota.log import logger

Turn = Mapping[str, Any]  # a chat message, with at least `role` and `content`
Turns = tuple[Turn, ...]

# The keys under which a message holds the assistant's reasoning apart from its content.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names for the chat roles
TOOL_CALL_ROLES = ("function_call", "tool_call", "function-call")
_OWN_KEYS = ("role", "from", "content", "value", "weight")  # Rota reads these itself
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PART = re.compile(r"image|video|audio|file|document")
_OBJECT_IN_LIST = re.compile(r"\s*\[\s*\{")
_QUOTED_KEY = re.compile(r"""["'](role|content|from|value)["']\s*:""")


@dataclass(frozen=True)
class Conversation:
    """A prompt's messages, split at the last user turn."""

    history: Turns
    instruction: str  # that turn's text
    other_keys: Mapping[str, Any] | None = None  # that turn's keys besides `role` and `content`
    closing: Turn | None = None  # an assistant's turn after it
    doubts: tuple[str, ...] = ()  # what reading the messages left out, as texts for `Notices`

    def says_the_same(self, other: "Conversation") -> bool:
        return self.instruction == other.instruction and same_turns(self.history, other.history)


def read_conversation(messages: Any, where: str, rules: int) -> Conversation:
    """Split messages that end with a user's turn, or with one assistant turn after it."""
    doubts: list[str] = []
    turns = read_turns(messages, where, rules, doubts.append)
    closing = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
    if not turns or turns[-1]["role"] != "user" or not turns[-1]["content"].strip():
        raise RotaError(f"{where}: the messages should end with a user's text, or with one assistant turn after it.")
    *history, last = turns
    return Conversation(tuple(history), last["content"], other_keys(last) or None, closing, tuple(doubts))


def read_turns(
    messages: Any, where: str, rules: int, warn: Callable[[str], None] | None = None
) -> list[dict[str, Any]]:
    """Return the messages as dicts with `role`, `content` and their other keys. They may be written as text.

    `warn` gets a text for `Notices` about each thing that is left out. Without it, that text is logged at once.
    """
    if isinstance(messages, str):  # as in a cell of a CSV file
        messages = parse_cell(messages)
        if isinstance(messages, str):
            raise RotaError(f"{where}: the messages should be a JSON list, but are {messages!r:.60}.")
    if hasattr(messages, "tolist"):  # pandas holds a list from Arrow as an array
        messages = messages.tolist()
    if not isinstance(messages, list | tuple):
        raise RotaError(f"{where}: the prompt should be text or a list of messages, but is {messages!r:.60}.")
    warn = warn or (lambda text: logger.warning(f"The messages of {where} {text}."))
    return [_turn(message, where, rules, warn) for message in messages]


def as_messages(value: Any, rules: int) -> Sequence[Mapping[str, Any]] | None:
    """Return the list of chat messages that a value holds, or None if it holds something else.

    The list may be written as text, as in a cell of a CSV file. One message needs no list around it.
    """
    if isinstance(value, str) and rules >= 2:
        value = parse_cell(value) if looks_like_messages(value) else None
    elif isinstance(value, str):
        value = _parse_json(value) if value.startswith("[{") else None
    if isinstance(value, Mapping):
        value = [value]
    first = value[0] if isinstance(value, list | tuple) and value else None
    return value if isinstance(first, Mapping) and ("role" in first or "from" in first) else None


def looks_like_messages(text: str) -> bool:
    """Return whether a text starts and ends as a list of messages does."""
    if not _OBJECT_IN_LIST.match(text) or not text.rstrip().endswith("]"):
        return False
    keys = set(_QUOTED_KEY.findall(text))
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def other_keys(turn: Turn) -> dict[str, Any]:
    """Return what a message holds besides its role and its content."""
    return {name: value for name, value in turn.items() if name not in _OWN_KEYS}


def reasoning_of(turn: Turn) -> str:
    """Return the reasoning that a message holds apart from its content, or ""."""
    return next((turn[key] for key in REASONING_KEYS if isinstance(turn.get(key), str)), "")


def is_tool_call(turn: Turn) -> bool:
    """Return whether a message calls a tool, in ShareGPT's form or in OpenAI's older one."""
    return turn["role"] in TOOL_CALL_ROLES or bool(turn.get("function_call"))


def same_turns(first: Sequence[Turn], second: Sequence[Turn]) -> bool:
    """Return whether two lists of messages have the same roles and contents."""
    return [(turn["role"], turn["content"]) for turn in first] == [(turn["role"], turn["content"]) for turn in second]


def _parse_json(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _turn(message: Any, where: str, rules: int, warn: Callable[[str], None]) -> dict[str, Any]:
    """Normalise one message in OpenAI's form (role, content) or ShareGPT's (from, value)."""
    pairs = message.items() if isinstance(message, Mapping) else ()
    fields = {name: value for name, value in pairs if value is not None}  # Arrow fills absent keys with None
    role = fields.get("role", fields.get("from"))
    role = role.strip().lower() if isinstance(role, str) else None
    content = fields.get("content", fields.get("value"))
    others = {name: value for name, value in other_keys(fields).items() if not _is_empty(value)}
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        content, reasoning = _joined_parts(content, rules, warn)
        if reasoning:
            others["reasoning_content"] = reasoning
    if role is None or not isinstance(content, str) or others.get("tool_calls"):
        raise RotaError(
            f"{where}: a message should have a role and text as its content, and no images or tool calls, "
            f"but one is {message!r:.80}."
        )
    if role in TOOL_CALL_ROLES:
        warn(f"have a {role} turn, which the chat template gets as text and not as a tool call")
    return {"role": _ROLES.get(role, role), "content": content, **(others if rules >= 2 else {})}


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list | tuple | Mapping) and not value


def _joined_parts(
    parts: Sequence[Mapping[str, Any]], rules: int, warn: Callable[[str], None]
) -> tuple[str | None, str]:
    """Return the text and the reasoning in a content's parts. The text is None if a part holds neither."""
    text = ""
    reasoning = ""
    for part in parts:
        kind = str(part.get("type") or "text") if rules >= 2 else "text"
        names = ("text", "value", "content", kind) if kind in (*_TEXT_PARTS, *REASONING_KEYS) else ("text",)
        name = next((name for name in names if isinstance(part.get(name), str)), None)
        if name is None:
            return None, ""
        if kind in REASONING_KEYS:
            reasoning += part[name]
        else:
            text += part[name]
        if _MEDIA_PART.search(kind):
            warn(f"have a content part of the type '{kind}', of which the model gets only the text")
        for key, value in part.items():
            if key not in ("type", name) and value is not None and not _is_empty(value):
                warn(f"have a content part whose '{key}' is not used, because the model gets only its text")
    return text, reasoning
