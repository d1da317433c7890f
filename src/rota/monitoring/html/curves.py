"""Chooses the metrics that the report plots, with the title and caption of each chart."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

from rota.monitoring.health import Line, finite_value
from rota.monitoring.html.charts import Chart, Reading, line_chart
from rota.rewards.reward import KINDS

# A chart's title, its caption, and {trace name: metric key}. A chart's only trace needs no name.
_Curve = tuple[str, str, Mapping[str, str]]

_LEARNING: list[_Curve] = [
    ("Won", "Of the sampled episodes", {"": "win_rate"}),
    ("Turns", "Mean per episode", {"": "turns"}),
    ("KL to the teacher", "Per token", {"": "teacher_kl"}),
    ("KL", "From the reference, per token", {"": "kl"}),
    ("Entropy", "Of the sampling distribution, per token", {"": "entropy"}),
    ("Response length", "Mean tokens", {"": "length"}),
    ("Cut off", "Responses that reached the length limit", {"": "truncated_fraction"}),
    ("Explained variance", "1 is a perfect critic, 0 a constant", {"": "explained_variance"}),
]
_UNSCORED = {"failed": "failed_samples", "unreadable": "unreadable_verdicts", "none applies": "samples_without_reward"}
_OPTIMISATION: list[_Curve] = [
    ("Policy loss", "Mean over the round's steps", {"": "policy_loss"}),
    ("Value loss", "Mean over the round's steps", {"": "value_loss"}),
    ("Clipped", "Tokens outside the clip range", {"": "clip_fraction"}),
    ("Actor's gradient", "Its norm before clipping", {"": "actor_grad_norm"}),
    ("Critic's gradient", "Its norm before clipping", {"": "critic_grad_norm"}),
    ("Sampler against trainer", "|ratio - 1|", {"largest": "first_ratio_gap", "mean": "first_ratio_mean_gap"}),
    ("Reward's deviation", "Over the round's responses", {"": "reward_std"}),
    ("Equal groups", "Prompts whose samples all scored the same", {"": "equal_groups"}),
    ("Staleness", "Of the sampler's weights", {"mean": "staleness_mean", "largest": "staleness_max"}),
]
_SCHEDULES: list[_Curve] = [("Learning rate", "The actor's", {"": "lr"}), ("KL weight", "--kl_coef", {"": "kl_coef"})]
_HELD_OUT: list[_Curve] = [
    ("Held-out KL to the teacher", "Per token of sampled answers", {"": "teacher_kl"}),
    ("Held-out KL", "From the reference, per token", {"": "kl"}),
    ("Held-out length", "Mean tokens", {"": "response_length"}),
]
_COSTS: list[_Curve] = [
    ("Seconds per round", "Without evaluation", {"": "total_seconds"}),
    ("Peak memory", "MB, the most that any rank has held", {"": "peak_memory_mb"}),
]
# The metrics that are shown as percentages.
_SHARES = {"truncated_fraction", "clip_fraction", "equal_groups", "win_rate"}


@dataclass(frozen=True)
class PhaseCost:
    """The time and memory that one phase of a round takes."""

    name: str
    seconds: float | None  # the mean of the rounds in which it ran
    memory_mb: float | None  # the peak of all rounds


def with_derived(line: Line) -> Line:
    """Return a round's metrics with two more: the mean response `length`, and `total_seconds`."""
    tokens = finite_value(line, "response_tokens")
    samples = finite_value(line, "samples")
    length = tokens / samples if tokens is not None and samples else None
    return {**line, "length": length, "total_seconds": finite_value(_nested(line, "seconds"), "total")}


def readings(lines: Sequence[Line], key: str) -> list[Reading]:
    """Return the series of the metric `key`, skipping lines that lack it."""
    return [
        Reading(line["round"], value, value, value) for line in lines if (value := finite_value(line, key)) is not None
    ]


def learning_charts(metrics: Sequence[Line]) -> list[Chart]:
    """Return the charts of training progress.

    Several kinds of reward get a trace each. Several functions get a chart each, since their scales often differ.
    """
    traces = {"total": "reward_mean"}
    parts = {kind: f"reward_{kind}" for kind in sorted(KINDS) if readings(metrics, f"reward_{kind}")}
    if len(parts) > 1:
        traces.update(parts)
    reward = "Reward", "Mean, before the KL penalty", traces
    curves = [reward, *_function_curves(metrics), *_LEARNING]
    if any(line.get("tool_calls") for line in metrics):
        curves.append(("Tool calls", "Mean per episode", {"all": "tool_calls", "failed": "tool_errors"}))
    if unscored := {name: key for name, key in _UNSCORED.items() if any(line.get(key) for line in metrics)}:
        curves.append(("Unscored", "Responses that are left out for lack of a reward", unscored))
    return _charts(metrics, curves)


def optimisation_charts(metrics: Sequence[Line]) -> list[Chart]:
    """Return the charts of losses and gradients, and of the learning rate and KL weight if they change."""
    curves = list(_OPTIMISATION)
    for title, note, keys in _SCHEDULES:
        values = {reading.value for reading in readings(metrics, keys[""])}
        if len(values) > 1:
            curves.append((title, note, keys))
    return _charts(metrics, curves)


def cost_charts(metrics: Sequence[Line]) -> list[Chart]:
    """Return the charts of time and memory per round."""
    return _charts(metrics, _COSTS)


def ungraded_charts(evaluations: Sequence[Line]) -> list[Chart]:
    """Return the charts for evaluations that have no accuracy."""
    return _charts(evaluations, _HELD_OUT)


def held_out_chart(measure: str | None, evaluations: Mapping[str, Sequence[Line]], counts_wins: bool) -> Chart | None:
    """Return the chart of the held-out accuracy or reward with its intervals. It has a trace for each named run."""
    if measure is None:
        return None
    series = {name: _with_intervals(lines, measure) for name, lines in evaluations.items()}
    title = "Held-out reward"
    if measure == "accuracy":
        title = "Games won" if counts_wins else "Accuracy"
    return line_chart(title, "Greedy answers by round, with 95% intervals", series, is_share=measure == "accuracy")


def overlaid_charts(runs: Mapping[str, Sequence[Line]]) -> list[Chart]:
    """Return a chart for each metric that any of the named runs has logged, with a trace for each run."""
    every_line = [line for metrics in runs.values() for line in metrics]
    reward = "Reward", "Mean, before the KL penalty", {"": "reward_mean"}
    curves = [reward, *_function_curves(every_line), *_LEARNING, *_OPTIMISATION, *_COSTS]
    charts = []
    for title, note, keys in curves:
        name, key = next(iter(keys.items()))
        series = {run: readings(metrics, key) for run, metrics in runs.items()}
        charts.append(line_chart(title, f"{note} ({name})" if name else note, series, is_share=key in _SHARES))
    return [chart for chart in charts if chart]


def reward_by_responses(runs: Mapping[str, Sequence[Line]]) -> Chart | None:
    """Return the chart of the runs' rewards by the responses sampled so far, which is fair to rounds of any size."""
    series = {}
    for name, metrics in runs.items():
        totals = accumulate(finite_value(line, "samples") or 0 for line in metrics)
        lines = [{**line, "round": total} for line, total in zip(metrics, totals, strict=True)]
        series[name] = readings(lines, "reward_mean")
    return line_chart(
        "Reward by responses", "Mean, by the number of responses sampled so far", series, x_name="Response"
    )


def phase_costs(metrics: Sequence[Line]) -> list[PhaseCost]:
    """Return the mean time and the peak memory of each phase."""
    seconds = _by_phase(metrics, "seconds")
    memory = _by_phase(metrics, "phase_memory_mb")
    return [
        PhaseCost(
            name.replace("_", " "),
            fmean(seconds[name]) if name in seconds else None,
            max(memory.get(name, ()), default=None),
        )
        for name in seconds | memory
        if name != "total"
    ]


def _function_curves(metrics: Sequence[Line]) -> list[_Curve]:
    """Return a curve for each reward function, if there are several."""
    logged = dict.fromkeys(key.removeprefix("reward_") for line in metrics for key in line if key.startswith("reward_"))
    names = [name for name in logged if name not in (*KINDS, "mean", "std")]
    functions: list[_Curve] = [
        (name, "This reward function's mean, before its weight", {"": f"reward_{name}"}) for name in names
    ]
    return functions if len(functions) > 1 else []


def _with_intervals(evaluations: Sequence[Line], key: str) -> list[Reading]:
    points = []
    for line in evaluations:
        if (value := finite_value(line, key)) is not None:
            low = finite_value(line, f"{key}_low")
            high = finite_value(line, f"{key}_high")
            points.append(Reading(line["round"], value, value if low is None else low, value if high is None else high))
    return points


def _by_phase(metrics: Sequence[Line], key: str) -> dict[str, list[float]]:
    """Return each phase's non-zero values over all rounds, for a metric that is logged as {phase: value}."""
    found: dict[str, list[float]] = {}
    for line in metrics:
        phases = _nested(line, key)
        for name in phases:
            values = found.setdefault(name, [])
            if value := finite_value(phases, name):  # 0 means that it did not run, or was cached before a stop
                values.append(value)
    return {name: values for name, values in found.items() if values}


def _nested(line: Line, key: str) -> Line:
    """Return the dict at `line[key]`, or an empty one if there is none."""
    return line[key] if isinstance(line.get(key), dict) else {}


def _charts(lines: Sequence[Line], curves: Iterable[_Curve]) -> list[Chart]:
    """Return a chart for each curve that has data."""
    charts = []
    for title, note, keys in curves:
        series = {name: readings(lines, key) for name, key in keys.items()}
        is_share = any(key in _SHARES for key in keys.values())
        charts.append(line_chart(title, note, series, is_share=is_share))
    return [chart for chart in charts if chart]
