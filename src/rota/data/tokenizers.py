"""SentencePiece, tiktoken and Hugging Face tokenizers behind one interface."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import sentencepiece

from rota.data.escaping import EscapedEncoder, split_at_tokens, unescape
from rota.data.tokenizer_saving import save_tokenizer
from rota.errors import RotaError

Messages = Sequence[Mapping[str, Any]]

SENTENCEPIECE_FILE = "tokenizer.model"
TEMPLATE_FILE = "chat_template.jinja"
_TURN_TOKEN = re.compile(r"<[|\uff5c](?:user|assistant|system|im_start|im_end)[|\uff5c]>", re.IGNORECASE)
_TAG = re.compile(r"<.+>|\[.+\]")
_HIDDEN_ROLES = ("bos", "eos", "pad", "unk", "cls", "sep", "mask")
_FRAMING_TOKEN = re.compile(
    r"^</?s>$|(?<![a-z])(?:pad|unk|bos|eos|(?:start|begin|end)_?of_?text)(?![a-z])", re.IGNORECASE
)


class Tokenizer(ABC):
    """The interface through which Rota uses any tokenizer. Create one with `load_tokenizer`."""

    path: Path
    size: int  # the vocabulary size, without tokens that were added after the model was trained
    eos_id: int | None
    pad_id: int | None = None
    chat_template: str | None
    response_template: Mapping[str, Any] | None = None  # by which transformers parses a response's tool calls
    turn_ends: Sequence[int] = ()  # stop tokens that no config names
    today: date  # the date that a chat template gets from `strftime_now`

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Encode a text that starts a sequence, with the special tokens that the tokenizer adds, such as BOS."""

    @abstractmethod
    def encode_bare(self, text: str) -> list[int]:
        """Encode a text without adding any special tokens."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, without tokens such as BOS, EOS and padding. Tags such as <think> stay in it."""

    @abstractmethod
    def save(self, folder: Path, chat_template: str | None) -> None:
        """Write the files that `load_tokenizer` reads, with this template in place of the tokenizer's."""

    @property
    @abstractmethod
    def vocabulary(self) -> Mapping[str, int]:
        """The id of each token."""

    @property
    @abstractmethod
    def special_tokens(self) -> Mapping[str, int]:
        """The id of each special token that a rendered chat template can spell."""

    @property
    def tags(self) -> Mapping[str, int]:
        """The special tokens, and the added tokens such as <tool_call> that are not marked as special."""
        return self.special_tokens

    @abstractmethod
    def encode_escaped(self, text: str, *, with_tags: bool = False) -> list[int]:
        """Encode a text that a chat template rendered. The escaped special tokens in it are encoded as plain text.

        `with_tags` does the same for all the `tags`.
        """

    @abstractmethod
    def encode_all(self, texts: Sequence[str], *, from_template: bool) -> list[list[int]]:
        """Encode a batch of texts that each start a sequence.

        Set `from_template` for texts that a chat template rendered. A template writes all the special tokens itself, so
        adding more would double the BOS.
        """

    @abstractmethod
    def spell(self, ids: Sequence[int]) -> str:
        """Return the text of `ids` including the special tokens that `decode` leaves out."""

    @abstractmethod
    def _render(self, messages: Messages, template: str, variables: Mapping[str, Any]) -> str: ...

    def render_chat(
        self, messages: Messages, template: str, *, add_generation_prompt: bool, kwargs: Mapping[str, Any] | None = None
    ) -> str:
        """Apply a Jinja chat template to the messages, and return the text. `kwargs` are further variables for it."""
        variables = {**(kwargs or {}), "add_generation_prompt": add_generation_prompt}
        try:
            return self._render(messages, _on_day(template, self.today), variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RotaError(f"The chat template fails: {error}.") from None

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Return whether each id means the same token to both tokenizers.

        One of them may have extra tokens, such as a padding token.
        """
        smaller, larger = sorted((self.vocabulary, other.vocabulary), key=len)
        # Llama 3.1 gave names to tokens that Llama 3 had only reserved.
        reserved = {id_ for vocab in (smaller, larger) for name, id_ in vocab.items() if name.startswith("<|reserved_")}
        return self.size == other.size and all(id_ in reserved for _, id_ in smaller.items() - larger.items())


class SentencePieceTokenizer(Tokenizer):
    """A bare SentencePiece model, such as Llama 2's tokenizer.model, used without importing transformers."""

    def __init__(self, path: Path, chat_template: str | None = None) -> None:
        try:
            self._pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError):
            raise RotaError(
                f"{path} is neither a SentencePiece model nor a tiktoken file. Check --tokenizer_path."
            ) from None
        self.path = path
        self.size = self._pieces.vocab_size()
        self.eos_id = self._pieces.eos_id() if self._pieces.eos_id() >= 0 else None
        self.chat_template = chat_template
        ids = {"bos_token": self._pieces.bos_id(), "eos_token": self._pieces.eos_id()}
        self._special = {name: self._pieces.id_to_piece(id_) for name, id_ in ids.items() if id_ >= 0}

    def encode(self, text: str) -> list[int]:
        return self._pieces.encode(text, add_bos="bos_token" in self._special)

    def encode_bare(self, text: str) -> list[int]:
        return self._pieces.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        # A model's vocabulary may be padded beyond the tokenizer's.
        known = [id_ for id_ in ids if id_ < self.size]
        if self._tags.keys().isdisjoint(known):
            return self._pieces.decode(known)
        # SentencePiece gives a control symbol no text, but writes out any piece that it does not know.
        return self._pieces.decode(
            [piece for id_ in known for piece in self._tags.get(id_) or [self._pieces.id_to_piece(id_)]]
        )

    @cached_property
    def _tags(self) -> Mapping[int, list[str]]:
        """The characters of each control symbol other than BOS, EOS and padding."""
        hidden = self._pieces.bos_id(), self._pieces.eos_id(), self._pieces.pad_id()
        controls = [id_ for id_ in range(self.size) if self._pieces.is_control(id_) and id_ not in hidden]
        return {id_: list(self._pieces.id_to_piece(id_)) for id_ in controls}

    def save(self, folder: Path, chat_template: str | None) -> None:
        (folder / SENTENCEPIECE_FILE).write_bytes(self._pieces.serialized_model_proto())
        if chat_template:
            (folder / TEMPLATE_FILE).write_text(chat_template, encoding="utf-8")

    @cached_property
    def vocabulary(self) -> Mapping[str, int]:
        return {self._pieces.id_to_piece(id_): id_ for id_ in range(self.size)}

    def encode_all(self, texts: Sequence[str], *, from_template: bool) -> list[list[int]]:
        return [self._encode_special(text) if from_template else self.encode(text) for text in texts]

    @cached_property
    def special_tokens(self) -> Mapping[str, int]:
        return {piece: self._pieces.piece_to_id(piece) for piece in self._special.values()}

    def encode_escaped(self, text: str, *, with_tags: bool = False) -> list[int]:
        return self._encode_special(text, is_escaped=True)

    def spell(self, ids: Sequence[int]) -> str:
        pieces = (self._pieces.id_to_piece(id_) if id_ < self.size else f"<{id_}>" for id_ in ids)
        return "".join(pieces).replace("\u2581", " ").replace("<0x0A>", "\n")

    def _render(self, messages: Messages, template: str, variables: Mapping[str, Any]) -> str:
        return _TEMPLATES.get_template(template).render({"messages": messages, **self._special, **variables})

    def _encode_special(self, text: str, *, is_escaped: bool = False) -> list[int]:
        """Encode a text in which BOS and EOS are written out. SentencePiece would split "<s>" into ordinary pieces."""
        ids = []
        for index, part in enumerate(split_at_tokens(text, self.special_tokens)):
            if index % 2:
                ids.append(self.special_tokens[part])
            else:
                ids.extend(self.encode_bare(unescape(part) if is_escaped else part))
        return ids


class HuggingFaceTokenizer(Tokenizer):
    """A wrapper around a transformers tokenizer. A tiktoken file is converted to one of these too."""

    def __init__(self, path: Path, inner: Any) -> None:
        self.path = path
        self._inner = inner
        self.size = self._inner.vocab_size
        self.eos_id = self._inner.eos_token_id
        self.pad_id = self._inner.pad_token_id
        self.response_template = getattr(inner, "response_template", None)
        template = self._inner.chat_template
        self.chat_template = template.get("default") if isinstance(template, dict) else template

    def encode(self, text: str) -> list[int]:
        return self._inner(text, verbose=False).input_ids

    def encode_bare(self, text: str) -> list[int]:
        return self._inner(text, add_special_tokens=False, verbose=False).input_ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode([id_ for id_ in ids if id_ not in self._hidden_ids])

    @cached_property
    def _hidden_ids(self) -> frozenset[int]:
        """The special tokens that frame or pad a text. A tokenizer may have more of them than it names a role for."""
        named = {getattr(self._inner, f"{role}_token_id") for role in _HIDDEN_ROLES}
        special = {id_: token.content for id_, token in self._inner.added_tokens_decoder.items() if token.special}
        framing = (id_ for id_, text in special.items() if _FRAMING_TOKEN.search(text))
        return frozenset({*named, *framing, *self.turn_ends} - {None})

    def save(self, folder: Path, chat_template: str | None) -> None:
        self._inner.chat_template = chat_template  # safe, because `_render` always passes its template explicitly
        try:
            save_tokenizer(self._inner, folder)
        except Exception as error:  # the tokenizers library raises a bare Exception for a full disk
            raise OSError(str(error)) from error
        original = self.path if self.path.is_file() else self.path / SENTENCEPIECE_FILE
        if original.is_file():  # Meta's code reads this file, so it is copied too
            (folder / SENTENCEPIECE_FILE).write_bytes(original.read_bytes())

    @cached_property
    def vocabulary(self) -> Mapping[str, int]:
        return self._inner.get_vocab()

    def encode_all(self, texts: Sequence[str], *, from_template: bool) -> list[list[int]]:
        options = {"add_special_tokens": not from_template, "return_attention_mask": False, "verbose": False}
        return self._inner(list(texts), **options).input_ids

    @cached_property
    def special_tokens(self) -> Mapping[str, int]:
        named = set(self._inner.all_special_tokens)
        return {
            token.content: id_
            for id_, token in self._inner.added_tokens_decoder.items()
            # DeepSeek's tokenizers do not mark the tokens that start a turn as special.
            if token.special or token.content in named or _TURN_TOKEN.fullmatch(token.content)
        }

    @cached_property
    def tags(self) -> Mapping[str, int]:
        added = {text: id_ for text, id_ in self._inner.get_added_vocab().items() if _TAG.fullmatch(text)}
        return {**added, **self.special_tokens}

    def encode_escaped(self, text: str, *, with_tags: bool = False) -> list[int]:
        if self._inner.is_fast:
            return (self._escaped_tag_encoder if with_tags else self._escaped_encoder).encode(text)
        ids = []
        for index, part in enumerate(split_at_tokens(text, self.special_tokens)):
            ids += self._inner.encode(unescape(part), add_special_tokens=False, split_special_tokens=index % 2 == 0)
        return ids

    @cached_property
    def _escaped_encoder(self) -> EscapedEncoder:
        return EscapedEncoder(self._inner.backend_tokenizer, self.special_tokens)

    @cached_property
    def _escaped_tag_encoder(self) -> EscapedEncoder:
        return EscapedEncoder(self._inner.backend_tokenizer, self.tags)

    def spell(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids))

    def _render(self, messages: Messages, template: str, variables: Mapping[str, Any]) -> str:
        return self._inner.apply_chat_template(list(messages), chat_template=template, tokenize=False, **variables)


@cache
def _on_day(template: str, today: date) -> str:
    """Return the chat template with `strftime_now` fixed to the date `today`.

    transformers cannot pass a function into a template, so a Jinja macro of that name is put in front of it.
    """
    if "strftime_now" not in template:
        return template
    directives = sorted(set(re.findall("%-?[a-zA-Z]", template)))
    filters = "".join(f" | replace('{name}', {json.dumps(today.strftime(name))})" for name in directives)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{template}"


def _raise_from_template(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


# A Jinja environment with the settings of Hugging Face's chat templates. The loader takes a template's source as its
# name, so Jinja's cache compiles each template only once.
_TEMPLATES = jinja2.sandbox.ImmutableSandboxedEnvironment(
    loader=jinja2.FunctionLoader(lambda source: source),
    trim_blocks=True,
    lstrip_blocks=True,
    extensions=["jinja2.ext.loopcontrols"],
)
_TEMPLATES.globals["raise_exception"] = _raise_from_template
