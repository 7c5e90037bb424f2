"""Cutting a schedule into slices."""

from collections import Counter
from itertools import islice

import numpy as np
from pytest import approx

from harness.settings import Plan
from harness.studies.compare import Measure
from harness.studies.study import Observer
from harness.traffic.slices import Slicing, turn_orders


def test_the_windows_hold_each_request_once_and_a_warm_up_replays_the_traffic_before_it():
    [trial] = Measure.prepare(["none"], Plan.of(rate=200, duration=2), Observer()).next([])
    schedule = trial.workload.schedule(0, 1)
    due_s, windows = schedule["due_s"], []
    for piece in Slicing([0, 0.5, 1, 2], 0.25, 0.1).pieces(trial.workload, 0, 1):
        own_s = piece.schedule["due_s"]
        windows.append(own_s[(own_s >= 0) & (own_s < piece.timing.duration_s)] + piece.start_s)
        replayed_s = due_s[(due_s >= piece.start_s - 0.25) & (due_s < piece.start_s)]
        assert own_s[own_s < 0] + piece.start_s == approx(replayed_s)
    assert np.concatenate(windows) == approx(due_s[(due_s >= 0) & (due_s < 2)])


def test_every_order_of_the_targets_is_equally_likely():
    counts = Counter(map("".join, islice(turn_orders("abc", 0, 1), 6000)))
    assert list(counts.values()) == approx([1000] * 6, rel=0.1)
