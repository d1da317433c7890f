"""From raw flags and a config file to a validated config, with errors in the user's terms."""

import contextlib
import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rota.config.detached import DetachedConfig
from rota.config.text import plain_name, read_text, without_repeats
from rota.config.train import TrainConfig
from rota.config.trl_names import advice_for
from rota.config.values import listed_paths
from rota.errors import RotaError, did_you_mean

Config = TypeVar("Config", bound=BaseModel)

FLAGS = [*TrainConfig.model_fields, "config"]


def resolve_config(flags: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> TrainConfig:
    return resolve(TrainConfig, flags, defaults)


def resolve(kind: type[Config], flags: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Config:
    """Return the validated config, or raise one error that explains every mistake."""
    try:
        return kind(**merge(kind, flags, defaults))
    except ValidationError as error:
        raise RotaError("\n".join(_explain(problem, kind) for problem in error.errors())) from None


def check_arguments(kind: type[Config], **arguments: Any) -> Config:
    """Validate the keyword arguments of a Python function that are named like flags."""
    with naming_arguments(kind):
        return resolve(kind, arguments)


@contextlib.contextmanager
def naming_arguments(kind: type[BaseModel]) -> Iterator[None]:
    """Write the flags of `kind` as Python's keyword arguments, without dashes, in any error of the block."""
    try:
        yield
    except RotaError as error:
        message = re.sub(rf"--({'|'.join(kind.model_fields)})\b", r"\1", str(error))
        error.args = (message.replace("no flag --", "no argument ").replace(" --help lists the flags.", ""),)
        raise


def merge(kind: type[BaseModel], flags: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Join the sources of settings. Flags win over the files that `config` names, and those over `defaults`.

    A value of None means that the flag is not given.
    """
    refuse_unknown_flags(flags, kind)
    flags = dict(flags)
    merged = dict(defaults or {})
    for settings in read_config_files(flags.pop("config", None), kind):
        merged |= {name: value for name, value in settings.items() if name in kind.model_fields}
    return {name: value for name, value in (merged | flags).items() if value is not None}


def read_config_files(value: Any, kind: type[BaseModel]) -> list[dict[str, Any]]:
    """Return the settings of each file that --config names.

    One file may serve several commands, so it may also hold settings of `rota train` that `kind` does not have.
    """
    return [_read_config_file(file, kind) for file in _config_files(value)]


def _config_files(value: Any) -> list[Path]:
    if not value or isinstance(value, list | tuple):
        return [Path(name).expanduser() for name in value or ()]
    return listed_paths(value)


def refuse_unknown_flags(names: Iterable[str], kind: type[BaseModel]) -> None:
    """Raise one error with a line for each name that is not a flag of `kind`."""
    known = [*kind.model_fields, "config"]
    lines = []
    for name in dict.fromkeys(names):
        if name not in known:
            guess = did_you_mean(name, known, prefix="--") or " --help lists the flags."
            hint = _trl_hint(name, kind) or f".{guess}"
            lines.append(f"There is no flag --{name}{hint}")
    if lines:
        raise RotaError("\n".join(lines))


def _trl_hint(name: str, kind: type[BaseModel]) -> str | None:
    """Return the end of the message for an unknown name, if it is one of TRL's."""
    advice = advice_for(name, kind.model_fields)
    return advice and f", a name from TRL. {advice}"


def _read_config_file(path: Path, kind: type[BaseModel]) -> dict[str, Any]:
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        settings = json.loads(text, object_pairs_hook=without_repeats) if is_json else tomllib.loads(text)
        if not isinstance(settings, dict):
            raise RotaError(f"{path} should hold one object of flag names and values.")
        settings = without_repeats([(plain_name(name), value) for name, value in settings.items()])
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise RotaError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {reason}.") from None
    lines = []
    for name in settings:
        if name not in kind.model_fields | DetachedConfig.model_fields:
            hint = _trl_hint(name, kind) or f".{did_you_mean(name, kind.model_fields)}"
            lines.append(f"{path}: there is no setting '{name}'{hint}")
    if lines:
        raise RotaError("\n".join(lines))
    if path.name == "config.json" and (path.parent / "state" / "run.json").is_file():
        return _relocated(settings, path.parent)
    return settings


def _relocated(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the settings in a run's own config.json for the folder that it is in now, which may be a copy.

    A save folder that had its default becomes unset, so that it follows a --log_dir that is given beside the file.
    """
    flag = "save_dir" if "save_dir" in settings else "log_dir"
    original = Path(str(settings.get(flag)))
    relocated = settings | {flag: str(folder)}
    for model in "actor", "critic":
        save_dir = Path(str(settings.get(f"{model}_save_dir")))
        if save_dir.is_relative_to(original):
            inside = save_dir.relative_to(original)
            relocated[f"{model}_save_dir"] = None if inside == Path(model) else str(folder / inside)
    return relocated


def _explain(problem: ErrorDetails, kind: type[BaseModel]) -> str:
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
    if not problem["loc"]:
        return reason
    name, given = str(problem["loc"][0]), problem["input"]
    if problem["type"] == "missing":
        return f"--{name} is required. {kind.model_fields[name].description or ''}".strip()
    choices = re.findall(r"'(\w+)'", reason) if problem["type"] == "literal_error" else []
    return f"--{name} {reason}, but is {given!r:.200}.{did_you_mean(str(given), choices)}"
