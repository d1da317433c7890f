"""pass@k, and the prompts that are too easy or too hard to learn from."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, get_args

from rota.estimates import pass_at_k, rate_interval
from rota.rollout.evaluation import Evaluation, Result

# Whether all of a prompt's responses have passed, none, or only some.
Difficulty = Literal["too_easy", "too_hard", "mixed"]
DIFFICULTIES: tuple[Difficulty, ...] = get_args(Difficulty)


def with_pass_rates(evaluation: Evaluation, pass_reward: float) -> Evaluation:
    """Mark each response as `passed` or not, and add pass@k and the number of prompts of each difficulty.

    A response passes if it is right or won. If nothing has graded it, it passes with a reward of `pass_reward` or more.
    """
    groups = [[result | {"passed": _passes(result, pass_reward)} for result in group] for group in evaluation.groups]
    samples = len(groups[0])
    summary = evaluation.summary | {"samples_per_prompt": samples}
    if "accuracy" not in summary:
        summary["pass_reward"] = pass_reward
        summary["without_reward"] = sum(not is_judged(result) for result in evaluation.results)
    for k in reported_ks(samples):
        rates = pass_rates(groups, k)
        low, high = rate_interval(rates, samples / k)
        summary |= {f"pass_at_{k}": fmean(rates), f"pass_at_{k}_low": low, f"pass_at_{k}_high": high}
    if samples > 1:
        found = list(map(difficulty, groups))
        summary |= {name: found.count(name) for name in DIFFICULTIES}
    return Evaluation(summary, groups)


def reported_ks(samples: int) -> list[int]:
    """Return the values of k for which pass@k is reported: the powers of two, and the number of samples."""
    return sorted({*(2**power for power in range(samples.bit_length())), samples})


def pass_rates(groups: Sequence[Sequence[Result]], k: int) -> list[float]:
    """Return each prompt's pass@k."""
    return [pass_at_k(len(group), sum(result["passed"] for result in group), k) for group in groups]


def is_judged(result: Result) -> bool:
    """Return whether a response has a grade or a reward."""
    return result["correct"] is not None or result["reward"] is not None


def difficulty(group: Sequence[Result]) -> Difficulty | None:
    """Return a prompt's difficulty from those of its responses that were judged, or None if none was."""
    passed = [result["passed"] for result in group if is_judged(result)]
    if not passed:
        return None
    if all(passed):
        return "too_easy"
    return "mixed" if any(passed) else "too_hard"


def _passes(result: Result, pass_reward: float) -> bool:
    if result["correct"] is not None:
        return result["correct"]
    reward = result["reward"]
    # Rewards are added up in fp32, in which 0.7 is a little less than 0.7.
    return reward is not None and (reward >= pass_reward or math.isclose(reward, pass_reward, rel_tol=1e-6))
