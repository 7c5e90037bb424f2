"""The counts and the percentiles of a set of requests."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from harness.store.histogram import Histogram
from harness.store.result import Counts, Distribution


def counts_of(requests: pd.DataFrame) -> Counts:
    ok = int(requests.ok.sum())
    return Counts(scheduled=len(requests), ok=ok, failed=len(requests) - ok)


def distribution(rounds_ms: Iterable["pd.Series[float]"]) -> Distribution | None:
    return summarised(Histogram.merged(Histogram(np.asarray(each.dropna(), float)) for each in rounds_ms))


def summarised(histogram: Histogram) -> Distribution | None:
    if not histogram.count:
        return None
    p50, p90, p95, p99, p999 = (histogram.percentile_ms(percent) for percent in (50, 90, 95, 99, 99.9))
    return Distribution(histogram.sum_ms / histogram.count, p50, p90, p95, p99, p999, histogram.max_ms, histogram.count)
