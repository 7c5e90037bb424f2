"""Checks whether the load generator's own delays distorted the figures."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from harness.store.histogram import rank
from harness.store.records import LATE_READ_MS
from harness.store.result import Problem
from harness.store.trial import Trial


class Accuracy(NamedTuple):
    ms: float
    fraction: float

    def allowed_ms(self, true_ms: float) -> float:
        return max(self.ms, self.fraction * true_ms)


ACCURACY = Accuracy(ms=LATE_READ_MS, fraction=0.09)
"""The generator's delays may move a percentile by this many milliseconds or this fraction, whichever is larger.

The promised accuracy is 5 ms or 10%. The rest is left for delays that it cannot measure: its own system calls.
"""
TAIL_ACCURACY = Accuracy(ms=50.0, fraction=0.25)
"""A shared machine pauses occasionally, so p99 is invalid only past this limit. Past `ACCURACY` it gets a caveat."""
TURN_MS = 0.5
"""Any client needs about this long between a reply and its next request."""
QUICK_FRACTION = 0.1
CLOCK_STEP_S = 1e-6
PAUSES_TO_RECOVER = 9
"""A server at 90% of its capacity needs this many times the length of a pause to work off the requests of it."""


def generator_lateness(trial: Trial) -> Problem | None:
    found = filter(None, (_moved_percentiles(trial), _idle_users(trial)))
    return max(found, key=lambda problem: problem.invalidates, default=None)


def is_moved_by_late_sends(name: str, percent: float, trials: Sequence[Trial]) -> bool:
    """Whether a percentile of `latency` or `ttft`, over all the trials, is off by more than `ACCURACY`."""
    times = pd.concat([trial.succeeded[[f"{name}_ms", "send_lag_ms"]] for trial in trials]).dropna()
    if not (position := rank(percent, len(times))):
        return False
    seen_ms = np.sort(times[f"{name}_ms"])[position - 1]
    true_ms = np.sort(times[f"{name}_ms"] - times.send_lag_ms)[position - 1]
    return bool(seen_ms - true_ms > ACCURACY.allowed_ms(true_ms))


def pauses(trial: Trial) -> pd.DataFrame:
    """When the generator held up a send or a read by more than `ACCURACY` of a quick reply, in order of their starts.

    The requests that were due in a pause reach the server together, so `recovered_s` is when it may have caught up.
    """
    requests = trial.requests
    quick_ms = trial.succeeded.ttft_ms.fillna(trial.succeeded.latency_ms).quantile(QUICK_FRACTION)
    ends_s = pd.concat([requests.sent_s, requests.first_output_s, requests.last_output_s], ignore_index=True)
    lags_ms = pd.concat(
        [requests.send_lag_ms, requests.first_read_lag_ms, requests.last_read_lag_ms], ignore_index=True
    )
    is_pause = lags_ms > np.fmax(ACCURACY.ms, ACCURACY.fraction * quick_ms)
    ends_s = ends_s[is_pause].astype(float)
    lengths_s = lags_ms[is_pause] / 1000
    found = {
        "start_s": ends_s - lengths_s,
        "length_s": lengths_s,
        "recovered_s": ends_s + PAUSES_TO_RECOVER * lengths_s,
    }
    return pd.DataFrame(found).dropna().sort_values("start_s")


def meets_a_pause(paused: pd.DataFrame, starts_s: ArrayLike, ends_s: ArrayLike) -> NDArray[np.bool_]:
    """Whether each of these stretches of time overlaps one of the `pauses`, or the recovery from it."""
    recovered_s = np.r_[-np.inf, paused.recovered_s.cummax()]
    begun = np.searchsorted(paused.start_s - CLOCK_STEP_S, np.asarray(ends_s), "right")
    return np.asarray(recovered_s[begun] >= np.asarray(starts_s))


def _moved_percentiles(trial: Trial) -> Problem | None:
    caveat = None
    for what, added_ms, base_ms, accuracy in _lateness_effects(trial):
        cause = f"late sends and reads moved {what} by up to {added_ms:.1f} ms"
        if added_ms > accuracy.allowed_ms(base_ms):
            message = f"the load generator fell behind; {cause}: {_remedy(trial)}"
            return Problem("generator_late", message, invalidates=True)
        if added_ms > ACCURACY.allowed_ms(base_ms):
            caveat = caveat or Problem("generator_hiccup", f"{cause}: for the whole tail, use a quieter machine")
    return caveat


def _idle_users(trial: Trial) -> Problem | None:
    """Check whether closed-loop users waited for the generator.

    A pause delays only one request of each user, so no percentile shows it, but it lowers their throughput.
    """
    info = trial.info
    requests = trial.requests
    if not info.concurrency or requests.empty:
        return None
    since_s = (requests.due_s + requests.retrying_ms / 1000).clip(0, info.timing.duration_s)
    idle_s = (requests.sent_s.clip(0, info.timing.duration_s) - since_s).sum()
    idle_s += (trial.measured.last_read_lag_ms - LATE_READ_MS).clip(0).sum() / 1000
    share = idle_s / info.concurrency / info.timing.duration_s
    if share <= ACCURACY.fraction:
        return None
    cause = (
        f"its users waited for the load generator {min(1, share):.0%} of the time, so throughput is that much too low"
    )
    if idle_s * 1000 / len(requests) < TURN_MS:
        return Problem("generator_hiccup", f"{cause}: raise --concurrency for a target this quick")
    return Problem("generator_late", f"{cause}: {_remedy(trial)}", invalidates=True)


def _remedy(trial: Trial) -> str:
    if (trial.info.generator_cpu_fraction or 0) > 0.7:
        return "add --workers on free cores, or lower the load"
    return "give the generator a core that no other program uses"


def _lateness_effects(trial: Trial) -> Iterator[tuple[str, float, float, Accuracy]]:
    """Yield each percentile's name, the most that generator delays moved it, its value without them, and its limit."""
    # Failed requests count too: late sends distort the load on a failing target, and can even cause its timeouts.
    requests = trial.measured
    late_ms = requests.send_lag_ms + requests.last_read_lag_ms
    either_end_ms = np.maximum(requests.first_read_lag_ms, requests.last_read_lag_ms)
    elapsed_ms = requests.latency_ms.where(requests.ok, (requests.ended_s - requests.due_s) * 1000)
    timed_tokens = ((requests.latency_ms - requests.ttft_ms) / requests.tpot_ms).clip(1)
    medians = [(50, ACCURACY)]
    tails = [(90, ACCURACY), (99, TAIL_ACCURACY)]
    for metric, values_ms, own_ms, limits in (
        ("latency", elapsed_ms, late_ms, medians + tails),
        ("latency", trial.succeeded.latency_ms, late_ms[requests.ok], medians),
        ("ttft", requests.ttft_ms, requests.send_lag_ms + requests.first_read_lag_ms, medians + tails),
        ("tpot", requests.tpot_ms, either_end_ms / timed_tokens, medians),
    ):
        seen_ms = np.sort(values_ms.dropna())
        true_ms = np.sort((values_ms - own_ms).dropna().clip(0))
        for percent, accuracy in limits:
            if position := rank(percent, len(seen_ms)):
                base_ms = true_ms[position - 1]
                # A late first read shortens TPOT, possibly to zero, so for TPOT the delay itself is used.
                added_ms = own_ms[values_ms.notna()].median() if metric == "tpot" else seen_ms[position - 1] - base_ms
                yield f"{metric} p{percent}", added_ms, base_ms, accuracy
    if late_gaps := trial.succeeded.late_gaps.sum():
        # Whatever the late gaps really were, the true median is within that many ranks of the observed median.
        gaps = trial.itl_histogram
        ranks = (gaps.count / 2 + np.array([-late_gaps, 0, late_gaps])).round().clip(1, gaps.count).astype(int)
        low_ms, median_ms, high_ms = gaps.at_ranks_ms(ranks).tolist()
        yield "itl p50", max(median_ms - low_ms, high_ms - median_ms), low_ms, ACCURACY
