"""Probes a target for its peak throughput, in as little time as will do."""

from collections.abc import Sequence

from harness.analysis.digest import REQUESTS_PER_USER, Digest, trials_of
from harness.analysis.peak import best_probe
from harness.endpoints.target import Target
from harness.errors import TargetError
from harness.studies.experiment import Experiment
from harness.studies.study import PlannedTrial, Script

PROBE_WINDOWS_S = (2, 6)
PROBE_TIME_S = 12
WORTHWHILE_GAIN = 1.1
"""A probe goes on to a higher concurrency only if the last step raised throughput by this factor."""


def required_probe(experiment: Experiment, target: Target, name: str) -> Script[Digest]:
    best = yield from probe_peak(experiment, target, name)
    if best:
        return best
    errors = experiment.digests[-1].records.error_message.dropna()
    raise TargetError(f"{target.label} completed no request in its probe: {next(iter(errors), 'none sent')}")


def probe_peak(experiment: Experiment, target: Target, name: str) -> Script[Digest | None]:
    """Raise the concurrency until throughput stops rising, or the next step would take too long.

    A target is probed only once. Return its best probe, or None if it completed no request.
    """
    profile = experiment.inputs.profiles[name]
    probes = [each for each in trials_of(experiment.digests, target.label, name) if each.info.role == "probe"]
    if probes:
        return best_probe(probes)
    for concurrency in target.probe_concurrencies:
        before = best_probe(probes)
        spent_s = sum(each.info.load_s or 0 for each in probes)
        if before:
            # If throughput does not rise, each user's requests, and then the drain, take this long.
            next_s = (REQUESTS_PER_USER + 1) * concurrency / before.peak_rps
            allowed_s = 4 * PROBE_TIME_S if _scales(probes) else PROBE_TIME_S
            if spent_s + next_s > allowed_s:
                break
        for window_s in PROBE_WINDOWS_S:
            while True:
                workload = profile.saturating(concurrency, window_s)
                [probe] = yield from experiment.play(PlannedTrial("probe", target, workload, "probe"))
                probes.append(probe)
                # A target that is not drained shows nothing until a request finishes inside the window.
                if probe.peak_rps or _only_fails(probe):
                    break
                window_s *= 3
                if window_s > profile.plan.timeout_s:
                    break
            drains_slowly = not target.cancels_on_disconnect and (probe.info.load_s or 0) > PROBE_TIME_S / 2
            if probe.has_steady_throughput or _only_fails(probe) or window_s > PROBE_WINDOWS_S[-1] or drains_slowly:
                break
        if not probe.peak_rps or (before and probe.peak_rps < WORTHWHILE_GAIN * before.peak_rps):
            break
    return best_probe(probes)


def _scales(probes: Sequence[Digest]) -> bool:
    """Whether throughput has at least doubled with each step of concurrency, as it does far below a server's limit."""
    return len(probes) > 1 and probes[-1].peak_rps > 2 * probes[-2].peak_rps


def _only_fails(probe: Digest) -> bool:
    ended = probe.requests[probe.requests.ended_s < probe.info.timing.duration_s]
    return len(ended) > 0 and not ended.ok.any()
