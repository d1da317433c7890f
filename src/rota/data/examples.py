"""A prompt with its responses, and what the readers of demonstrations and of preferences have in common."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rota.config.iterables import SparseRecord
from rota.config.text import plain_name
from rota.config.values import Records
from rota.data.column_template import ColumnTemplate
from rota.data.conversations import Turn, as_messages, other_keys, read_turns, same_turns
from rota.data.fields import Keys, find
from rota.data.notices import Notices
from rota.data.overrides import own_template_kwargs
from rota.data.records import Record, is_text, located, make_record, shared_keys
from rota.data.unused_fields import report_unused_fields
from rota.errors import RotaError, first_few

Fields = Mapping[str, Any]
Reply = str | Turn  # a response's text, or the assistant's whole message if that has other keys

UNUSED_WEIGHT = "have a turn whose 'weight' is not used, and which is learned as any other"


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
class Row:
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


def read_examples(
    source: str | Records, flag: str, keys: Keys, responses: Sequence[str], read: Callable[[Row], Iterator[Example]]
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
        examples += read(Row(fields, where, keys, template, notices))
    notices.log()
    if not examples:
        raise RotaError(f"--{flag} holds no record to learn from.")
    # A conversation's last example has all its turns, and so shows best which fields only repeat them.
    report_unused_fields({example.record.where: example.record for example in examples}.values(), flag)
    return examples


def column_names(fields: Fields) -> set[str]:
    """Return the plain names of a record's fields, and of the columns in which its row had no value."""
    missing = fields.missing if isinstance(fields, SparseRecord) else ()
    return set(map(plain_name, [*fields, *missing]))


def last_weight(value: Any, row: Row) -> Any:
    """Return the weight of the last message in a field's value, or None if it has none."""
    messages = row.messages(value)
    return messages[-1].get("weight") if messages and isinstance(messages[-1], Mapping) else None


def with_prompt_turns(turns: Sequence[Turn], row: Row) -> Sequence[Turn]:
    """Return `turns` with the messages of the record's prompt field in front, unless they already start with them."""
    prompts = (value for name, value in row.keys.find_prompts(row.fields).items() if name != "messages")
    prompt_turns = row.turns(row.messages(next(prompts, None)) or [])
    if same_turns(turns[: len(prompt_turns)], prompt_turns):
        return turns
    return [*prompt_turns, *turns]


def record_from_turns(turns: Sequence[Turn], row: Row, *used_keys: str) -> Record:
    """Return a record whose prompt is `turns`. If they have no system turn, a system prompt field provides one."""
    key, system_prompt = next(iter(find(row.fields, ["system", "system_prompt"]).items()), (None, None))
    if key is None or any(turn["role"] == "system" for turn in turns):
        return row.record_with(turns, *used_keys)
    return row.record_with([{"role": "system", "content": system_prompt}, *turns], key, *used_keys)


def responses_in(value: Any, name: str, row: Row) -> list[Reply]:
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


def listed_names(fields: Fields) -> str:
    """Return the record's field names as text for an error message."""
    return first_few([str(name) for name in fields], limit=12) or "no fields"
