"""SLO verdicts, against formulas and published tables."""

import math

import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx
from scipy import stats

from harness.analysis.verdicts.clauses import judge
from harness.analysis.verdicts.rules import parse_clause
from harness.stats.blocks import order_bounds, time_interval
from harness.stats.intervals import Risks, requests_needed
from harness.stats.spending import risk_at_look
from harness.studies.compare import Measure
from harness.traffic.timing import Spikes, Timing
from tests.support.trials import evenly, manifest_of, queued, record, summary_of, trial


def judged(rounds, *slos, **fields):
    trials = [trial(records, round=number, **fields) for number, records in enumerate(rounds, 1)]
    return summary_of(*trials, command="run", slos=slos, rounds=len(rounds))


@pytest.mark.parametrize(
    ("percent", "over", "count"), [(90, 0, 44), (95, 5, 259), (99, 0, 459), (99, 10, 2010), (99.9, 1, 6636)]
)
def test_the_high_bound_is_mlperfs_table(percent, over, count):
    def passes(total):
        sample = np.r_[np.ones(total - over), np.full(over, 9.0)]
        return order_bounds(sample, percent, Risks(0.01, 0.01))[1] == 1

    assert not passes(count - 1)
    assert passes(count)
    assert count <= requests_needed(over / count, 1 - percent / 100, 0.01) < 1.35 * count


def test_the_interval_is_sectioning_on_logarithms():
    means_ms = np.array([100, 110, 90, 105, 95])
    [check] = judged([evenly(each / 1000) for each in means_ms], "latency.mean<200ms").checks
    margin = stats.t.ppf(0.99, 4) * math.sqrt((np.log(means_ms / 100) ** 2).sum() / 4 / 5)
    assert check.value == approx(100)
    assert check.low == approx(100 / math.exp(margin))
    assert check.high == approx(100 * math.exp(margin))


@pytest.mark.parametrize(("limit", "verdict"), [("130ms", "pass"), ("105ms", "inconclusive"), ("80ms", "fail")])
def test_the_whole_interval_decides(limit, verdict):
    summary = judged([evenly(each) for each in (0.1, 0.11, 0.09, 0.105, 0.095)], f"latency.p50<{limit}")
    assert summary.verdict == verdict
    assert bool(summary.checks[0].needed_rounds) == (verdict == "inconclusive")


@pytest.mark.parametrize(("limit", "flag"), [("budget", "--budget"), ("rounds", "--rounds")])
def test_an_undecided_slo_asks_for_more_of_what_ended_it(limit, flag):
    manifest = manifest_of("run", ["latency.p50<105ms"], rounds=5)
    manifest.design, manifest.stopped_by = replace(manifest.design, limit=limit, budget_s=55), limit
    rounds = [trial(evenly(each), round=n) for n, each in enumerate((0.1, 0.11, 0.09, 0.105, 0.095), 1)]
    [check] = Measure(manifest).judge(rounds).summary.checks
    assert check.verdict == "inconclusive"
    assert f"measure again with {flag} " in check.reason


def test_too_few_requests_is_inconclusive_with_the_number_needed_unless_they_prove_a_fail():
    quick, slow, errors = judged(
        [evenly(0.01, 50)] * 5, "latency.p99<1s", "latency.p99.9<1ms", "error_rate<0.1%"
    ).checks
    assert quick.verdict == "inconclusive"
    assert quick.needed_requests == 459
    assert "459" in quick.reason
    assert slow.verdict == "fail"
    assert errors.verdict == "inconclusive"
    assert errors.needed_requests == 4603


def test_one_round_gives_a_verdict_for_itself_only_if_it_is_long_beside_its_latencies():
    [long], [short] = (judged([evenly(latency_s)], "latency.p50<5s").checks for latency_s in (0.01, 0.5))
    assert long.verdict == "pass"
    assert "this run only" in long.reason
    assert short.verdict == "inconclusive"
    assert short.needed_rounds == 5


@pytest.mark.slow
def test_failures_count_as_over_the_limit():
    failing = evenly(0.001, error=lambda n: "http_500" if n % 20 == 0 else None)
    checks = judged([failing] * 5, "latency.p99<1s", "latency.p90<1s", "latency.mean<1s", "error_rate<1%").checks
    assert [check.verdict for check in checks] == ["fail", "pass", "fail", "fail"]
    assert checks[3].value == approx(0.05)
    risk = risk_at_look(0.05 / len(checks), (1, 2, 3, 4, 5), 5, True)
    assert checks[3].low == approx(stats.beta.ppf(risk, 250, 4751))


@pytest.mark.slow
def test_all_failing_is_a_fail_and_no_requests_is_no_pass():
    assert judged([evenly(0.001, error="http_500")] * 5, "latency.p50<1s").verdict == "fail"
    assert judged([[]] * 5, "latency.p50<1s", "error_rate<1%").verdict == "invalid"


@pytest.mark.slow
def test_an_overloaded_target_cannot_pass_a_loose_limit():
    summary = summary_of(
        *(queued(130, 0.01, n) for n in range(1, 6)), command="run", slos=["latency.p50<100s"], rounds=5
    )
    assert [(each.rule, each.verdict) for each in summary.checks] == [
        ("latency.p50<100s", "inconclusive"),
        ("no_overload", "fail"),
    ]


@pytest.mark.slow
def test_a_late_generator_neither_passes_nor_fails_the_target():
    assert {judged([evenly(0.2, lag_s=0.19)] * 5, slo).verdict for slo in ("latency.p50<1s", "latency.p50<50ms")} == {
        "invalid"
    }


def test_a_target_that_crashes_fails_and_a_stopped_run_does_not_pass():
    assert judged([evenly(0.01)] * 5, "latency.p50<1s", target_exit_code=-9).verdict == "fail"
    assert summary_of(trial(evenly(0.01)), command="run", slos=["latency.p50<1s"], rounds=5).verdict == "inconclusive"


@pytest.mark.slow
def test_a_clause_can_be_limited_to_a_group_and_goodput_follows_each_requests_own_limits():
    records = evenly(lambda n: (0.01, 0.05, 0.01, 0.3)[n % 4], length_class=lambda n: "long" if n % 2 else "short")
    summary = judged([records] * 5, "latency.p90[length=short]<20ms", "latency.p90[length=long]<100ms", "goodput>70")
    assert [(each.value, each.verdict) for each in summary.checks] == [
        (approx(10), "pass"),
        (approx(300), "fail"),
        (approx(75, abs=0.3), "pass"),
    ]
    assert summary.results[0].goodput_rps == approx(75, abs=0.3)


@pytest.mark.slow
def test_a_limit_at_a_queues_true_percentile_seldom_passes():
    """M/M/1 latency is exponential. Taking its requests as independent would pass about four in ten."""
    clause, rng = parse_clause(f"latency.p99<{math.log(100) / 0.3:.4f}ms"), np.random.default_rng(0)

    def latencies():
        gaps, work = rng.exponential(1 / 0.7, 1100), rng.exponential(1, 1100)
        walk = np.r_[0, np.cumsum(work[:-1] - gaps[1:])]
        return (walk - np.minimum.accumulate(walk) + work)[100:]

    assert sum(judge(clause, [latencies() for _ in range(5)]).verdict == "pass" for _ in range(200)) <= 10


@pytest.mark.slow
@pytest.mark.parametrize("load", [0.4, 0.8])
def test_short_rounds_of_a_light_load_pass_a_far_limit_and_seldom_the_true_one(load):
    """The limits are the p90 of an M/M/1 queue, and three times that."""
    true_ms, rng = math.log(10) / (1 - load), np.random.default_rng(0)

    def high_ms():
        gaps, work = rng.exponential(1 / load, (5, 24)), rng.exponential(1, (5, 24))
        walk = np.c_[np.zeros(5), np.cumsum(work[:, :-1] - gaps[:, 1:], axis=1)]
        waits = (walk - np.minimum.accumulate(walk, axis=1))[:, 4:]
        return time_interval(list(waits + work[:, 4:]), 90, Risks(0.01, 0.01), True, np.mean(waits == 0)).high

    highs_ms = np.array([high_ms() for _ in range(200)])
    assert (highs_ms < true_ms).sum() <= 6
    assert (np.median(highs_ms) < 3 * true_ms) == (load < 0.5)


@pytest.mark.parametrize(("service_s", "recovery_s"), [(1 / 100, 1 / 0.5), (1 / 150, 0.5), (1 / 60, None)])
def test_recovery_from_a_spike_is_the_backlog_over_the_spare_capacity(service_s, recovery_s):
    """The rate is 50 requests a second, and 200 for one second in every five."""
    due_s = np.r_[np.arange(-1, 1, 0.02), np.arange(1, 2, 0.005), np.arange(2, 6, 0.02)]
    records, free_s = [], -1
    for number, at_s in enumerate(due_s.tolist()):
        free_s = max(free_s, at_s) + service_s
        records.append(record(number, at_s, free_s - at_s))
    [spike] = summary_of(trial(records, spikes=Spikes(5, 1, 4, 1), timing=Timing(1, 5, 1))).results[0].spikes
    assert spike.recovery_s == (recovery_s and approx(recovery_s, abs=0.05))
    assert spike.worst_latency_ms == approx((200 * service_s - 1) * 1000, rel=0.03)


@pytest.mark.slow
def test_an_overload_too_slight_for_one_round_shows_over_five_and_a_slow_server_is_not_overloaded():
    slight = [queued(105, 0.01, number, duration_s=5) for number in range(1, 6)]
    assert summary_of(*slight, command="run", slos=["latency.p50<100s"], rounds=5).verdict != "pass"
    assert judged([evenly(4)] * 5, "latency.p50<100s", timing=Timing(0, 10, 0)).verdict == "pass"


def test_a_burst_of_errors_in_one_round_fails_the_error_rate():
    burst = evenly(0.01, 363, error=lambda number: "http_500" if number < 155 else None)
    [check] = judged([*[evenly(0.01, 362)] * 4, burst], "error_rate<1%").checks
    assert check.value == approx(155 / 1811)
    assert check.verdict == "fail"


def test_a_burst_of_errors_fails_a_percentile_that_it_is_far_beyond():
    burst = evenly(0.01, 363, error=lambda number: "http_500" if number < 155 else None)
    checks = judged([*[evenly(0.01, 362)] * 4, burst], "latency.p99<1s", "latency.p95<1s", "latency.p50<1s").checks
    assert [check.verdict for check in checks] == ["fail", "inconclusive", "pass"]
