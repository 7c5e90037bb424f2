"""A figure that can be judged, such as `ttft.p99[length=short]`, and its samples in a trial."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.digest import Digest
from harness.analysis.groups import By, group_names
from harness.store.histogram import rank

Sample = NDArray[np.float64]

STREAM_TIMES = ("ttft", "tpot", "itl")
TIMES = ("latency", *STREAM_TIMES)
RATES = ("throughput", "goodput", "output_tokens_per_s")
RESOLUTION_MS = 0.001


@dataclass(frozen=True)
class Metric:
    name: str
    percent: float | None = None
    """The percentile, or None for a mean."""
    group: tuple[By, str] | None = None
    counts_failures: bool = True

    def __str__(self) -> str:
        statistic = f".p{self.percent:g}" if self.percent else ".mean" if self.name in TIMES else ""
        return self.name + statistic + (f"[{'='.join(self.group)}]" if self.group else "")

    @property
    def higher_is_better(self) -> bool:
        return self.name in RATES

    def covers(self, requests: pd.DataFrame, trial: Digest) -> "pd.Series[bool]":
        if not self.group:
            return pd.Series(True, requests.index)
        return group_names(self.group[0], requests, trial.info) == self.group[1]

    def sample(self, trial: Digest, block: int = 0, blocks: int = 1, good: "pd.Series[bool] | None" = None) -> Sample:
        """Return the values in one of `blocks` equal blocks of the window. `good` marks the requests that are goodput.

        A time has one value per request or gap, an error rate has a 0 or 1 per request, and a rate has a single value.
        """
        block_s = trial.info.timing.duration_s / blocks
        if trial.info.fills_queue:
            return np.array([trial.peak_rps])
        requests = trial.completed_in_window if self.name in RATES else trial.measured
        if blocks > 1:
            at_s = requests.last_output_s if self.name in RATES else requests.due_s
            requests = requests[(at_s // block_s).clip(upper=blocks - 1) == block]
        if self.group:
            requests = requests[self.covers(requests, trial)]
        if self.name == "error_rate":
            return np.asarray(~requests.ok, dtype=np.float64)
        if self.name == "output_tokens_per_s":
            return np.array([requests.tokens.sum() / block_s] if requests.tokens.notna().all() else [], float)
        if self.name in RATES:
            counted = good[requests.index].sum() if self.name == "goodput" and good is not None else len(requests)
            return np.array([counted / block_s])
        return self._times_ms(requests, trial.info.timeout_s)

    def of(self, sample: Sample) -> float:
        """Compute the statistic, or NaN for an empty sample. A percentile with no sample beyond it is the maximum."""
        if not len(sample):
            return math.nan
        if not self.percent:
            return float(sample.mean())
        index = (rank(self.percent, len(sample)) or len(sample)) - 1
        return float(np.partition(sample, index)[index])

    def is_lacking_in(self, trial: Digest) -> bool:
        """Whether the trial's successes show that this metric does not apply, such as TTFT without streaming."""
        succeeded = trial.succeeded
        column = {"ttft": "ttft_ms", "tpot": "tpot_ms", "itl": "tpot_ms", "output_tokens_per_s": "tokens"}.get(
            self.name
        )
        return bool(column and len(succeeded) and succeeded[column].isna().all())

    def _times_ms(self, requests: pd.DataFrame, timeout_s: float) -> Sample:
        """Failures rank above every time, so that shedding load cannot win. In a mean they count as the timeout."""
        succeeded, failed = requests.loc[requests.ok, f"{self.name}_ms"], requests[~requests.ok]
        if self.name == "itl":
            times_ms = np.concatenate([[], *succeeded])
            failures = int((failed.requested_output_tokens.fillna(2) - 1).clip(1).sum())
        else:
            times_ms, failures = succeeded.dropna().to_numpy(copy=True), len(failed)
        failure_ms = math.inf if self.percent else timeout_s * 1000
        np.maximum(times_ms, RESOLUTION_MS, out=times_ms)
        return np.append(times_ms, np.full(failures, failure_ms)) if failures and self.counts_failures else times_ms
