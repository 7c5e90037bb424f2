"""The SLO in each window of a long trial, and in a trial that was aborted.

These judge what was measured, and so have no confidence interval.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.lateness import meets_a_pause, pauses
from harness.analysis.metric import equal_spans
from harness.analysis.throughput import lies_in
from harness.analysis.verdicts.clauses import meets_limits
from harness.analysis.verdicts.rules import Clause
from harness.stats.intervals import finite
from harness.store.histogram import rank
from harness.store.records import LATE_READ_MS, TrialInfo, Window
from harness.store.summary import Check

LONG_S, WINDOWS = 120, 12
"""A trial of this length has this many windows, unless the user says how long one is."""
MOMENTS = 1000


class Judged(NamedTuple):
    """One clause in one window."""

    span: Window
    value: float
    state: Literal["met", "missed", "too_few", "spoiled"]
    pause_s: float = 0
    """The longest of the generator's pauses that spoiled it."""


def window_spans(info: TrialInfo, window_s: float | None) -> list[Window]:
    """The last of the user's windows ends with the trial, so it may overlap the one before it.

    By default, a window holds at least one cycle of spikes.
    """
    duration_s = info.timing.duration_s
    if not window_s:
        cycles = int(duration_s / info.spikes.every_s) if info.spikes else WINDOWS
        return equal_spans(info, min(WINDOWS, cycles)) if duration_s >= LONG_S else []
    count = math.ceil(round(duration_s / window_s, 9))
    earlier = [Window(number * window_s, (number + 1) * window_s) for number in range(count - 1)]
    return [*earlier, Window(max(0, duration_s - window_s), duration_s)]


def judged_windows(
    clause: Clause, clauses: Sequence[Clause], trial: Digest, spans: Sequence[Window]
) -> Iterator[Judged]:
    """A window is spoiled if its verdict does not also hold without what the generator's pauses touched."""
    metric, measured, paused = clause.metric, trial.measured, pauses(trial)
    good = meets_limits(clauses, trial) if metric.name == "goodput" else None
    touched = meets_a_pause(paused, measured.due_s, measured.due_s)
    if metric.name == "itl":
        touched |= meets_a_pause(paused, measured.due_s, measured.ended_s) & (measured.late_gaps > 0).to_numpy()
    for output_s, lag_ms in (("first_output_s", "first_read_lag_ms"), ("last_output_s", "last_read_lag_ms")):
        was_late = (measured[lag_ms] > LATE_READ_MS).to_numpy()
        touched |= was_late & meets_a_pause(paused, measured[output_s], measured[output_s])
    for span in spans:
        sample = metric.within(trial, span, good)
        value = metric.of(sample)
        if math.isnan(value) or (metric.percent and not rank(metric.percent, len(sample))):
            yield Judged(span, value, "too_few")
            continue
        if metric.higher_is_better:
            untouched = _rate_without_pauses(value, span, paused)
        else:
            untouched = metric.of(metric.within(trial, span, left_out=touched))
        if math.isnan(untouched) or clause.is_met_by(untouched) != clause.is_met_by(value):
            last_s = measured.ended_s[lies_in(measured.due_s, span)].max()
            near = paused[(paused.recovered_s >= span.start_s) & (paused.start_s <= np.fmax(span.end_s, last_s))]
            yield Judged(span, value, "spoiled", near.length_s.max())
        else:
            yield Judged(span, value, "met" if clause.is_met_by(value) else "missed")


def _rate_without_pauses(rate: float, span: Window, paused: pd.DataFrame) -> float:
    """The most that it could have been, which is if nothing was served in the time that they disturbed."""
    moments_s = np.linspace(span.start_s, span.end_s, MOMENTS)
    undisturbed = 1 - float(meets_a_pause(paused, moments_s, moments_s).mean())
    return rate / undisturbed if undisturbed else math.inf


def window_check(
    whole: Check, clause: Clause, clauses: Sequence[Clause], rounds: Sequence[Digest], window_s: float
) -> Check:
    """`whole` is the check of the same clause over the whole run."""
    check = Check(rule=f"{clause.text} in each {window_s:g} s", verdict="inconclusive", rounds=len(rounds))
    check.target, check.profile = whole.target, whole.profile
    check.metric, check.unit, check.limit = whole.metric, whole.unit, whole.limit
    if (shortest_s := min(trial.info.timing.duration_s for trial in rounds)) < window_s:
        check.reason = f"the trial lasted {shortest_s:.4g} s, which is less than one window: lower --slo-window"
        return check
    windows = []
    for trial in rounds:
        of_round = f" of round {trial.info.round}" if len(rounds) > 1 else ""
        for each in judged_windows(clause, clauses, trial, window_spans(trial.info, window_s)):
            windows.append((each, f"at {each.span.start_s:g} s{of_round}"))
    reasons = []
    if missed := [place for each, place in windows if each.state == "missed"]:
        reasons.append(f"{len(missed)} of {len(windows)} windows miss it, the first {missed[0]}")
    elif any(each.state == "too_few" for each, _ in windows):
        reasons.append("a window has too few requests to show it: raise --slo-window")
    if spoiled := [place for each, place in windows if each.state == "spoiled"]:
        cause = f"the load generator paused for up to {max(each.pause_s for each, _ in windows):.2g} s"
        effect = f"which spoiled {len(spoiled)} of {len(windows)} windows, the first {spoiled[0]}"
        reasons.append(f"{cause}, {effect}: give it a core that no other program uses")
    check.verdict = "fail" if missed else "inconclusive" if reasons else "pass"
    if reasons:
        check.reason = "; ".join(reasons)
    if values := [each.value for each, _ in windows if each.state in ("met", "missed")]:
        check.value = finite(min(values) if clause.metric.higher_is_better else max(values))
    return check


def allowed_fraction(clause: Clause) -> float | None:
    """The share of all requests that may miss the clause, if that can be counted as they end."""
    metric = clause.metric
    if metric.group:
        return None
    if metric.name == "error_rate":
        return clause.limit or math.ulp(0)
    return 1 - metric.percent / 100 if metric.percent and metric.name in ("latency", "ttft") else None


def fail_if_aborted(check: Check, clause: Clause, trials: Sequence[Digest]) -> None:
    for trial in trials:
        if trial.info.aborted_by == clause.text and trial.is_valid:
            check.value, check.low, check.high = finite(clause.metric.of(clause.metric.sample(trial))), None, None
            check.verdict, check.reason = "fail", "more requests had missed it than the whole run could allow"
