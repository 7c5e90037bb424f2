"""Compares two targets round by round, and ranks several targets."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.analysis.digest import Digest
from harness.analysis.intervals import Interval, Risks, difference, finite
from harness.analysis.metric import Metric, Sample
from harness.store.histogram import rank
from harness.store.summary import Comparison, Ranking, Result

PERCENTILES = [Metric(name, percent) for name in ("latency", "ttft") for percent in (50, 95, 99)]
THROUGHPUT, TAIL = Metric("throughput"), Metric("latency", 95)
RISKS = Risks(0.025, 0.025)
ERROR_RATE_SLACK = 0.001


@dataclass(frozen=True)
class Sides:
    """The samples of two targets, one per round. If `paired`, the samples at the same index shared a schedule."""

    baseline: Sequence[Sample]
    candidate: Sequence[Sample]
    paired: bool = True

    @classmethod
    def of(cls, metric: Metric, baseline: Sequence[Digest], candidate: Sequence[Digest]) -> "Sides":
        if paired := len({trial.info.seed for trial in (*baseline, *candidate)}) == 1:
            shared = {trial.info.round for trial in baseline} & {trial.info.round for trial in candidate}
            baseline, candidate = (
                sorted((trial for trial in side if trial.info.round in shared), key=lambda trial: trial.info.round)
                for side in (baseline, candidate)
            )
        return cls(list(map(metric.sample, baseline)), list(map(metric.sample, candidate)), paired)

    @property
    def rounds(self) -> int:
        return min(len(self.baseline), len(self.candidate))

    def is_enough_for(self, metric: Metric) -> bool:
        smallest = min(map(len, (*self.baseline, *self.candidate))) if self.rounds else 0
        return bool(rank(metric.percent, smallest) if metric.percent else smallest)

    def values(self, metric: Metric) -> tuple[Sample, Sample]:
        return np.array([metric.of(each) for each in self.baseline]), np.array(
            [metric.of(each) for each in self.candidate]
        )

    def log_ratio(self, metric: Metric, risks: Risks) -> Interval:
        """Confidence interval for the log of the candidate's figure divided by the baseline's.

        A figure that falls on a failed request, or a rate of 0, gives no ratio. One side then counts as worse only if
        that happened in all of its rounds and in none of the other side's.
        """
        with np.errstate(divide="ignore"):
            baseline, candidate = map(np.log, self.values(metric))
        if np.isfinite(baseline).all() and np.isfinite(candidate).all():
            return difference(baseline, candidate, self.paired, risks)
        for lost, kept, sign in ((candidate, baseline, 1), (baseline, candidate, -1)):
            if self.rounds > 1 and np.isinf(lost).all() and np.isfinite(kept).all():
                return Interval(*[sign * float(lost[0])] * 3)
        return Interval(math.nan, -math.inf, math.inf)


def compare(baseline: Sequence[Digest], candidate: Sequence[Digest], valid: bool) -> Iterator[Comparison]:
    """Compare the candidate with the baseline on each metric. Unless both are `valid`, every outcome is unclear."""
    # In an open loop, throughput only reflects the offered rate.
    for metric in [*PERCENTILES, THROUGHPUT] if baseline[0].info.concurrency else PERCENTILES:
        if comparison := _comparison(metric, baseline, candidate, valid):
            yield comparison


def ranking(results: Sequence[Result], rounds: Mapping[str, Sequence[Digest]]) -> Ranking:
    """Rank the targets on one profile. The leader wins only if it is significantly better than every other target."""
    metric = THROUGHPUT if results[0].loop == "closed" else TAIL

    def score(result: Result) -> float:
        with np.errstate(divide="ignore"):
            mean = np.log([metric.of(metric.sample(trial)) for trial in rounds[result.target]]).mean()
        return math.inf if np.isnan(mean) else float(-mean if metric.higher_is_better else mean)

    leader, *others = ordered = sorted(results, key=score)
    valid = all(result.valid for result in results)
    margins = [_comparison(metric, rounds[other.target], rounds[leader.target], valid) for other in others]
    reason = None
    if not valid:
        reason = "a measurement is invalid"
    elif (leader.error_rate or 0) > min(other.error_rate or 0 for other in others) + ERROR_RATE_SLACK:
        reason = f"{leader.target} leads, but failed more requests"
    elif not all(margins):
        reason = f"a round has too few requests for {metric} (raise --duration)"
    elif close := [each.baseline for each in margins if each and each.outcome != "better"]:
        reason = f"{leader.target} and {' and '.join(close)} are within the noise (raise --rounds)"
    return Ranking(
        profile=leader.profile,
        metric=str(metric),
        order=[result.target for result in ordered],
        winner=None if reason else leader.target,
        margin=margins[0],
        reason=reason,
    )


def _comparison(
    metric: Metric, baseline: Sequence[Digest], candidate: Sequence[Digest], valid: bool
) -> Comparison | None:
    sides = Sides.of(metric, baseline, candidate)
    if not sides.is_enough_for(metric) or any(map(metric.is_lacking_in, (*baseline, *candidate))):
        return None
    ratio, low, high = sides.log_ratio(metric, RISKS).exp()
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
