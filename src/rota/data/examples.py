"""Read records that come with responses: demonstrations for SFT, and chosen and rejected pairs for preferences."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from rota.config.iterables import SparseRecord
from rota.config.text import plain_name
from rota.config.values import Records
from rota.data.column_template import ColumnTemplate
from rota.data.conversations import Turn, as_messages, is_tool_call, other_keys, read_turns, same_turns
from rota.data.fields import Keys, find
from rota.data.notices import Notices
from rota.data.overrides import own_template_kwargs
from rota.data.records import Record, is_text, located, make_record, shared_keys
from rota.data.tool_conversations import has_tool_calls, read_tool_schemas, read_tool_turns
from rota.data.unused_fields import report_unused_fields
from rota.errors import RotaError, first_few

Fields = Mapping[str, Any]
Reply = str | Turn  # a response's text, or the assistant's whole message if that has other keys

_RESPONSE_KEYS = ("output", "completion", "response", "solution", "answer", "chosen", "target")
_UNUSED_WEIGHT = "have a turn whose 'weight' is not used, and which is learned as any other"


@dataclass(frozen=True)
class Example:
    """A prompt with the responses to train on."""

    record: Record
    # (responses,) for SFT, or (chosen, rejected) for preferences. Training draws one response from each list.
    sides: tuple[list[Reply], ...]
    # In a conversation with tool calls, all messages from the first response on. They are learned in one pass.
    conversation: Sequence[Turn] = ()

    @property
    def turns(self) -> list[list[Turn]]:
        """The sides, with each response as the assistant's message."""
        return [
            [{"role": "assistant", "content": reply} if isinstance(reply, str) else reply for reply in side]
            for side in self.sides
        ]


@dataclass(frozen=True)
class _Row:
    """One raw record, with all that is needed to read it."""

    fields: Fields
    where: str
    keys: Keys
    template: ColumnTemplate | None
    notices: Notices

    def warn(self, text: str) -> None:
        self.notices.warn(text, self.where)

    def messages(self, value: Any) -> Sequence[Fields] | None:
        return as_messages(value, self.keys.rules)

    def turns(self, messages: Sequence[Fields]) -> list[dict[str, Any]]:
        return read_turns(messages, self.where, self.keys.rules, self.warn)

    def record(self) -> Record:
        """Return the record whose prompt is in the row's own fields."""
        return make_record(self.fields, self.where, self.keys, self.template)

    def record_with(self, prompt: str | Sequence[Turn], *used_keys: str) -> Record:
        """Return the record with a prompt that was taken from its responses' fields, or from its conversation."""
        key = "instruction" if isinstance(prompt, str) else "messages"
        record = make_record({key: prompt}, self.where, replace(self.keys, prompt_key=None))
        if self.template:
            instruction = self.template.fill(record.instruction, self.fields, None, self.where)
            record = replace(record, instruction=instruction, filled_template=self.template.text)
            used_keys += self.template.keys
        kwargs = own_template_kwargs(self.fields, self.where)
        return replace(record, fields=self.fields, template_kwargs=kwargs, used_keys=used_keys)

    def example(self, record: Record, sides: tuple[list[Reply], ...], *used_keys: str) -> Example:
        """Return an example whose responses come from `used_keys`. Its label and its stop strings are not read."""
        for doubt in record.doubts:
            self.warn(doubt)
        kept = (key for key in record.used_keys if key != "stop" and key not in self.keys.labels)
        used = shared_keys([*kept, *used_keys, "chat_template_kwargs"])
        return Example(replace(record, label=None, used_keys=used), sides)


def read_demonstrations(source: str | Records, flag: str, keys: Keys, key: str | None) -> list[Example]:
    """Return the SFT examples in `source`. A conversation without tool calls gives one for each assistant turn.

    `flag` names the source in messages, and `key` is the value of --response_key.
    """
    names = [plain_name(key)] if key else _RESPONSE_KEYS

    def read(row: _Row) -> Iterator[Example]:
        schemas = read_tool_schemas(row.fields) if row.keys.rules >= 3 else []
        for example in _with_tool_calls(row, names) or read_without_calls(row):
            if example.conversation and schemas is None:
                raise RotaError(f"{row.where}: 'tools' should be a list of JSON schemas, each with a name.")
            yield _offering(example, schemas) if schemas else example

    def read_without_calls(row: _Row) -> Iterator[Example]:
        fields = row.fields
        conversation_key, conversation = ("", None) if key else _whole_conversation(row)
        # The first field that is present counts even if it is blank: the next would hold another kind of response.
        name = next((name for name in names if name in map(plain_name, fields) or find(fields, [name])), None)
        name = name or next((name for name in names if name in _columns(fields)), None)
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
                f"assistant turn; it has {_names(fields)}. --response_key names another field."
            )
        else:
            record = row.record()
            value = find(fields, [name]).get(name)
            if name == "answer" and find(fields, ["choices", "options"]):
                value = record.label  # the letter of the right choice
            if row.keys.rules >= 2 and _weight(value, row) == 0:
                row.warn(f"have the 'weight' 0 in the message under '{name}', and are left out")
            elif responses := _responses(value, name, row):
                if _weight(value, row) not in (None, 1):
                    row.warn(_UNUSED_WEIGHT)
                yield row.example(record, (responses,), name, *marks)
            else:
                row.warn(f"have nothing under '{name}', and are left out")

    return _read(source, flag, keys, names, read)


def read_preferences(source: str | Records, flag: str, keys: Keys) -> list[Example]:
    """Return the preference examples in `source`, each with its chosen and its rejected responses."""

    def read(row: _Row) -> Iterator[Example]:
        if not {"chosen", "rejected"} <= _columns(row.fields):
            raise RotaError(
                f"{row.where}: the record needs a chosen and a rejected response; it has {_names(row.fields)}."
            )
        record, chosen, rejected = _split_preference(row)
        if any(_weight(side, row) not in (None, 1) for side in find(row.fields, ["chosen", "rejected"]).values()):
            row.warn(_UNUSED_WEIGHT)
        good = _responses(chosen, "chosen", row)
        bad = [response for response in _responses(rejected, "rejected", row) if response not in good]
        if good and bad:
            yield row.example(record, (good, bad), "chosen", "rejected")
        else:
            row.warn("have no pair of different responses, and are left out")

    return _read(source, flag, keys, ["chosen", "rejected"], read)


def _split_preference(row: _Row) -> tuple[Record, Any, Any]:
    """Return a preference record's prompt, and its chosen and rejected values without that prompt."""
    chosen = find(row.fields, ["chosen"]).get("chosen")
    rejected = find(row.fields, ["rejected"]).get("rejected")
    chosen_messages = row.messages(chosen)
    rejected_messages = row.messages(rejected)

    # Both sides are whole conversations, which differ in their last turn.
    if chosen_messages and rejected_messages and len(chosen_messages) > 1:
        *prompt, chosen_turn = row.turns(chosen_messages)
        *rejected_prompt, rejected_turn = row.turns(rejected_messages)
        if not same_turns(prompt, rejected_prompt):
            raise RotaError(f"{row.where}: chosen and rejected should differ only in their last turn.")
        return _record_from_turns(_with_prompt_turns(prompt, row), row), [chosen_turn], [rejected_turn]

    # The prompt is under ShareGPT's `conversations`.
    if not row.keys.find_prompts(row.fields) and (conversation := row.messages(row.fields.get("conversations"))):
        return _record_from_turns(row.turns(conversation), row, "conversations"), chosen, rejected

    # Both sides are texts that start with the prompt.
    is_named = row.keys.prompt_key or (row.template and not row.template.has_instruction)
    are_texts = isinstance(chosen, str) and isinstance(rejected, str) and not (chosen_messages or rejected_messages)
    if not is_named and are_texts and (implied := _implied_prompt(row.fields, str(chosen), str(rejected))):
        row.warn("have no prompt, so it is taken to be what chosen and rejected both start with")
        return row.record_with(implied), str(chosen).removeprefix(implied), str(rejected).removeprefix(implied)

    return row.record(), chosen, rejected


def _read(
    source: str | Records, flag: str, keys: Keys, responses: Sequence[str], read: Callable[[_Row], Iterator[Example]]
) -> list[Example]:
    """Call `read` on every record in `source`, and return all the examples. Log what is left out or not used.

    `responses` are the keys under which `read` looks for responses.
    """
    examples: list[Example] = []
    notices = Notices()
    rows = list(located(source, flag, keys))
    template = ColumnTemplate.read(keys, [fields for fields, _ in rows], flag, responses)
    for fields, where in rows:
        if not isinstance(fields, Mapping):
            raise RotaError(f'{where}: a record should be an object such as {{"instruction": "...", ...}}.')
        examples += read(_Row(fields, where, keys, template, notices))
    notices.log()
    if not examples:
        raise RotaError(f"--{flag} holds no record to learn from.")
    # A conversation's last example has all its turns, and so shows best which fields only repeat them.
    report_unused_fields({example.record.where: example.record for example in examples}.values(), flag)
    return examples


def _columns(fields: Fields) -> set[str]:
    """Return the plain names of a record's fields, and of the columns in which its row had no value."""
    missing = fields.missing if isinstance(fields, SparseRecord) else ()
    return set(map(plain_name, [*fields, *missing]))


def _marks(row: _Row, *, is_conversation: bool) -> dict[str, bool]:
    """Return whether the response is good, by the key of each field that says so, as in unpaired preference data.

    Beside any other kind of response, a `label` that is false may be the answer to a question.
    """
    has_completion = "completion" in map(plain_name, row.fields)
    names = ["label"] if has_completion or (is_conversation and row.keys.rules >= 2) else []
    names += ["kto_tag"] if row.keys.rules >= 2 else []
    values = {name: str(value).lower() for name, value in find(row.fields, names).items()}
    return {name: value == "true" for name, value in values.items() if value in ("true", "false")}


def _weight(value: Any, row: _Row) -> Any:
    """Return the weight of the last message in a field's value, or None if it has none."""
    messages = row.messages(value)
    return messages[-1].get("weight") if messages and isinstance(messages[-1], Mapping) else None


def _whole_conversation(row: _Row) -> tuple[str, Sequence[Fields] | None]:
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
        *prompt, answer = _with_prompt_turns(turns, row)
        weight = _weight(messages, row) if row.keys.rules >= 2 else None
        return name, [*({**turn, "weight": 0} for turn in prompt), {**answer, "weight": weight}]
    return "", None


def _with_tool_calls(row: _Row, response_keys: Sequence[str]) -> list[Example]:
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
    example = row.example(_record_from_turns(turns[:first], row), ([turns[first]],), *found)
    return [replace(example, conversation=turns[first:])]


def _offering(example: Example, schemas: Sequence[Fields]) -> Example:
    """Return an example whose chat template gets the schemas of its record's tools."""
    record = example.record
    kwargs = {"tools": schemas, **(record.template_kwargs or {})}
    used_keys = shared_keys([*record.used_keys, "tools"])
    return replace(example, record=replace(record, template_kwargs=kwargs, used_keys=used_keys))


def _each_answer(messages: Sequence[Fields], row: _Row, used_keys: Sequence[str]) -> Iterator[Example]:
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
            row.warn(_UNUSED_WEIGHT)
        follows_user = index > 0 and turns[index - 1]["role"] == "user"
        if follows_user and turn["content"].strip():
            responses = _responses([turn] if row.keys.rules >= 2 else turn["content"], "messages", row)
            yield row.example(_record_from_turns(turns[:index], row), (responses,), *used_keys)
        else:
            row.warn("have an assistant's turn that is blank or follows no user's, and is not learned")


def _with_prompt_turns(turns: Sequence[Turn], row: _Row) -> Sequence[Turn]:
    """Return `turns` with the messages of the record's prompt field in front, unless they already start with them."""
    prompts = (value for name, value in row.keys.find_prompts(row.fields).items() if name != "messages")
    prompt_turns = row.turns(row.messages(next(prompts, None)) or [])
    if same_turns(turns[: len(prompt_turns)], prompt_turns):
        return turns
    return [*prompt_turns, *turns]


def _record_from_turns(turns: Sequence[Turn], row: _Row, *used_keys: str) -> Record:
    """Return a record whose prompt is `turns`. If they have no system turn, a system prompt field provides one."""
    key, system_prompt = next(iter(find(row.fields, ["system", "system_prompt"]).items()), (None, None))
    if key is None or any(turn["role"] == "system" for turn in turns):
        return row.record_with(turns, *used_keys)
    return row.record_with([{"role": "system", "content": system_prompt}, *turns], key, *used_keys)


def _implied_prompt(fields: Fields, chosen: str, rejected: str) -> str:
    """Return the prompt that `chosen` and `rejected` both start with, or "" if there is none.

    Two responses often start alike, so their common prefix counts only if no other field could be the prompt.
    """
    if Keys().find_prompts(fields):
        return ""
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - these are not paths
    if "Assistant:" in common:
        return common[: common.rfind("Assistant:") + len("Assistant:")]
    other_values = (value for name, value in fields.items() if plain_name(name) not in ("chosen", "rejected"))
    if not all(isinstance(value, int | float) for value in other_values):
        return ""
    return common.rpartition(" ")[0].rstrip()  # up to the last whole word


def _responses(value: Any, name: str, row: _Row) -> list[Reply]:
    """Return the non-blank responses in the field `name`, whose value is a text, a list of texts or one turn."""
    if messages := row.messages(value):
        turns = row.turns(messages)
        if [turn["role"] for turn in turns] != ["assistant"]:
            raise RotaError(f"{row.where}: '{name}' should be the assistant's one turn.")
        if other_keys(turns[0]) and turns[0]["content"].strip() and is_text(turns):
            return [turns[0]]
        value = turns[0]["content"]
    if value is None:
        return []
    options = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(option, str | int | float) and is_text(str(option)) for option in options):
        raise RotaError(f"{row.where}: '{name}' should be text or a list of texts, but is {value!r:.60}.")
    if isinstance(value, str) and _looks_like_list(value):
        row.warn(f"have text that looks like a list under '{name}'. It is taken as one response, brackets and all")
    return [str(option) for option in options if str(option).strip()]


def _looks_like_list(text: str) -> bool:
    ends = (text[:2], text[-2:])
    return text == "[]" or ends in (('["', '"]'), ("['", "']"), ("[{", "}]"))


def _names(fields: Fields) -> str:
    """Return the record's field names as text for an error message."""
    return first_few([str(name) for name in fields], limit=12) or "no fields"
