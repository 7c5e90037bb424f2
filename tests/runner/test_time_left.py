"""The time left, against the moments at which trials of known schedules really end."""

from dataclasses import replace

from harness.runner.time_left import TimeLeft
from harness.studies.study import Looks, PlannedTrial
from harness.traffic.slices import Bursts
from tests.support.traffic import workload

HOLD = PlannedTrial("", None, workload("steady", rate_rps=2, duration_s=60, warmup_s=20, cooldown_s=10), "measured", 1)


def under_way(trial, time_left=None):
    """Its server takes 30 s to start, and its last replies about 8 s."""
    time_left = time_left or TimeLeft()
    time_left.begin(trial, 1, now_s=0)
    time_left.load_starts(30)
    time_left.saw_latency(13.33)
    return time_left


def test_the_start_of_a_server_takes_nothing_from_the_hold_and_the_last_replies_count():
    assert under_way(replace(HOLD, drains=False)).in_words(100) == "18 s left of this trial"
    assert under_way(HOLD).in_words(100) == "26 s left of this trial"
    assert under_way(HOLD).in_words(140) == "finishing this trial"


def test_later_holds_count_with_what_the_one_before_took():
    time_left = TimeLeft()
    time_left.expect([HOLD.workload] * 3)
    under_way(HOLD, time_left).end(126)
    time_left.begin(HOLD, 1, now_s=126)
    time_left.load_starts(156)
    assert time_left.in_words(242) == f"10 s left of this trial, up to about 2 min 16 s of {HOLD.workload.name}"


def test_rounds_that_are_played_as_one_hold_count_once():
    time_left = TimeLeft()
    time_left.expect([HOLD.workload] * 3)
    unbroken = replace(HOLD, looks=Looks(20, [1, 2, 3], 5, lambda _: False))
    assert under_way(unbroken, time_left).in_words(100) == "up to 26 s left of this trial"


def test_the_holds_of_another_profile_do_not_count():
    time_left = TimeLeft()
    time_left.expect([HOLD.workload])
    time_left.expect([replace(HOLD.workload, name="other")] * 3)
    assert under_way(HOLD, time_left).in_words(100) == "26 s left of this trial"


def test_a_budget_is_rounded_up_and_never_less_than_the_trial_under_way():
    time_left = under_way(HOLD)
    time_left.limit(279.5)
    assert time_left.in_words(100).endswith("at most 3 min 30 s of load in all")
    time_left.limit(5)
    assert time_left.in_words(100).endswith("at most 26 s of load in all")


def test_bursts_have_no_time_that_is_known_beforehand():
    assert under_way(replace(HOLD, turns=Bursts([], 0, 1, 60))).in_words(40) == "40 s so far"
