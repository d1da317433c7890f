"""The report on several runs: their curves overlaid, the settings that differ, and their paired held-out results."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rota.monitoring.comparison import Comparison, ScoreComparison, compare, compare_scores
from rota.monitoring.health import Line
from rota.monitoring.html import curves, folder
from rota.monitoring.html.rendering import render
from rota.monitoring.settings import is_absolute_path, shareable

# If runs differ in any of these, one answer may score differently in each.
_END_AN_ANSWER = ("max_new_tokens", "max_seq_len", "max_turns", "stop")
_DECIDE_ACCURACY = ("task", "env", *_END_AN_ANSWER)
_DECIDE_REWARD = (
    *("reward_fn", "reward_fn_weight", "reward_model_ckpt_dir", "reward_model_weight", "reward_label"),
    *("reward_pooling", "judge_model", "judge_prompt", "judge_weight", "truncation_penalty", "overlong_buffer"),
    *_END_AN_ANSWER,
)


@dataclass(frozen=True)
class Run:
    """What the page shows of one run."""

    name: str
    settings: dict[str, Any]
    metrics: list[Line]
    held_out: folder.HeldOut
    results: list[Line]  # of its newest evaluation


@dataclass(frozen=True)
class Pairing:
    """A run's newest held-out answers against those of the first run."""

    run: Run
    comparison: Comparison | ScoreComparison | None  # None if they have no scored question in common
    measure: str
    caveats: list[str]  # the flags by which the two runs may score the same answer differently


def render_comparison(log_dirs: Sequence[Path]) -> str:
    """Return the HTML of the report on the runs in `log_dirs`. The first is the baseline of the others."""
    runs = list(map(_read_run, log_dirs, _names(log_dirs)))
    metrics = {run.name: run.metrics for run in runs}
    evaluations = {run.name: run.held_out.evaluations for run in runs}
    training_charts = curves.overlaid_charts(metrics)
    round_sizes = {run.metrics[0].get("samples") for run in runs if run.metrics}
    if len(round_sizes) > 1 and (by_responses := curves.reward_by_responses(metrics)):
        training_charts.insert(1, by_responses)
    counts_wins = all(run.settings.get("env") for run in runs)
    held_out_charts = (
        curves.held_out_chart(measure, evaluations, counts_wins) for measure in ("accuracy", "reward_mean")
    )
    differences = _differences(runs)
    return render(
        "runs.html.jinja",
        runs=runs,
        question="game" if counts_wins else "question",
        differences=differences,
        pairings=[_pair(runs[0], run) for run in runs[1:]],
        held_out_charts=[chart for chart in held_out_charts if chart],
        training_charts=training_charts,
    )


def _read_run(log_dir: Path, name: str) -> Run:
    metrics = [curves.with_derived(line) for line in folder.read_metrics(log_dir)]
    held_out = folder.read_held_out(log_dir, metrics)
    results = folder.read_results(log_dir, held_out.evaluations[-1]) if held_out.evaluations else []
    return Run(name, folder.read_settings(log_dir), metrics, held_out, results)


def _names(places: Sequence[Path | str]) -> list[str]:
    """Name folders or files by as few of the last parts of their paths as tell them apart, since the page is shared."""
    paths = [Path(os.path.abspath(place)).parts for place in places]  # noqa: PTH100 - a link keeps its name
    lengths = range(1, max(map(len, paths)) + 1)
    length = next(length for length in lengths if len({path[-length:] for path in paths}) == len(set(paths)))
    return [str(Path(*path[-length:])) for path in paths]


def _differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """Return each run's value of every setting in which they differ."""
    shown = [shareable(run.settings) for run in runs]
    flags = dict.fromkeys(flag for settings in shown for flag in settings)
    differences = {flag: [settings.get(flag) for settings in shown] for flag in flags if _differ(runs, flag)}
    for flag in differences:
        values: list[Any] = [run.settings.get(flag) for run in runs]
        if all(is_absolute_path(flag, value) for value in values):  # which may all end in `latest`
            differences[flag] = [f"\u2026/{name.lstrip('/')}" for name in _names(values)]
    return differences


def _differ(runs: Sequence[Run], flag: str) -> bool:
    values = [run.settings[flag] for run in runs if flag in run.settings]
    return any(value != values[0] for value in values)


def _pair(baseline: Run, run: Run) -> Pairing:
    """Compare the accuracies if both runs have one, and else the rewards."""
    graded = compare(baseline.results, run.results)
    comparison = graded or compare_scores(baseline.results, run.results, "reward")
    flags = _DECIDE_ACCURACY if graded else _DECIDE_REWARD
    caveats = [flag for flag in flags if _differ([baseline, run], flag)]
    return Pairing(run, comparison, "accuracy" if graded else "reward_mean", caveats)
