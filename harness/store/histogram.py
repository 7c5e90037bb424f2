"""HdrHistograms of times, in one layout so that any two merge exactly: microseconds, to three digits."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from hdrh.histogram import HdrHistogram
from numpy.typing import NDArray

AT_ONCE = 2**16
HIGHEST_US = 2**40
"""Twelve days: beyond any timeout that `bench` accepts."""
HALF_BITS, COUNTS = 10, 2**15
"""For three digits, each doubling of the value has 2**10 buckets."""


class Histogram:
    """It has HdrHistogram's buckets, counted with NumPy: hdrh would take a Python call for each value."""

    def __init__(self, values_ms: NDArray[np.float64] | None = None) -> None:
        self._counts = np.zeros(COUNTS, np.int64)
        self.count = 0
        self.sum_ms = self.max_ms = 0.0
        if values_ms is not None and len(values_ms):
            self.count = len(values_ms)
            self.sum_ms = float(values_ms.sum())
            self.max_ms = float(values_ms.max())
            if not 0 <= round(values_ms.min() * 1000) <= self.max_ms * 1000 + 1 <= HIGHEST_US:
                raise ValueError(f"{values_ms.min()} to {self.max_ms} ms is outside the histogram's range")
            for start in range(0, len(values_ms), AT_ONCE):
                values_us = np.rint(values_ms[start : start + AT_ONCE] * 1000)
                shifts = (np.frexp(values_us)[1] - HALF_BITS - 1).clip(0)
                indexes = (shifts << HALF_BITS) + (values_us.astype(np.int64) >> shifts)
                self._counts += np.bincount(indexes, minlength=COUNTS)

    @classmethod
    def merged(cls, parts: Iterable["Histogram"]) -> "Histogram":
        whole = cls()
        for part in parts:
            whole._counts += part._counts
            whole.count += part.count
            whole.sum_ms += part.sum_ms
            whole.max_ms = max(whole.max_ms, part.max_ms)
        return whole

    def percentile_ms(self, percent: float) -> float | None:
        """Return the upper edge of the percentile's bucket, or None if no sample lies beyond it."""
        position = rank(percent, self.count)
        return None if position is None else float(self.at_ranks_ms(np.array([position]))[0])

    def at_ranks_ms(self, ranks: NDArray[np.int64]) -> NDArray[np.float64]:
        """The ranks count from 1."""
        return np.minimum(_highest_us(np.searchsorted(self._counts.cumsum(), ranks)) / 1000, self.max_ms)

    def encode(self) -> str:
        histogram = HdrHistogram(1, HIGHEST_US, 3)
        indexes = np.flatnonzero(self._counts)
        for value_us, count in zip(_highest_us(indexes).tolist(), self._counts[indexes].tolist(), strict=True):
            histogram.record_value(value_us, count)
        text = str(histogram.encode().decode())
        vars(histogram).clear()  # It refers to itself, so its 256 KiB would wait for the garbage collector.
        return text


def _highest_us(indexes: NDArray[np.int64]) -> NDArray[np.int64]:
    shifts = ((indexes >> HALF_BITS) - 1).clip(0)
    return np.asarray(((indexes - (shifts << HALF_BITS) + 1) << shifts) - 1)


def rank(percent: float, count: int) -> int | None:
    """Return a percentile's nearest rank, counted from 1, or None if no sample lies beyond it.

    This uses integer arithmetic, because 99.9% of 1,000 must be exactly 999.
    """
    position = -(-round(percent * 1000) * count // 100_000)
    return position if position < count else None


def exact_percentile(ordered: NDArray[np.float64], percent: float) -> float | None:
    """Return the nearest-rank percentile of sorted values, or None if no sample lies beyond it."""
    position = rank(percent, len(ordered))
    return float(ordered[position - 1]) if position else None


def interval_log(succeeded: pd.DataFrame, started_unix_s: float) -> str:
    """Format latencies as an HdrHistogram interval log, one line per second of due time. hdrh's writer is broken."""
    lines = [
        "#[Histogram log format version 1.3]",
        f"#[StartTime: {started_unix_s:.3f} (seconds since epoch)]",
        f"#[BaseTime: {started_unix_s:.3f} (seconds since epoch)]",
        "#Values are microseconds, and Interval_Max is milliseconds: use -outputValueUnitRatio 1000",
        '"StartTimestamp","Interval_Length","Interval_Max","Interval_Compressed_Histogram"',
    ]
    for second, latencies_ms in succeeded.latency_ms.groupby(succeeded.due_s // 1):
        histogram = Histogram(latencies_ms.to_numpy())
        lines.append(f"{second:.3f},1.000,{histogram.max_ms:.3f},{histogram.encode()}")
    return "\n".join(lines) + "\n"
