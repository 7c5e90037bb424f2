"""The figures of a trial that was stopped under load."""

import pytest
from pytest import approx

from harness.store.folder import ResultsFolder
from harness.store.partial import truncated
from tests.support.trials import evenly, record, summary_of, trial


def stopped_at(stop_s, latency_s, killed):
    """A trial at 100 requests a second. A killed generator has no record of the requests in flight."""
    records = []
    for number in range(round(stop_s * 100)):
        due_s = number / 100
        if due_s + latency_s(number) < stop_s:
            records.append(record(f"t-{number}", due_s, latency_s(number)))
        elif not killed:
            records.append(record(f"t-{number}", due_s, stop_s - due_s, error="cancelled", last_output_s=None))
    return trial(records, partial=True, expected_requests=None)


@pytest.mark.parametrize("killed", [False, True])
def test_the_slow_requests_in_flight_at_the_stop_do_not_make_the_tail_look_faster(killed):
    [result] = summary_of(truncated(stopped_at(8, lambda n: 3 if n % 10 == 0 else 0.1, killed)), command="run").results
    assert result.duration_s == approx(5, abs=0.02)
    assert result.requests.failed == 0
    assert result.latency_ms.mean == approx(0.1 * 3000 + 0.9 * 100, rel=0.01)
    assert result.partial
    assert result.valid


@pytest.mark.parametrize("killed", [False, True])
def test_the_time_up_to_the_stop_counts_as_time_under_load(killed):
    stopped = stopped_at(8, lambda _: 0.1, killed)
    stopped.info.load_s = None  # It is written only when the load ends by itself.
    summary = summary_of(truncated(stopped), command="run")
    assert summary.design.load_s == approx(stopped.info.timing.warmup_s + 8, abs=0.02)


def test_a_request_that_hangs_from_the_start_counts_as_failed_and_costs_no_window():
    [result] = summary_of(truncated(stopped_at(8, lambda n: 99 if n == 5 else 0.1, False)), command="run").results
    assert result.duration_s == approx(7)
    assert result.errors == {"cancelled": 1}


def test_one_early_hang_does_not_bring_in_the_later_requests_in_flight():
    [result] = summary_of(truncated(stopped_at(10, lambda n: 99 if n == 5 else 3, False)), command="run").results
    assert result.duration_s == approx(7, abs=0.02)
    assert result.errors == {"cancelled": 1}


@pytest.mark.parametrize(("latency_s", "overloaded"), [(lambda _: 3, False), (lambda n: 0.1 + n / 50, True)])
def test_a_killed_run_of_a_server_that_answers_in_order_keeps_its_rate(latency_s, overloaded):
    [result] = summary_of(truncated(stopped_at(10, latency_s, True)), command="run").results
    assert result.offered_rps == approx(100, rel=0.01)
    assert result.overloaded == overloaded


def test_a_stop_because_the_target_froze_says_so():
    [result] = summary_of(truncated(stopped_at(16, lambda n: 99 if n >= 1000 else 0.1, False)), command="run").results
    problems = {each.code: each.message for each in result.problems}
    assert "600 requests were still in flight, the oldest for 6 s" in problems["partial"]
    assert "target_stalled" in problems


@pytest.mark.slow
def test_the_failures_of_a_partial_trial_do_not_change_the_winner():
    whole = [
        trial(evenly(latency_s * (1 + number / 100)), target=name, round=number)
        for name, latency_s in (("a", 0.1), ("b", 0.5))
        for number in (1, 2, 3)
    ]
    part = truncated(stopped_at(8, lambda n: 99 if n < 100 else 0.1, False))
    part.info.round = 4
    assert summary_of(*whole, part).rankings[0].winner == "a"


def test_a_crash_in_the_probe_is_blamed_on_the_target_and_not_the_generator():
    probe = trial(evenly(0.1), role="probe", round=0, concurrency=8, rate_rps=None, target_exit_code=137)
    [result] = summary_of(trial(evenly(0.1)), probe, command="run").results
    assert [each.code for each in result.problems] == ["died_in_probe"]


@pytest.mark.parametrize(("stolen", "codes"), [(0.02, []), (0.3, ["busy_host"])])
def test_cpu_steal_is_reported(stolen, codes):
    [result] = summary_of(trial(evenly(0.1), stolen_cpu_fraction=stolen), command="run").results
    assert [each.code for each in result.problems] == codes
    assert result.valid


def test_a_stop_in_the_first_second_leaves_nothing():
    assert truncated(stopped_at(0.8, lambda _: 0.1, True)) is None


@pytest.mark.parametrize("latency_s", [0.01, 0.9])
def test_a_partial_trial_neither_passes_nor_fails(latency_s):
    part = truncated(stopped_at(9, lambda _: latency_s, False))
    assert summary_of(part, command="run", slos=["latency.p50<100ms"]).verdict == "inconclusive"
    sides = [trial(evenly(0.1), target="b"), part]
    gate = summary_of(*sides, command="gate", tolerances=["latency.p50=10%"], labels="ba")
    assert gate.verdict == "inconclusive"
    assert gate.comparisons == []
    assert gate.partial


def test_a_target_that_stops_answering_is_distinguished_from_one_that_recovers():
    def codes(fails):
        records = [
            record(n, n / 100, 0.1, **({"error": "timeout", "last_output_s": None} if fails(n) else {}))
            for n in range(1000)
        ]
        return [each.code for each in summary_of(trial(records), command="run").results[0].problems]

    assert codes(lambda n: n > 500) == ["target_stalled"]
    assert codes(lambda n: 500 < n < 900) == []


def test_folders_made_in_one_second_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({ResultsFolder.create(None, "run").path for _ in range(5)}) == 5
