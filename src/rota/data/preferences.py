"""Read the records of reward models and DPO, each of which has a chosen and a rejected response."""

import os
from collections.abc import Iterator
from typing import Any

from rota.config.text import plain_name
from rota.config.values import Records
from rota.data.conversations import same_turns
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
from rota.data.records import Record
from rota.errors import RotaError


def read_preferences(source: str | Records, flag: str, keys: Keys) -> list[Example]:
    """Return the preference examples in `source`, each with its chosen and its rejected responses."""

    def read(row: Row) -> Iterator[Example]:
        if not {"chosen", "rejected"} <= column_names(row.fields):
            raise RotaError(
                f"{row.where}: the record needs a chosen and a rejected response; it has {listed_names(row.fields)}."
            )
        record, chosen, rejected = _split_preference(row)
        if any(last_weight(side, row) not in (None, 1) for side in find(row.fields, ["chosen", "rejected"]).values()):
            row.warn(UNUSED_WEIGHT)
        good = responses_in(chosen, "chosen", row)
        bad = [response for response in responses_in(rejected, "rejected", row) if response not in good]
        if good and bad:
            yield row.example(record, (good, bad), "chosen", "rejected")
        else:
            row.warn("have no pair of different responses, and are left out")

    return read_examples(source, flag, keys, ["chosen", "rejected"], read)


def _split_preference(row: Row) -> tuple[Record, Any, Any]:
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
        return record_from_turns(with_prompt_turns(prompt, row), row), [chosen_turn], [rejected_turn]

    # The prompt is under ShareGPT's `conversations`.
    if not row.keys.find_prompts(row.fields) and (conversation := row.messages(row.fields.get("conversations"))):
        return record_from_turns(row.turns(conversation), row, "conversations"), chosen, rejected

    # Both sides are texts that start with the prompt.
    is_named = row.keys.prompt_key or (row.template and not row.template.has_instruction)
    are_texts = isinstance(chosen, str) and isinstance(rejected, str) and not (chosen_messages or rejected_messages)
    if not is_named and are_texts and (implied := _implied_prompt(row.fields, str(chosen), str(rejected))):
        row.warn("have no prompt, so it is taken to be what chosen and rejected both start with")
        return row.record_with(implied), str(chosen).removeprefix(implied), str(rejected).removeprefix(implied)

    return row.record(), chosen, rejected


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
