"""HdrHistograms of times, in one layout so that any two merge exactly: microseconds, to three digits."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from hdrh.histogram import HdrHistogram
from numpy.typing import NDArray

AT_ONCE = 2**20
HIGHEST_US = 2**40
"""Twelve days: beyond any timeout that `bench` accepts."""


class Histogram:
    def __init__(self, values_ms: NDArray[np.float64] | None = None) -> None:
        self._hdr = HdrHistogram(1, HIGHEST_US, 3)
        self.count = 0
        self.sum_ms = self.max_ms = 0.0
        if values_ms is not None and len(values_ms):
            self.count, self.sum_ms, self.max_ms = len(values_ms), float(values_ms.sum()), float(values_ms.max())
            for start in range(0, len(values_ms), AT_ONCE):
                self._record(values_ms[start : start + AT_ONCE])

    def _record(self, values_ms: NDArray[np.float64]) -> None:
        values_us, counts = np.unique(np.rint(values_ms * 1000).astype(np.int64), return_counts=True)
        for value_us, count in zip(values_us.tolist(), counts.tolist(), strict=True):
            if not self._hdr.record_value(value_us, count):  # hdrh would silently drop the value.
                raise ValueError(f"{value_us} µs is outside the histogram's range")

    @classmethod
    def merged(cls, parts: Iterable["Histogram"]) -> "Histogram":
        whole = cls()
        for part in parts:
            if part.count:
                whole._hdr.add(part._hdr)
                whole.count += part.count
                whole.sum_ms += part.sum_ms
                whole.max_ms = max(whole.max_ms, part.max_ms)
        return whole

    def percentile_ms(self, percent: float) -> float | None:
        """Return the upper edge of the percentile's bucket, or None if no sample lies beyond it."""
        if (position := rank(percent, self.count)) is None:
            return None
        # hdrh's own query is not used: it rounds the rank to nearest, while the Java original rounds up.
        index = int(np.searchsorted(np.ctypeslib.as_array(self._hdr.counts).cumsum(), position))
        value_us = self._hdr.get_highest_equivalent_value(self._hdr.get_value_from_index(index))
        return min(float(value_us) / 1000, self.max_ms)

    def encode(self) -> str:
        return str(self._hdr.encode().decode())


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
