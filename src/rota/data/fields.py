"""Find a record's prompt and label among its fields."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from rota.config.groups.data import PromptFlags
from rota.config.prompting import INSTRUCTION, template_fields
from rota.config.text import plain_name

_PROMPT_KEYS = ("instruction", "prompt", "question", "problem", "messages")
# These hold the prompt only in a record that has none of those above: ShareGPT's, OpenBookQA's and BBH's.
_FALLBACK_PROMPT_KEYS = ("conversations", "conversation", "question_stem", "input")
_RELEASED_LABEL_KEYS = ("label", "answer", "answerkey", "reward_model.ground_truth", "solution")
_LABEL_KEYS = (
    *_RELEASED_LABEL_KEYS,
    "final_answer",
    "target",
    "ground_truth",
    "answers",
    "golden_answers",
)


@dataclass(frozen=True)
class Keys:
    """The field names under which to look for a record's prompt and label.

    They come from --prompt_key and --label_key. If a flag is not given, the usual names are tried. The other
    attributes say how those fields are read.
    """

    prompt_key: str | None = None
    label_key: str | None = None
    rules: int = 3  # see PROMPT_RULES
    continues_final_message: bool = False  # whether a prompt's closing assistant turn starts the response
    prompt_template: str | None = None  # whose fields may name columns
    prompt_is_optional: bool = False  # as it is if an environment can give one

    @classmethod
    def from_flags(cls, config: PromptFlags, rules: int, label_key: str | None = None) -> Self:
        return cls(config.prompt_key, label_key, rules, config.continue_final_message, config.prompt_template)

    @functools.cached_property
    def prompts(self) -> Sequence[str]:
        return [plain_name(self.prompt_key)] if self.prompt_key else _PROMPT_KEYS

    @functools.cached_property
    def prompt_columns(self) -> Sequence[str]:
        """The names by which a table's header is known."""
        if self.prompt_template is None or INSTRUCTION in self.prompt_template:
            return self.prompts
        return [*map(column_key, template_fields(self.prompt_template))]

    @functools.cached_property
    def fallback_prompts(self) -> Sequence[str]:
        return () if self.prompt_key else _FALLBACK_PROMPT_KEYS

    @functools.cached_property
    def labels(self) -> Sequence[str]:
        if self.label_key:
            return [plain_name(self.label_key)]
        return _LABEL_KEYS if self.rules >= 2 else _RELEASED_LABEL_KEYS

    def find_prompts(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return every field that could be the prompt, in order of preference."""
        return find(fields, self.prompts)


def column_key(field: str) -> str:
    """Return the key of the column that a prompt template's field names."""
    return plain_name(field.removeprefix("record."))


def find(fields: Mapping[str, Any], keys: Sequence[str], *, keep_whitespace: bool = False) -> dict[str, Any]:
    """Return the non-blank values under `keys`, in the order of `keys`.

    The keys must be normalised by `plain_name`, and match a field in any letter case or spacing. A dot reaches into a
    nested object or list, as in `reward_model.ground_truth` or `answers.0`. With `keep_whitespace`, a text such
    as a line break is not blank.
    """
    names = _by_plain_name(tuple(fields))
    found = {}
    for key in keys:
        value = None
        if key in names:
            value = fields[names[key]]
        elif "." in key:
            outer, _, inner = key.partition(".")
            nested = fields[names[outer]] if outer in names else None
            if isinstance(nested, list):
                nested = dict(enumerate(nested))
            if isinstance(nested, Mapping):
                value = find(nested, [inner]).get(inner)
        if not _is_blank(value) or (keep_whitespace and isinstance(value, str) and value):
            found[key] = value
    return found


@functools.lru_cache(maxsize=256)  # a file's records mostly have the same names
def _by_plain_name(names: tuple[Any, ...]) -> dict[str, Any]:
    """Map each normalised name to the field's own name. If both `Label` and `label` exist, `label` wins."""
    return {plain_name(name): name for name in sorted(names, key=lambda name: name == plain_name(name))}


def _is_blank(value: Any) -> bool:
    """Return whether a value is None, only whitespace, or NaN, which is how pandas writes a missing value."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))
