"""A closed loop's rates, on records of servers whose true throughput follows from their slots and reply time."""

import heapq
import itertools

import numpy as np
import pytest
from pytest import approx

from harness.analysis.metric import THROUGHPUT, Metric
from harness.analysis.result import cost_of
from harness.analysis.throughput import served
from harness.store.records import CANCELLED
from harness.traffic.timing import Timing
from tests.support.trials import record, summary_of, trial

USERS, REPLY_S, TOKENS = 8, 12, 4


def closed_loop(warmup_s, duration_s, slots=USERS, replies_s=(REPLY_S,), **fields):
    """As in the generator, users begin in the first half of the warm-up, and the last measured reply ends the load."""
    timing, replies_s = Timing(warmup_s, duration_s, 100), itertools.cycle(replies_s)
    users_s, slots_s, times_s = [warmup_s * (each / USERS / 2 - 1) for each in range(USERS)], [-warmup_s] * slots, []
    while (due_s := heapq.heappop(users_s)) < duration_s + timing.cooldown_s:
        ended_s = max(due_s, heapq.heappop(slots_s)) + next(replies_s)
        heapq.heappush(slots_s, ended_s)
        heapq.heappush(users_s, ended_s)
        times_s.append((due_s, ended_s))
    stop_s = max(duration_s, *(ended_s for due_s, ended_s in times_s if 0 <= due_s < duration_s))
    records = []
    for number, (due_s, ended_s) in enumerate(each for each in times_s if each[0] < stop_s):
        error = CANCELLED if ended_s > stop_s else None
        took_s = min(ended_s, stop_s) - due_s
        records.append(record(number, due_s, took_s, phase=timing.phase(due_s), error=error, turn=number % 2 + 1))
    return trial(records, timing=timing, rate_rps=None, concurrency=USERS, **fields)


@pytest.mark.parametrize(
    ("warmup_s", "duration_s", "slots"), [(2, 20, 8), (0, 5, 8), (1, 13, 8), (24, 100, 8), (1, 14, 4), (2, 40, 4)]
)
def test_every_rate_is_right_wherever_the_edges_of_the_window_fall(warmup_s, duration_s, slots):
    true_rps = slots / REPLY_S
    made = closed_loop(warmup_s, duration_s, slots)
    slos = ["throughput>0.1", "goodput>0.1", "output_tokens_per_s>0.1"]
    summary = summary_of(made, command="run", slos=slos)
    [result] = summary.results
    assert (result.throughput_rps, result.goodput_rps) == approx((true_rps, true_rps), rel=0.02)
    assert cost_of(result, 3.6).per_thousand_requests == approx(1 / true_rps, rel=0.02)
    assert result.output_tokens_per_s == approx(TOKENS * result.throughput_rps)
    in_table = [result.throughput_rps, result.goodput_rps, result.output_tokens_per_s]
    assert [each.value for each in summary.checks] == approx(in_table)


def test_a_comparison_gives_the_ratio_of_the_table():
    summary = summary_of(closed_loop(2, 20), closed_loop(2, 20, replies_s=[15], target="b"))
    assert [each.throughput_rps for each in summary.results] == approx([8 / 12, 8 / 15])
    [compared] = (each for each in summary.comparisons if each.metric == "throughput")
    assert compared.ratio == approx(12 / 15)


def test_a_request_that_was_cut_off_still_kept_its_user_busy():
    timing = Timing(3, 10, 10)
    records = [record(0, -3, 12), record(1, 9, 12), record(2, -1, 11.5, error=CANCELLED)]
    assert THROUGHPUT.sample(trial(records, timing=timing, rate_rps=None, concurrency=2)) == approx([2 / 12])


def test_a_user_whose_request_hangs_adds_nothing():
    quick = [record(number, number / 10, 0.1) for number in range(100)]
    for hung in (record("hung", 0, 120, error="timeout"), record("hung", -1, 11, error=CANCELLED)):
        assert THROUGHPUT.sample(trial([hung, *quick], rate_rps=None, concurrency=2)) == approx([10])


def test_the_rates_of_the_turns_add_up():
    made = closed_loop(2, 20)
    assert [Metric("throughput", group=("turn", turn)).sample(made)[0] for turn in "12"] == approx([1 / 3, 1 / 3])


def test_the_time_in_which_a_cold_server_answered_nobody_serves_nothing():
    timing = Timing(1, 30, 0)
    records = [record(f"first{user}", -1, 15, phase="warmup") for user in range(4)]
    for user in range(4):
        records += [
            record(f"{user}-{at_s}", at_s, 0.1, phase="measured") for at_s in np.arange(14, 29.95, 0.1).tolist()
        ]
    made = trial(records, timing=timing, rate_rps=None, concurrency=4)
    assert served(made) == pytest.approx(4 + 4 * 160)
