"""Explains a comparison: the part of the latency in which two targets differ, and the settings that differ."""

from typing import Any

import pandas as pd
from msgspec.structs import astuple

from harness.analysis.estimates import mean_estimated_split
from harness.analysis.evidence import Evidence
from harness.analysis.join import PARTS
from harness.analysis.metric import Metric
from harness.store.manifest import TargetInfo
from harness.store.result import PartialSplit
from harness.store.summary import Comparison

BEFORE_COMPUTE = ["retrying", "send_lag", "transport", "fill_wait", "busy_wait"]
NOT_SETTINGS = ("url", "cores")
"""These say where a target ran, and nothing about how it works."""


def explain(comparison: Comparison, metric: Metric, baseline: Evidence, candidate: Evidence) -> None:
    """Set `split_ms`, if both sides have a batch log or an estimate of one."""
    sides = baseline.with_log, candidate.with_log
    samples = [_near_percentile(side.joined, metric) for side in sides]
    if any(each.empty for each in samples):
        return
    is_estimate = any(side.is_estimate for side in sides)
    means = [astuple(mean_estimated_split(each)) if is_estimate else each[PARTS].mean().tolist() for each in samples]
    changes: list[Any] = [None if old is None else new - old for old, new in zip(*means, strict=True)]
    comparison.split_ms = PartialSplit(*changes)
    comparison.split_source = "timing" if is_estimate else "batch_log"


def changed_settings(baseline: TargetInfo, candidate: TargetInfo) -> dict[str, tuple[Any, Any]]:
    """A setting that only one side has, such as that of one mode, is left out."""
    return {
        key: (value, candidate.settings[key])
        for key, value in baseline.settings.items()
        if key not in NOT_SETTINGS and candidate.settings.get(key, value) != value
    }


def _near_percentile(requests: pd.DataFrame, metric: Metric) -> pd.DataFrame:
    """The requests in a band of ranks around the percentile. For throughput it is all of them."""
    if metric.name == "ttft":
        requests = requests[requests.ttft_ms.notna()]
        prefill_ms = requests.ttft_ms - requests[BEFORE_COMPUTE].sum(axis=1)
        requests = requests.assign(latency_ms=requests.ttft_ms, compute=prefill_ms, padding=0.0, paused=0.0)
    if not metric.percent:
        return requests
    reach = min(10, (100 - metric.percent) / 2)
    first = round((metric.percent - reach) / 100 * (len(requests) - 1))
    last = round((metric.percent + reach) / 100 * (len(requests) - 1))
    return requests.sort_values("latency_ms").iloc[first : last + 1]
