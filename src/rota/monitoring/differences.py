"""The paired differences between two models that `rota evaluate` has given the same prompts."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

from rota.estimates import SIGNIFICANCE_LEVEL, difference_interval, excludes_zero, mcnemar_p_value, mean_interval
from rota.rollout.evaluation import Evaluation, mean_reward_of
from rota.rollout.pass_rates import pass_rates, reported_ks

_Scores = Sequence[float | None]  # one for each prompt
_Interval = Callable[[Sequence[float]], tuple[float, float] | None]


def paired_differences(model: Evaluation, baseline: Evaluation) -> dict[str, dict[str, Any]]:
    """Return by how much the model exceeds the baseline in each pass@k and in the mean reward."""
    samples = model.summary["samples_per_prompt"]
    differences = {}
    for k in reported_ks(samples):
        found = _difference(pass_rates(model.groups, k), pass_rates(baseline.groups, k), difference_interval)
        if k == samples:  # each prompt has either passed or failed, which allows an exact test
            p_value = mcnemar_p_value(found["gained"], found["lost"])
            found |= {"p_value": p_value, "significant": p_value < SIGNIFICANCE_LEVEL}
        differences[f"pass_at_{k}"] = found
    ours, theirs = (list(map(mean_reward_of, evaluation.groups)) for evaluation in (model, baseline))
    differences["reward_mean"] = _difference(ours, theirs, mean_interval)
    return {name: difference for name, difference in differences.items() if difference}


def describe_differences(differences: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yield a line for each difference."""
    for name, found in differences.items():
        is_share = name.startswith("pass_at_")
        level = "{:.1%}" if is_share else "{:z.4f}"
        scale, style, unit = (100, "+z.1f", " points") if is_share else (1, "+z.4f", "")
        line = (
            f"  {name.replace('pass_at_', 'pass@').removesuffix('_mean')}: {level.format(found['model'])} against "
            f"{level.format(found['baseline'])}, a difference of {scale * found['difference']:{style}}{unit}"
        )
        if found["low"] is not None:
            line += f" (95% interval {scale * found['low']:{style}} to {scale * found['high']:{style}})"
        line += f". It is better on {found['gained']} prompt(s) and worse on {found['lost']}."
        if not found["significant"]:
            test = f" (McNemar's exact p = {found['p_value']:.2g})" if "p_value" in found else ""
            line += f" Chance could explain that{test}."
        yield line


def _difference(ours: _Scores, theirs: _Scores, interval_of: _Interval) -> dict[str, Any]:
    """Compare the prompts that have a score from both models. Return nothing if there are none."""
    pairs = [(new, old) for new, old in zip(ours, theirs, strict=True) if new is not None and old is not None]
    if not pairs:
        return {}
    changes = [new - old for new, old in pairs]
    interval = interval_of(changes)
    low, high = interval or (None, None)
    return {
        "model": fmean(new for new, _ in pairs),
        "baseline": fmean(old for _, old in pairs),
        "difference": fmean(changes),
        "low": low,
        "high": high,
        "gained": sum(change > 0 for change in changes),
        "lost": sum(change < 0 for change in changes),
        "prompts": len(pairs),
        "significant": excludes_zero(interval),
    }
