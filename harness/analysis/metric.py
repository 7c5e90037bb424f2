"""A figure that can be judged, such as `ttft.p99[length=short]`, and its samples in a trial."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.digest import Digest
from harness.analysis.groups import By, group_names
from harness.stats.intervals import Sample, figure_of
from harness.stats.pairs import Unit

Mask = NDArray[np.bool_]

STREAM_TIMES = ("ttft", "tpot", "itl")
TIMES = ("latency", *STREAM_TIMES)
RATES = ("throughput", "goodput", "output_tokens_per_s")
SHOWN_BY = {"ttft": "ttft_ms", "tpot": "tpot_ms", "itl": "tpot_ms", "output_tokens_per_s": "tokens"}
RESOLUTION_MS = 0.001
MAX_GAPS = 2**18


@dataclass(frozen=True)
class Metric:
    name: str
    percent: float | None = None
    """The percentile, or None for a mean."""
    group: tuple[By, str] | None = None
    counts_failures: bool = True
    counts_send_lag: bool = True

    def __str__(self) -> str:
        statistic = f".p{self.percent:g}" if self.percent else ".mean" if self.name in TIMES else ""
        return self.name + statistic + (f"[{'='.join(self.group)}]" if self.group else "")

    @property
    def higher_is_better(self) -> bool:
        return self.name in RATES

    def covers(self, requests: pd.DataFrame, trial: Digest) -> "pd.Series[bool]":
        if not self.group:
            return pd.Series(True, requests.index)
        by, name = self.group
        if by == "turn":  # The table of completed requests has no such column.
            requests = trial.records.loc[requests.index, ["turn"]]
        return group_names(by, requests, trial.info) == name

    def sample(self, trial: Digest, block: int = 0, blocks: int = 1, good: "pd.Series[bool] | None" = None) -> Sample:
        """Return the values in one of `blocks` equal blocks of the window. `good` marks the requests that are goodput.

        A time has one value per request or gap, an error rate has a 0 or 1 per request, and a rate has a single value.
        """
        block_s = trial.info.timing.duration_s / blocks
        if trial.info.fills_queue:
            return np.array([trial.peak_rps])
        requests, at_s, covered = self._placed(trial)
        in_block = (at_s // block_s).clip(max=blocks - 1) == block if blocks > 1 else np.ones(len(at_s), bool)
        return self._sample_of(requests, in_block & covered, trial, block_s, good)

    def units(self, trial: Digest, blocks: int) -> list[Unit]:
        """One unit for each slice of a sliced trial, or for each of this many blocks of an unbroken one."""
        key = self, 0 if trial.info.slices else blocks
        if key not in trial.units:
            trial.units[key] = [
                Unit(sample * span_s, span_s) if self.name in RATES else Unit(sample, len(sample))
                for sample, span_s in self._parts(trial, blocks)
            ]
        return trial.units[key]

    def _parts(self, trial: Digest, blocks: int) -> Iterator[tuple[Sample, float]]:
        """The sample and the seconds of each slice or block."""
        if not trial.info.slices:
            for block in range(blocks):
                yield self.sample(trial, block, blocks), trial.info.timing.duration_s / blocks
            return
        requests, at_s, covered = self._placed(trial)
        for each in trial.info.slices:
            span_s = each.end_s - each.start_s
            in_slice = (at_s >= each.start_s) & (at_s < each.end_s)
            yield self._sample_of(requests, in_slice & covered, trial, span_s), span_s

    def _placed(self, trial: Digest) -> tuple[pd.DataFrame, Sample, Mask]:
        """The requests behind the metric, the time at which each counts, and whether each is in the metric's group."""
        requests = trial.completed_in_window if self.name in RATES else trial.measured
        at_s = requests.last_output_s if self.name in RATES else requests.due_s
        return requests, at_s.to_numpy(), self.covers(requests, trial).to_numpy(bool)

    def _sample_of(
        self, requests: pd.DataFrame, chosen: Mask, trial: Digest, block_s: float, good: "pd.Series[bool] | None" = None
    ) -> Sample:
        if self.name in trial.withheld:
            return np.array([])
        if self.name == "error_rate":
            return np.asarray(~requests.ok.to_numpy(bool)[chosen], dtype=np.float64)
        if self.name == "output_tokens_per_s":
            tokens = requests.tokens[chosen]
            return np.array([tokens.sum() / block_s] if tokens.notna().all() else [], float)
        if self.name in RATES:
            is_counted = good[requests.index[chosen]] if self.name == "goodput" and good is not None else chosen
            return np.array([is_counted.sum() / block_s])
        return self._times_ms(requests, chosen, trial)

    def of(self, sample: Sample) -> float:
        """Compute the statistic, or NaN for an empty sample. A percentile with no sample beyond it is the maximum."""
        return figure_of(sample, self.percent)

    def is_lacking_in(self, trial: Digest) -> bool:
        """Whether the trial's successes show that this metric does not apply, such as TTFT without streaming."""
        if self.name in trial.withheld:
            return False
        succeeded = trial.succeeded
        if self.name in STREAM_TIMES and not succeeded.chunks.all():
            succeeded = succeeded[succeeded.chunks > 0]
        column = SHOWN_BY.get(self.name)
        return bool(column and len(succeeded) and succeeded[column].isna().all())

    def _times_ms(self, requests: pd.DataFrame, chosen: Mask, trial: Digest) -> Sample:
        """Failures rank above every time, so that shedding load cannot win. In a mean they count as the timeout."""
        ok = requests.ok.to_numpy(bool)
        if self.name in STREAM_TIMES:  # A reply with no output never gave what is being timed.
            ok = ok & (requests.chunks.to_numpy() > 0)
        failed = chosen & ~ok
        if self.name == "itl":
            times_ms, weight = _gaps_ms(trial, requests.index[chosen & ok])
            failures = math.ceil((requests.requested_output_tokens[failed].fillna(2) - 1).clip(1).sum() / weight)
        else:
            succeeded = requests[f"{self.name}_ms"].to_numpy()[chosen & ok]
            if not self.counts_send_lag and self.name != "tpot":
                succeeded = succeeded - requests.send_lag_ms.to_numpy()[chosen & ok]
            times_ms, failures = succeeded[pd.notna(succeeded)].astype(np.float64), int(failed.sum())
        failure_ms = math.inf if self.percent else trial.info.timeout_s * 1000
        np.maximum(times_ms, RESOLUTION_MS, out=times_ms)
        return np.append(times_ms, np.full(failures, failure_ms)) if failures and self.counts_failures else times_ms


def _gaps_ms(trial: Digest, rows: pd.Index) -> tuple[Sample, float]:
    """Return gaps, and how many each stands for. Those of a long trial are taken at evenly spaced ranks."""
    if (weight := float(trial.records.chunks.sum()) / MAX_GAPS) <= 1:
        return np.concatenate([[], *(gaps_ms for _, gaps_ms in trial.gaps_of(rows))]), 1
    histogram = trial.gap_histogram(rows)
    return histogram.at_ranks_ms(np.ceil(np.arange(weight / 2, histogram.count, weight)).astype(int)), weight


THROUGHPUT, ERROR_RATE = Metric("throughput"), Metric("error_rate")
COST = Metric("cost")
"""It stands for every point of the cost curve, and only a gate can judge it."""
