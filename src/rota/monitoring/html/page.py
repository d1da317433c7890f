"""The report on one run."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from rota.data.tokenizers import Tokenizer
from rota.monitoring.comparison import compare, compare_scores, pair_by_question
from rota.monitoring.health import Line, Symptom, check_health
from rota.monitoring.html import curves, episodes, folder, tokens
from rota.monitoring.html.rendering import render
from rota.monitoring.settings import shareable, what_is_graded
from rota.rewards.reward import KINDS

# How many rollouts are shown from the newest round and from the first.
_NEWEST_ROLLOUTS = 4
_FIRST_ROLLOUTS = 2
_HELD_OUT_ANSWERS = 10


def render_report(log_dir: Path, tokenizer: Tokenizer | None) -> str:
    """Return the HTML of the report on the run in `log_dir`. Without a tokenizer, tokens are shown as ids.

    The same folder gives the same page, wherever and whenever it is rendered.
    """
    settings = folder.read_settings(log_dir)
    metrics = [curves.with_derived(line) for line in folder.read_metrics(log_dir)]
    return render(
        "page.html.jinja",
        settings=shareable(settings),
        what_is_graded=what_is_graded(settings),
        about=folder.read_about(log_dir),
        metrics=metrics,
        warnings=_warnings(check_health(metrics, settings)),
        learning_charts=curves.learning_charts(metrics),
        optimisation_charts=curves.optimisation_charts(metrics),
        cost_charts=curves.cost_charts(metrics),
        phases=curves.phase_costs(metrics),
        **_held_out(log_dir, metrics, counts_wins=bool(settings.get("env"))),
        **_rollouts(log_dir, metrics, tokenizer),
    )


def _warnings(symptoms: Sequence[Symptom]) -> list[list[Symptom]]:
    """Group the symptoms by name, with the group that occurred most recently first."""
    by_name: dict[str, list[Symptom]] = {}
    for symptom in symptoms:
        by_name.setdefault(symptom.name, []).append(symptom)
    return sorted(by_name.values(), key=lambda group: -group[-1].last_round)


def _held_out(log_dir: Path, metrics: Sequence[Line], counts_wins: bool) -> dict[str, Any]:
    """Return the template's variables for the evaluations that asked the same questions as the newest one."""
    held_out = folder.read_held_out(log_dir, metrics)
    evaluations = held_out.evaluations
    newest = folder.read_results(log_dir, evaluations[-1]) if evaluations else []
    first = folder.read_results(log_dir, evaluations[0]) if len(evaluations) > 1 else []
    is_graded = held_out.measure == "accuracy"
    answers = pair_by_question(first, newest) if first else ((None, result) for result in newest)
    return {
        "evaluations": evaluations,
        "left_out": held_out.left_out,
        "measure": held_out.measure,
        "comparison": compare(first, newest) if is_graded else compare_scores(first, newest, "reward"),
        "answers": list(islice(answers, _HELD_OUT_ANSWERS)),
        "held_out_chart": curves.held_out_chart(held_out.measure, {"": evaluations}, counts_wins),
        "ungraded_charts": [] if is_graded else curves.ungraded_charts(evaluations),
    }


def _rollouts(log_dir: Path, metrics: Sequence[Line], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Return the template's variables for the sample rollouts of the newest round and the first."""
    counts = {}
    if metrics:
        counts[metrics[-1]["round"]] = _NEWEST_ROLLOUTS
        counts.setdefault(metrics[0]["round"], _FIRST_ROLLOUTS)
    logged = {number: folder.read_rollouts(log_dir, number) for number in counts}
    groups = {number: episodes.pick_group(records) for number, records in logged.items()}
    picked = {number: tokens.pick(groups[number] or logged[number], count) for number, count in counts.items()}
    scales = tokens.fit_scales([record for records in picked.values() for record in records])
    rollouts = {
        number: [tokens.colour(record, tokenizer, scales) for record in records]
        for number, records in picked.items()
        if records
    }
    turns = {number: [episodes.turns_of(record, tokenizer, scales) for record in picked[number]] for number in rollouts}
    return {
        "rollouts": rollouts,
        "turns": turns,
        "groups": groups,
        "scales": scales,
        "has_tokenizer": tokenizer is not None,
        "reward_sources": _reward_sources,
    }


def _reward_sources(parts: Any) -> list[str]:
    """Return the names in a rollout's `reward_parts`, without the functions' total if each function is named too."""
    names = list(parts) if isinstance(parts, dict) else []
    names_each_function = any(name not in KINDS for name in names)
    return [name for name in names if not (name == "function" and names_each_function)]
