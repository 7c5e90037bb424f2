"""A figure that can be judged, such as `ttft.p99[length=short]`, and its samples in a trial."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.digest import Digest
from harness.analysis.groups import By, group_names
from harness.analysis.throughput import lies_in, served
from harness.stats.intervals import Sample, figure_of
from harness.stats.pairs import Unit
from harness.store.records import TrialInfo, Window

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
        text = self.name
        if self.percent:
            text += f".p{self.percent:g}"
        elif self.name in TIMES:
            text += ".mean"
        if self.group:
            text += f"[{'='.join(self.group)}]"
        return text

    @property
    def higher_is_better(self) -> bool:
        return self.name in RATES

    @property
    def tenant(self) -> str | None:
        return self.group[1] if self.group and self.group[0] == "tenant" else None

    def covers(self, requests: pd.DataFrame, trial: Digest) -> "pd.Series[bool]":
        """The 429s of a tenant that is meant to be throttled count only where that tenant is named."""
        if not self.group:
            return ~requests.is_meant_refusal
        by, name = self.group
        is_in_group = group_names(by, requests, trial.info) == name
        return is_in_group if by == "tenant" else is_in_group & ~requests.is_meant_refusal

    def sample(self, trial: Digest, block: int = 0, blocks: int = 1, good: "pd.Series[bool] | None" = None) -> Sample:
        """Return the values in one of `blocks` equal blocks of the window. `good` marks the requests that are goodput.

        A time has one value per request or gap, an error rate has a 0 or 1 per request, and a rate has a single value.
        """
        if trial.info.fills_queue:
            return np.array([trial.peak_rps])
        return self.within(trial, equal_spans(trial.info, blocks)[block] if blocks > 1 else None, good)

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
        for each in trial.info.slices:
            yield self.within(trial, each), each.end_s - each.start_s

    def within(
        self, trial: Digest, span: Window | None, good: "pd.Series[bool] | None" = None, left_out: Mask | None = None
    ) -> Sample:
        """The sample in a span, or in all the measured time. `left_out` marks measured requests. Rates ignore it."""
        if self.name in trial.withheld:
            return np.array([])
        if self.name in RATES:
            return self._rate(trial, span, good)
        requests = trial.measured
        chosen = self.covers(requests, trial).to_numpy(bool)
        if span:
            chosen = chosen & lies_in(requests.due_s, span)
        if left_out is not None:
            chosen = chosen & ~left_out
        if self.name == "error_rate":
            return np.asarray(~requests.ok.to_numpy(bool)[chosen], dtype=np.float64)
        return self._times_ms(requests, chosen, trial)

    def _rate(self, trial: Digest, span: Window | None, good: "pd.Series[bool] | None") -> Sample:
        counts = self.covers(trial.requests, trial)
        if self.name == "goodput" and good is not None:
            counts = counts & good
        amounts = trial.requests.tokens.where(counts, 0) if self.name == "output_tokens_per_s" else counts
        rate = served(trial, amounts, span) / (span.end_s - span.start_s if span else trial.info.measured_s)
        return np.array([] if math.isnan(rate) else [rate])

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
            times_ms = succeeded[pd.notna(succeeded)].astype(np.float64)
            failures = int(failed.sum())
        failure_ms = math.inf if self.percent else trial.info.timeout_s * 1000
        np.maximum(times_ms, RESOLUTION_MS, out=times_ms)
        return np.append(times_ms, np.full(failures, failure_ms)) if failures and self.counts_failures else times_ms


def as_covered(metrics: Iterable[Metric], trials: Sequence[Digest]) -> list[Digest]:
    """If each metric names a tenant, only those tenants must keep up. Another may be meant to wait, or be refused."""
    named = [metric.tenant for metric in metrics]
    tenants = list(filter(None, named)) if named and all(named) else None
    return [each.seen_by(tenants) for each in trials]


def equal_spans(info: TrialInfo, count: int) -> list[Window]:
    edges_s = np.linspace(0, info.timing.duration_s, count + 1).tolist()
    return [Window(start_s, end_s) for start_s, end_s in pairwise(edges_s)]


def _gaps_ms(trial: Digest, rows: pd.Index) -> tuple[Sample, float]:
    """Return gaps, and how many each stands for. Those of a long trial are taken at evenly spaced ranks."""
    weight = float(trial.records.chunks.sum()) / MAX_GAPS
    if weight <= 1:
        return np.concatenate([[], *(gaps_ms for _, gaps_ms in trial.gaps_of(rows))]), 1
    histogram = trial.gap_histogram(rows)
    return histogram.at_ranks_ms(np.ceil(np.arange(weight / 2, histogram.count, weight)).astype(int)), weight


THROUGHPUT = Metric("throughput")
ERROR_RATE = Metric("error_rate")
COST = Metric("cost")
"""It stands for every point of the cost curve, and only a gate can judge it."""
