"""Read the records of supervised fine-tuning, each of which has a prompt and the responses to learn."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from rota.config.text import plain_name
from rota.config.values import Records
from rota.data.conversations import is_tool_call
from rota.data.examples import (
    UNUSED_WEIGHT,
    Example,
    Fields,
    Row,
    column_names,
    last_weight,
    listed_names,
    read_examples,
    record_from_turns,
    responses_in,
    with_prompt_turns,
)
from rota.data.fields import Keys, find
from rota.data.records import shared_keys
from rota.data.tool_conversations import has_tool_calls, read_tool_schemas, read_tool_turns
from rota.errors import RotaError

_RESPONSE_KEYS = ("output", "completion", "response", "solution", "answer", "chosen", "target")


def read_demonstrations(source: str | Records, flag: str, keys: Keys, key: str | None) -> list[Example]:
    """Return the SFT examples in `source`. A conversation without tool calls gives one for each assistant turn.

    `flag` names the source in messages, and `key` is the value of --response_key.
    """
    names = [plain_name(key)] if key else _RESPONSE_KEYS

    def read(row: Row) -> Iterator[Example]:
        schemas = read_tool_schemas(row.fields) if row.keys.rules >= 3 else []
        for example in _with_tool_calls(row, names) or read_without_calls(row):
            if example.conversation and schemas is None:
                raise RotaError(f"{row.where}: 'tools' should be a list of JSON schemas, each with a name.")
            yield _offering(example, schemas) if schemas else example

    def read_without_calls(row: Row) -> Iterator[Example]:
        fields = row.fields
        conversation_key, conversation = ("", None) if key else _whole_conversation(row)
        # The first field that is present counts even if it is blank: the next would hold another kind of response.
        name = next((name for name in names if name in map(plain_name, fields) or find(fields, [name])), None)
        name = name or next((name for name in names if name in column_names(fields)), None)
        marks = _marks(row, is_conversation=conversation is not None)
        if bad := [mark for mark, is_good in marks.items() if not is_good]:
            row.warn(f"have '{bad[0]}' set to false, which marks a completion as bad, and are left out")
        elif conversation:
            used = [conversation_key, *marks]
            if name in ("output", "completion", "response"):
                row.warn(f"end in the assistant's turn, which is learned in place of '{name}'. --response_key chooses")
                used.append(name)
            yield from _each_answer(conversation, row, used)
        elif name is None:
            raise RotaError(
                f"{row.where}: the record has no response. It should be text under {' or '.join(names)}, or a closing "
                f"assistant turn; it has {listed_names(fields)}. --response_key names another field."
            )
        else:
            record = row.record()
            value = find(fields, [name]).get(name)
            if name == "answer" and find(fields, ["choices", "options"]):
                value = record.label  # the letter of the right choice
            if row.keys.rules >= 2 and last_weight(value, row) == 0:
                row.warn(f"have the 'weight' 0 in the message under '{name}', and are left out")
            elif responses := responses_in(value, name, row):
                if last_weight(value, row) not in (None, 1):
                    row.warn(UNUSED_WEIGHT)
                yield row.example(record, (responses,), name, *marks)
            else:
                row.warn(f"have nothing under '{name}', and are left out")

    return read_examples(source, flag, keys, names, read)


def _marks(row: Row, *, is_conversation: bool) -> dict[str, bool]:
    """Return whether the response is good, by the key of each field that says so, as in unpaired preference data.

    Beside any other kind of response, a `label` that is false may be the answer to a question.
    """
    has_completion = "completion" in map(plain_name, row.fields)
    names = ["label"] if has_completion or (is_conversation and row.keys.rules >= 2) else []
    names += ["kto_tag"] if row.keys.rules >= 2 else []
    values = {name: str(value).lower() for name, value in find(row.fields, names).items()}
    return {name: value == "true" for name, value in values.items() if value in ("true", "false")}


def _whole_conversation(row: Row) -> tuple[str, Sequence[Fields] | None]:
    """Return the key and the messages of a conversation that ends with its response, if the record has one."""
    names = row.keys.prompts if row.keys.prompt_key else ["messages", "conversations", "chosen"]
    if not row.keys.prompt_key and not row.keys.find_prompts(row.fields):
        names = [*names, "conversation"]
    for name, value in find(row.fields, names).items():
        messages = row.messages(value)
        if not messages or len(messages) < 2:
            continue
        turns = row.turns(messages)
        if turns[-1]["role"] != "assistant":
            continue
        if name != "chosen":
            return name, messages
        # Under `chosen`, only the last turn is known to be good. A weight of 0 keeps the others out of training.
        *prompt, answer = with_prompt_turns(turns, row)
        weight = last_weight(messages, row) if row.keys.rules >= 2 else None
        return name, [*({**turn, "weight": 0} for turn in prompt), {**answer, "weight": weight}]
    return "", None


def _with_tool_calls(row: Row, response_keys: Sequence[str]) -> list[Example]:
    """Return the one example of a conversation in which the assistant calls tools, or nothing for any other record.

    If the conversation does not end with the assistant's turn, a response's field may go on with it. Then only the
    turns of that field are learned.
    """
    names = row.keys.prompts if row.keys.prompt_key else ["messages", "conversations", "conversation", "prompt"]
    found = dict(islice(find(row.fields, names).items(), 1))
    response = dict(islice(find(row.fields, response_keys).items(), 1))
    messages = [m for value in found.values() for m in row.messages(value) or [{"role": "user", "content": value}]]
    added = [m for value in response.values() for m in row.messages(value) or [{"role": "assistant", "content": value}]]
    if row.keys.rules < 3 or not has_tool_calls([*messages, *added]):
        return []
    turns = read_tool_turns(messages, row.where)
    if added and turns and turns[-1]["role"] != "assistant":
        learned = read_tool_turns([*messages, *added], row.where)[len(turns) :]
        turns = [*({**turn, "weight": 0} for turn in turns), *learned]
        found |= response
    roles = [turn["role"] for turn in turns]
    first = roles.index("assistant") if "assistant" in roles else 0
    if roles[first - 1 : first] != ["user"]:
        raise RotaError(
            f"{row.where}: a conversation with tool calls should have a user's turn and then the assistant's."
        )
    example = row.example(record_from_turns(turns[:first], row), ([turns[first]],), *found)
    return [replace(example, conversation=turns[first:])]


def _offering(example: Example, schemas: Sequence[Fields]) -> Example:
    """Return an example whose chat template gets the schemas of its record's tools."""
    record = example.record
    kwargs = {"tools": schemas, **(record.template_kwargs or {})}
    used_keys = shared_keys([*record.used_keys, "tools"])
    return replace(example, record=replace(record, template_kwargs=kwargs, used_keys=used_keys))


def _each_answer(messages: Sequence[Fields], row: Row, used_keys: Sequence[str]) -> Iterator[Example]:
    """Yield an example for each assistant turn whose weight is not 0, with the earlier turns as its prompt."""
    turns = row.turns(messages)
    if all(
        message.get("weight") == 0 for message, turn in zip(messages, turns, strict=True) if turn["role"] == "assistant"
    ):
        row.warn("have the 'weight' 0 in every assistant's turn, and are left out")
    for index, turn in enumerate(turns):
        weight = messages[index].get("weight")
        if is_tool_call(turn) and weight != 0 and row.keys.rules >= 2:
            raise RotaError(
                f"{row.where}: a conversation to learn from should have no images or tool calls, but has "
                f"{messages[index]!r:.80}. Write the call as the text of an assistant's turn, or give it the weight 0."
            )
        if turn["role"] != "assistant" or weight == 0:
            continue
        if weight not in (None, 1):
            row.warn(UNUSED_WEIGHT)
        follows_user = index > 0 and turns[index - 1]["role"] == "user"
        if follows_user and turn["content"].strip():
            responses = responses_in([turn] if row.keys.rules >= 2 else turn["content"], "messages", row)
            yield row.example(record_from_turns(turns[:index], row), (responses,), *used_keys)
        else:
            row.warn("have an assistant's turn that is blank or follows no user's, and is not learned")
