"""A run's settings as they are shown to other people, in a report or a model card."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

_OUTPUT_DIR_FLAGS = ("log_dir", "actor_save_dir", "critic_save_dir")
_PATH_FLAG = re.compile(r".*_(dir|file|path|ckpt|fn)|chat_template|env|tools|judge_prompt")

# What each grader compares. The grader's name is often that of a benchmark, which the questions need not come from.
_WHAT_IS_GRADED = {
    **dict.fromkeys(["gsm8k", "svamp", "asdiv"], "the final number"),
    **dict.fromkeys(["mmlu", "arc", "csqa", "agieval"], "the letter of the choice"),
    "math": "the value of the last box",
    "bbh": "the final answer",
    "exact": "the exact text",
}


def shareable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that have a value. An absolute path is cut down to its last name.

    The judge's address and the values of its options are hidden, since they may be private.
    """

    def shortened(flag: str, value: Any) -> Any:
        if isinstance(value, list):
            return [shortened(flag, item) for item in value]
        if flag == "judge_url":
            return "URL"
        if flag == "judge_options" and isinstance(value, Mapping):
            return dict.fromkeys(value, "\u2026")
        return f"\u2026/{PurePosixPath(value).name}" if is_absolute_path(flag, value) else value

    given = {flag: value for flag, value in settings.items() if value is not None and flag not in _OUTPUT_DIR_FLAGS}
    return {flag: shortened(flag, value) for flag, value in given.items()}


def is_absolute_path(flag: str, value: Any) -> bool:
    """Return whether a setting names a file or a folder from the root. A judge's prompt with fields is text."""
    is_text = flag == "judge_prompt" and "{" in str(value)
    return isinstance(value, str) and value.startswith("/") and bool(_PATH_FLAG.fullmatch(flag)) and not is_text


def what_is_graded(settings: Mapping[str, Any]) -> str | None:
    """Return the part of an answer that the run's grader compares with the label, or None if it has no grader."""
    return _WHAT_IS_GRADED.get(str(settings.get("task")))
