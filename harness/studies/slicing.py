"""Chooses how to cut a workload into slices, from what an unbroken trial of each target showed.

Short slices cancel the machine's drift, but each starts from an empty server. So a slice must be long against the
time that the slowest target's queue takes to settle, and it replays that much earlier traffic before its window.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from harness.analysis.digest import Digest, falls_behind
from harness.plan.design import SHORTEST_SLICE_S, SLICE_REQUESTS
from harness.traffic.profile import Profile
from harness.traffic.slices import Slicing
from harness.traffic.timing import Spikes, Timing
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload

SETTLING_TIMES = 2
MIN_SLICES = 3
"""A round that has no room for this many slices for each target is played unbroken."""
CLOSED_LOOP_LATENCIES = 2
MAX_GROWTH_IN_SPIKE = 1.25


def sliced(
    workload: Workload, unbroken: Sequence[Digest], time_s: float, max_s: float
) -> tuple[Workload, Slicing] | None:
    """Cut about `time_s` of load for each target, or up to `max_s` if the slices are long.

    Return None if slices would distort the workload.
    """
    if workload.has_sessions or workload.requests or workload.patience:
        return None
    if any(each.succeeded.empty or (workload.rate_rps and falls_behind([each])) for each in unbroken):
        return None
    latency_s = float(max(each.succeeded.latency_ms.mean() for each in unbroken)) / 1000
    if workload.concurrency:
        # A closed loop has settled once every user has had a reply.
        length_s = max(SHORTEST_SLICE_S, CLOSED_LOOP_LATENCIES * latency_s)
        return _evenly(workload, latency_s, length_s, latency_s, time_s, max_s)
    assert workload.rate_rps
    if isinstance(workload.source, Trace):
        return _at_idle_moments(workload, unbroken)
    if workload.arrivals.stages:
        return None
    if spikes := workload.arrivals.spikes:
        return _whole_cycles(workload, spikes, unbroken, time_s, latency_s)
    settling_s = max(latency_s, *(each.settling_s for each in unbroken))
    length_s = max(SHORTEST_SLICE_S, SETTLING_TIMES * settling_s, SLICE_REQUESTS / workload.rate_rps)
    return _evenly(workload, settling_s, length_s, latency_s, time_s, max_s)


def _whole_cycles(
    workload: Workload, spikes: Spikes, unbroken: Sequence[Digest], time_s: float, latency_s: float
) -> tuple[Workload, Slicing]:
    """A spike that builds a backlog keeps its shape only if it is played whole, so each slice is then one cycle."""
    assert workload.rate_rps
    memory_s = float(max(each.succeeded.latency_ms.quantile(0.99) for each in unbroken)) / 1000
    length_s = max(SHORTEST_SLICE_S, SETTLING_TIMES * memory_s, SLICE_REQUESTS / workload.rate_rps)
    per_cycle = math.floor(spikes.every_s / length_s)
    warmup_s = 2 * memory_s
    if per_cycle < MIN_SLICES or any(_builds_backlog(each, spikes) for each in unbroken):
        per_cycle = 1
        warmup_s = min(spikes.every_s, 3 * latency_s)
    cycles = max(1, round(time_s / (spikes.every_s + per_cycle * (warmup_s + latency_s))))
    return _cut(workload, warmup_s, spikes.every_s / per_cycle, latency_s, cycles * per_cycle)


def _builds_backlog(trial: Digest, spikes: Spikes) -> bool:
    """Whether requests are slower in the last third of a spike than in the first."""
    into_spike = (trial.succeeded.due_s - spikes.start_s) % spikes.every_s / spikes.length_s
    early_ms = trial.succeeded.latency_ms[into_spike.between(0, 1 / 3)].median()
    late_ms = trial.succeeded.latency_ms[into_spike.between(2 / 3, 1)].median()
    return not late_ms <= MAX_GROWTH_IN_SPIKE * early_ms


def _evenly(
    workload: Workload, warmup_s: float, length_s: float, drain_s: float, time_s: float, max_s: float
) -> tuple[Workload, Slicing] | None:
    each_s = warmup_s + length_s + drain_s
    if MIN_SLICES * each_s > max_s:
        return None
    count = min(max(MIN_SLICES, round(time_s / each_s)), math.floor(max_s / each_s))
    return _cut(workload, warmup_s, length_s, drain_s, count)


def _cut(workload: Workload, warmup_s: float, length_s: float, drain_s: float, count: int) -> tuple[Workload, Slicing]:
    timing = Timing(warmup_s, count * length_s, workload.timing.cooldown_s)
    edges_s = [number * length_s for number in range(count + 1)]
    return dataclasses.replace(workload, timing=timing), Slicing(edges_s, warmup_s, timing.cooldown_s, drain_s)


def _at_idle_moments(workload: Workload, unbroken: Sequence[Digest]) -> tuple[Workload, Slicing] | None:
    """A trace is the same in every round, so it is cut only at arrivals that found every target empty."""
    due_s = np.sort(unbroken[0].requests.due_s)
    is_idle = np.ones(len(due_s), bool)
    for each in unbroken:
        ended = np.searchsorted(np.sort(each.requests.ended_s), due_s)
        arrived = np.searchsorted(np.sort(each.requests.due_s), due_s)
        is_idle &= ended >= arrived
    edges_s = [0.0]
    end_s = workload.timing.duration_s
    for at_s in due_s[is_idle].tolist():
        if at_s - edges_s[-1] >= SHORTEST_SLICE_S and end_s - at_s >= SHORTEST_SLICE_S:
            edges_s.append(at_s)
    return (workload, Slicing([*edges_s, end_s], 0, 0)) if len(edges_s) >= MIN_SLICES else None


def longer_if_unsettled(workload: Workload, unbroken: Sequence[Digest], max_s: float) -> Workload:
    """Double a steady workload's window if a queue was still changing throughout it, so that slow growth shows."""
    timing = workload.timing
    is_steady = workload.rate_rps and isinstance(workload.source, Profile) and not workload.arrivals.cycle_s
    if not is_steady or max(each.settling_s for each in unbroken) < timing.duration_s / 10:
        return workload
    duration_s = max(timing.duration_s, min(2 * timing.duration_s, math.floor(max_s)))
    return dataclasses.replace(workload, timing=Timing(timing.warmup_s, duration_s, timing.cooldown_s))
