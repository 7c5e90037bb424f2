"""The risks of repeated looks, against random walks."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from harness.stats.spending import risk_at_look


@pytest.mark.parametrize(
    ("looks", "last"),
    [((1, 2, 3, 4, 5, 6, 8), 8), ((2, 5, 12, 20), 20), ((1, 2, 3, 9, 14), 3), ((1, 2, 3, 9, 14), 7), ((1, 2), 5)],
    ids=["every round", "uneven", "stopped at a look", "stopped between looks", "beyond the last look"],
)
def test_a_random_walk_crosses_the_bounds_as_often_as_the_risk_says(looks, last):
    walks = np.random.default_rng(0).standard_normal((200_000, last)).cumsum(axis=1)
    crossed = np.zeros(len(walks), bool)
    for rounds in [*(each for each in looks[:-1] if each < last), last]:
        bound = stats.norm.isf(risk_at_look(0.05, looks, rounds, rounds == last))
        crossed |= walks[:, rounds - 1] > bound * np.sqrt(rounds)
    assert crossed.mean() == approx(0.05, abs=0.002)


@pytest.mark.parametrize(("looks", "rounds"), [((1,), 1), ((1,), 4), ((1, 2, 3), 1)])
def test_the_only_look_takes_all_of_the_risk(looks, rounds):
    assert risk_at_look(0.025, looks, rounds, True) == approx(0.025)
