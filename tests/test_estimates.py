import itertools
from statistics import fmean, stdev

import numpy as np
import pytest

from rota.estimates import difference_interval, mean_interval, pass_at_k, rate_interval, wilson_interval


def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_right_response():
    for passed, k in itertools.product(range(8), range(1, 8)):
        draws = itertools.combinations([True] * passed + [False] * (7 - passed), k)
        assert pass_at_k(7, passed, k) == pytest.approx(fmean(map(any, draws)))


def test_pass_at_k_holds_for_thousands_of_samples():
    assert pass_at_k(4096, 1, 2048) == 0.5


@pytest.mark.parametrize(("right", "count"), [(81, 263), (0, 20), (1, 29), (7, 7)])
def test_the_interval_ends_where_the_result_is_1_96_deviations_away(right, count):
    low, high = wilson_interval(right, count)
    assert 0 <= low <= right / count <= high <= 1
    for end in {low, high} - {0, 1}:
        assert abs(right / count - end) / (end * (1 - end) / count) ** 0.5 == pytest.approx(1.96, abs=1e-3)


@pytest.mark.parametrize("rates", [[0, 0, 0], [1, 0, 0, 1, 1], [1, 1]])
def test_prompts_that_always_or_never_pass_count_as_one_trial_each(rates):
    assert rate_interval(rates, 16) == pytest.approx(wilson_interval(sum(rates), len(rates)))


def test_prompts_of_equal_rates_count_no_more_than_their_trials():
    assert rate_interval([0.5] * 10, 4) == pytest.approx(wilson_interval(20, 40))


@pytest.mark.parametrize(("a", "b"), [(0.3, 0.3), (0.5, 4), (20, 20)])
def test_the_interval_of_a_pass_rate_covers_the_truth_95_times_in_100(a, b):
    rng = np.random.default_rng(0)
    experiments = rng.binomial(8, rng.beta(a, b, (1000, 60))) / 8
    intervals = [rate_interval(rates, 8) for rates in experiments.tolist()]
    assert 0.93 <= fmean(low <= a / (a + b) <= high for low, high in intervals) <= 0.98


@pytest.mark.parametrize(("count", "t"), [(4, 3.182), (10, 2.262), (121, 1.980)])  # from a table of Student's t
def test_the_interval_of_a_mean_is_students(count, t):
    values = [number**2 for number in range(count)]
    low, high = mean_interval(values)
    assert (low + high) / 2 == pytest.approx(fmean(values))
    assert (high - low) / 2 == pytest.approx(t * stdev(values) / count**0.5, rel=0.01)
    assert mean_interval(values[:3]) is None


def test_a_difference_of_shares_stays_within_its_range_and_is_uncertain_after_ties():
    # With the two added prompts, there are 6, the sum is 1.5, and the sum of squares is 0.25 + 1 + 1.
    margin = 1.96 * (2.25 - 1.5**2 / 6) ** 0.5 / 6
    assert difference_interval([0.5, 1, 0, 0]) == pytest.approx((0.25 - margin, 0.25 + margin), abs=1e-4)
    assert difference_interval([1, 1, 1, 0])[1] == 1
    assert difference_interval([0] * 8) == pytest.approx((-0.196, 0.196), abs=1e-4)
