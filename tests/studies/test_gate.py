"""A gate's verdicts, on trials whose right answer is known."""

from xml.etree.ElementTree import fromstring

import numpy as np
import pytest
from pytest import approx

from harness.report import junit
from harness.report.answer import answer_of
from harness.store.outcome import exit_code
from tests.support.trials import evenly, manifest_of, queued, summary_of, trial

NOISE = np.array([1, 1.02, 0.98, 1.01, 0.99])


def rounds_at(latencies_s, **fields):
    return [evenly(each, 200, **fields) for each in latencies_s]


def gated(baseline, candidate, *tolerances, rounds=10, **candidate_fields):
    trials = [trial(records, round=number) for number, records in enumerate(baseline, 1)]
    trials += [trial(records, round=n, target="b", **candidate_fields) for n, records in enumerate(candidate, 1)]
    return summary_of(
        *trials,
        command="gate",
        tolerances=[*(tolerances or ["latency.p50=10%"]), "error_rate=1%"],
        rounds=rounds,
    )


BASE = rounds_at([0.1] * 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "verdict"),
    [(0.5, "pass"), (1, "pass"), (1.03, "pass"), (1.09, "inconclusive"), (1.12, "inconclusive"), (1.2, "fail")],
)
def test_the_interval_is_judged_against_the_tolerance(factor, verdict):
    assert gated(BASE, rounds_at(0.1 * factor * NOISE)).verdict == verdict


@pytest.mark.slow
def test_the_risk_of_a_fail_is_shared_by_the_checks_and_that_of_a_pass_is_not():
    candidate = rounds_at(0.1 * NOISE**5)
    alone = gated(BASE, candidate, "latency.mean=10%").checks[0]
    shared = gated(BASE, candidate, "latency.mean=10%", "latency.p90=10%", "latency.p50=10%").checks[0]
    assert shared.low < alone.low < alone.value < alone.high == shared.high
    assert (alone.baseline_value, alone.candidate_value) == approx((100, 100 * (NOISE**5).mean()))


@pytest.mark.slow
def test_the_rounds_that_an_inconclusive_gate_asks_for_settle_it():
    needed = gated(BASE, rounds_at(0.105 * NOISE**2), rounds=5).checks[0].needed_rounds
    again = gated(rounds_at([0.1] * needed), rounds_at(0.105 * np.resize(NOISE**2, needed)), rounds=needed)
    assert 5 < needed < 50
    assert again.verdict == "pass"


@pytest.mark.slow
def test_a_candidate_that_looks_faster_by_shedding_fails():
    summary = gated(BASE, rounds_at([0.05] * 5, error=lambda n: "http_503" if n % 5 == 0 else None))
    assert summary.checks[0].value == approx(0.5)
    assert [(each.rule, each.verdict) for each in summary.checks][1:] == [
        ("error_rate=1%", "fail"),
        ("no_overload", "fail"),
    ]
    assert summary.checks[1].value == approx(0.2)


@pytest.mark.slow
def test_a_candidate_that_crashes_or_fails_every_request_fails_the_gate():
    assert gated(BASE[:1], BASE[:1], target_exit_code=-9).verdict == "fail"
    assert gated(BASE, rounds_at([0.001] * 5, error="http_500")).verdict == "fail"


@pytest.mark.parametrize(
    ("baseline", "candidate", "verdict"),
    [
        (BASE[:1], BASE[:1], "inconclusive"),
        (BASE, [], "inconclusive"),
        (BASE, rounds_at([0.05] * 5, output_tokens=2), "inconclusive"),
        (rounds_at([0.1] * 5, error="http_500"), BASE, "invalid"),
        (BASE, [*BASE[:2], *rounds_at([0.1] * 3, lag_s=0.05)], "invalid"),
        (BASE, rounds_at([0.3] * 5, lag_s=0.2), "invalid"),
    ],
    ids=["one round", "no candidate", "less work", "broken baseline", "most trials late", "all late"],
)
def test_missing_or_doubtful_data_never_passes(baseline, candidate, verdict):
    assert gated(baseline, candidate).verdict == verdict


@pytest.mark.slow
def test_one_trial_that_the_generator_spoiled_is_left_out_with_a_word():
    summary = gated(BASE, [*BASE[:4], evenly(0.1, lag_s=0.05)])
    assert (summary.verdict, summary.results[1].rounds) == ("pass", 4)
    assert "trials_left_out" in [each.code for each in summary.results[1].problems]


@pytest.mark.slow
def test_a_fail_that_the_valid_rounds_prove_outranks_an_invalid_one():
    assert gated(BASE, [*rounds_at(0.2 * NOISE[:4]), evenly(0.2, lag_s=0.1)]).verdict == "fail"


@pytest.mark.slow
def test_a_percentile_with_nothing_beyond_it_says_how_many_requests_it_needs():
    check = gated(BASE, BASE, "latency.p99.9=10%").checks[0]
    assert check.verdict == "inconclusive"
    assert 0.999**check.needed_requests < 0.025 < 0.999 ** (check.needed_requests / 2)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "verdict"), [(1000, "pass"), (950, "pass"), (800, "fail")])
def test_throughput_comes_from_the_saturating_trials(count, verdict):
    trials = [trial(BASE[0], round=n, target=label) for label in "ab" for n in range(1, 6)] + [
        trial(
            evenly(0.01, round(total * NOISE[n - 1] ** (label == "b"))),
            round=n,
            target=label,
            role="saturating",
            concurrency=1,
            rate_rps=None,
        )
        for label, total in (("a", 1000), ("b", count))
        for n in range(1, 6)
    ]
    summary = summary_of(*trials, command="gate", tolerances=["throughput=10%"], rounds=5)
    assert summary.checks[0].value == approx(count / 1000, rel=0.01)
    assert summary.verdict == verdict


@pytest.mark.slow
def test_two_overloaded_sides_settle_nothing():
    trials = [queued(130, 0.01, n, target=label) for label in "ab" for n in range(1, 6)]
    assert summary_of(*trials, command="gate", tolerances=["latency.p50=10%"], rounds=5).verdict == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "code", "tag"), [(None, 3, "failure"), ("pass", 0, "skipped"), ("fail", 1, "failure")]
)
def test_inconclusive_in_the_exit_code_and_in_junit(override, code, tag):
    summary, manifest = gated(BASE, rounds_at(0.11 * NOISE)), manifest_of(command="gate", on_inconclusive=override)
    case = fromstring(junit.render(answer_of(summary, manifest))).find("*/testcase[@name='latency.p50=10%']")
    assert exit_code(summary, override) == code
    assert case[0].tag == tag


@pytest.mark.slow
@pytest.mark.parametrize(
    ("candidate", "winner"),
    [
        (rounds_at(0.05 * NOISE), "b"),
        (rounds_at(0.2 * NOISE), "a"),
        (rounds_at(0.099 * NOISE), None),
        (rounds_at([0.09]), None),
        (rounds_at(0.05 * NOISE, error=lambda n: "http_500" if n % 50 == 0 else None), None),
    ],
    ids=["quicker", "slower", "noise", "one round", "failures"],
)
def test_compare_names_a_winner_only_when_the_difference_exceeds_the_noise(candidate, winner):
    trials = [
        trial(each, round=n, target=label)
        for label, side in zip("ab", (BASE, candidate), strict=True)
        for n, each in enumerate(side, 1)
    ]
    [ranking] = summary_of(*trials, rounds=5).rankings
    assert ranking.winner == winner
    assert (ranking.reason is None) == (winner is not None)


@pytest.mark.slow
@pytest.mark.parametrize(("tolerance", "candidate_fails"), [("latency.mean=10%", True), ("latency.p99=25%", False)])
def test_the_baselines_failures_hide_no_slowdown(tolerance, candidate_fails):
    def error(number):
        return "http_400" if number % 50 == 0 else None

    candidate = rounds_at(0.04 * NOISE, error=error if candidate_fails else None)
    assert gated(rounds_at([0.02] * 5, error=error), candidate, tolerance).checks[0].verdict == "fail"


@pytest.mark.slow
def test_shorter_streams_are_less_work_even_without_usage():
    sides = [
        rounds_at([0.1] * 5, output_tokens=None, first_output_s=lambda n: n / 20 + 0.01, chunks=chunks)
        for chunks in (4, 2)
    ]
    assert "less work" in gated(*sides).checks[0].reason
