"""The SLO in each window of a long trial, and in a trial that was aborted.

These judge what was measured, and so have no confidence interval.
"""

import math
from collections.abc import Iterator, Sequence

from harness.analysis.digest import Digest
from harness.analysis.verdicts.clauses import block_samples
from harness.analysis.verdicts.rules import Clause
from harness.stats.intervals import finite
from harness.store.histogram import rank
from harness.store.records import TrialInfo
from harness.store.summary import Check

LONG_S, WINDOWS = 120, 12
"""A trial of this length has this many windows, unless the user says how long one is."""


def window_count(info: TrialInfo, window_s: float | None) -> int:
    """By default, a window holds at least one cycle of spikes."""
    duration_s = info.timing.duration_s
    if window_s:
        return max(1, round(duration_s / window_s))
    cycles = int(duration_s / info.spikes.every_s) if info.spikes else WINDOWS
    return min(WINDOWS, cycles) if duration_s >= LONG_S else 0


def missed_windows(clause: Clause, clauses: Sequence[Clause], trial: Digest, count: int) -> list[int]:
    """The numbers of the windows that miss the clause."""
    return [number for number, value in _judged_windows(clause, clauses, trial, count) if not clause.is_met_by(value)]


def window_check(
    whole: Check, clause: Clause, clauses: Sequence[Clause], rounds: Sequence[Digest], window_s: float
) -> Check:
    """`whole` is the check of the same clause over the whole run."""
    check = Check(rule=f"{clause.text} in each {window_s:g} s", verdict="pass", rounds=len(rounds))
    check.target, check.profile = whole.target, whole.profile
    check.metric, check.unit, check.limit = whole.metric, whole.unit, whole.limit
    windows = 0
    values, missed = [], []
    for trial in rounds:
        count = window_count(trial.info, window_s)
        windows += count
        of_round = f" of round {trial.info.round}" if len(rounds) > 1 else ""
        for number, value in _judged_windows(clause, clauses, trial, count):
            values.append(value)
            if not clause.is_met_by(value):
                missed.append(f"at {number * trial.info.timing.duration_s / count:g} s{of_round}")
    if missed:
        check.verdict, check.reason = "fail", f"{len(missed)} of {windows} windows miss it, the first {missed[0]}"
    elif len(values) < windows:
        check.verdict, check.reason = "inconclusive", "a window has too few requests to show it: raise --slo-window"
    if values:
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


def _judged_windows(
    clause: Clause, clauses: Sequence[Clause], trial: Digest, count: int
) -> Iterator[tuple[int, float]]:
    """Each window's number and figure. One with no sample beyond the percentile is not judged."""
    metric = clause.metric
    for number, sample in enumerate(block_samples(metric, clauses, trial, count)):
        value = metric.of(sample)
        if not math.isnan(value) and (not metric.percent or rank(metric.percent, len(sample))):
            yield number, value
