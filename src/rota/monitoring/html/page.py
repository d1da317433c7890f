"""Renders the report. All text reaches the page through the Jinja template, which escapes it."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import Any

import jinja2

from rota.data.tokenizers import Tokenizer
from rota.monitoring.health import Line, Symptom, check_health, finite_value
from rota.monitoring.html import curves, episodes, folder, tokens
from rota.monitoring.html.charts import brief
from rota.monitoring.html.comparison import compare
from rota.monitoring.metrics import on_same_questions

# How many rollouts are shown from the newest round and from the first.
_NEWEST_ROLLOUTS = 4
_FIRST_ROLLOUTS = 2
_OUTPUT_DIR_FLAGS = ("log_dir", "actor_save_dir", "critic_save_dir")
_PATH_FLAG = re.compile(r".*_(dir|file|path|ckpt|fn)|chat_template|env|tools")
# Lone surrogates cannot be written as UTF-8, and a browser hides or drops control characters.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


def render_report(log_dir: Path, tokenizer: Tokenizer | None) -> str:
    """Return the HTML of the report on the run in `log_dir`. Without a tokenizer, tokens are shown as ids.

    The same folder gives the same page, wherever and whenever it is rendered.
    """
    settings = folder.read_settings(log_dir)
    metrics = [curves.with_derived(line) for line in folder.read_metrics(log_dir)]
    style = (files(__package__) / "templates" / "style.css").read_text(encoding="utf-8")
    page = _TEMPLATES.get_template("page.html.jinja").render(
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        settings=_shareable(settings),
        metrics=metrics,
        warnings=_warnings(check_health(metrics, settings)),
        learning_charts=curves.learning_charts(metrics),
        optimisation_charts=curves.optimisation_charts(metrics),
        cost_charts=curves.cost_charts(metrics),
        phases=curves.phase_costs(metrics),
        **_held_out(log_dir, metrics),
        **_rollouts(log_dir, metrics, tokenizer),
    )
    return _UNSHOWABLE.sub(_visible_symbol, page)


def _visible_symbol(match: re.Match[str]) -> str:
    """Return the Unicode control picture for a character below the space, and the replacement character otherwise."""
    character = match[0]
    return chr(0x2400 + ord(character)) if character < " " else "\ufffd"


def _warnings(symptoms: Sequence[Symptom]) -> list[list[Symptom]]:
    """Group the symptoms by name, with the group that occurred most recently first."""
    by_name: dict[str, list[Symptom]] = {}
    for symptom in symptoms:
        by_name.setdefault(symptom.name, []).append(symptom)
    return sorted(by_name.values(), key=lambda group: -group[-1].last_round)


def _held_out(log_dir: Path, metrics: Sequence[Line]) -> dict[str, Any]:
    """Return the template's variables for the evaluations that asked the same questions as the newest one."""
    logged = folder.read_evaluations(log_dir, metrics)
    evaluations = on_same_questions(logged, logged[-1]) if logged else []
    graded = [line for line in evaluations if finite_value(line, "accuracy") is not None]
    comparison = None
    if len(graded) > 1:
        comparison = compare(folder.read_results(log_dir, graded[0]), folder.read_results(log_dir, graded[-1]))
    return {
        "evaluations": evaluations,
        "left_out": len(logged) - len(evaluations),
        "graded": graded,
        "comparison": comparison,
        "accuracy_chart": curves.accuracy_chart(graded),
        "ungraded_charts": [] if graded else curves.ungraded_charts(evaluations),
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
    }


def _shareable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings to show. The page may be shared, so an absolute path is cut down to its last name."""

    def shortened(flag: str, value: Any) -> Any:
        is_absolute = isinstance(value, str) and value.startswith("/") and _PATH_FLAG.fullmatch(flag)
        return f"\u2026/{PurePosixPath(value).name}" if is_absolute else value

    given = {flag: value for flag, value in settings.items() if value is not None and flag not in _OUTPUT_DIR_FLAGS}
    return {flag: shortened(flag, value) for flag, value in given.items()}


def _clip(value: Any, max_chars: int) -> str:
    """Shorten a long text to its first and last characters, `max_chars` in all.

    The end is kept because a prompt's question and a response's answer often come last.
    """
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= max_chars else f"{text[: max_chars // 2]} [\u2026] {text[-max_chars // 2 :]}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s" if seconds >= 0.01 else "< 0.01 s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _show(line: Line, key: str, style: str = "") -> str:
    """Format the metric `key` with the format spec `style`, or with `brief` by default. A missing one is a dash."""
    value = finite_value(line, key)
    if value is None:
        return "\u2013"
    return format(value, style) if style else brief(value)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(brief=brief, clip=_clip, duration=_duration, figure=finite_value, show=_show, styled=format)
_TEMPLATES.filters["transcript"] = episodes.transcript
_TEMPLATES.filters["split_at_flags"] = re.compile(r"(--\w+)").split
_TEMPLATES.globals["readings"] = curves.readings
