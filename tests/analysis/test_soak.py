"""Drift, and the SLO in each window, on long trials with a planted course."""

import numpy as np
import pytest
from pytest import approx

from harness.runner.worker_count import processes_needed
from harness.traffic.timing import Timing
from tests.support.commands import bench
from tests.support.trials import SOAK_S, record, soak, summary_of, trial


def drift_of(made):
    return {each.metric: (each.first, each.last) for each in summary_of(made, command="run").results[0].drift}


def test_a_rising_latency_and_memory_are_found_with_their_levels():
    memory = [(at_s, 1e9 + 1e6 * at_s) for at_s in range(5, SOAK_S, 10)]
    made = soak(lambda at_s: 0.1 + 0.1 * at_s / SOAK_S, server_memory=memory)
    assert drift_of(made)["latency.p50"] == approx((112.5, 187.5), rel=0.04)
    assert drift_of(made)["server_memory_bytes"] == approx((1.075e9, 1.525e9))
    assert "the server's memory from 1,025 MiB to 1,454 MiB" in summary_of(made, command="run").findings[0].message


def test_errors_that_set_in_are_a_drift():
    assert list(drift_of(soak(error=lambda at_s: "http_500" if at_s % 10 < (at_s - 300) / 600 else None))) == [
        "error_rate"
    ]


@pytest.mark.slow
def test_noise_one_bad_minute_and_a_rising_load_are_no_drift():
    assert [drift_of(soak(seed=seed)) for seed in range(8)] == [{}] * 8
    assert drift_of(soak(lambda at_s: 1 if 400 < at_s < 450 else 0.1)) == {}
    assert drift_of(soak(lambda at_s: 0.1 + at_s / 6000, due_s=np.sqrt(np.arange(3000) / 3000) * SOAK_S)) == {}


@pytest.mark.parametrize("window_s", [None, 60])
def test_a_bad_stretch_that_the_whole_run_hides_shows_in_its_window(window_s):
    made = soak(lambda at_s: 0.5 if 250 < at_s < 262 else 0.1)
    summary = summary_of(made, command="run", slos=["latency.p90<300ms"], slo_window_s=window_s)
    assert [each.start_s for each in summary.results[0].windows if each.missed] == [240 if window_s else 250]
    assert summary.checks[0].value < 300
    assert [each.verdict == "fail" for each in summary.checks] == ([False, True] if window_s else [False])
    assert any(each.code == "window_missed" for each in summary.results[0].problems) == (not window_s)


def test_a_window_with_too_few_requests_is_no_pass():
    assert (
        summary_of(soak(), command="run", slos=["latency.p99<1s"], slo_window_s=10).checks[1].verdict == "inconclusive"
    )


def stream(latency_s=lambda at_s: 0.02, pause_at_s=None, duration_s=120):
    """A server that takes 50 requests a second, one at a time. The generator may send nothing for 0.3 s."""
    records, free_s = [], 0
    for number, due_s in enumerate(np.arange(0, duration_s, 0.04).tolist()):
        is_held = pause_at_s is not None and pause_at_s <= due_s < pause_at_s + 0.3
        sent_s = pause_at_s + 0.3 if is_held else due_s
        free_s = max(free_s, sent_s) + 0.02
        took_s = free_s - due_s + latency_s(due_s) - 0.02
        records.append(record(number, due_s, took_s, sent_s - due_s, phase="measured"))
    return trial(records, timing=Timing(0, duration_s, 0), rate_rps=25)


def in_windows(made, clause, window_s=10):
    summary = summary_of(made, command="run", slos=[clause], slo_window_s=window_s)
    return summary.checks[1], summary.results[0].windows


@pytest.mark.parametrize(("pause_at_s", "spoiled"), [(34.02, 1), (39.7, 2)])
def test_a_window_that_the_generator_spoiled_neither_fails_nor_passes(pause_at_s, spoiled):
    """The second pause leaves a queue for the next window, whose own requests were all sent on time."""
    check, windows = in_windows(stream(pause_at_s=pause_at_s), "latency.p99<50ms")
    assert check.verdict == "inconclusive"
    assert f"the load generator paused for up to 0.28 s, which spoiled {spoiled} of 12 windows" in check.reason
    assert check.value == approx(20)
    assert not any(each.missed for each in windows)


def test_a_pause_hides_no_fault_of_the_server_and_denies_no_clear_pass():
    slow = stream(lambda at_s: 0.2 if 30 < at_s < 32 else 0.02, pause_at_s=34)
    assert in_windows(slow, "latency.p99<50ms")[0].verdict == "fail"
    assert in_windows(stream(pause_at_s=34), "latency.p99<1s")[0].verdict == "pass"


def test_a_pause_that_moves_completions_to_the_next_window_fails_no_rate():
    assert in_windows(stream(pause_at_s=39.7), "throughput>24.5")[0].verdict == "inconclusive"
    assert in_windows(stream(pause_at_s=39.7), "throughput>30")[0].verdict == "fail"


def test_windows_are_as_long_as_was_asked_and_the_last_one_ends_with_the_trial():
    # The slow 7 s are under a tenth of the 80 s, and over a tenth of the last minute.
    check, windows = in_windows(stream(lambda at_s: 0.2 if at_s >= 73 else 0.02, duration_s=80), "latency.p90<50ms", 60)
    assert [(each.start_s, each.end_s, each.requests.ok) for each in windows] == [(0, 60, 1500), (20, 80, 1500)]
    assert (check.verdict, check.reason) == ("fail", "1 of 2 windows miss it, the first at 20 s")
    assert in_windows(stream(duration_s=40), "latency.p90<50ms", 60)[0].verdict == "inconclusive"


def test_the_processes_needed_grow_with_requests_and_with_chunks():
    assert [processes_needed(*each) for each in [(1000, 0), (20_000, 0), (100, 64), (2000, 64)]] == [1, 4, 1, 5]


@pytest.mark.load
def test_a_run_that_can_no_longer_pass_is_aborted_and_fails(truth_server, tmp_path):
    flags = "-p steady --rate 50 --duration 10m --warmup 1 --slo ttft.p99<50ms --slo error_rate<1% --abort-early"
    run = bench(f"run {truth_server('--ttft-ms=100', '--itl-ms=1')} {flags}", tmp_path)
    assert (run.exit_code, run.summary["checks"][0]["verdict"]) == (1, "fail")
    assert 300 < len(run.table("requests")) < 1500
    assert bench("report out", tmp_path).summary["verdict"] == "fail"
