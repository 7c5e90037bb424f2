"""Whether a target failed to keep up with the load offered."""

import math
from collections.abc import Sequence

import numpy as np

from harness.analysis.conversations import by_conversation
from harness.analysis.retries import is_limit_too_short
from harness.store.records import GAVE_UP, RETRIED
from harness.store.trial import Trial

SHEDDING_CAUSES = (
    *("http_429", "http_503", "http_529", "overload_in_reply", "timeout", "only_heartbeats", GAVE_UP),
    *("grpc_unavailable", "grpc_resource_exhausted", "grpc_deadline_exceeded"),
)
SHED_FRACTION = 0.01
SEGMENTS = 4
LATENCY_GROWTH = 0.02
"""Latency must grow by this fraction of the window's length to count as overload."""


def sheds_load(trial: Trial) -> bool:
    measured = trial.measured
    is_limited = measured.hit_quota | measured.is_meant_refusal
    if is_limit_too_short(trial):
        is_limited |= measured.error == GAVE_UP
    return bool((measured.error.isin(SHEDDING_CAUSES) & ~is_limited).mean() > SHED_FRACTION)


def is_throttled(trial: Trial) -> bool:
    """Whether a limit on this client, and not the server's own state, kept part of the load from it."""
    measured = trial.measured
    return bool((measured.hit_quota & ~measured.is_meant_refusal).mean() > SHED_FRACTION)


def filled_s(trial: Trial) -> float:
    """The seconds of the window in which a healthy target completes requests.

    A slow target may not have completed its first requests when the window opens.
    """
    succeeded = trial.requests.loc[trial.requests.ok, ["due_s", "latency_ms"]]
    timing = trial.info.timing
    earliest = succeeded.nsmallest(max(1, len(succeeded) // 20), "due_s")
    filling_s = (earliest.latency_ms / 1000 - timing.warmup_s).clip(0).mean() if len(earliest) else 0
    return float(max(0, timing.duration_s - filling_s))


def unfilled_fraction(trial: Trial) -> float:
    """About how much of the window passed before the load was steady. A trace or stages never aim to be.

    A request, or a later turn of a conversation, can only be there once the load has run for as long as its age.
    """
    succeeded = trial.succeeded
    timing = trial.info.timing
    if succeeded.empty or (trial.info.gap_cv is None and not trial.info.concurrency):
        return 0
    began_s = succeeded.due_s
    if succeeded.turn.any():
        began_s = by_conversation(trial.requests).began_s[succeeded.index]
    oldest_s = (succeeded.last_output_s - began_s).groupby(succeeded.turn.fillna(1)).mean().max()
    return float(max(0, oldest_s - timing.warmup_s) / timing.duration_s)


def leaves_backlog(trials: Sequence[Trial]) -> bool:
    """Whether clearly fewer requests completed than arrived over all trials.

    This finds overloads too slight for one.
    """
    due = sum(len(trial.succeeded) * filled_s(trial) / trial.info.timing.duration_s for trial in trials)
    shortfall = due - sum(len(trial.completed_in_window) for trial in trials)
    return shortfall > 2 * math.sqrt(due) and not any(trial.info.concurrency for trial in trials)


def backlog_keeps_growing(trial: Trial) -> bool:
    """Whether backlog and latency both rise from each segment of the window to the next, by more than chance allows.

    Backlog alone also rises while a slow but healthy server fills up. A queue at exactly its capacity drifts by about
    the square root of its arrivals, so the growth must exceed twice that.
    """
    if trial.info.concurrency:
        return False
    duration_s = trial.info.timing.duration_s
    spikes = trial.info.spikes
    edges_s = np.linspace(0, duration_s, SEGMENTS + 1)
    if spikes:  # Each segment covers whole spike cycles, so that the segments are comparable.
        cycles = int(duration_s / spikes.every_s + 1e-9)
        edges_s = np.unique(np.linspace(0, cycles, SEGMENTS + 1).round()) * spikes.every_s
    requests = trial.requests.loc[trial.requests.phase != RETRIED, ["due_s", "ended_s"]]
    succeeded = trial.succeeded
    backlog = np.searchsorted(np.sort(requests.due_s), edges_s) - np.searchsorted(np.sort(requests.ended_s), edges_s)
    latencies_ms = succeeded.latency_ms.groupby(np.searchsorted(edges_s, succeeded.due_s, side="right")).median()
    return bool(
        len(latencies_ms) > 1
        and (np.diff(backlog) > 0).all()
        and backlog[-1] - backlog[0] > 2 * math.sqrt(len(trial.measured))
        and (np.diff(latencies_ms) > 0).all()
        and (latencies_ms.iloc[-1] - latencies_ms.iloc[0]) / 1000 > LATENCY_GROWTH * duration_s
    )
