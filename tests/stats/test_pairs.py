"""The estimator for a ratio, against SciPy, published figures and known truths."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from scipy.stats import mstats

from harness.stats.intervals import Risks
from harness.stats.pairs import Estimate, Unit, added_share, pooled_ratio, typical_value

RISKS = Risks(0.025, 0.025)


def units(samples):
    return [Unit(each, len(each)) for each in samples]


def test_the_trimmed_interval_is_scipys():
    values = np.random.default_rng(0).standard_t(2, 200)
    value, low, high = typical_value(values).interval(RISKS, 0)
    assert value == approx(stats.trim_mean(values, 0.2))
    assert [low, high] == approx(mstats.trimmed_mean_ci(values, (0.2, 0.2)), abs=0.002)


@pytest.mark.parametrize("pairs", [5, 12, 40])
def test_the_trimmed_interval_covers_the_truth_under_heavy_tails(pairs):
    samples = np.random.default_rng(0).standard_t(2, (1000, pairs))
    intervals = [typical_value(each).interval(RISKS, 0) for each in samples]
    assert 0.92 < np.mean([each.low < 0 < each.high for each in intervals]) < 0.98


def test_a_few_spoiled_bursts_of_each_side_do_not_hide_a_slowdown():
    ratios = np.log([*[1.2] * 36, 5, 5, 0.2, 0.2]) + np.random.default_rng(0).normal(0, 0.01, 40)
    _, low, high = typical_value(ratios).interval(RISKS, 0).exp()
    assert 1.19 < low < 1.2 < high < 1.21


def test_a_margin_adds_to_the_error_in_quadrature():
    error = 0.03 / stats.t.ppf(0.975, 9)
    assert Estimate(0, error, error, 9).interval(RISKS, 0.04) == approx((0, -0.05, 0.05))


def test_one_pair_bounds_nothing():
    assert typical_value(np.array([0.1])).interval(RISKS, 0) == (0.1, -math.inf, math.inf)


@pytest.mark.parametrize("percent", [None, 50, 95])
def test_the_pooled_interval_covers_the_truth_though_a_slices_requests_share_its_speed(percent):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(150):
        baseline, candidate = rng.lognormal(3, 0.3, (2, 20, 20)) * rng.lognormal(0, 0.15, (2, 20, 1))
        _, low, high = pooled_ratio(units(baseline), units(1.2 * candidate), percent).interval(RISKS, 0).exp()
        covered.append(low < 1.2 < high)
    assert np.mean(covered) > 0.9


def test_a_server_that_is_slow_in_a_sixth_of_the_slices_is_not_trimmed_into_a_pass():
    baseline = np.random.default_rng(1).lognormal(3, 0.3, (60, 20))
    candidate = baseline * np.repeat([1, 10], [50, 10])[:, None]
    ratio, _, high = pooled_ratio(units(baseline), units(candidate), 50).interval(RISKS, 0).exp()
    assert ratio == approx(np.median(candidate) / np.median(baseline), rel=0.005)
    assert high > ratio > 1.05


def test_the_added_share_of_errors_joins_scipys_exact_intervals():
    before, after = (stats.binomtest(*each).proportion_ci() for each in ((5, 500), (20, 400)))
    value, low, high = added_share((5, 500), (20, 400), RISKS)
    assert value == approx(0.04)
    assert low == approx(0.04 - math.hypot(0.05 - after.low, before.high - 0.01))
    assert high == approx(0.04 + math.hypot(after.high - 0.05, 0.01 - before.low))
