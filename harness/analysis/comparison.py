"""Compares two targets, and ranks several."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise, product
from typing import Literal

import numpy as np

from harness.analysis.cache import may_reuse_prefixes
from harness.analysis.curves import curve_of, pieces_of, point_of
from harness.analysis.digest import Digest
from harness.analysis.fleet.load import Load
from harness.analysis.metric import THROUGHPUT, Metric
from harness.analysis.pairing import Pairing, Sides
from harness.analysis.verdicts.doubts import repeat_doubts, shortfall_in_work
from harness.stats.intervals import Interval, finite
from harness.stats.pairs import pooled_figure
from harness.store.manifest import CurveDesign, Manifest
from harness.store.result import Result
from harness.store.summary import Comparison, Curve, Ranking
from harness.values import in_series

PERCENTILES = [Metric(name, percent) for name in ("latency", "ttft") for percent in (50, 95, 99)]
MEDIAN = Metric("latency", 50)
TAIL = Metric("latency", 95)
PER_TOKEN = Metric("tpot", 50)
FIRST_TOKEN = Metric("ttft")
"""A mean counts every miss of a prefix cache, and needs far fewer requests than a tail."""
COMPARED_METRICS = {str(metric): metric for metric in (*PERCENTILES, PER_TOKEN, THROUGHPUT, FIRST_TOKEN)}
LEADER_METRICS = [MEDIAN, TAIL, Metric("ttft", 95)]
ERROR_RATE_SLACK = 0.001
SILENT_SLACK = 0.02
"""A model may end a few replies at once, by chance on either side."""
CLOSE_RIVAL = 1.3
GLARING = 2
TIE = 1.1
"""Two targets are known to tie once their ratio is known to lie within this factor of 1."""


class Field:
    """The targets that ran one profile, each with all its finished trials. The first is the baseline."""

    def __init__(self, manifest: Manifest, trials: Mapping[str, list[Digest]]) -> None:
        pairs = product(trials, repeat=2)
        self._pairings = {(one, other): Pairing(manifest, Sides(trials[one], trials[other])) for one, other in pairs}
        self._manifest = manifest
        self._trials = trials
        self._comparisons: dict[tuple[Metric, str, str], Comparison | None] = {}
        self.traffic = {label: self._pairings[label, label].traffic.baseline for label in trials}
        self.baseline = next(iter(trials))
        self._is_closed_loop = any(each.info.concurrency for each in self.traffic[self.baseline])
        self._may_reuse_prefixes = any(map(may_reuse_prefixes, self.traffic[self.baseline]))

    @cached_property
    def _ranking_metric(self) -> Metric:
        """A prefix cache shortens TTFT, which long replies hide. So TTFT decides where it alone parts the leaders."""
        usual = THROUGHPUT if self._is_closed_loop else TAIL
        if not (all(self.traffic.values()) and self._may_reuse_prefixes):
            return usual
        tied = self._tied_groups(usual)[0]
        leader, *others = self._order(FIRST_TOKEN)
        rivals = [each for each in tied if each != leader]
        if leader not in tied or not rivals:
            return usual
        is_as_fast = all(_is_about_as_good(self.compare(usual, each, leader), usual) for each in others)
        starts_sooner = any(_is_clear_gain(self.compare(FIRST_TOKEN, each, leader)) for each in rivals)
        return FIRST_TOKEN if is_as_fast and starts_sooner else usual

    def comparisons(self) -> Iterator[Comparison]:
        """Each target against the baseline. In an open loop, throughput only reflects the offered rate."""
        applies = {THROUGHPUT: self._is_closed_loop, FIRST_TOKEN: self._may_reuse_prefixes}
        for label in list(self._trials)[1:]:
            for metric in COMPARED_METRICS.values():
                if not applies.get(metric, True):
                    continue
                if comparison := self.compare(metric, self.baseline, label):
                    yield comparison

    def compare(self, metric: Metric, baseline: str, candidate: str) -> Comparison | None:
        key = metric, baseline, candidate
        if key not in self._comparisons:
            self._comparisons[key] = _comparison(metric, self._pairings[baseline, candidate])
        return self._comparisons[key]

    def curves(self, design: CurveDesign) -> Iterator[Curve]:
        for label, trials in self._trials.items():
            pairing = self._pairings[self.baseline, label]
            if not pairing.valid("bursts").candidate:
                continue
            points = []
            for piece in pieces_of(design):
                point = point_of(piece, pairing.valid("bursts").candidate)
                if not point:
                    continue
                points.append(point)
                if label == self.baseline:
                    continue
                if ratio := pairing.cost_ratio(piece):
                    point.time_ms = ratio.candidate
                    point.outcome = _outcome(ratio.log, higher_is_better=False)
                    point.ratio, point.low, point.high = (finite(each) or None for each in ratio.log.exp())
            yield curve_of([each for each in trials if each.info.role == "bursts"], design.streams, points)

    def ranking(self, results: Sequence[Result], curves: Sequence[Curve]) -> Ranking:
        """The leader wins only if it is significantly better than every other target, at the same work."""
        shortfall = self._shortfall()
        has_tpot = all(each.tpot_ms for each in results)
        metric = PER_TOKEN if shortfall and has_tpot else self._ranking_metric
        groups = self._tied_groups(metric)
        order = [label for group in groups for label in group]
        margins = [self.compare(metric, other, order[0]) for other in order[1:]]
        is_valid = all(result.valid for result in results)
        flaw = (shortfall or self._flaw_of(order[0])) if is_valid else "a measurement is invalid"
        if not flaw and not all(margins):
            flaw = f"there are too few requests for {metric} (raise --duration)"
        close = [each for each in margins if each and each.outcome != "better"]
        close = [each for each in close if each.baseline in groups[0]] or close
        metrics = [metric] if shortfall else [metric, *LEADER_METRICS]
        leaders = {str(each): self._tied_groups(each)[0] for each in metrics if is_valid}
        return Ranking(
            profile=results[0].profile,
            metric=str(metric),
            order=order,
            winner=None if flaw or close else order[0],
            groups=groups,
            leaders={name: labels for name, labels in leaders.items() if len(labels) < len(order)},
            margin=margins[0],
            reason=flaw or (self._why_close(close, curves) if close else None),
            is_shared=not flaw and len(groups) > 1 and len(groups[0]) > 1,
        )

    def undecided_targets(self) -> list[str]:
        """The targets to measure next. Two are undecided if they are neither apart nor known to tie.

        The leader's closest undecided rivals come first, and the order of the rest only after the last of those.
        """
        order = self._order(self._ranking_metric)
        rivals = self._undecided((order[0], other) for other in order[1:])
        close = [pair for pair, distance in rivals.items() if distance < min(rivals.values()) + math.log(CLOSE_RIVAL)]
        pairs = close or list(self._undecided(pairwise(order)))
        for label in self._trials:
            for metric in (MEDIAN, TAIL):
                each = self.compare(metric, self.baseline, label)
                if each and each.outcome == "unclear" and not 1 / GLARING < (each.ratio or 1) < GLARING:
                    pairs.append((self.baseline, label))
        playing = {label for pair in pairs for label in pair}
        # A round that only one of two tied targets played would part them by the machine's drift.
        return [label for label in self._trials if label in playing or self._ties_with_any(label, playing)]

    def _ties_with_any(self, label: str, others: Iterable[str]) -> bool:
        comparisons = (self.compare(self._ranking_metric, label, other) for other in others)
        return any(map(_is_tie, filter(None, comparisons)))

    def _undecided(self, pairs: Iterable[tuple[str, str]]) -> dict[tuple[str, str], float]:
        found = {pair: self.compare(self._ranking_metric, *pair) for pair in pairs}
        return {
            pair: abs(math.log(each.ratio or 1)) if each else 0
            for pair, each in found.items()
            if not each or (each.outcome == "unclear" and not _is_tie(each))
        }

    def _order(self, metric: Metric) -> list[str]:
        def score(label: str) -> float:
            units = [unit for trial in self.traffic[label] for unit in metric.units(trial, 1)]
            figure = pooled_figure(units, metric.percent)
            if math.isnan(figure):
                return math.inf
            return -figure if metric.higher_is_better else figure

        return sorted(self._trials, key=score)

    def _tied_groups(self, metric: Metric) -> list[list[str]]:
        """Order the targets, best first. One that is significantly worse than its group's first starts a new group."""
        groups: list[list[str]] = []
        for label in self._order(metric):
            against = self.compare(metric, label, groups[-1][0]) if groups else None
            if not groups or (against and against.outcome == "better"):
                groups.append([])
            groups[-1].append(label)
        return groups

    def _shortfall(self) -> str | None:
        for label in list(self._trials)[1:]:
            for one, other in ((self.baseline, label), (label, self.baseline)):
                if shortfall := shortfall_in_work(self.traffic[one], self.traffic[other]):
                    doubt = f"{one} may have done less work than {other}, as {shortfall}"
                    return f"{doubt}, so only times per token compare"
        return None

    def _flaw_of(self, leader: str) -> str | None:
        error_rates = {}
        silent = {}
        for label, trials in self.traffic.items():
            measured = max(1, sum(len(each.measured) for each in trials))
            error_rates[label] = sum(len(each.measured) - len(each.succeeded) for each in trials) / measured
            silent[label] = sum(each.work_done.silent for each in trials) / measured
        if error_rates[leader] > min(error_rates.values()) + ERROR_RATE_SLACK:
            return f"{leader} leads, but failed more requests"
        if silent[leader] > min(silent.values()) + SILENT_SLACK:
            return f"{leader} leads, but more of its replies had no output"
        return next((f"{leader} leads, but {each}" for each in repeat_doubts(self.traffic[leader])), None)

    def _why_close(self, close: Sequence[Comparison], curves: Sequence[Curve]) -> str:
        labels = [close[0].candidate, *(each.baseline for each in close)]
        names = in_series(labels)
        limits = {each.max_batch for each in curves if each.target in labels}
        lowest = min(filter(None, limits), default=None)
        if lowest and len(limits) > 1 and all(_usual_peak_in_flight(self.traffic[each]) <= lowest for each in labels):
            return f"the batch limits of {names} did not come into play, as the load seldom passed {lowest} (raise it)"
        if all(map(_is_tie, close)):
            return f"{names} tie, within {TIE - 1:.0%}"
        return f"{names} are within the noise (raise --{self._manifest.design.limit})"


def _comparison(metric: Metric, pairing: Pairing) -> Comparison | None:
    """Unless all the trials behind it are valid, its outcome is unclear."""
    trials = [*pairing.traffic.baseline, *pairing.traffic.candidate]
    if any(map(metric.is_lacking_in, trials)):
        return None
    ratio = pairing.ratio(metric, pairing.traffic)
    if not ratio:
        return None
    value, low, high = (finite(each) or None for each in ratio.log.exp())
    both_answered = all(any(len(each.succeeded) for each in side) for side in pairing.traffic)
    is_valid = both_answered and all(each.is_valid for each in trials)
    return Comparison(
        baseline=trials[0].info.target,
        candidate=trials[-1].info.target,
        profile=trials[0].info.profile,
        metric=str(metric),
        ratio=value,
        low=low,
        high=high,
        outcome=_outcome(ratio.log, metric.higher_is_better) if is_valid else "unclear",
    )


def _outcome(log_ratio: Interval, higher_is_better: bool) -> Literal["better", "worse", "unclear"]:
    if log_ratio.low <= 0 <= log_ratio.high:
        return "unclear"
    return "better" if (log_ratio.low > 0) == higher_is_better else "worse"


def _is_tie(comparison: Comparison) -> bool:
    return (comparison.low or 0) > 1 / TIE and (comparison.high or math.inf) < TIE


def _is_about_as_good(comparison: Comparison | None, metric: Metric) -> bool:
    if not (comparison and comparison.ratio):
        return False
    return comparison.ratio > 1 / TIE if metric.higher_is_better else comparison.ratio < TIE


def _is_clear_gain(comparison: Comparison | None) -> bool:
    """A second metric is a second chance to win by luck, so its gain must be more than a tie as well as significant."""
    return bool(comparison and comparison.outcome == "better" and (comparison.ratio or 0) < 1 / TIE)


def _usual_peak_in_flight(trials: Sequence[Digest]) -> float:
    """The number in flight, itself included, that all but a twentieth of the first hold's requests stayed within."""
    records = trials[0].records
    return float(np.quantile(Load.in_flight(records).before(records.sent_s), 0.95)) + 1
