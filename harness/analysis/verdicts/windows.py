"""The SLO in each window of a long trial, and in a trial that was aborted.

These judge what was measured, and so have no confidence interval.
"""

import math
from collections.abc import Iterator, Sequence

from harness.analysis.digest import Digest
from harness.analysis.verdicts.clauses import meets_limits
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


def missed_windows(clause: Clause, clauses: Sequence[Clause], trial: Digest, count: int) -> dict[int, float]:
    """Map each window that misses the clause to its figure. One with no sample beyond the percentile is not judged."""
    return {
        number: value
        for number, value in enumerate(_figures(clause, clauses, trial, count))
        if not (math.isnan(value) or clause.is_met_by(value))
    }


def window_check(clause: Clause, clauses: Sequence[Clause], rounds: Sequence[Digest], window_s: float) -> Check:
    check = Check(rule=f"{clause.text} in each {window_s:g} s", verdict="pass", rounds=len(rounds))
    figures = [
        (trial.info.round, number * trial.info.timing.duration_s / count, value)
        for trial in rounds
        for count in [window_count(trial.info, window_s)]
        for number, value in enumerate(_figures(clause, clauses, trial, count))
    ]
    judged = [each for each in figures if not math.isnan(each[2])]
    if missed := [each for each in judged if not clause.is_met_by(each[2])]:
        first = f"at {missed[0][1]:g} s" + f" of round {missed[0][0]}" * (len(rounds) > 1)
        check.verdict, check.reason = "fail", f"{len(missed)} of {len(figures)} windows miss it, the first {first}"
    elif len(judged) < len(figures) or not figures:
        check.verdict, check.reason = "inconclusive", "a window has too few requests to show it: raise --slo-window"
    if judged:
        check.value = finite((min if clause.metric.higher_is_better else max)(each[2] for each in judged))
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


def _figures(clause: Clause, clauses: Sequence[Clause], trial: Digest, count: int) -> Iterator[float]:
    metric = clause.metric
    good = meets_limits(clauses, trial) if metric.name == "goodput" else None
    for number in range(count):
        sample = metric.sample(trial, number, count, good)
        yield math.nan if metric.percent and not rank(metric.percent, len(sample)) else metric.of(sample)
