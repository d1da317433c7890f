"""Prepares the report's episodes: picks a group to show side by side, and splits each episode into its turns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import Any

from rota.data.tokenizers import Tokenizer
from rota.monitoring.health import Line, finite_value
from rota.monitoring.html.tokens import Scale, Span, action_mask, measures, shaded_spans

# A long episode is shown as its first and its last turns.
_FIRST_TURNS = 12
_LAST_TURNS = 4


@dataclass(frozen=True)
class Turn:
    """One turn of the policy, and what came back."""

    number: int
    spans: list[Span]
    reward: float | None
    observations: list[tuple[str, Any]]  # who sent each, and its text
    skipped: int  # the turns before it that are not shown


def pick_group(records: Sequence[Line]) -> list[Line]:
    """Return the group of episodes whose rewards differ most, or nothing if no prompt has several episodes."""
    groups = defaultdict(list)
    for record in records:
        if isinstance(record.get("group"), int) and finite_value(record, "reward") is not None:
            groups[record["group"]].append(record)

    def spread(group: Sequence[Line]) -> float:
        rewards = [record["reward"] for record in group]
        return max(rewards) - min(rewards)

    return max((group for group in groups.values() if len(group) > 1), key=spread, default=[])


def turns_of(record: Line, tokenizer: Tokenizer | None, scales: Sequence[Scale]) -> list[Turn]:
    """Return the turns of an episode, or nothing for a single response or a record that does not add up."""
    actions = list(compress(record["response_ids"], action_mask(record)))
    lengths = _list_of(record, "turn_lengths", int)
    if sum(lengths) != len(actions) or min(lengths, default=0) < 1:
        return []
    rewards = dict(enumerate(_list_of(record, "turn_rewards", object)))
    observations = _observations(_list_of(record, "messages", dict))
    rows = measures(record, scales)
    ends = list(accumulate(lengths))
    shown = [index for index in range(len(lengths)) if not _FIRST_TURNS <= index < len(lengths) - _LAST_TURNS]
    turns = []
    for before, index in zip([-1, *shown], shown, strict=False):
        own = slice(ends[index] - lengths[index], ends[index])
        spans = shaded_spans(actions[own], {scale: row[own] for scale, row in rows.items()}, tokenizer)
        reward = finite_value({"reward": rewards.get(index)}, "reward")
        turns.append(Turn(index + 1, spans, reward, observations[index], skipped=index - before - 1))
    return turns


def transcript(result: Line) -> Any:
    """Return the answer of a held-out result. For an episode, that is each of its messages on a line."""
    messages = _list_of(result, "messages", dict)
    lines = [f"{_sender(message)}: {message.get('tool_calls') or message.get('content')}" for message in messages]
    return "\n".join(lines) or result.get("output", "")


def _observations(messages: Sequence[Line]) -> dict[int, list[tuple[str, Any]]]:
    """Return the messages that follow each of the policy's turns, by that turn's index."""
    by_turn = defaultdict(list)
    index = -1
    for message in messages:
        if message.get("role") == "assistant":
            index += 1
        else:
            by_turn[index].append((_sender(message), message.get("content", "")))
    return by_turn


def _sender(message: Line) -> str:
    """Return who wrote a message. The stored roles are those of a chat, even if the episode is plain text."""
    if message.get("role") == "tool":
        return f"tool {message.get('name', '')}"
    return "model" if message.get("role") == "assistant" else "environment"


def _list_of(record: Line, key: str, kind: type) -> list[Any]:
    row = record.get(key)
    return row if isinstance(row, list) and all(isinstance(item, kind) for item in row) else []
