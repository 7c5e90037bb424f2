"""Compares two targets, and ranks several."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cmp_to_key
from itertools import pairwise

import numpy as np

from harness.analysis.digest import Digest
from harness.analysis.intervals import Risks, finite
from harness.analysis.metric import THROUGHPUT, Metric
from harness.analysis.sequential import risk_per_analysis
from harness.analysis.sides import Sides
from harness.store.records import Question
from harness.store.result import Result
from harness.store.summary import Comparison, Ranking

PERCENTILES = [Metric(name, percent) for name in ("latency", "ttft") for percent in (50, 95, 99)]
COMPARED_METRICS = {str(metric): metric for metric in (*PERCENTILES, THROUGHPUT)}
TAIL = Metric("latency", 95)
LEADER_METRICS = [Metric("latency", 50), TAIL, Metric("ttft", 95)]
RISK = 0.025
ERROR_RATE_SLACK = 0.001
SILENT_SLACK = 0.02
"""A model may end a few replies at once, by chance on either side."""
CLOSE_RIVAL = 1.3
TIE = 1.1
"""Two targets are known to tie once their ratio is known to lie within this factor of 1."""


def compare(
    baseline: Sequence[Digest], candidate: Sequence[Digest], valid: bool, question: Question
) -> Iterator[Comparison]:
    """Compare the candidate with the baseline on each metric. Unless both are `valid`, every outcome is unclear."""
    # In an open loop, throughput only reflects the offered rate.
    for metric in [*PERCENTILES, THROUGHPUT] if baseline[0].info.concurrency else PERCENTILES:
        if comparison := _comparison(metric, baseline, candidate, valid, question):
            yield comparison


def ranking_metric(trial: Digest) -> Metric:
    return THROUGHPUT if trial.info.concurrency else TAIL


def ranking(results: Sequence[Result], trials: Mapping[str, Sequence[Digest]], question: Question) -> Ranking:
    """Rank the targets on one profile. The leader wins only if it is significantly better than every other target."""
    metric = ranking_metric(trials[results[0].target][0])
    valid, by_label = all(result.valid for result in results), {result.target: result for result in results}
    groups = tied_groups(metric, trials, question, valid)
    leader, *others = order = [label for group in groups for label in group]
    margins = [_comparison(metric, trials[other], trials[leader], valid, question) for other in others]
    more = "--budget" if question.is_adaptive else "--rounds"
    reason = None
    if not valid:
        reason = "a measurement is invalid"
    elif (by_label[leader].error_rate or 0) > min(
        by_label[other].error_rate or 0 for other in others
    ) + ERROR_RATE_SLACK:
        reason = f"{leader} leads, but failed more requests"
    elif _silent_fraction(trials[leader]) > min(_silent_fraction(trials[other]) for other in others) + SILENT_SLACK:
        reason = f"{leader} leads, but more of its replies had no output"
    elif not all(margins):
        reason = f"there are too few requests for {metric} (raise --duration)"
    elif close := [each for each in margins if each and each.outcome != "better"]:
        close = [each for each in close if each.baseline in groups[0]] or close
        labels = " and ".join([leader, *(each.baseline for each in close)])
        reason = (
            f"{labels} tie, within {TIE - 1:.0%}"
            if all(map(_is_tie, close))
            else f"{labels} are within the noise (raise {more})"
        )
    metrics = dict.fromkeys([metric, *LEADER_METRICS]) if valid else {}
    leaders = {str(each): tied_groups(each, trials, question)[0] for each in metrics}
    return Ranking(
        profile=results[0].profile,
        metric=str(metric),
        order=order,
        winner=None if reason else leader,
        groups=groups,
        leaders={name: labels for name, labels in leaders.items() if len(labels) < len(order)},
        margin=margins[0],
        reason=reason,
    )


def _silent_fraction(trials: Sequence[Digest]) -> float:
    silent = sum(int((trial.succeeded.chunks == 0).sum()) for trial in trials)
    return silent / max(1, sum(len(trial.measured) for trial in trials))


def tied_groups(
    metric: Metric, trials: Mapping[str, Sequence[Digest]], question: Question, valid: bool = True
) -> list[list[str]]:
    """Order the targets, best first. One that is significantly worse than its group's first starts a new group."""
    groups: list[list[str]] = []
    for label in _order(metric, trials, question):
        against = _comparison(metric, trials[groups[-1][0]], trials[label], valid, question) if groups else None
        if not groups or (against and against.outcome == "worse"):
            groups.append([])
        groups[-1].append(label)
    return groups


def undecided_targets(trials: Mapping[str, Sequence[Digest]], question: Question) -> list[str]:
    """The targets to measure next. Two are undecided if they are neither apart nor known to tie.

    The leader's closest undecided rivals come first, and the order of the rest only after the last of those.
    """
    metric = ranking_metric(next(iter(trials.values()))[0])
    order = _order(metric, trials, question)

    def undecided(pairs: Iterable[tuple[str, str]]) -> dict[tuple[str, str], float]:
        found = {pair: _comparison(metric, trials[pair[0]], trials[pair[1]], True, question) for pair in pairs}
        return {
            pair: abs(math.log(each.ratio or 1)) if each else 0
            for pair, each in found.items()
            if not each or (each.outcome == "unclear" and not _is_tie(each))
        }

    rivals = undecided((order[0], other) for other in order[1:])
    close = [pair for pair, distance in rivals.items() if distance < min(rivals.values()) + math.log(CLOSE_RIVAL)]
    pairs = close or undecided(pairwise(order))
    return [label for label in trials if any(label in pair for pair in pairs)]


def _order(metric: Metric, trials: Mapping[str, Sequence[Digest]], question: Question) -> list[str]:
    """Two targets are ordered by the samples that they share, since not every target plays every round."""

    def scores(*labels: str) -> list[float]:
        sides = Sides.of(metric, trials[labels[0]], trials[labels[1]], question.is_adaptive)
        with np.errstate(divide="ignore"):
            means = [np.log(each).mean() for each in sides.values(metric)] if sides.units else [0, 0]
        return [math.inf if np.isnan(each) else float(-each if metric.higher_is_better else each) for each in means]

    def is_worse(first: str, second: str) -> int:
        one, other = scores(first, second)
        return (one > other) - (one < other)

    return sorted(trials, key=cmp_to_key(is_worse))


def _is_tie(comparison: Comparison) -> bool:
    return (comparison.low or 0) > 1 / TIE and (comparison.high or math.inf) < TIE


def _comparison(
    metric: Metric, baseline: Sequence[Digest], candidate: Sequence[Digest], valid: bool, question: Question
) -> Comparison | None:
    sides = Sides.of(metric, baseline, candidate, question.is_adaptive)
    if not sides.is_enough_for(metric) or any(map(metric.is_lacking_in, (*baseline, *candidate))):
        return None
    risk = risk_per_analysis(RISK, len(question.analysis_rounds)) if question.is_adaptive else RISK
    ratio, low, high = sides.log_ratio(metric, Risks(risk, risk)).exp()
    comparison = Comparison(
        baseline=baseline[0].info.target,
        candidate=candidate[0].info.target,
        profile=candidate[0].info.profile,
        metric=str(metric),
        ratio=finite(ratio) or None,
        low=finite(low) or None,
        high=finite(high) or None,
    )
    if valid and (low > 1 or high < 1):
        comparison.outcome = "better" if (low > 1) == metric.higher_is_better else "worse"
    return comparison
