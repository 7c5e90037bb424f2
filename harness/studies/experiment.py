"""What a study has played and settled so far."""

import dataclasses
import math
import random
from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from harness.analysis.digest import Digest, trials_of
from harness.analysis.verdicts.clauses import min_requests
from harness.analysis.verdicts.rules import clauses_of
from harness.plan.design import Sized
from harness.plan.inputs import TRIAL_TIME_PER_WINDOW, Inputs
from harness.plan.manifest import new_manifest, profile_info
from harness.store.manifest import Design, StoppedBy
from harness.store.records import CHECKING
from harness.studies.study import Observer, PlannedTrial, Requirements, Script
from harness.traffic.workload import Workload
from harness.values import as_flag_value, span

ItemT = TypeVar("ItemT")


class Experiment:
    def __init__(self, inputs: Inputs, observer: Observer) -> None:
        self.inputs, self.observer = inputs, observer
        self.targets = list(inputs.targets)
        self.manifest = new_manifest(inputs.plan, inputs.targets, inputs.criteria.question, inputs.warnings)
        self.digests: list[Digest] = []
        self.loads: dict[str, float | None] = {}
        """The fraction of a peak that gave each profile its rate, where one did."""
        self._order = random.Random(inputs.plan.seed)

    @property
    def requirements(self) -> Requirements:
        inputs = self.inputs
        classes = [each for profile in inputs.profiles.values() for each in profile.source.classes]
        return Requirements(inputs.plan, inputs.targets, classes, inputs.vocabulary)

    @property
    def design(self) -> Design:
        return self.manifest.design

    @property
    def spent_s(self) -> float:
        """The check of replies comes on top of a default budget, which was sized without it."""
        live = [each.info for each in self.digests if not each.info.is_stored]
        return sum(each.load_s or 0 for each in live if self.inputs.plan.budget_s or each.role not in CHECKING)

    @property
    def left_s(self) -> float:
        return (self.design.budget_s or math.inf) - self.spent_s

    def play(self, *trials: PlannedTrial) -> Script[Sequence[Digest]]:
        """Play trials, and check that their replies hold what the user's rules need."""
        self.observer.announce(trials, self.manifest.targets)
        if self.design.budget_s:
            self.observer.limit(self.left_s)
        digests = yield [dataclasses.replace(each, burst_streams=self._burst_streams(each)) for each in trials]
        self.digests += digests
        for each in digests:
            self.inputs.criteria.check_against(each)
        return digests

    def _burst_streams(self, trial: PlannedTrial) -> int | None:
        own = trials_of(self.digests, trial.target.label, trial.workload.name)
        return max((each.streams for digest in own for each in digest.bursts), default=0) or None

    def shuffled(self, items: Sequence[ItemT]) -> list[ItemT]:
        return self._order.sample(items, len(items))

    def record(self, workload: Workload) -> None:
        info = profile_info(workload, self.inputs.profiles[workload.name].plan)
        self.manifest.profiles.append(replace(info, load=self.loads.get(workload.name)))

    def stop(self, cause: StoppedBy) -> None:
        """Record why the study, or one of its searches, ended. Running out of budget outranks the other causes."""
        if self.manifest.stopped_by != "budget":
            self.manifest.stopped_by = cause

    def adopt(self, design: Design, sized: Sequence[Sized] = (), soonest_s: float = 0) -> None:
        """Fix the design, and tell the user what it is and what it has too little time to show.

        `soonest_s` is the time that the rest of a study of long holds takes if the first of them decide it.
        """
        self.manifest.design = design
        say = self.observer.say
        for each in sized:
            if all(known.name != each.workload.name for known in self.manifest.profiles):
                self.record(each.workload)
                say(f"{each.workload.name}: {_in_words(each.workload)}")
        for name, tolerances in design.tolerances.items():
            say(f"{name}: a pass needs {', '.join(tolerances)}")
        say(self._time_notice(sized))
        if soonest_s:
            say(f"it will probably know after about {span(self.spent_s + soonest_s)}")
        for warning in self.inputs.warnings:
            say(f"warning: {warning}")
        for each in sized:
            self._warn_of_undecidable(each.workload)

    def _time_notice(self, sized: Sequence[Sized]) -> str:
        design, rounds = self.design, self.design.looks[-1]
        extras = ["start servers"] if any(each.is_started for each in self.targets) else []
        if design.verifies and not self.inputs.plan.budget_s:
            extras.append("check replies")
        starts = f", plus the time to {' and '.join(extras)}" if extras else ""
        if design.budget_s:
            limit = f"at most {span(design.budget_s)} under load{starts}"
            return f"this takes {limit}, and stops as soon as it knows (--budget)"
        workloads = [each.workload for each in sized]
        if not workloads or any(each.requests and (each.concurrency or each.has_sessions) for each in workloads):
            return "the time that this takes depends on the targets"
        round_s = len(self.targets) * sum(each.hold_s for each in sized)
        size = "up to about" if design.tolerances or self.inputs.plan.slos or design.may_slice else "about"
        return f"this takes {size} {span(self.spent_s + rounds * round_s)} under load{starts}"

    def _warn_of_undecidable(self, workload: Workload) -> None:
        rounds, rate_rps = self.design.looks[-1], workload.requests_per_s or math.inf
        requests = rate_rps * rounds * workload.timing.duration_s
        for clause in clauses_of(self.manifest.question, workload.name):
            needed = min_requests(clause)
            if clause.metric.higher_is_better or clause.metric.name == "itl" or needed <= requests:
                continue
            needed_s = 1.2 * needed / rate_rps
            remedy = f"--duration {as_flag_value(needed_s / rounds)}"
            if self.design.limit == "budget":
                holds = len(self.targets) * len(self.inputs.profiles)
                remedy = f"--budget {as_flag_value(needed_s * holds * TRIAL_TIME_PER_WINDOW)}"
            self.observer.say(
                f"warning: {clause.text} can fail but cannot pass, as that needs {needed:,} requests and this run "
                f"has time for about {requests:,.0f}: give {remedy}, or a higher rate"
            )


def _in_words(workload: Workload) -> str:
    unit = "conversations" if workload.has_sessions else "requests"
    if workload.has_recorded_sessions and workload.rate_rps:
        return _recorded_in_words(workload)
    pace = f"{workload.rate_rps:.4g} {unit}/s" if workload.rate_rps else f"{workload.concurrency} in flight"
    extent = f"{workload.requests:,} requests" if workload.requests else f"{workload.timing.duration_s:.4g} s"
    return f"{pace}, in holds of {extent}"


def _recorded_in_words(workload: Workload) -> str:
    unit = "arrivals" if workload.tenants else "sessions"
    pace = f"{workload.rate_rps:.4g} {unit}/s, which bring {workload.requests_per_s:.3g} turns/s"
    if workload.requests:
        return f"{pace}, in holds that last until {workload.requests:,} turns have been played"
    timing = workload.timing
    joining = f", after {timing.warmup_s:.4g} s to join those under way" if timing.warmup_s else ""
    return f"{pace}, in holds of {timing.duration_s:.4g} s{joining}"
