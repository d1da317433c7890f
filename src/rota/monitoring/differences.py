"""The paired differences between two models that `rota evaluate` has given the same prompts."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from rota.monitoring.comparison import Comparison, compare, compare_scores
from rota.rollout.evaluation import Evaluation, mean_reward_of
from rota.rollout.pass_rates import pass_rates, reported_ks

_Scores = Sequence[float | None]  # one for each prompt


def paired_differences(model: Evaluation, baseline: Evaluation) -> dict[str, dict[str, Any]]:
    """Return by how much the model exceeds the baseline in each pass@k and in the mean reward."""
    samples = model.summary["samples_per_prompt"]
    differences = {}
    for k in reported_ks(samples):
        rates = pass_rates(model.groups, k), pass_rates(baseline.groups, k)
        differences[f"pass_at_{k}"] = _difference(*rates, is_yes_or_no=k == samples)
    rewards = (list(map(mean_reward_of, evaluation.groups)) for evaluation in (model, baseline))
    differences["reward_mean"] = _difference(*rewards, is_yes_or_no=False)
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
            line += " Chance could explain that."
        yield line


def _difference(ours: _Scores, theirs: _Scores, *, is_yes_or_no: bool) -> dict[str, Any]:
    """Compare the prompts that have a score from both models. Scores that are all 0 or 1 also get McNemar's test."""
    pairs = [(new, old) for new, old in zip(ours, theirs, strict=True) if new is not None and old is not None]
    # The results have no question, so they are paired by their position.
    after = [{"score": new, "correct": bool(new)} for new, _ in pairs]
    before = [{"score": old, "correct": bool(old)} for _, old in pairs]
    comparison = compare(before, after) if is_yes_or_no else compare_scores(before, after, "score")
    if comparison is None:
        return {}
    low, high = comparison.interval or (None, None)
    return {
        "model": fmean(new for new, _ in pairs),
        "baseline": fmean(old for _, old in pairs),
        "difference": comparison.difference,
        "low": low,
        "high": high,
        "gained": len(comparison.gained),
        "lost": len(comparison.lost),
        "prompts": comparison.questions,
        "significant": comparison.is_significant,
        **({"p_value": comparison.p_value} if isinstance(comparison, Comparison) else {}),
    }
