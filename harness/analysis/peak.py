"""Peak throughput, from probes that keep a target's queue full."""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.analysis.batching import busy_fractions
from harness.analysis.validity import died, trial_problems
from harness.store.summary import Problem
from harness.store.trial import Trial

TURNS = 2
SATURATED_FRACTION = 0.9


def is_settled(probe: Trial) -> bool:
    """Whether the window held enough turns of every user for its count to mean something."""
    return len(probe.completed_in_window) >= TURNS * (probe.info.concurrency or 1)


def probe_rps(probe: Trial) -> float:
    """The slope of completions against time. A plain count would move in whole batches."""
    times_s = np.sort(probe.completed_in_window.last_output_s)
    if not is_settled(probe) or times_s[0] == times_s[-1]:
        return probe.throughput_rps
    most_rps = (len(times_s) + (probe.info.concurrency or 0)) / probe.info.timing.duration_s
    return min(float(np.polyfit(times_s, np.arange(len(times_s)), 1)[0]), most_rps)


def best_probe(probes: Sequence[Trial]) -> Trial | None:
    usable = [probe for probe in probes if is_settled(probe) and not died(probe)] or probes[-1:]
    best = max(usable, key=probe_rps, default=None)
    return best if best and best.throughput_rps else None


def peak_rps(probes: Sequence[Trial]) -> float | None:
    """The mean of a gate's saturating trials, or else the best probe."""
    if repeated := [probe_rps(probe) for probe in probes if probe.info.round]:
        return float(np.mean(repeated))
    return probe_rps(best) if (best := best_probe(probes)) else None


def is_generator_bound(probe: Trial) -> bool:
    """A device that was kept busy was not held back, however late the generator ran."""
    if probe.info.generator_cpu_fraction is None:
        return True
    if max(busy_fractions(probe), default=0) >= SATURATED_FRACTION:
        return False
    is_spent = probe.info.generator_cpu_fraction > SATURATED_FRACTION
    return is_spent or any(problem.invalidates for problem in trial_problems(probe))


def peak_problems(probes: Sequence[Trial]) -> Iterator[Problem]:
    if fatal := next(filter(died, probes), None):
        cause = f"it died when the probe for its peak kept {fatal.info.concurrency} in flight"
        yield Problem("died_in_probe", f"{cause}, so the peak is unreliable: see that trial's server.log")
    if not (probe := best_probe(probes)) or died(probe):
        return
    busy = max(busy_fractions(probe), default=None)
    if not is_settled(probe):
        yield Problem("rough_peak", "few requests finished during the probe, so the peak is only a rough figure")
    elif busy is not None:
        if busy < SATURATED_FRACTION:
            cause = f"the probe kept the device only {busy:.0%} busy"
            yield Problem("peak_is_a_floor", f"{cause}: HTTP, the generator or a queue limit set this peak")
    elif is_generator_bound(probe):
        yield Problem("peak_is_a_floor", "the load generator could not keep up in the probe: the true peak is higher")
