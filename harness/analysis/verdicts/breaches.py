"""When a clause of an SLO was broken: its own figure in each window of a run, by the rules of its verdict."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.evidence import Evidence
from harness.analysis.metric import TIMES, Metric, equal_spans
from harness.analysis.verdicts.rules import Clause
from harness.analysis.verdicts.windows import WINDOWS, Judged, judged_windows, window_spans
from harness.store.records import Window

MAX_OWN_WINDOWS = 30
"""The rounds of a short run share this many."""
MIN_SAMPLES = 10
"""A short trial's windows each expect this many samples."""
SAMPLES_BEYOND = 2
"""They also expect this many beyond the percentile."""


class Course(NamedTuple):
    """One clause on one target. Times are those of the rounds laid end to end."""

    windows: list[Judged]
    requests_ms: "pd.Series[float]"
    """Each successful request's own time, by when it was due. It is empty if the metric is not such a time."""


def course_of(clause: Clause, clauses: Sequence[Clause], evidence: Evidence, window_s: float | None) -> Course:
    """Where a verdict or a warning counts windows, these are the same ones."""
    windows = []
    requests_ms = []
    most = min(WINDOWS, MAX_OWN_WINDOWS // len(evidence.rounds))
    for trial, offset_s in zip(evidence.rounds, evidence.offsets_s, strict=False):
        spans = window_spans(trial.info, window_s) or _spans_for(clause.metric, trial, most)
        for each in judged_windows(clause, clauses, trial, spans):
            windows.append(each._replace(span=Window(each.span.start_s + offset_s, each.span.end_s + offset_s)))
        own_ms = _requests_ms(clause.metric, trial)
        requests_ms.append(own_ms.set_axis(own_ms.index + offset_s))
    return Course(windows, pd.concat(requests_ms))


def is_beyond(clause: Clause, window: Judged) -> bool:
    """Whether the window's figure breaks the limit, even if the window is not fit to be judged."""
    return not math.isnan(window.value) and not clause.is_met_by(window.value)


def stretches(windows: Iterable[Judged]) -> list[Window]:
    """Join the windows that touch or overlap."""
    joined: list[Window] = []
    for span in (each.span for each in windows):
        if joined and round(span.start_s - joined[-1].end_s, 6) <= 0:
            joined[-1] = Window(joined[-1].start_s, span.end_s)
        else:
            joined.append(span)
    return joined


def _spans_for(metric: Metric, trial: Digest, most: int) -> list[Window]:
    samples = len(metric.sample(trial)) if metric.name in TIMES else int(metric.covers(trial.measured, trial).sum())
    needed = max(MIN_SAMPLES, SAMPLES_BEYOND * 100 / (100 - (metric.percent or 0)))
    return equal_spans(trial.info, max(1, min(most, int(samples / needed))))


def _requests_ms(metric: Metric, trial: Digest) -> "pd.Series[float]":
    if metric.name not in ("latency", "ttft", "tpot") or metric.name in trial.withheld:
        return pd.Series(index=pd.Index([], dtype=float), dtype=float)
    own = trial.succeeded[metric.covers(trial.succeeded, trial)]
    return own.set_index("due_s")[f"{metric.name}_ms"].dropna().astype(float)
