"""The capacity search, on an M/D/1 queue of 10 ms: a mean of 20 ms at 66.7 a second, and saturation at 100."""

import math

import pytest

from harness.analysis.verdicts.rules import parse_clause
from harness.studies.rate_point import Point, Step
from harness.studies.rate_search import RateSearch
from harness.studies.search_plan import LOOKS
from harness.traffic.timing import Timing
from tests.support.trials import evenly, manifest_of, queued, summary_of, trial


def md1(step, number):
    return queued(step.rate_rps, 0.01, number, duration_s=20, role=step.role)


def searched(*slos, run=md1, first_rps=30, stop_after=100, **question):
    asked = {"command": "capacity", "slos": slos, "looks": LOOKS, **question}
    search, step, trials = (
        RateSearch(list(map(parse_clause, slos)), manifest_of(**asked)),
        Step("search", first_rps),
        [],
    )
    while step and len(trials) < stop_after:
        trials.append(run(step, len(trials) + 1))
        search.add(trials[-1])
        step = search.next_step()
    summary = summary_of(*trials, **asked, ended_early="it was interrupted" if step else None)
    return summary, summary.capacity[0]


@pytest.mark.slow
@pytest.mark.parametrize("first_rps", [30, 1500])
def test_it_finds_the_rate_of_the_formula_from_below_or_above(first_rps):
    summary, found = searched("error_rate<1%", "latency.mean<20ms", first_rps=first_rps, launch_rate_rps=200)
    assert 52 < found.max_rps < 66.7
    assert summary.verdict == "pass"
    assert found.limited_by == "latency.mean<20ms"
    assert found.replicas == 4
    assert summary.results[0].rate_rps == found.max_rps
    assert summary.results[0].rounds >= 5
    assert [point.stage for point in found.curve if point.rate_rps == found.max_rps][-1] == "confirmation"


@pytest.mark.slow
@pytest.mark.parametrize("slos", [[], ["latency.p50<100s"]])
def test_no_rate_above_saturation_is_reported(slos):
    summary, found = searched(*slos)
    assert 85 < found.max_rps <= 100.1
    assert found.limited_by == "saturation"
    assert summary.verdict == ("pass" if slos else None)


@pytest.mark.slow
def test_max_rate_bounds_every_trial_and_the_answer_is_a_floor():
    _, found = searched("latency.mean<20ms", max_rate_rps=40, launch_rate_rps=20)
    assert max(point.rate_rps for point in found.curve) == found.max_rps == found.at_least_rps == 40
    assert found.limited_by == "--max-rate"
    assert found.headroom == 1


@pytest.mark.slow
def test_a_limit_of_the_generator_is_not_the_servers():
    def run(step, number):
        lag_s = 0.1 * (step.rate_rps > 50)
        return trial(
            evenly(0.01 + lag_s, math.ceil(step.rate_rps * 10), lag_s=lag_s),
            role=step.role,
            round=number,
            rate_rps=step.rate_rps,
        )

    summary, found = searched("latency.mean<20ms", run=run, launch_rate_rps=10)
    assert summary.verdict == "invalid"
    assert found.max_rps is None
    assert found.limited_by == "generator"
    assert found.headroom is None
    assert 40 < found.at_least_rps <= 50


def test_too_few_rounds_are_not_taken_for_too_high_a_rate():
    def slow(step, number):
        return trial(evenly(0.3, round(step.rate_rps * 10)), role=step.role, round=number, rate_rps=step.rate_rps)

    summary, found = searched("latency.p50<9s", run=slow, looks=(2,), max_rate_rps=40)
    assert summary.verdict == "inconclusive"
    assert [each.rate_rps for each in found.curve if each.rounds == 2] == [40]
    assert "with --rounds 5" in summary.checks[0].reason


@pytest.mark.slow
def test_an_slo_that_no_rate_meets_fails():
    summary, found = searched("latency.p50<5ms")
    assert summary.verdict == "fail"
    assert found.max_rps is None
    assert found.limited_by == "latency.p50<5ms"


@pytest.mark.slow
@pytest.mark.parametrize("stop_after", [2, 9])
def test_a_stopped_search_gives_no_rate(stop_after):
    summary, found = searched("latency.mean<20ms", stop_after=stop_after)
    assert summary.verdict == "invalid"
    assert found.verdict == "inconclusive"
    assert found.max_rps is None


@pytest.mark.slow
def test_a_slow_server_is_not_taken_for_a_saturated_one():
    def run(step, number):
        return trial(
            evenly(4, round(step.rate_rps * 10)),
            role=step.role,
            round=number,
            rate_rps=step.rate_rps,
            timing=Timing(0, 10, 0),
        )

    assert searched("latency.p50<5s", run=run, max_rate_rps=60)[1].max_rps == 60


def test_a_target_that_only_fails_ends_the_search_even_when_a_trial_is_empty():
    def run(step, number):
        return trial(
            evenly(1, int(step.rate_rps), error="timeout"), role=step.role, round=number, rate_rps=step.rate_rps
        )

    summary, found = searched("latency.p50<5s", run=run, first_rps=4)
    assert found.max_rps is None
    assert summary.verdict in ("inconclusive", "invalid")


@pytest.mark.slow
def test_one_spoiled_trial_does_not_end_the_search_low():
    def run(step, number):
        return queued(step.rate_rps, 0.02 if number == 2 else 0.01, number, duration_s=20, role=step.role)

    _, found = searched("latency.mean<20ms", run=run)
    assert 0.85 * 66.7 < found.max_rps < 66.7 < found.upper_rps


def test_a_rate_that_is_only_unproven_is_not_called_missed():
    def slow(step, number):
        return trial(evenly(0.3, round(step.rate_rps * 10)), role=step.role, round=number, rate_rps=step.rate_rps)

    _, found = searched("latency.p50<9s", run=slow, looks=(2,), max_rate_rps=40)
    [point] = (each for each in found.curve if each.stage == "confirmation")
    assert (point.missed, point.unproven) == (None, "latency.p50<9s")


@pytest.mark.parametrize(("limit", "lacks_only_samples"), [("5s", True), ("1s", False)])
def test_a_clause_over_its_limit_calls_for_a_lower_rate_though_another_lacks_rounds(limit, lacks_only_samples):
    """Every eighth request takes 2 s, so the p90 is 2 s, and one hold of 10 s is too short to pass anything."""
    hold = trial(evenly(lambda number: 2 if number % 8 == 0 else 0.1, 120), timing=Timing(3, 10, 3))
    slos = ["latency.p50<1s", f"latency.p90<{limit}"]
    manifest = manifest_of("capacity", slos, looks=(1, 2, 3, 5))
    point = Point(Step("measured", 12), [hold], list(map(parse_clause, slos)), manifest)
    assert point.verdict == "inconclusive"
    assert point.has_too_few_samples == lacks_only_samples
