"""The steps that studies are made of: probing for peak throughput, settling the rate, and running rounds."""

import random
from collections.abc import Mapping, Sequence

from harness.analysis.digest import Digest
from harness.analysis.peak import best_probe
from harness.endpoints.parse import parse_targets
from harness.endpoints.target import Target
from harness.errors import TargetError
from harness.settings import Plan
from harness.store.records import Role
from harness.studies.criteria import Criteria, groups_of
from harness.studies.manifest import new_manifest, profile_info
from harness.studies.study import Observer, PlannedTrial, Requirements, Script
from harness.studies.workloads import ProfilePlan, check_request_budget, check_workers, read_traffic
from harness.traffic.workload import Workload

VERDICT_ROUNDS = 5
DEFAULT_LOAD = 0.8
PROBE_WINDOWS_S = (3, 9, 27, 81)
WORTHWHILE_GAIN = 1.1
"""A probe goes on to a higher concurrency only if the last step raised throughput by this factor."""


class Planner:
    def __init__(
        self,
        target_texts: Sequence[str],
        plan: Plan,
        observer: Observer,
        criteria: Criteria | None = None,
        paces: Mapping[str, Plan] | None = None,
    ) -> None:
        """Read and check the targets and profiles. `paces` holds further defaults for each profile."""
        self.plan, self.observer = plan, observer
        self.criteria = criteria or Criteria(plan)
        self.targets = parse_targets(target_texts, plan)
        check_workers(plan, self.targets)
        sources, self._vocabulary = read_traffic(plan)
        groups = {name: groups_of(source, plan) for name, source in sources.items()}
        self.manifest = new_manifest(plan, self.targets, self.criteria.question(groups, self.targets))
        self.profiles = {
            name: ProfilePlan(
                name,
                source,
                plan.with_defaults(paces[name]) if paces and name in paces else plan,
                self.targets,
                self.criteria.wanted_requests,
            )
            for name, source in sources.items()
        }
        self.known_workloads = {
            name: None if self.criteria.finds_rate else each.known_workload() for name, each in self.profiles.items()
        }
        """The value is None for a profile whose rate depends on a probe or a search."""
        check_request_budget(list(self.known_workloads.values()), plan, self.targets)
        self._order = random.Random(plan.seed)
        self._best_probes: dict[tuple[str, str], Digest | None] = {}

    @property
    def requirements(self) -> Requirements:
        classes = [each for profile in self.profiles.values() for each in profile.source.classes]
        return Requirements(self.plan, list(self.targets), classes, self._vocabulary)

    def shuffled_targets(self) -> list[Target]:
        return self._order.sample(self.targets, len(self.targets))

    def run(self, *trials: PlannedTrial) -> Script[Sequence[Digest]]:
        """Run trials, and check that their replies hold what the SLO clauses and tolerances need."""
        digests = yield trials
        for each in digests:
            if not each.info.fills_queue:
                self.criteria.check_against(each, self.manifest)
        return digests

    def rounds(
        self, workloads: Sequence[Workload], numbers: range, stop_on_crash: bool = False
    ) -> Script[list[Digest]]:
        """In each round, run each workload against every target, in shuffled order."""
        self.observer.expect([*workloads] * len(numbers) * len(self.targets))
        digests: list[Digest] = []
        for number in numbers:
            for workload in workloads:
                title = f"{'peak' if workload.fills_queue else 'round'} {number}/{numbers[-1]}"
                role: Role = "saturating" if workload.fills_queue else "measured"
                trials = (PlannedTrial(title, target, workload, role, number) for target in self.shuffled_targets())
                digests += yield from self.run(*trials)
                if stop_on_crash and any(each.crashed for each in digests):
                    return digests
        return digests

    def settle(self, name: str, default_load: float = DEFAULT_LOAD, probe_all: bool = True) -> Script[Workload]:
        """Settle a profile's workload. If it has no rate, that is a fraction of the first target's peak throughput.

        With `probe_all`, the other targets are probed too, so that the report can show their peaks.
        """
        if not (workload := self.known_workloads[name]):
            self.observer.say(f"{name}: finding peak throughput")
            baseline, *others = self.targets
            peak_rps = (yield from self.required_probe(baseline, name)).peak_rps
            for target in others:
                if probe_all and target.may_be_saturated:
                    yield from self.probe(target, name)
            workload = self.profiles[name].at_rate((self.plan.load or default_load) * peak_rps)
        self.record(workload)
        pace = f"{workload.rate_rps:.4g} requests/s" if workload.rate_rps else f"{workload.concurrency} in flight"
        extent = f"{workload.requests:,} requests" if workload.requests else f"{workload.timing.duration_s:.4g} s"
        self.observer.say(f"{name}: {pace}, {self.plan.rounds} × {extent} for each target")
        return workload

    def record(self, workload: Workload) -> None:
        self.manifest.profiles.append(profile_info(workload, self.plan))

    def probe(self, target: Target, name: str, is_required: bool = False) -> Script[Digest | None]:
        """Find the target's peak throughput, once. Return its best probe, or None if it completed no request."""
        if (key := (target.label, name)) not in self._best_probes:
            probes = yield from _probes(target, self.profiles[name])
            self._best_probes[key] = best_probe(probes)
            if is_required and not self._best_probes[key]:
                error = next(iter(probes[-1].records.error_message.dropna()), "none sent")
                raise TargetError(f"{target.label} completed no request in its probe: {error}")
        return self._best_probes[key]

    def required_probe(self, target: Target, name: str) -> Script[Digest]:
        best = yield from self.probe(target, name, is_required=True)
        assert best
        return best


def _probes(target: Target, profile: ProfilePlan) -> Script[list[Digest]]:
    """Raise the concurrency until throughput stops rising. Lengthen the window while too few requests finish in it."""
    probes: list[Digest] = []
    windows_s = list(PROBE_WINDOWS_S)
    for concurrency in target.probe_concurrencies:
        before = best_probe(probes)
        while True:
            [probe] = yield [PlannedTrial("probe", target, profile.saturating(concurrency, windows_s[0]), "probe")]
            probes.append(probe)
            if probe.has_steady_throughput or _only_fails(probe) or len(windows_s) == 1:
                break
            windows_s.pop(0)
        if not probe.has_steady_throughput or (before and probe.peak_rps < WORTHWHILE_GAIN * before.peak_rps):
            break
    return probes


def _only_fails(probe: Digest) -> bool:
    ended = probe.requests[probe.requests.ended_s < probe.info.timing.duration_s]
    return len(ended) > 0 and not ended.ok.any()
