"""Tokenise what comes between two of the policy's turns: an environment's observation, or the results of tools.

The tokens that were sampled are never decoded and encoded again, and the conversation is never rendered as a whole,
since either could change what the policy has already seen. An observation is rendered after a stand-in for the policy's
turn, and only what follows that stand-in is appended.
"""

from collections.abc import Collection, Sequence
from typing import Any

from rota.data.conversations import Turn
from rota.data.escaping import Escaper
from rota.data.prompts import PLACEHOLDER, PromptFormat
from rota.data.records import Record
from rota.errors import RotaError

_QUESTION = {"role": "user", "content": "Q"}


class ObservationEncoder:
    """Turns observations into tokens. Their text stays text, so it can neither end a turn nor begin one."""

    def __init__(self, form: PromptFormat, stop_ids: Collection[int]) -> None:
        self._form = form
        self._stop_ids = stop_ids
        self._escaper = Escaper(form.tokenizer.tags)
        self._anchor = "\n" if form.tokenizer.encode_bare("\n") else "?"  # some tokenizers drop a line break
        self._anchor_ids = form.tokenizer.encode_bare(self._anchor)

    def encode(self, observation: str | Sequence[Turn], record: Record, last_action: int) -> list[int]:
        """Return the tokens from the end of the policy's turn, whose last token is given, to the start of its next."""
        messages = as_turns(observation)
        if self._form.chat_template is None:
            return self._encode(self._escaper.escape("\n\n".join(turn["content"] for turn in messages)))
        follows_a_call = messages[0]["role"] == "tool"
        stand_in = calling_turn(messages[0]) if follows_a_call else {"role": "assistant", "content": PLACEHOLDER}
        text = self._form.apply_as_is(self._escaper.escape([_QUESTION, stand_in, *messages]), record)
        _, found, rest = text.partition(PLACEHOLDER)
        if not found:
            what = "tool calls" if follows_a_call else "earlier turns of the assistant"
            raise RotaError(f"The chat template does not write {what}, so an episode cannot go on in it.")
        ids = self._encode(rest)
        stop = next((at for at, id_ in enumerate(ids) if id_ in self._stop_ids), len(ids))
        if follows_a_call:  # what comes before the stop token is the rest of the stand-in's call
            ids = ids[stop:]
            stop = 0
        closes_the_turn = stop < len(ids) and not self._form.tokenizer.spell(ids[:stop]).strip()
        # The template's stop token is needed only if the policy has not written one itself.
        return ids[stop + 1 :] if closes_the_turn and last_action in self._stop_ids else ids

    def check_tool_results(self, record: Record) -> None:
        """Refuse a chat template in which the model would not get to read a tool's result."""
        result = {"role": "tool", "name": "tool", "tool_call_id": call_id(0), "content": "Result5d1f"}
        if result["content"] not in self._form.tokenizer.spell(self.encode([result], record, -1)):
            raise RotaError(
                "The chat template does not write a tool's result after a call that ends in one of the model's stop "
                "tokens. Give a --chat_template that is made for tools."
            )

    def _encode(self, text: str) -> list[int]:
        """Encode a text after an anchor, which is then removed. Without one, SentencePiece would add a space."""
        tokenizer = self._form.tokenizer
        ids = tokenizer.encode_escaped(self._anchor + text, with_tags=True)
        if ids[: len(self._anchor_ids)] == self._anchor_ids:
            return ids[len(self._anchor_ids) :]
        return tokenizer.encode_escaped(text, with_tags=True)


def as_turns(observation: str | Sequence[Turn]) -> list[dict[str, Any]]:
    """Return an observation as messages. A text is the user's turn."""
    return [{"role": "user", "content": observation}] if isinstance(observation, str) else list(map(dict, observation))


def calling_turn(result: Turn) -> dict[str, Any]:
    """Return an assistant's turn that calls the tool of this result, with `PLACEHOLDER` as its only argument."""
    function = {"name": result.get("name", "tool"), "arguments": {"text": PLACEHOLDER}}
    call = {"id": result.get("tool_call_id", call_id(0)), "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def call_id(number: int) -> str:
    """Return an id for a tool call. Mistral's templates accept only nine letters and digits."""
    return f"call{number:05}"
