"""Finding a record's prompt and label among its fields."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rota.config.text import plain_name

_PROMPT_KEYS = ("instruction", "prompt", "question", "problem", "messages")
_LABEL_KEYS = ("label", "answer", "answerkey", "reward_model.ground_truth", "solution")


@dataclass(frozen=True)
class Keys:
    """--prompt_key and --label_key. Without them, the usual names are tried."""

    prompt_key: str | None = None
    label_key: str | None = None

    @functools.cached_property
    def prompts(self) -> Sequence[str]:
        return [plain_name(self.prompt_key)] if self.prompt_key else _PROMPT_KEYS

    @functools.cached_property
    def labels(self) -> Sequence[str]:
        return [plain_name(self.label_key)] if self.label_key else _LABEL_KEYS

    def find_prompts(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return find(fields, self.prompts)


def find(fields: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Those of the plain `keys` that have a value, in their order. A dot reaches into an object or a list."""
    names, found = _by_plain_name(tuple(fields)), {}
    for key in keys:
        value = None
        if key in names:
            value = fields[names[key]]
        elif "." in key:
            outer, _, inner = key.partition(".")
            holder = fields[names[outer]] if outer in names else None
            holder = dict(enumerate(holder)) if isinstance(holder, list) else holder
            value = find(holder, [inner]).get(inner) if isinstance(holder, Mapping) else None
        if not _is_blank(value):
            found[key] = value
    return found


@functools.lru_cache(maxsize=256)  # a file's records mostly have the same names
def _by_plain_name(names: tuple[Any, ...]) -> dict[str, Any]:
    """Of `Label` and `label`, the one that is spelt plainly."""
    return {plain_name(name): name for name in sorted(names, key=lambda name: name == plain_name(name))}


def _is_blank(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))
