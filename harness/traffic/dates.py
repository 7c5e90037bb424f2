"""Parses a column of dates and times, in any single format that is unambiguous."""

import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from harness.traffic.files.table import Table

EXPECTED = "a time to the second or finer, such as 2024-01-31 18:17:03.98, or a number of seconds"
CLOCKS = ("%H:%M:%S", "%I:%M:%S %p")
DAYS = ("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%y", "%d/%m/%Y", "%m/%d/%Y", "%b %d, %Y")
EXTRA_FORMATS = ("%d/%b/%Y:%H:%M:%S %z", *CLOCKS, *(f"{day} {clock}" for day in DAYS for clock in CLOCKS))
"""The formats that pandas does not always guess."""
HALF_A_DAY_S = 43_200


def seconds_since_earliest(table: Table, cells: "pd.Series[str]") -> NDArray[np.float64]:
    """Parse the times as seconds since the earliest one.

    If 01/02 could be day-first or month-first, both readings must give the same gaps, as they do within one day. Times
    without seconds are refused, because each minute's requests would be sent at once.
    """
    table.require(cells, cells.str.contains(r"\d:\d\d:\d\d|T\d{6}").to_numpy(), EXPECTED)
    moments = _parsed(cells, "ISO8601")
    if moments.notna().all():
        return _as_seconds(moments)
    fraction = r"(?<=:[0-9]{2}:[0-9]{2})"
    whole = cells.str.replace(r"(:[0-9]{2}:[0-9]{2})[.,][0-9]+", r"\1", regex=True)
    fractions_s = ("0." + cells.str.extract(rf"{fraction}[.,]([0-9]+)")[0].fillna("0")).to_numpy(float)
    readings = {spelling: _parsed(whole, spelling) for spelling in _matching_formats(whole)}
    best = max([moments, *readings.values()], key=lambda each: each.notna().sum())
    table.require(cells, best.notna().to_numpy(), EXPECTED)
    fitting = {spelling: _as_seconds(each) + fractions_s for spelling, each in readings.items() if each.notna().all()}
    (spelling, times_s), *others = fitting.items()
    for _, other_s in others:
        same = np.isclose(other_s - other_s[0], times_s - times_s[0], rtol=0, atol=1e-3)
        table.require(cells, same, "clear about which is the day and which the month: write it like 2024-01-31")
    if spelling in CLOCKS:
        table.require(cells, times_s < HALF_A_DAY_S, "clear about its day, which may have changed: add the date")
    return np.asarray(times_s - times_s.min())


def _matching_formats(cells: "pd.Series[str]") -> list[str]:
    """Return the date formats that fit the first cell."""
    # pandas warns when it finds the opposite day and month order to the one suggested.
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(cells.iloc[0], dayfirst=each) for each in (False, True)]
    usable = [each for each in guesses if each and "%S" in each and not each.startswith(("%Y-%d", "%Y/%d", "%Y.%d"))]
    return [
        each for each in dict.fromkeys(["ISO8601", *usable, *EXTRA_FORMATS]) if _parsed(cells[:1], each).notna().all()
    ]


def _parsed(cells: "pd.Series[str]", spelling: str) -> "pd.Series[pd.Timestamp]":
    return pd.to_datetime(cells, format=spelling, utc=True, errors="coerce")


def _as_seconds(moments: "pd.Series[pd.Timestamp]") -> NDArray[np.float64]:
    return np.asarray((moments - moments.min()).dt.total_seconds(), dtype=float)
