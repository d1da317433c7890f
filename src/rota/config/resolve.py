"""From raw flags and a config file to a `TrainConfig`, with errors in the user's terms."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rota.config.text import read_text
from rota.config.train import TrainConfig
from rota.errors import RotaError, did_you_mean

FLAGS = [*TrainConfig.model_fields, "config"]


def resolve_config(flags: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> TrainConfig:
    """Flags win over the file that `config` names, and that file over `defaults`. None means not given."""
    refuse_unknown_flags(flags)
    flags = dict(flags)
    file = flags.pop("config", None)
    merged = {**(defaults or {}), **(_read_config_file(Path(file).expanduser()) if file else {}), **flags}
    try:
        return TrainConfig(**{name: value for name, value in merged.items() if value is not None})
    except ValidationError as error:
        raise RotaError("\n".join(_explain(problem) for problem in error.errors())) from None


def refuse_unknown_flags(names: Iterable[str]) -> None:
    for name in names:
        if name not in FLAGS:
            hint = did_you_mean(name, FLAGS, prefix="--") or " --help lists the flags."
            raise RotaError(f"There is no flag --{name}.{hint}")


def _read_config_file(path: Path) -> dict[str, Any]:
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        settings = json.loads(text) if is_json else tomllib.loads(text)
    except ValueError as error:
        raise RotaError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {error}.") from None
    if not isinstance(settings, dict):
        raise RotaError(f"{path} should hold one object of flag names and values.")
    settings = {name.replace("-", "_"): value for name, value in settings.items()}
    for name in settings:
        if name not in TrainConfig.model_fields:
            raise RotaError(f"{path}: there is no setting '{name}'.{did_you_mean(name, FLAGS[:-1])}")
    return settings


def _explain(problem: ErrorDetails) -> str:
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
    if not problem["loc"]:
        return reason
    name, given = str(problem["loc"][0]), problem["input"]
    description = TrainConfig.model_fields[name].description
    if problem["type"] == "missing":
        return f"--{name} is required. {description}"
    if problem["type"] == "string_pattern_mismatch":
        reason = f"should be {str(description).rstrip('.')}"
    choices = re.findall(r"'(\w+)'", reason) if problem["type"] == "literal_error" else []
    return f"--{name} {reason}, but is {given!r}.{did_you_mean(str(given), choices)}"
