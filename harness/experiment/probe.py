"""Find a target's peak throughput with short closed loops."""

from collections.abc import Callable

from harness.analysis.peak import best_probe, is_settled, probe_rps
from harness.experiment.servers.target import ReferenceTarget, Target
from harness.results.trial import Trial
from harness.traffic.timing import Timing

WINDOWS_S = (3, 9, 27, 81)
EXTERNAL_CONCURRENCIES = (4, 16, 64, 256, 1024)
MAX_CONCURRENCY = 2048
WORTHWHILE_GAIN = 1.1


def probe(target: Target, run: Callable[[int, Timing], Trial]) -> list[Trial]:
    """`run` makes one probe trial at a concurrency. The peak is that of `best_probe` among those returned."""
    if isinstance(target, ReferenceTarget):
        # One batch on the device and a whole one waiting.
        slots = sum(deployment.new_policy().max_batch_size for deployment in target.setup.models.values())
        concurrencies: tuple[int, ...] = (min(max(8, 2 * slots), MAX_CONCURRENCY),)
    else:
        concurrencies = EXTERNAL_CONCURRENCIES
    trials: list[Trial] = []
    windows_s = list(WINDOWS_S)
    for concurrency in concurrencies:
        before = best_probe(trials)
        while True:
            trials.append(trial := run(concurrency, Timing(windows_s[0] / 4, windows_s[0], 0)))
            if is_settled(trial) or _only_fails(trial) or len(windows_s) == 1:
                break
            windows_s.pop(0)
        if not is_settled(trial) or (before and probe_rps(trial) < WORTHWHILE_GAIN * probe_rps(before)):
            break
    return trials


def _only_fails(trial: Trial) -> bool:
    ended = trial.requests[trial.requests.ended_s < trial.info.timing.duration_s]
    return len(ended) > 0 and not ended.ok.any()
