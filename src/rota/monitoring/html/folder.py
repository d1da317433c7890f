"""Reads a run's folder for the report. A live run may be writing it, so missing or damaged data counts as empty."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rota.monitoring.health import Line, finite_value
from rota.monitoring.metrics import on_same_questions

# Says what a run's task is. `rota demo` writes it, since its questions have no file to be named after.
ABOUT_FILE = "about.json"

_MAX_ROLLOUT_BYTES = 4_000_000


@dataclass(frozen=True)
class HeldOut:
    """The evaluations of a run that asked the same questions as its newest one."""

    evaluations: list[Line]
    measure: str | None  # the key that they are judged by: accuracy, or else reward_mean
    left_out: int  # the number of other evaluations


def read_held_out(log_dir: Path, metrics: Sequence[Line]) -> HeldOut:
    logged = read_evaluations(log_dir, metrics)
    evaluations = on_same_questions(logged, logged[-1]) if logged else []
    left_out = len(logged) - len(evaluations)
    for measure in "accuracy", "reward_mean":
        if measured := [line for line in evaluations if finite_value(line, measure) is not None]:
            return HeldOut(measured, measure, left_out)
    return HeldOut(evaluations, None, left_out)


def read_about(log_dir: Path) -> dict[str, Any]:
    about = _read_json(log_dir / ABOUT_FILE)
    return about if isinstance(about, dict) else {}


def read_settings(log_dir: Path) -> dict[str, Any]:
    settings = _read_json(log_dir / "config.json")
    return settings if isinstance(settings, dict) else {}


def read_metrics(log_dir: Path) -> list[Line]:
    return [line for line in _read_lines(log_dir / "metrics.jsonl") if isinstance(line.get("round"), int)]


def read_evaluations(log_dir: Path, metrics: Sequence[Line]) -> list[Line]:
    return with_rounds(_read_lines(log_dir / "evaluations.jsonl"), metrics)


def with_rounds(evaluations: Sequence[Line], metrics: Sequence[Line]) -> list[Line]:
    """Return the evaluations with a `round` in each. One that names no round came at the end of its epoch."""
    last_round_of = {line.get("epoch"): line["round"] for line in metrics}
    return [
        line if isinstance(line.get("round"), int) else {**line, "round": last_round_of.get(line.get("epoch"), 0)}
        for line in evaluations
    ]


def read_results(log_dir: Path, evaluation: Line) -> list[Line]:
    """Return an evaluation's results for each question."""
    # Use only the file name, so that someone else's run folder cannot pull other local files into the report.
    name = Path(str(evaluation.get("results_file"))).name
    results = _read_json(log_dir / name)
    return [result for result in results if isinstance(result, dict)] if isinstance(results, list) else []


def read_rollouts(log_dir: Path, number: int) -> list[Line]:
    """Return the rollouts of round `number`. Of a very large file, only the first ones are read."""
    return _read_lines(log_dir / "rollouts" / f"round-{number:05}.jsonl", _MAX_ROLLOUT_BYTES)


def _read_json(path: Path) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _read_lines(path: Path, max_bytes: int = -1) -> list[Line]:
    """Return the objects in a JSON Lines file, stopping after about `max_bytes` if that is given."""
    lines = []
    with contextlib.suppress(OSError), path.open("rb") as file:
        for text in file.readlines(max_bytes):
            with contextlib.suppress(ValueError):
                lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict)]
