"""Estimates from a sample of prompts: pass@k, 95% confidence intervals, and a test of paired results."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance, stdev

Z_95 = NormalDist().inv_cdf(0.975)
SIGNIFICANCE_LEVEL = 0.05

_FEWEST_FOR_A_MEAN = 4


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Return the unbiased estimate of the chance that at least one of k responses to a prompt passes.

    It is 1 - C(samples - passed, k) / C(samples, k), from Chen et al. (2021).
    """
    draws = math.comb(samples, k)
    return (draws - math.comb(samples - passed, k)) / draws


def wilson_interval(right: float, count: float) -> tuple[float, float]:
    """Return Wilson's 95% interval for a share. Unlike the normal approximation, it holds near 0 and 1."""
    centre = (right + Z_95**2 / 2) / (count + Z_95**2)
    spread = Z_95 * math.sqrt(right * (count - right) / count + Z_95**2 / 4) / (count + Z_95**2)
    return centre - spread if right else 0.0, centre + spread if right < count else 1.0


def rate_interval(rates: Sequence[float], trials_each: float) -> tuple[float, float]:
    """Return the 95% interval for the mean of the prompts' pass rates, each of which comes from `trials_each` trials.

    The trials of one prompt are not independent. So this is Wilson's interval at the effective sample size
    `n * p * (1 - p) / variance`, which is n if every rate is 0 or 1, and is capped at the number of all trials.
    """
    mean = fmean(rates)
    variance = pvariance(rates)
    worth_of_a_prompt = 1.0
    if 0 < mean < 1:
        worth_of_a_prompt = min(mean * (1 - mean) / variance if variance else math.inf, trials_each)
    count = len(rates) * worth_of_a_prompt
    return wilson_interval(mean * count, count)


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return Student's 95% interval for the mean of some values, or None if there are fewer than four."""
    if len(values) < _FEWEST_FOR_A_MEAN:
        return None
    mean = fmean(values)
    margin = _t_95(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return mean - margin, mean + margin


def difference_interval(differences: Sequence[float]) -> tuple[float, float]:
    """Return the 95% interval for the mean difference between two models' shares, such as pass@k, on each prompt.

    It is Wald's interval with two more prompts: half of one at 1, half at -1, and one at 0. For shares that are all 0
    or 1, this adds a half to each cell of the 2x2 table.
    """
    count = len(differences) + 2
    total = sum(differences)
    squares = sum(difference**2 for difference in differences) + 1
    margin = Z_95 * math.sqrt(squares - total**2 / count)
    return max(-1.0, (total - margin) / count), min(1.0, (total + margin) / count)


def mcnemar_p_value(gained: int, lost: int) -> float:
    """Return the p-value of McNemar's exact two-sided test.

    Under the null hypothesis, each of the n changes is equally likely to be a gain or a loss, so
    p = 2 * sum(comb(n, k) / 2**n for k <= min(gained, lost)). The terms are computed in log space.
    """
    n = gained + lost
    log_scale = math.lgamma(n + 1) - n * math.log(2)  # log(n! / 2**n)
    tail = sum(math.exp(log_scale - math.lgamma(k + 1) - math.lgamma(n - k + 1)) for k in range(min(gained, lost) + 1))
    return min(1.0, 2 * tail)


def excludes_zero(interval: tuple[float, float] | None) -> bool:
    return interval is not None and (interval[0] > 0 or interval[1] < 0)


def _t_95(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t, by Fisher's series. It is within 1% from three degrees of freedom."""
    z = Z_95
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return z + sum(term / degrees**power for power, term in enumerate(terms, 1))
