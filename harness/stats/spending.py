"""Spends a risk over the looks at data that grows, by the method of Lan and DeMets."""

import math
from functools import cache

import numpy as np

GRID_STEP = 0.05
GRID_REACH = 7


@cache
def risk_at_look(risk: float, looks: tuple[int, ...], rounds: int, is_last: bool) -> float:
    """The one-sided risk to take after this many rounds, so that all the looks together take `risk`.

    `looks` are the rounds after which the data may be judged, and each has an equal share to spend. A look that is
    the last, because a limit ended the run, spends all that is left.
    """
    from scipy.optimize import brentq
    from scipy.special import ndtr

    if is_last or rounds >= looks[-1]:
        taken = [*(each for each in looks[:-1] if each < rounds), max(1, rounds)]
        shares = [1 / len(looks)] * (len(taken) - 1)
        shares.append(1 - sum(shares))
    else:
        taken = [each for each in looks if each <= rounds] or [looks[0]]
        shares = [1 / len(looks)] * len(taken)
    # These are the standard scores of the paths that have crossed no bound so far, and their probabilities.
    scores = np.zeros(1)
    masses = np.ones(1)
    previous = 0
    bound = 0.0
    for look, share in zip(taken, shares, strict=True):
        centres = scores * math.sqrt(previous / look)
        spread = math.sqrt(1 - previous / look)
        bound = brentq(_overspent, -GRID_REACH, GRID_REACH, (centres, spread, masses, share * risk))
        scores = np.arange(bound - GRID_STEP / 2, -GRID_REACH, -GRID_STEP)
        above = ndtr((centres - scores[:, None] + GRID_STEP / 2) / spread)
        masses = (above - ndtr((centres - scores[:, None] - GRID_STEP / 2) / spread)) @ masses
        previous = look
    return float(ndtr(-bound))


def _overspent(bound: float, centres: np.ndarray, spread: float, masses: np.ndarray, allowed: float) -> float:
    from scipy.special import ndtr

    return float(masses @ ndtr((centres - bound) / spread)) - allowed
