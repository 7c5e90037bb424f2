"""Histories with a planted course, and with none."""

import numpy as np
import pytest
from pytest import approx

from harness.stats.change_points import find_shifts
from harness.studies.trend import RISK

METRICS = 4


def shifts_in(levels, rng, noise=0.03):
    return find_shifts(levels * np.exp(rng.normal(0, noise, len(levels))), 0.05, RISK / METRICS)


def test_a_step_is_named_with_its_size_and_nothing_else():
    rng = np.random.default_rng(0)
    found = [shifts_in(np.r_[[100] * 7, [125] * 5], rng) for _ in range(100)]
    right = [each[0] for each in found if [(shift.kind, shift.first) for shift in each] == [("step", 7)]]
    assert len(right) >= 97
    assert np.mean([each.after / each.before for each in right]) == approx(1.25, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("runs", [6, 12, 30])
@pytest.mark.parametrize("noise", ["normal", "heavy tails", "bad nights"])
def test_a_history_with_no_change_rarely_raises_an_alarm(runs, noise):
    rng = np.random.default_rng(runs)

    def has_alarm():
        logs = 0.08 * (
            rng.standard_t(3, (METRICS, runs)) if noise == "heavy tails" else rng.normal(size=(METRICS, runs))
        )
        if noise == "bad nights":
            logs = logs / 4 + 0.5 * (rng.random(runs) < 0.08)
        return any(find_shifts(np.exp(each), 0.05, RISK / METRICS) for each in logs)

    assert np.mean([has_alarm() for _ in range(100)]) <= 0.05


@pytest.mark.parametrize("night", range(12))
def test_one_noisy_night_is_no_change(night):
    assert shifts_in(np.where(np.arange(12) == night, 300.0, 100), np.random.default_rng(night)) == []


def test_a_creep_of_two_percent_a_run_is_caught():
    [shift] = shifts_in(100 * 1.02 ** (np.arange(24) - 7).clip(0), np.random.default_rng(0), 0.02)
    assert (shift.kind, shift.first, shift.after / shift.before) == ("creep", approx(8, abs=2), approx(1.37, rel=0.06))


def test_a_change_that_was_undone_does_not_persist():
    up, down = shifts_in(np.r_[[100] * 6, [140] * 6, [100] * 6], np.random.default_rng(0))
    assert (up.first, up.persists, down.first, down.persists) == (6, False, 12, True)
