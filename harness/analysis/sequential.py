"""Pocock's group-sequential rule, which keeps an error rate when the same data is analysed again as it grows."""

from functools import cache

import numpy as np


@cache
def risk_per_analysis(risk: float, analyses: int) -> float:
    """The one-sided risk to take at each of several equally spaced analyses, for this risk over all of them."""
    from scipy.optimize import brentq
    from scipy.special import ndtr, ndtri

    if analyses == 1:
        return risk
    bound = brentq(lambda z: _crossing_probability(z, analyses) - risk, -ndtri(risk), -ndtri(risk / analyses) + 0.1)
    return float(ndtr(-bound))


def _crossing_probability(bound: float, analyses: int) -> float:
    """The chance that a Gaussian random walk exceeds `bound` standard deviations at any of its first steps.

    The density of the paths that have not yet crossed is carried from step to step by numerical integration.
    """
    points, weights = np.polynomial.legendre.leggauss(200)
    positions, masses = np.zeros(1), np.ones(1)
    for step in range(1, analyses + 1):
        low, high = -7 * step**0.5, bound * step**0.5
        following = low + (points + 1) / 2 * (high - low)
        densities = np.exp(-((following[:, None] - positions) ** 2) / 2) @ masses / np.sqrt(2 * np.pi)
        positions, masses = following, densities * weights * (high - low) / 2
    return float(1 - masses.sum())
