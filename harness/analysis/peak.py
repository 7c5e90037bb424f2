"""Peak throughput, from probes that keep a target's queue full."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from harness.analysis.digest import SATURATED_FRACTION, Digest
from harness.analysis.join import busy_fractions
from harness.analysis.overload import is_throttled
from harness.store.result import Problem


def best_probe(probes: Sequence[Digest]) -> Digest | None:
    probes = [probe for probe in probes if not probe.info.slices]
    # A probe that was drained has a usable rough figure, even if few requests finished inside its window.
    usable = [probe for probe in probes if (probe.has_steady_throughput or probe.is_drained) and not probe.crashed]
    best = max(usable or probes[-1:], key=lambda probe: probe.peak_rps, default=None)
    return best if best and best.peak_rps else None


def overall_peak_rps(probes: Sequence[Digest]) -> float | None:
    """The mean peak throughput of a gate's saturating trials or, without any, that of the best probe."""
    if saturating := [probe for probe in probes if probe.info.role == "saturating" and probe.is_valid]:
        rates_rps = [probe.throughput_rps if probe.info.slices else probe.peak_rps for probe in saturating]
        return fmean(rates_rps, [probe.info.measured_s for probe in saturating])
    best = best_probe(probes)
    return best.peak_rps if best and best.has_steady_throughput and best.is_valid and not is_throttled(best) else None


def peak_problems(probes: Sequence[Digest]) -> Iterator[Problem]:
    if fatal := next((probe for probe in probes if probe.crashed), None):
        cause = f"the server crashed when the peak-throughput probe kept {fatal.info.concurrency} requests in flight"
        yield Problem("died_in_probe", f"{cause}, so the peak is unreliable: see that trial's server.log")
    probe = best_probe(probes)
    if not probe or probe.crashed or not probe.has_steady_throughput:
        return
    busy = max(busy_fractions(probe), default=None)
    if busy is not None and busy < SATURATED_FRACTION:
        cause = f"the probe kept the device only {busy:.0%} busy"
        yield Problem("peak_is_a_floor", f"{cause}: HTTP, the generator or a queue limit set this peak")
    elif busy is None and probe.is_generator_bound:
        yield Problem("peak_is_a_floor", "the load generator was the probe's bottleneck: the true peak is higher")
