"""Abandoned work, on a made-up server whose every step is known."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from harness.servers.catalog import built_in_tables
from harness.store.records import Scrapes
from harness.traffic.timing import Timing
from targets.batch_log import Batch, Visit
from tests.support.trials import record, summary_of, trial

STEP_S, SLOTS, PATIENCE_S, TIMING = 0.1, 6, 2, Timing(5, 60, 5)
SERVER_CLOCK_S = 1000
SERIES = {
    "llama-cpp": ("llamacpp:requests_processing", "llamacpp:requests_deferred", "llamacpp:prompt_tokens_total"),
    "vllm": ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:prompt_tokens_total"),
}


class Step(NamedTuple):
    at_s: float
    running: list[str]
    waiting: int
    started: int


class Played(NamedTuple):
    records: list
    steps: list[Step]
    true_fraction: float


def play(notices_s, rate_rps=0.8, steps=(5, 60), others_from_s=np.inf, error="gave_up"):
    """A queue in front of `SLOTS` slots. It drops a request `notices_s` after its client has left."""
    rng = np.random.default_rng(1)
    sent_s = {str(n): at_s for n, at_s in enumerate(np.sort(rng.uniform(-5, 65, round(70 * rate_rps))))}
    theirs = {f"other{at_s}": at_s for at_s in range(-8, 65, 2) if at_s >= others_from_s}
    arrived_s = dict(sorted((sent_s | theirs).items(), key=lambda each: each[1]))
    left_s = {name: at_s + PATIENCE_S for name, at_s in sent_s.items()}
    to_do = {name: 50 if name in theirs else int(rng.integers(*steps)) for name in arrived_s}
    done_s, started, log, wasted_s = {}, set(), [], 0
    for at_s in np.arange(-8, 70, STEP_S):
        held = [name for name in arrived_s if arrived_s[name] <= at_s and to_do[name]]
        held = [name for name in held if at_s <= left_s.get(name, np.inf) + notices_s]
        running = held[:SLOTS]
        started.update(running)
        log.append(Step(at_s, running, len(held) - len(running), len(started)))
        for name in running:
            to_do[name] -= 1
            if not to_do[name]:
                done_s[name] = at_s + STEP_S
            if 0 <= at_s < TIMING.duration_s and at_s > left_s.get(name, np.inf):
                wasted_s += STEP_S / len(running)
    records = []
    for name, at_s in sent_s.items():
        took_s = done_s.get(name, np.inf) - at_s
        failure = {} if took_s <= PATIENCE_S else {"error": error, "last_output_s": None, "prompt_tokens": None}
        records.append(record(name, at_s, min(took_s, PATIENCE_S), phase=TIMING.phase(at_s), **failure))
    return Played(records, log, wasted_s / TIMING.duration_s)


def with_log(played):
    batches = [
        Batch(start_s=SERVER_CLOCK_S + at_s, end_s=SERVER_CLOCK_S + at_s + STEP_S, requests=running)
        for at_s, running, *_ in played.steps
        if running
    ]
    visits = [Visit(id=each.id, arrived_s=SERVER_CLOCK_S + each.sent_s, last_output_s=None) for each in played.records]
    return trial(played.records, batches, visits, timing=TIMING)


def with_gauges(played, server="llama-cpp", **fields):
    """vLLM's gauges keep their values while it has no step to run."""
    rows, values, steps = [], {}, 0
    for number, step in enumerate(played.steps):
        steps += bool(step.running)
        if step.running or server != "vllm" or not values:
            values = dict(zip(SERIES[server], (len(step.running), step.waiting, 8 * step.started), strict=True))
            values["vllm:iteration_tokens_total_count"] = steps
        if number % 7 == 0:
            rows += [(number // 7 + 1, step.at_s + 1e-6, 0, name, "{}", value) for name, value in values.items()]
    metrics = pd.DataFrame(rows, columns=["scrape", "unix_s", "source", "name", "labels", "value"])
    scrapes = Scrapes(built_in_tables()[server], int(metrics.scrape.max()), 0)
    return trial(played.records, metrics=metrics, timing=TIMING, scrapes=scrapes, **fields)


def judged(made):
    summary = summary_of(made)
    finding = next((each for each in summary.findings if each.code == "abandoned_work"), None)
    return finding, {each.code: each.message for each in summary.results[0].problems}


@pytest.mark.parametrize("rate_rps", [0.8, 2.5], ids=["with free slots", "with a backlog"])
@pytest.mark.parametrize(("seen", "tolerance"), [(with_log, 0.01), (with_gauges, 0.1)])
def test_the_share_is_that_of_the_steps_after_each_hang_up(seen, tolerance, rate_rps):
    played = play(notices_s=np.inf, rate_rps=rate_rps)
    finding, _ = judged(seen(played))
    assert finding.evidence["device_fraction"] == approx(played.true_fraction, rel=tolerance)
    assert ("estimated" in finding.message) == (seen is with_gauges)
    assert ("Stream every request" in finding.advice) == (seen is with_gauges)


@pytest.mark.parametrize("seen", [with_log, with_gauges])
@pytest.mark.parametrize("notices_s", [0, 1.2])
def test_a_server_that_soon_notices_is_not_blamed(seen, notices_s):
    finding, problems = judged(seen(play(notices_s, rate_rps=2.5)))
    assert finding is None
    assert "abandoned_unknown" not in problems


@pytest.mark.slow
@pytest.mark.parametrize("seen", [with_log, with_gauges])
def test_a_stream_that_is_being_written_must_be_dropped_within_a_few_tokens(seen):
    for notices_s, is_found in [(2 * STEP_S, False), (1.2, True)]:
        played = play(notices_s)
        for each in played.records:
            each.first_output_s, each.itl_ms = each.sent_s + STEP_S, [1000 * STEP_S] * 3
        assert bool(judged(seen(played))[0]) == is_found


@pytest.mark.slow
def test_gauges_that_an_idle_server_does_not_refresh_are_not_work():
    assert judged(with_gauges(play(0, rate_rps=0.15, steps=(50, 60)), "vllm"))[0] is None
    assert judged(with_gauges(play(np.inf), "vllm"))[0]


@pytest.mark.parametrize("error", ["gave_up", "timeout"])
def test_it_is_found_when_every_request_failed(error):
    finding, problems = judged(with_gauges(play(np.inf, steps=(50, 60), error=error)))
    assert finding
    assert "all_failed" in problems


def test_attempts_that_were_tried_again_count():
    played = play(np.inf)
    for each in played.records:
        each.phase = "retried" if each.error else each.phase
    assert judged(with_log(played))[0].evidence["device_fraction"] == approx(played.true_fraction, rel=0.01)


@pytest.mark.slow
def test_other_clients_are_not_taken_for_those_who_left():
    from_the_start, later = play(0, others_from_s=-8), play(0, steps=(5, 30), others_from_s=20)
    assert judged(with_log(from_the_start))[0] is None
    seen_afterwards = with_gauges(play(0, others_from_s=55), has_other_clients=True)
    for made in (with_gauges(from_the_start), with_gauges(later), seen_afterwards):
        finding, problems = judged(made)
        assert finding is None
        assert "other clients" in problems["abandoned_unknown"]


def test_without_telemetry_the_report_says_that_it_does_not_know():
    finding, problems = judged(trial(play(np.inf).records, timing=TIMING))
    assert finding is None
    assert "batch log" in problems["abandoned_unknown"]


def test_a_trial_that_began_on_a_busy_server_is_reported():
    assert "1 of its 1 trials" in judged(trial(play(0).records, timing=TIMING, began_busy=True))[1]["not_idle"]
