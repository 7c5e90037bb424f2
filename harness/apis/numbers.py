"""The numbers in a reply, for comparing it with another.

Whole numbers are left out. They are counts, ids and chosen classes, and rounding may rightly change a choice.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

Rows = list[list[float]]
"""A row is one input's embedding, scores or output tensor."""
MAX_ROWS, MAX_ROW_LENGTH = 32, 1024
DIGITS = 5


def rows_in(value: Any, inputs: int = 1) -> Rows:
    """The fractions in decoded JSON. A list with an entry for each of several inputs gives each a row."""
    entries = value if isinstance(value, list) and len(value) == inputs else [value]
    return [row for row in map(_fractions_in, entries) if row]


def rows_of_tensors(by_name: Mapping[str, Sequence[Any]], inputs: int) -> Rows:
    """Each flat tensor gives a row for each input, if it has a batch dimension."""
    rows = []
    for name in sorted(by_name):
        values = as_floats(by_name[name])
        length = len(values) if len(values) % inputs else len(values) // inputs
        rows += [values[start : start + length] for start in range(0, len(values), max(1, length))]
    return rows


def thinned(rows: Rows) -> Rows:
    """An evenly spaced sample that is small enough to store."""
    kept = [_spaced(row, MAX_ROW_LENGTH) for row in _spaced(rows, MAX_ROWS) if row]
    return [[float(f"{each:.{DIGITS}g}") for each in row] for row in kept]


def as_floats(values: Sequence[Any]) -> list[float]:
    """JSON has null in place of a number that is not finite."""
    return [float(each) if isinstance(each, int | float) else math.nan for each in values]


def _spaced(items: list[Any], most: int) -> list[Any]:
    return items[:: max(1, math.ceil(len(items) / most))]


def _fractions_in(value: Any) -> list[float]:
    if isinstance(value, float):
        return [value]
    if isinstance(value, dict):
        return [number for key in sorted(value) for number in _fractions_in(value[key])]
    if not isinstance(value, list):
        return []
    if any(isinstance(each, float) for each in value):  # JSON may write 1.0 as 1.
        return as_floats(value)
    return [number for each in value for number in _fractions_in(each)]
