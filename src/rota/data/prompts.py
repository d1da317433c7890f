"""Prompts: records as the actor sees them, in their templates and as tokens."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from rota.config.groups.data import PromptFlags
from rota.config.prompting import INSTRUCTION
from rota.config.text import read_text
from rota.data.conversations import REASONING_KEYS, Turn
from rota.data.escaping import ESCAPE, Escaper, unescape
from rota.data.records import PROMPT_RULES, Record, with_prompt
from rota.data.tokenizers import Tokenizer
from rota.errors import RotaError, first_few
from rota.log import logger
from rota.reasoning import after_opening, has_marker, is_marker, open_marker
from rota.trajectory import Trajectory

# A message's text that no record holds. It shows where a chat template puts a message.
PLACEHOLDER = "Placeholder7c1e09b4"

_ENCODED_AT_ONCE = 512


@dataclass(frozen=True, slots=True)
class Prompt:
    """A record and its tokens."""

    index: int  # the record's place in its file
    record: Record
    ids: list[int]
    max_new_tokens: int  # under 1 if the prompt is too long
    repeat: int = 0  # how often it came earlier in its round, which happens if a round is larger than the file
    stop: tuple[str, ...] = ()  # the stop strings of the flag and of the record
    open_reasoning: str = ""  # a marker such as <think>, if the prompt ends inside the block that it opens
    episode_seed: int | None = None  # for an environment's `reset`; if None, each round draws one


@dataclass(frozen=True)
class Response:
    """A trajectory together with the prompt that it answers. This is what rewards and evaluations read."""

    prompt: Prompt
    trajectory: Trajectory
    other_keys: Mapping[str, Any] | None = None  # of its message, if it comes from a record and was not sampled

    @classmethod
    def to(cls, prompt: Prompt, trajectory: Trajectory) -> Self:
        """Return a sampled response. If an environment gave its episode a prompt, that replaces the record's."""
        if trajectory.episode and trajectory.episode.prompt is not None:
            record = with_prompt(prompt.record, trajectory.episode.prompt)
            prompt = replace(prompt, record=record, ids=trajectory.prompt_ids)
        return cls(prompt, trajectory)

    @property
    def ids(self) -> list[int]:
        """All tokens after the prompt, with any stop token."""
        return self.trajectory.response_ids

    @property
    def text(self) -> str:
        return self.trajectory.text

    @property
    def finished(self) -> bool:
        return self.trajectory.finished


@dataclass(frozen=True)
class Frame:
    """What a chat template writes after the last message's text."""

    after_user: str = ""  # up to the start of the response
    after_assistant: str = ""


@dataclass(frozen=True)
class PromptFormat:
    """How an instruction becomes a prompt: a tokenizer, and the templates around the instruction."""

    tokenizer: Tokenizer
    chat_template: str | None = None
    system_prompt: str | None = None
    prompt_template: str | None = None
    template_kwargs: Mapping[str, Any] | None = None
    allow_special_tokens: bool = False
    rules: int = PROMPT_RULES
    continues_final_message: bool = False  # whether `Model.sample` takes messages that end with an assistant's turn

    @property
    def escapes_special_tokens(self) -> bool:
        """Whether a special token that a message spells is tokenised as plain text."""
        return self.chat_template is not None and self.rules >= 2 and not self.allow_special_tokens

    def text(self, record: Record) -> str:
        """Return a record's instruction inside the prompt template."""
        template = self.prompt_template or INSTRUCTION
        if template == record.filled_template or INSTRUCTION not in template:
            return record.instruction
        return template.replace(INSTRUCTION, record.instruction)  # str.format would fail on braces as in \boxed{}

    def messages(self, record: Record) -> list[Turn]:
        """Return the chat turns of a prompt. A conversation that has a system turn of its own keeps it."""
        turns = record.turns
        turns[len(record.history)] = {**turns[len(record.history)], "content": self.text(record)}
        if self.system_prompt is not None and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": self.system_prompt})
        return turns

    def plain(self, record: Record) -> str:
        """Return the prompt without a chat template. The turns of a conversation become paragraphs."""
        return "\n\n".join(turn["content"] for turn in self.messages(record)[-len(record.turns) :])

    def render(self, record: Record) -> str:
        """Return the text of a record's prompt, which the response continues. It is escaped, for `encode_rendered`."""
        if self.chat_template is None:
            return self.plain(record)
        return self.render_chat(record)

    def render_chat(self, record: Record, response: Turn | None = None) -> str:
        """Return a record in the chat template: ready for the assistant's turn, or with `response` as that turn."""
        messages = self.messages(record)
        prefill = messages.pop() if record.prefill else None
        if response is not None:
            content = (prefill["content"] if prefill else "") + response["content"]
            return self.apply([*messages, {**(prefill or {}), **response, "content": content}], record)
        if prefill and not has_marker(prefill["content"]):
            # The turn is rendered and cut at the end of its text, as transformers' continue_final_message does.
            text = self.apply([*messages, {**prefill, "content": f"{prefill['content']}{PLACEHOLDER} "}], record)
            start, found, rest = text.rpartition(PLACEHOLDER)
            if found:
                return start if rest.startswith(" ") else start.rstrip()  # the template may trim a message
        text = self.apply(messages, record)
        if prefill:  # a template may strip or close the reasoning of a whole turn
            text += self.escape(after_opening(text, prefill["content"]), "assistant")
        return text

    def apply(self, messages: Sequence[Turn], record: Record) -> str:
        """Return messages in the chat template, with a record's variables. Unless a response ends them, one begins."""
        return self.apply_as_is([self.escape(message, message["role"]) for message in messages], record)

    def apply_as_is(self, messages: Sequence[Turn], record: Record) -> str:
        """Return what `apply` does, for messages that the caller has escaped."""
        assert self.chat_template is not None
        return self.tokenizer.render_chat(
            messages,
            self.chat_template,
            add_generation_prompt=messages[-1]["role"] != "assistant",
            kwargs={**(self.template_kwargs or {}), **self.escape(record.template_kwargs or {})},
        )

    def with_tools(self, schemas: Sequence[Mapping[str, Any]]) -> "PromptFormat":
        """Return this format with tools on offer, which the chat template describes from their JSON schemas."""
        return replace(self, template_kwargs={**(self.template_kwargs or {}), "tools": schemas}) if schemas else self

    def with_no_tools(self) -> "PromptFormat":
        return replace(self, template_kwargs={**(self.template_kwargs or {}), "tools": None})

    def encode(self, record: Record) -> list[int]:
        return self.encode_rendered([self.render(record)])[0]

    def encode_checked(self, record: Record) -> list[int]:
        """Return `encode`'s tokens, or raise the error that a record of a file would get."""
        return encode_prompts([record], self, 0, None)[0].ids

    def encode_rendered(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self.tokenizer.encode_all(texts, from_template=self.chat_template is not None)
        if not self.escapes_special_tokens:
            return encoded
        pairs = zip(texts, encoded, strict=True)
        return [self.tokenizer.encode_escaped(text) if ESCAPE in text else ids for text, ids in pairs]

    def escape(self, value: Any, role: str = "user") -> Any:
        """Return a message of that role, or a part of one, in the form in which the chat template gets it."""
        return self._escapers[role == "assistant"].escape(value) if self.escapes_special_tokens else value

    def writes(self, key: str, value: Any, text: str) -> bool:
        """Return whether the chat template reads a message's key, and has written its value if that is a text.

        transformers gives a template the reasoning under the key that it reads, whichever key the message has.
        """
        names = REASONING_KEYS if key in REASONING_KEYS else [str(key)]
        is_read = any(re.search(rf"""[.'"]{re.escape(name)}\b""", self.chat_template or "") for name in names)
        return is_read and (not isinstance(value, str) or value.strip() in text)

    def find_special_token(self, value: Any, role: str = "user") -> str | None:
        """Return the first special token that a message of that role, or a part of one, should not spell."""
        return self._escapers[role == "assistant"].find(value)

    @cached_property
    def _escapers(self) -> tuple[Escaper, Escaper]:
        """One for all other turns and one for the assistant's, in which the markers of reasoning stay tokens."""
        tokens = self.tokenizer.special_tokens
        return Escaper(tokens), Escaper(token for token in tokens if not is_marker(token))

    @cached_property
    def frame(self) -> Frame:
        """What the chat template writes after a message. It is empty if the template refuses a plain exchange."""
        if self.chat_template is None:
            return Frame()
        record = Record("Q", None, {}, "")
        try:
            after_user = self.apply([{"role": "user", "content": PLACEHOLDER}], record).partition(PLACEHOLDER)[2]
            exchange = [*record.turns, {"role": "assistant", "content": PLACEHOLDER}]
            after_assistant = self.apply(exchange, record).partition(PLACEHOLDER)[2]
        except RotaError:
            return Frame()
        return Frame(after_user, after_assistant)


def choose_format(config: PromptFlags, tokenizer: Tokenizer, rules: int = PROMPT_RULES) -> PromptFormat:
    """Return the format that the flags ask for, reading the chat template's file if one is named."""
    named = {"auto": tokenizer.chat_template, "none": None}
    if config.chat_template.lower() in named:
        template = named[config.chat_template.lower()]
    elif "{{" in config.chat_template:
        raise RotaError("--chat_template takes the name of a file, not the template itself. Save it to a file.")
    elif Path(config.chat_template).is_file():
        template = read_text(Path(config.chat_template))
        if "messages" not in template:
            raise RotaError(f"{config.chat_template} is no chat template: it never reads `messages`.")
    else:
        raise RotaError(f"--chat_template should be auto, none or a file, but is '{config.chat_template}'.")
    if template is None and config.system_prompt is not None:
        raise RotaError(
            "--system_prompt needs a chat template, and this run has none. "
            "Give --chat_template FILE, or put the text into --prompt_template."
        )
    if template is None and config.chat_template_kwargs:
        raise RotaError(
            "--chat_template_kwargs needs a chat template, and this run has none. "
            "Give --chat_template FILE, or leave it out."
        )
    _warn_of_unread_kwargs(config.chat_template_kwargs or {}, template, "--chat_template_kwargs")
    wording = config.system_prompt, config.prompt_template, config.chat_template_kwargs
    return PromptFormat(
        tokenizer, template, *wording, config.allow_special_tokens, rules, config.continue_final_message
    )


def encode_prompts(
    records: Sequence[Record],
    prompt_format: PromptFormat,
    max_seq_len: int,
    max_new_tokens: int | None,
    stop: Sequence[str] | None = None,
) -> list[Prompt]:
    """Tokenise the records. A prompt that leaves no room for a response is kept, with `max_new_tokens` under 1.

    A record that leaves its prompt to an environment gets no tokens.
    """
    own_kwargs = {name for record in records for name in record.template_kwargs or ()}
    _warn_of_unread_kwargs(own_kwargs, prompt_format.chat_template, "a record's chat_template_kwargs")
    common_stop = tuple(stop or ())
    prompts: list[Prompt] = []
    shared: dict[int, int] = {}  # one object for each id: a million prompts would otherwise take gigabytes
    for start in range(0, len(records), _ENCODED_AT_ONCE):
        batch = records[start : start + _ENCODED_AT_ONCE]
        texts = [_render(record, prompt_format) for record in batch]
        for record, text, ids in zip(batch, texts, prompt_format.encode_rendered(texts), strict=True):
            if not record.has_prompt:
                ids = []
            elif not ids:
                raise RotaError(f"{record.where}: the prompt comes to no tokens. Check the tokenizer and template.")
            allowed = min(max_seq_len - len(ids), max_new_tokens or max_seq_len)
            shared_ids = list(map(shared.setdefault, ids, ids))
            marker = open_marker(unescape(text), prompt_format.text(record))
            stops = common_stop + record.stop
            prompts.append(Prompt(len(prompts), record, shared_ids, allowed, stop=stops, open_reasoning=marker))
    return prompts


def _warn_of_unread_kwargs(names: Iterable[str], template: str | None, source: str) -> None:
    if unread := sorted(name for name in names if not re.search(rf"\b{re.escape(name)}\b", template or "")):
        reader = "The chat template never reads" if template else "There is no chat template to read"
        logger.warning(f"{reader} {first_few(unread)}, which {source} sets.")


def _render(record: Record, prompt_format: PromptFormat) -> str:
    if not record.has_prompt:
        return ""
    if record.history and prompt_format.chat_template is None:
        raise RotaError(
            f"{record.where}: a conversation of several turns needs a chat template, and this run has none. "
            "Give --chat_template FILE."
        )
    try:
        return prompt_format.render(record)
    except RotaError as error:
        raise RotaError(f"{record.where}: {error}") from None
