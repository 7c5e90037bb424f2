"""A candidate against the baseline, round by round.

Requests in a trial share a queue, so they are not independent: the trial is the unit. The two trials of a round
share a schedule, so the interval is a paired Student's t, at 95%, on the logarithms of the rounds' ratios.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from harness.results.histogram import exact_percentile
from harness.results.summary import Comparison
from harness.results.trial import Trial

PERCENTILES = [(metric, percent) for metric in ("latency", "ttft") for percent in (50, 95, 99)]


def compare(baseline: Sequence[Trial], candidate: Sequence[Trial], valid: bool) -> Iterator[Comparison]:
    """If either side is not `valid`, no outcome is named."""
    by_round = {trial.info.round: trial for trial in baseline}
    pairs = [(by_round[trial.info.round], trial) for trial in candidate if trial.info.round in by_round]
    metrics = {
        f"{metric}.p{percent}": [[_percentile_ms(trial, metric, percent) for trial in pair] for pair in pairs]
        for metric, percent in PERCENTILES
    }
    if baseline[0].info.concurrency:  # in an open loop, throughput only echoes the rate
        metrics["throughput"] = [[trial.throughput_rps or None for trial in pair] for pair in pairs]
    for metric, values in metrics.items():
        table = np.array(values, dtype=float)
        if table.size and not np.isnan(table).any():
            info = candidate[0].info
            comparison = Comparison(
                baseline=baseline[0].info.target, candidate=info.target, profile=info.profile, metric=metric, ratio=None
            )
            _judge(comparison, table[:, 0], table[:, 1])
            if not valid:
                comparison.outcome = "unclear"
            yield comparison


def _percentile_ms(trial: Trial, metric: str, percent: float) -> float | None:
    """Failures rank above every latency, so that shedding load cannot win."""
    measured = trial.measured
    if len(trial.succeeded) and trial.succeeded[f"{metric}_ms"].isna().all():
        return None
    values_ms = np.sort(measured[f"{metric}_ms"].where(measured.ok, math.inf).dropna())
    return exact_percentile(values_ms, percent)


def _judge(comparison: Comparison, baseline: np.ndarray, candidate: np.ndarray) -> None:
    rounds = len(baseline)
    baseline_failed, candidate_failed = np.isinf(baseline), np.isinf(candidate)
    if baseline_failed.any() or candidate_failed.any():
        # The percentile is a failed request, so there is no ratio. Only a clean sweep names a side.
        if rounds > 1 and candidate_failed.all() and not baseline_failed.any():
            comparison.outcome = "worse"
        elif rounds > 1 and baseline_failed.all() and not candidate_failed.any():
            comparison.outcome = "better"
        return
    logs = np.log(candidate / baseline)
    comparison.ratio = math.exp(logs.mean())
    if rounds > 1:
        from scipy.special import stdtrit  # slow to import, and a single target never needs it

        margin = float(stdtrit(rounds - 1, 0.975)) * logs.std(ddof=1) / math.sqrt(rounds)
        comparison.low, comparison.high = math.exp(logs.mean() - margin), math.exp(logs.mean() + margin)
        if comparison.low > 1 or comparison.high < 1:
            comparison.outcome = "better" if (comparison.ratio > 1) == (comparison.metric == "throughput") else "worse"
