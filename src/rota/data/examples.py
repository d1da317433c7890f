"""Records that come with responses: one to imitate, or a better and a worse one."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rota.config.text import plain_name
from rota.config.values import Records
from rota.data.conversations import read_turns
from rota.data.fields import Keys, find
from rota.data.records import Record, is_text, located, make_record, warn_of_unused_fields
from rota.errors import RotaError, first_few

Warn = Callable[[str], object]

_RESPONSE_KEYS = ("output", "completion", "response", "answer", "solution", "chosen")


@dataclass(frozen=True)
class Example:
    record: Record
    # The responses to imitate, or the chosen and then the rejected ones. Training draws one from each list.
    sides: tuple[list[str], ...]


def read_demonstrations(source: str | Records, flag: str, keys: Keys, key: str | None, warn: Warn) -> list[Example]:
    """A conversation gives one for each of the assistant's turns. `key` is --response_key."""

    def read(fields: Mapping[str, Any], where: str) -> Iterator[Example]:
        names = [plain_name(key)] if key else _RESPONSE_KEYS
        found, prompts = find(fields, names), keys.find_prompts(fields)
        talk = next(iter(find(fields, [*(name for name in prompts if keys.prompt_key), "messages"]).values()), None)
        turns = read_turns(talk, where) if _is_conversation(talk) or "messages" in prompts else []
        if turns and turns[-1]["role"] == "assistant" and not key:
            for at, turn in enumerate(turns):
                if turn["role"] == "assistant" and at and turns[at - 1]["role"] == "user":
                    yield Example(
                        make_record({"messages": turns[:at]}, where, Keys()),
                        (_responses(turn["content"], "messages", where, may_be_none=False),),
                    )
        elif found:
            name, value = next(iter(found.items()))
            yield Example(make_record(fields, where, keys), (_responses(value, name, where, may_be_none=False),))
        else:
            raise RotaError(
                f"{where}: the record has no response. It should be text under {' or '.join(names)}, or a closing "
                f"assistant turn; it has {_names(fields)}. --response_key names another field."
            )

    return _read(source, flag, keys, read, warn)


def read_preferences(source: str | Records, flag: str, keys: Keys, warn: Warn) -> list[Example]:
    """llama-rlhf's records may have no rejected response. They give no pair, and are left out."""

    def read(fields: Mapping[str, Any], where: str) -> Iterator[Example]:
        found = find(fields, ["chosen", "rejected"])
        if len(found) < 2:
            raise RotaError(f"{where}: the record needs a chosen and a rejected response; it has {_names(fields)}.")
        record, chosen, rejected = _pair(fields, found["chosen"], found["rejected"], where, keys)
        worse = _responses(rejected, "rejected", where, may_be_none=True)
        better = _responses(chosen, "chosen", where, may_be_none=True)
        yield Example(record, (better, [text for text in worse if text not in better]))

    examples = _read(source, flag, keys, read, warn)
    unpaired = [example.record.where for example in examples if not all(example.sides)]
    if len(unpaired) == len(examples):
        raise RotaError(f"No record of --{flag} has a chosen response and another that is rejected.")
    if unpaired:
        warn(f"{len(unpaired)} record(s) have no pair of different responses, and are left out: {first_few(unpaired)}.")
    return [example for example in examples if all(example.sides)]


def _read(
    source: str | Records, flag: str, keys: Keys, read: Callable[[Any, str], Iterator[Example]], warn: Warn
) -> list[Example]:
    examples: list[Example] = []
    for fields, where in located(source, flag, keys, warn):
        if not isinstance(fields, Mapping):
            raise RotaError(f'{where}: a record should be an object such as {{"instruction": "...", ...}}.')
        sharegpt = find(fields, ["conversations"]).get("conversations")
        examples += read({"messages": sharegpt, **fields} if sharegpt else fields, where)
    if not examples:
        raise RotaError(f"--{flag} {source} holds no records.")
    warn_of_unused_fields(examples[0].record, replace(keys, label_key="unused"), warn)
    return examples


def _pair(fields: Mapping[str, Any], chosen: Any, rejected: Any, where: str, keys: Keys) -> tuple[Record, Any, Any]:
    """The prompt has a field of its own, or is what the two have in common."""
    if _is_conversation(chosen) and _is_conversation(rejected) and len(chosen) > 1:
        (*prompt, better), (*other, worse) = read_turns(chosen, where), read_turns(rejected, where)
        if prompt != other:
            raise RotaError(f"{where}: chosen and rejected should differ only in their last turn.")
        return make_record({"messages": prompt}, where, Keys()), [better], [worse]
    if isinstance(chosen, str) and isinstance(rejected, str) and not (keys.prompt_key or keys.find_prompts(fields)):
        common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - these are no paths
        cut = common.rfind("Assistant:") + len("Assistant:") if "Assistant:" in common else max(common.rfind(" "), 0)
        if common[:cut].strip():
            return make_record({"instruction": common[:cut]}, where, Keys()), chosen[cut:], rejected[cut:]
    return make_record(fields, where, keys), chosen, rejected


def _responses(value: Any, name: str, where: str, *, may_be_none: bool) -> list[str]:
    if _is_conversation(value):
        turns = read_turns(value, where)
        if [turn["role"] for turn in turns] != ["assistant"]:
            raise RotaError(f"{where}: '{name}' should be the assistant's one turn.")
        value = turns[0]["content"]
    options = value if isinstance(value, list | tuple) else [value]
    if not (options or may_be_none) or not all(isinstance(o, str | int | float) and is_text(str(o)) for o in options):
        raise RotaError(f"{where}: '{name}' should be text or a list of texts, but is {value!r:.60}.")
    return [str(option) for option in options]


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def _names(fields: Mapping[str, Any]) -> str:
    return first_few([str(name) for name in fields], limit=12) or "no fields"
