"""How a target came through each spike."""

import math
from collections.abc import Iterator

import numpy as np

from harness.analysis.intervals import finite
from harness.results.summary import Recovery
from harness.results.trial import Trial

CALM_FRACTION = 0.25
"""The end of the gap between two spikes."""


def recoveries(trial: Trial) -> Iterator[Recovery]:
    """It has recovered once the requests in flight are back at their calm number, give or take chance."""
    spikes, timing, requests = trial.info.spikes, trial.info.timing, trial.requests
    if not spikes or spikes.factor <= 1 or requests.empty:
        return
    due_s, ended_s = np.sort(requests.due_s), np.sort(requests.ended_s)

    def in_flight(at_s: np.ndarray) -> np.ndarray:
        return np.asarray(np.searchsorted(due_s, at_s, "right") - np.searchsorted(ended_s, at_s, "right"))

    starts_s = np.arange(spikes.start_s, timing.duration_s - spikes.length_s + 1e-9, spikes.every_s).tolist()
    calm_s = CALM_FRACTION * (spikes.every_s - spikes.length_s)
    # The lowest, as a target that never catches up has no calm after the first; but not while it is still filling.
    filled_s = float(requests.nsmallest(5, "due_s").ended_s.median())
    calms = [in_flight(np.linspace(max(at_s - calm_s, filled_s), at_s)).mean() for at_s in starts_s if at_s > filled_s]
    calm = min(calms, default=0)
    for start_s in starts_s:
        end_s = start_s + spikes.length_s
        until_s = max(end_s, min(start_s + spikes.every_s, max(due_s[-1], timing.duration_s)))
        moments_s = np.r_[end_s, ended_s[(ended_s > end_s) & (ended_s <= until_s)]]
        calm_at_s = moments_s[in_flight(moments_s) <= calm + math.sqrt(calm)]
        hit = trial.measured[trial.measured.due_s.between(start_s, until_s, inclusive="left")]
        yield Recovery(
            round=trial.info.round,
            start_s=start_s,
            worst_latency_ms=finite(hit.latency_ms[hit.ok].max()),
            failed=int((~hit.ok).sum()),
            recovery_s=float(calm_at_s[0] - end_s) if len(calm_at_s) else None,
            watched_s=float(until_s - end_s),
        )
