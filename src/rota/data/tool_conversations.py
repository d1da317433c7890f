"""Read conversations in which the assistant calls tools, in OpenAI's form or in ShareGPT's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rota.data.cells import parse_cell
from rota.data.conversations import TOOL_CALL_ROLES, Turn, read_turns
from rota.data.fields import find
from rota.data.observations import call_id
from rota.data.records import PROMPT_RULES, is_text
from rota.errors import RotaError

_RESULT_ROLES = ("tool", "observation", "function", "function_response", "function-response", "tool_response")


def has_tool_calls(messages: Sequence[Any]) -> bool:
    """Return whether any message calls a tool. ShareGPT's calls of weight 0 do not count, as they may be any text."""
    turns = (message for message in messages if isinstance(message, Mapping))
    return any(_raw_calls(turn) for turn in turns if not (_role(turn) in TOOL_CALL_ROLES and turn.get("weight") == 0))


def read_tool_turns(messages: Sequence[Any], where: str) -> list[Turn]:
    """Return the messages in the form that chat templates take, with each call's arguments as an object.

    A tool's result gets the id and the name of its call, unless it has its own. A turn keeps its `weight`.
    """
    turns: list[dict[str, Any]] = []
    open_calls: list[dict[str, Any]] = []
    for message in map(_filled, messages):
        is_mapping = isinstance(message, Mapping)
        raw_calls = _raw_calls(message) if is_mapping else []
        turn = read_turns([_without_calls(message) if is_mapping else message], where, PROMPT_RULES)[0]
        if raw_calls:
            if _role(message) in TOOL_CALL_ROLES and turns and turns[-1]["role"] == "assistant":
                turn = turns.pop()  # ShareGPT gives the text and each call of one turn a message of their own
            earlier = turn.get("tool_calls", [])
            calls = [_read_call(call, number, where) for number, call in enumerate(raw_calls, len(earlier))]
            open_calls = turn["tool_calls"] = [*earlier, *calls]
        elif turn["role"] in _RESULT_ROLES:
            call = next((call for call in open_calls if call["id"] == turn.get("tool_call_id")), None)
            if not open_calls:
                raise RotaError(f"{where}: a tool's result follows no call that it could answer: {message!r:.80}.")
            call = call or open_calls[0]
            open_calls = [other for other in open_calls if other is not call]
            turn = {"name": call["function"]["name"], "tool_call_id": call["id"], **turn, "role": "tool"}
        turns.append(turn | ({"weight": message["weight"]} if "weight" in message else {}))
    if not is_text(turns):
        raise RotaError(f"{where}: a message holds half of a surrogate pair, which is not text.")
    return list(turns)


def read_tool_schemas(fields: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Return the JSON schemas in a record's field `tools`, also if they are text. Return None if it holds others."""
    value = parse_cell(find(fields, ["tools"]).get("tools", []))
    schemas = list(map(parse_cell, value if isinstance(value, list) else [value]))
    if not all(isinstance(schema, Mapping) and ("name" in schema or "function" in schema) for schema in schemas):
        return None
    return [dict(s) if "function" in s else {"type": "function", "function": dict(s)} for s in schemas]


def _filled(message: Any) -> Any:
    """Return a message without the keys that Arrow has filled with None."""
    if not isinstance(message, Mapping):
        return message
    return {name: value for name, value in message.items() if value is not None}


def _role(message: Mapping[str, Any]) -> str:
    return str(message.get("role") or message.get("from")).strip().lower()


def _raw_calls(message: Mapping[str, Any]) -> list[Any]:
    if _role(message) in TOOL_CALL_ROLES:
        calls = parse_cell(message.get("content") or message.get("value"))
    elif not (calls := parse_cell(message.get("tool_calls") or message.get("function_call") or [])):
        return []
    return calls if isinstance(calls, list) else [calls]


def _without_calls(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a message without its calls. A result that is a number, a list or an object becomes its JSON text."""
    if _role(message) in TOOL_CALL_ROLES:
        return {"role": "assistant", "content": ""}
    rest = {name: value for name, value in message.items() if name not in ("tool_calls", "function_call")}
    content = rest.get("content")
    is_text_parts = isinstance(content, list) and any(isinstance(p, Mapping) and "text" in p for p in content)
    if _role(message) in _RESULT_ROLES and isinstance(content, int | float | Mapping | list) and not is_text_parts:
        rest["content"] = json.dumps(content, ensure_ascii=False)
    return {"content": "", **rest} if _raw_calls(message) and "value" not in rest else rest


def _read_call(call: Any, number: int, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if isinstance(function, Mapping) and isinstance(function.get("name"), str):
        arguments = parse_cell(function.get("arguments") or function.get("parameters") or {})
        if isinstance(arguments, Mapping):
            function = {"name": function["name"], "arguments": dict(arguments)}
            return {"id": call.get("id") or call_id(number), "type": "function", "function": function}
    raise RotaError(f"{where}: a tool call should have a name and an object of arguments, but is {call!r:.80}.")
