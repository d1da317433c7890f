"""Tools: the user's functions that the policy may call."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import deepcopy
from typing import Any

from rota.data.completions import completion_ids
from rota.data.notices import Notices
from rota.data.observations import ObservationEncoder, call_id, calling_turn
from rota.data.prompts import PLACEHOLDER, Prompt, PromptFormat
from rota.data.records import Record
from rota.environments.tool_calls import CallParser, ParsedTurn, ToolCall
from rota.errors import RotaError
from rota.functions import USER_ERRORS, Function, function_name
from rota.log import logger
from rota.trajectory import Episode, Message

ERROR_KEY = "error"  # a tool's message has this key, with True, if its content is an error's text

_CALLS_BEFORE_A_WARNING = 8


def tool_schemas(functions: Sequence[Function]) -> list[dict[str, Any]]:
    """Return the JSON schema of each tool, which transformers makes from its type hints and its docstring."""
    if not functions:
        return []
    from transformers.utils.chat_template_utils import get_json_schema

    names = list(map(function_name, functions))
    schemas = []
    for name, function in zip(names, functions, strict=True):
        if names.count(name) > 1:
            raise RotaError(f"--tools has two functions called {name}. Rename one of them.")
        try:
            schemas.append(get_json_schema(function))
        except Exception as error:  # transformers has classes of its own for these, and fails on other callables
            raise RotaError(
                f"--tools: {name} cannot be described to the model. It should be a function with type hints, and with "
                f"a docstring that has each parameter under 'Args:'. {error}"
            ) from None
    return schemas


class Toolbox:
    """The tools on offer. It finds their calls in the policy's turns, and runs them."""

    def __init__(self, functions: Sequence[Function], form: PromptFormat, model_type: str | None) -> None:
        self._functions = {function_name(function): function for function in functions}
        self._form = form
        self._parser = CallParser(form.tokenizer, model_type, (form.template_kwargs or {})["tools"])

    def check_template(self, stop_ids: Collection[int]) -> None:
        """Refuse a chat template that does not offer the tools, or whose calls cannot be read."""
        form = self._form
        record = Record("Q", None, {}, "")
        name = next(iter(self._functions))
        if form.chat_template is None or form.render(record) == form.with_no_tools().render(record):
            lacking = "this run has none" if form.chat_template is None else "this one never mentions them"
            raise RotaError(
                f"--tools needs a chat template that describes tools to the model, and {lacking}. Use a model that "
                "was trained to call tools, or give --chat_template FILE."
            )
        ObservationEncoder(form, stop_ids).check_tool_results(record)
        prompt = Prompt(0, record, form.encode(record), 1)
        written = completion_ids(form, prompt, calling_turn({"name": name}), stop_ids, Notices())
        text = form.tokenizer.decode(written[:-1])
        if list(self.parse(text, prompt.ids).calls) != [ToolCall(name, {"text": PLACEHOLDER})]:
            raise RotaError(
                f"The chat template writes a tool call as {text!r:.200}, which neither transformers nor Rota can "
                "parse. Add a response_template to the model's tokenizer_config.json, or give a --chat_template that "
                "writes a call as a JSON object with a name and arguments."
            )

    def parse(self, text: str, ids_before: Sequence[int]) -> ParsedTurn:
        """Return the calls in the text of a turn, which follows these tokens."""
        return self._parser.parse(text, self._form.tokenizer.spell(ids_before))

    def run(self, turn: ParsedTurn, call: Callable[..., Any]) -> Iterator[Message]:
        """Run a turn's calls in their order through `call`, and yield a message with the result of each."""
        if turn.is_malformed:
            yield _error(0, "unknown", "the tool call cannot be read. Write it in the form that was shown.")
        for number, tool_call in enumerate(turn.calls):
            yield self._run_one(number, tool_call, call)

    def _run_one(self, number: int, tool_call: ToolCall, call: Callable[..., Any]) -> Message:
        name = tool_call.name
        if name not in self._functions:
            return _error(number, name, f"there is no tool {name}. The tools are {', '.join(self._functions)}.")
        try:
            result = call(self._functions[name], **deepcopy(tool_call.arguments))
            is_json = isinstance(result, dict | list | tuple)
            return _result(
                number, name, json.dumps(result, ensure_ascii=False, default=str) if is_json else str(result)
            )
        except USER_ERRORS as error:
            return _error(number, name, f"{type(error).__name__}: {error}")


def assistant_message(turn: ParsedTurn) -> Message:
    """Return a turn of the policy as a chat message, with its calls in the form that chat templates take."""
    calls = [
        {"id": call_id(number), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for number, call in enumerate(turn.calls)
    ]
    return {"role": "assistant", "content": turn.content, **({"tool_calls": calls} if calls else {})}


def after_timeout(turn: ParsedTurn, results: Sequence[Message], limit: str) -> list[Message]:
    """Return all results of a turn, given those that had come when its next call ran out of time."""
    messages = list(results)
    reason = f"the tool took longer than {limit}."
    for call in turn.calls[len(messages) :]:
        messages.append(_error(len(messages), call.name, reason))
        reason = "this call was not made, because an earlier one took too long."
    return messages


def warn_if_all_calls_fail(episodes: Sequence[Episode]) -> None:
    """Warn if many tool calls have all given errors, since only the model reads those and the tool may be broken."""
    results = [m for episode in episodes for m in episode.messages if m["role"] == "tool"]
    if len(results) >= _CALLS_BEFORE_A_WARNING and all(ERROR_KEY in result for result in results):
        logger.warning(f"All {len(results)} tool calls have failed, the first with {results[0]['content']!r:.200}.")


def _error(number: int, name: str, reason: str) -> Message:
    return _result(number, name, f"Error: {reason}") | {ERROR_KEY: True}


def _result(number: int, name: str, text: str) -> Message:
    content = text.encode(errors="replace").decode()  # half of a surrogate pair is not text
    return {"role": "tool", "name": name, "tool_call_id": call_id(number), "content": content}
