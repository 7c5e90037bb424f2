"""The steps that studies are made of: probing for peak throughput, settling the rate, and running rounds."""

import dataclasses
import math
import random
from collections.abc import Iterator, Mapping, Sequence

from harness.analysis.digest import Digest
from harness.analysis.intervals import finite
from harness.analysis.peak import best_probe
from harness.analysis.verdicts.clauses import min_requests
from harness.analysis.verdicts.rules import clauses_of
from harness.endpoints.parse import parse_targets
from harness.endpoints.samples import sample_warnings
from harness.endpoints.target import Target
from harness.errors import TargetError
from harness.settings import Plan
from harness.store.records import Role, StoppedBy
from harness.studies.budget import Budget, Pacing, is_fixed, time_notice
from harness.studies.criteria import Criteria, groups_of
from harness.studies.manifest import new_manifest, profile_info
from harness.studies.probes import probe_peak
from harness.studies.study import Observer, PlannedTrial, Requirements, Script
from harness.studies.traffic_checks import check_request_budget, check_workers
from harness.studies.workloads import MAX_DURATION_S, ProfilePlan, read_traffic
from harness.traffic.rows import Texts
from harness.traffic.spread import mean_of
from harness.traffic.workload import Workload
from harness.values import as_flag_value, span
from targets.keys import InputError

VERDICT_ROUNDS = 5
DEFAULT_LOAD = 0.8
TRIAL_TIME_PER_WINDOW = 1.25
"""A trial's warm-up and drain add about this much to its window."""


class Planner:
    def __init__(
        self,
        target_texts: Sequence[str],
        plan: Plan,
        observer: Observer,
        pacing: Pacing,
        default_tolerances: Sequence[str] = (),
        finds_rate: bool = False,
        paces: Mapping[str, Plan] | None = None,
        points: Mapping[str, Plan] | None = None,
    ) -> None:
        """Read and check the targets and profiles. `paces` holds further defaults for each profile.

        With `points`, the one profile is played under each of those plans, and takes their names.
        """
        self.is_adaptive = pacing.budget_s is not None and not is_fixed(plan)
        self.targets = parse_targets(target_texts, plan)
        check_workers(plan, self.targets)
        sources, self.vocabulary = read_traffic(plan, finds_rate or bool(paces))
        if points:
            if len(sources) > 1:
                raise InputError("a sweep varies one profile: give a single --profile")
            sources, paces = dict.fromkeys(points, *sources.values()), points
        if plan.replay or any(
            isinstance(each.prompts, Texts) and each.prompts.verbatim
            for source in sources.values()
            for each in source.classes
        ):
            plan = dataclasses.replace(plan, fresh=True)  # A warm server would answer them from its prefix cache.
        self.plan = plan = plan.with_defaults(Plan.of(rounds=pacing.rounds, extend=pacing.may_extend))
        self.observer, self.criteria = observer, Criteria(plan, default_tolerances, finds_rate)
        question = self.criteria.question({name: groups_of(each, plan) for name, each in sources.items()}, self.targets)
        self.manifest = new_manifest(plan, self.targets, question)
        warnings = [text for each in sources.values() for text in each.warnings]
        warnings += [text for each in self.targets for text in sample_warnings(each.spec.samples)]
        self.manifest.remarks = list(dict.fromkeys(warnings))
        budget_s = plan.budget_s or (
            pacing.budget_s * len(sources) if pacing.budget_s and self.is_adaptive else math.inf
        )
        windows = (pacing.windows if self.is_adaptive else plan.rounds) * len(self.targets) * len(sources)
        max_window_s = float(f"{budget_s / windows / TRIAL_TIME_PER_WINDOW:.2g}")
        self.profiles = {
            name: ProfilePlan(
                name,
                source,
                plan.with_defaults(paces[name]) if paces and name in paces else plan,
                self.targets,
                self.criteria.wanted_requests,
                max_window_s,
            )
            for name, source in sources.items()
        }
        if finds_rate and any(each.turns for each in self.profiles.values()):
            raise InputError("a search for a rate does not take conversations: give bench sweep a list for --rate")
        self.known_workloads = {
            name: None if finds_rate else each.known_workload() for name, each in self.profiles.items()
        }
        """The value is None for a profile whose rate depends on a probe or a search."""
        check_request_budget(list(self.known_workloads.values()), plan, self.targets)
        self.budget = Budget(self._checked_budget_s(budget_s, pacing))
        question.is_adaptive, question.budget_s = self.is_adaptive, finite(self.budget.limit_s)
        question.design = "fresh" if plan.fresh else "interleaved" if self.can_interleave else "blocked"
        self._order = random.Random(plan.seed)
        self._best_probes: dict[tuple[str, str], Digest | None] = {}

    def _checked_budget_s(self, budget_s: float, pacing: Pacing) -> float:
        """The user's own window, or a whole trace, may need more than the default budget. A given one must hold it."""
        round_s = self._round_s
        if self.plan.budget_s and round_s > budget_s and not self.plan.requests:
            cause = f"one round takes {span(round_s)}, which is more than --budget"
            raise InputError(f"{cause}: raise that, or give a shorter --duration")
        return budget_s if self.plan.budget_s else max(budget_s, (pacing.min_windows or pacing.windows) * round_s)

    @property
    def requirements(self) -> Requirements:
        classes = [each for profile in self.profiles.values() for each in profile.source.classes]
        return Requirements(self.plan, list(self.targets), classes, self.vocabulary)

    @property
    def are_up_together(self) -> bool:
        started = [target for target in self.targets if target.is_started]
        return all(len(started) <= target.max_up for target in started)

    @property
    def runs_in_blocks(self) -> bool:
        """Whether going from one target to another takes a restart that the user has not asked for."""
        return not (
            self.plan.fresh or self.are_up_together or all(each.can_pause for each in self.targets if each.is_started)
        )

    @property
    def can_interleave(self) -> bool:
        is_one_process = self.plan.local_workers == 1 and not self.plan.remote_workers
        return (
            self.is_adaptive
            and len(self.targets) > 1
            and self.are_up_together
            and is_one_process
            and not self.plan.fresh
        )

    def shuffled(self, targets: Sequence[Target]) -> list[Target]:
        return self._order.sample(targets, len(targets))

    def announce(self) -> None:
        """Say how long the study may take, and which clauses it has too little time to pass."""
        self.observer.say(time_notice(self.plan, self.is_adaptive, self.budget.limit_s, self._fixed_s, self.targets))
        for remark in self.manifest.remarks:
            self.observer.say(f"warning: {remark}")
        for workload in filter(None, self.known_workloads.values()):
            self._warn_of_undecidable(workload)

    @property
    def _fixed_s(self) -> float | None:
        """The time under load of a fixed number of rounds, or None if that depends on the targets."""
        if self.criteria.finds_rate or any(
            each.requests and (each.plan.concurrency or each.turns) for each in self.profiles.values()
        ):
            return None
        return self.plan.rounds * self._round_s

    @property
    def _round_s(self) -> float:
        timings = [
            known.timing if (known := self.known_workloads[name]) else each.timing_at(each.source.own_rps)
            for name, each in self.profiles.items()
        ]
        # A trial that ends with its last reply has a window that is only a limit.
        spans_s = [each.warmup_s + each.duration_s * (each.duration_s < MAX_DURATION_S) for each in timings]
        return len(self.targets) * sum(spans_s)

    def run(self, *trials: PlannedTrial) -> Script[Sequence[Digest]]:
        """Run trials, and check that their replies hold what the SLO clauses and tolerances need."""
        if math.isfinite(self.budget.limit_s):
            self.observer.limit(self.budget.left_s)
        digests = yield trials
        for each in digests:
            self.budget.spent_s += each.info.load_s or 0
            if each.info.gives_results:
                self.criteria.check_against(each, self.manifest)
        return digests

    def stop(self, cause: StoppedBy) -> None:
        """Record why a part of the study ended. Running out of budget anywhere outranks the other causes."""
        if self.manifest.stopped_by != "budget":
            self.manifest.stopped_by = cause

    def rounds(
        self,
        workloads: Sequence[Workload],
        numbers: range,
        targets: Sequence[Target] | None = None,
        stop_on_crash: bool = False,
        restart: bool = False,
    ) -> Script[list[Digest]]:
        """Run each workload unbroken against every target, in each round.

        With `restart`, each round gets a new process of every target that restarts quickly.
        """
        targets = targets or self.targets
        self.observer.expect([*workloads] * len(numbers) * len(targets))
        digests: list[Digest] = []
        for number, order in self._turns(numbers, targets):
            if (
                self.plan.budget_s
                and not self.is_adaptive
                and not self.runs_in_blocks
                and not self.fits(workloads, len(order))
            ):
                self.stop("budget")
                break
            for workload in workloads:
                title = f"{'peak' if workload.fills_queue else 'round'} {number}" + f"/{numbers[-1]}" * (
                    not self.is_adaptive
                )
                role: Role = "saturating" if workload.fills_queue else "measured"
                is_new = restart and number > 1 and workload is workloads[0]
                digests += yield from self.run(
                    *(
                        PlannedTrial(title, each, workload, role, number, restart=is_new and each.restarts_quickly)
                        for each in order
                    )
                )
                if stop_on_crash and any(each.crashed for each in digests):
                    return digests
        return digests

    def fits(self, workloads: Sequence[Workload], times: int) -> bool:
        """Whether the budget has room to run these workloads this many times. A first round always fits."""
        needed_s = times * sum(each.timing.warmup_s + each.timing.duration_s for each in workloads)
        return needed_s <= self.budget.left_s or not self.budget.spent_s

    def _turns(self, numbers: range, targets: Sequence[Target]) -> Iterator[tuple[int, list[Target]]]:
        """Shuffle each round's targets. If that takes restarts, use the blocks A B B A, which cancel a steady drift."""
        if not self.runs_in_blocks or len(targets) == 1:
            yield from ((number, self.shuffled(targets)) for number in numbers)
            return
        self.manifest.question.runs_in_blocks = True
        half = math.ceil(len(numbers) / 2)
        # An extension keeps to two blocks, A B after A B B A, so that a gate starts at most four servers.
        for block, order in (
            ((numbers[:half], targets), (numbers[half:], targets[::-1])) if numbers[0] == 1 else ((numbers, targets),)
        ):
            yield from ((number, [target]) for target in order for number in block)

    def settle(self, name: str, default_load: float = DEFAULT_LOAD, probe_all: bool = True) -> Script[Workload]:
        """Settle a profile's workload. If it has no rate, that is a fraction of the first target's peak throughput.

        With `probe_all`, the other targets are probed too, for the report, unless that takes extra restarts.
        """
        if not (workload := self.known_workloads[name]):
            self.observer.say(f"{name}: finding peak throughput")
            baseline, *others = self.targets
            peak_rps = (yield from self.required_probe(baseline, name)).peak_rps
            for target in others:
                if probe_all and target.may_be_saturated and not self.runs_in_blocks:
                    yield from self.probe(target, name)
            profile = self.profiles[name]
            workload = profile.at_rate((self.plan.load or default_load) * peak_rps / mean_of(profile.turns or 1))
            self._warn_of_undecidable(workload)
        self.record(workload)
        unit = "conversations" if workload.turns else "requests"
        pace = f"{workload.rate_rps:.4g} {unit}/s" if workload.rate_rps else f"{workload.concurrency} in flight"
        extent = f"{workload.requests:,} requests" if workload.requests else f"{workload.timing.duration_s:.4g} s"
        rounds = "unbroken trials of" if self.is_adaptive else f"{self.plan.rounds} ×"
        self.observer.say(f"{name}: {pace}, {rounds} {extent} for each target")
        return workload

    def record(self, workload: Workload) -> None:
        self.manifest.profiles.append(profile_info(workload, self.profiles[workload.name].plan))

    def probe(self, target: Target, name: str, is_required: bool = False) -> Script[Digest | None]:
        """Find the target's peak throughput, once. Return its best probe, or None if it completed no request."""
        if (key := (target.label, name)) not in self._best_probes:
            probes = yield from probe_peak(target, self.profiles[name], self.run)
            self._best_probes[key] = best_probe(probes)
            if is_required and not self._best_probes[key]:
                error = next(iter(probes[-1].records.error_message.dropna()), "none sent")
                raise TargetError(f"{target.label} completed no request in its probe: {error}")
        return self._best_probes[key]

    def required_probe(self, target: Target, name: str) -> Script[Digest]:
        best = yield from self.probe(target, name, is_required=True)
        assert best
        return best

    def _warn_of_undecidable(self, workload: Workload) -> None:
        share = len(self.targets) * len(self.profiles) * TRIAL_TIME_PER_WINDOW
        rounds = self.plan.analysis_rounds[-1]
        window_s = self.budget.limit_s / share if self.is_adaptive else rounds * workload.timing.duration_s
        if not workload.rate_rps:
            return
        requests = workload.rate_rps * window_s
        for clause in clauses_of(self.manifest.question, workload.name):
            if (
                not clause.metric.higher_is_better
                and clause.metric.name != "itl"
                and (needed := min_requests(clause)) > requests
            ):
                needed_s = 1.2 * needed / workload.rate_rps
                remedy = (
                    f"--budget {as_flag_value(needed_s * share)}"
                    if self.is_adaptive
                    else f"--duration {as_flag_value(needed_s / self.plan.rounds)}"
                )
                self.observer.say(
                    f"warning: {clause.text} can fail but cannot pass, as that needs {needed:,} requests and this run "
                    f"has time for about {requests:,.0f}: give {remedy}, or a higher rate"
                )
