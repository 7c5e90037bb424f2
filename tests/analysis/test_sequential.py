"""The statistics of repeated analyses and of slices, against published tables and SciPy."""

import numpy as np
import pytest
from harness.analysis.sequential import risk_per_analysis
from harness.analysis.sides import Sides
from pytest import approx
from scipy import stats
from scipy.stats import mstats

from harness.analysis.metric import Metric
from harness.stats.intervals import Interval, Risks, trimmed_mean, with_bias

RISKS, MEDIAN = Risks(0.025, 0.025), Metric("latency", 50)


@pytest.mark.parametrize(("analyses", "two_sided"), [(1, 0.05), (2, 0.0294), (3, 0.0221), (4, 0.0182), (5, 0.0158)])
def test_the_risk_of_each_analysis_is_that_of_pococks_table(analyses, two_sided):
    assert 2 * risk_per_analysis(0.025, analyses) == approx(two_sided, abs=1e-4)


def test_a_random_walk_crosses_the_bound_as_often_as_the_risk_says():
    walks = np.random.default_rng(0).standard_normal((200_000, 8)).cumsum(axis=1) / np.sqrt(np.arange(1, 9))
    crossed = (walks > stats.norm.isf(risk_per_analysis(0.05, 8))).any(axis=1)
    assert crossed.mean() == approx(0.05, abs=0.002)


def test_the_trimmed_interval_is_scipys():
    values = np.random.default_rng(0).standard_t(2, 200)
    value, low, high = trimmed_mean(values, RISKS)
    assert value == approx(stats.trim_mean(values, 0.2))
    assert [low, high] == approx(mstats.trimmed_mean_ci(values, (0.2, 0.2)), abs=0.002)


def test_a_bias_adds_to_the_margin_in_quadrature():
    assert with_bias(Interval(0, -0.03, 0.03), 0.04 / 1.96) == approx((0, -0.05, 0.05))


def slices(*factors):
    rng = np.random.default_rng(1)
    baseline = [rng.lognormal(3, 0.3, 20) for _ in factors]
    candidate = [each * factor * rng.lognormal(0, 0.01) for each, factor in zip(baseline, factors, strict=True)]
    return Sides(baseline, candidate, pooled=True, are_slices=True)


def test_a_few_spoiled_slices_of_each_side_do_not_hide_a_slowdown():
    _, low, high = slices(*[1.2] * 36, 5, 5, 0.2, 0.2).log_ratio(MEDIAN, RISKS).exp()
    assert 1.1 < low < 1.2 < high < 1.3


def test_a_server_that_is_slow_in_a_sixth_of_the_slices_is_not_trimmed_into_a_pass():
    sides = slices(*[1] * 50, *[10] * 10)
    before, after = (np.median(np.concatenate(side)) for side in (sides.baseline, sides.candidate))
    ratio, _, high = sides.log_ratio(MEDIAN, RISKS).exp()
    assert ratio == approx(after / before, rel=0.005)
    assert high > ratio > 1.05
