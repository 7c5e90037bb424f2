"""Finds the lasting changes in a sequence of runs: steps, and creeps that set in and go on.

The logarithms of the values are fitted by least squares with a few such shapes. A shape is kept if it is large enough,
and significant against the scatter between runs.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.stats.intervals import Risks, student

Values = NDArray[np.float64]
RUNS_EACH_SIDE = 3
CREEP_RUNS = 6
MIN_RUNS = 2 * RUNS_EACH_SIDE
RUNS_FOR_A_SHAPE = 5
MAX_SHAPES = 8
SPIKE_SDS = 3
LEAST_SD = 0.002
STEADY_FRACTION = 0.8
CREEP_PENALTY = 1.5
"""A creep is preferred to a step only if it leaves this many times less unexplained."""


class Shift(NamedTuple):
    kind: Literal["step", "creep"]
    first: int
    before: float
    after: float
    persists: bool


class _Shape(NamedTuple):
    kind: Literal["step", "creep"]
    first: int

    def column(self, count: int) -> Values:
        """It goes from 0 to 1."""
        runs_in = (np.arange(count) - self.first + 1.0).clip(0)
        return np.asarray(runs_in.clip(max=1) if self.kind == "step" else runs_in / runs_in[-1])


def find_shifts(values: Sequence[float], least_change: float, risk: float) -> list[Shift]:
    """`risk` is the chance of finding one where there is none. `least_change` is a fraction."""
    count = len(values)
    if count < MIN_RUNS:
        return []
    logs = _without_spikes(np.log(values))
    shapes: list[_Shape] = []
    for _ in range(min(MAX_SHAPES, count // RUNS_FOR_A_SHAPE)):
        shapes += _best_next(logs, shapes)
    while shapes:
        # With the others in place, each shape may fit better elsewhere.
        for shape in shapes[:]:
            others = [each for each in shapes if each != shape]
            shapes = others + _best_next(logs, others)
        sizes, errors, _ = _fit(logs, shapes)
        each_risk = risk / 2 / count
        critical = student(0, 1, count - 2 * len(shapes) - 1, Risks(each_risk, each_risk)).high
        strengths = np.minimum(abs(sizes[1:]) / errors[1:] / critical, abs(sizes[1:]) / np.log1p(least_change))
        strengths *= [_lasts(np.log(values), shapes, each, sizes) for each in shapes]
        if strengths.min() >= 1:
            return _described(logs, shapes, least_change)
        del shapes[strengths.argmin()]
    return []


def _lasts(logs: Values, shapes: Sequence[_Shape], shape: _Shape, sizes: Values) -> bool:
    """Whether the runs on each side keep to that side's level, so that a few bad nights cannot make a change.

    Of the runs up to the next change, at most one in five may be nearer to the other side's level.
    """
    design = _design(len(logs), shapes)
    column = shapes.index(shape) + 1
    progress = design[:, column] + (logs - design @ sizes) / (sizes[column] or np.inf)
    start = max([0, *(each.first for each in shapes if each.first < shape.first)])
    end = min([len(logs), *(each.first for each in shapes if each.first > shape.first)])
    if shape.kind == "creep":
        return bool((progress[-CREEP_RUNS:] > 0.5 * design[-CREEP_RUNS:, column]).sum() >= CREEP_RUNS - 1)
    sides = progress[start : shape.first] < 0.5, progress[shape.first : end] > 0.5
    return all(each.mean() >= STEADY_FRACTION for each in sides)


def _without_spikes(logs: Values) -> Values:
    """Bring a run that stands far out from both of its neighbours back to the nearer one."""
    spread = max(LEAST_SD, float(np.median(abs(np.diff(logs)))) / 0.954)  # That is the median gap of normal values.
    padded = np.r_[logs[2], logs, logs[-3]]
    calm = np.median([padded[:-2], logs, padded[2:]], axis=0)
    return np.where(abs(logs - calm) > SPIKE_SDS * spread, calm, logs)


def _best_next(logs: Values, shapes: Sequence[_Shape]) -> list[_Shape]:
    count = len(logs)
    firsts = [n for n in range(1, count) if all(abs(n - each.first) >= RUNS_EACH_SIDE for each in shapes)]
    options = [_Shape("step", n) for n in firsts if RUNS_EACH_SIDE <= n <= count - RUNS_EACH_SIDE]
    options += [_Shape("creep", n) for n in firsts if n <= count - CREEP_RUNS]
    options.sort(key=lambda each: _fit(logs, [*shapes, each])[2] * (CREEP_PENALTY if each.kind == "creep" else 1))
    return options[:1]


def _design(count: int, shapes: Sequence[_Shape]) -> Values:
    return np.column_stack([np.ones(count), *(each.column(count) for each in shapes)])


def _fit(logs: Values, shapes: Sequence[_Shape]) -> tuple[Values, Values, float]:
    """Return the level and each shape's size, their standard errors, and the sum of the squared residuals."""
    design = _design(len(logs), shapes)
    inverse = np.linalg.inv(design.T @ design)
    sizes = inverse @ design.T @ logs
    squares = float(((logs - design @ sizes) ** 2).sum())
    variance = max(LEAST_SD**2, squares / (len(logs) - 2 * len(shapes) - 1))  # Each shape also had its place chosen.
    return sizes, np.sqrt(variance * inverse.diagonal()), squares


def _described(logs: Values, shapes: Sequence[_Shape], least_change: float) -> list[Shift]:
    sizes = _fit(logs, shapes)[0]
    fitted = _design(len(logs), shapes) @ sizes
    shifts = []
    for shape, size in zip(shapes, sizes[1:], strict=True):
        before = fitted[shape.first - 1]
        persists = bool(np.sign(size) * (fitted[-1] - before) >= np.log1p(least_change))
        shifts.append(Shift(*shape, float(np.exp(before)), float(np.exp(before + size)), persists))
    return sorted(shifts, key=lambda each: each.first)
