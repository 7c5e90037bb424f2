"""Gate a candidate against a baseline, in shuffled pairs of trials. Either side may come from a stored folder."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from harness.analysis.comparison import THROUGHPUT
from harness.analysis.digest import Digest
from harness.analysis.summary import (
    add_comparisons,
    check_slos,
    conclude,
    describe,
    finished,
    gather_evidence,
    warn_of_unlike_sides,
)
from harness.analysis.verdicts.tolerances import gate_checks, should_extend
from harness.errors import InputError
from harness.settings import WORKLOAD_KEYS, Plan
from harness.store.records import Manifest, ProfileInfo, TargetInfo
from harness.store.summary import STAYS_UP
from harness.studies.criteria import Criteria
from harness.studies.manifest import new_manifest, profile_info
from harness.studies.planner import VERDICT_ROUNDS, Planner
from harness.studies.stored import Stored, read_stored
from harness.studies.study import Judgement, Observer, Script, Study
from harness.traffic.catalog import built_in_profiles, expanded
from harness.traffic.workload import Workload

DEFAULT_TOLERANCES = ("latency.p50=10%", "latency.p95=25%", "ttft.p95=25%", "throughput=10%")
GATE_LOAD = 0.6
TIMING_KEYS = ("duration", "warmup", "cooldown", "timeout")


class Gate(Study):
    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        baseline, candidate = sides = [read_stored(text) for text in targets]
        if baseline and candidate:
            manifest, trials = _from_stored_sides(baseline, candidate, plan)
            return cls(manifest, stored=trials)
        live = [text for text, side in zip(targets, sides, strict=True) if not side]
        if stored := baseline or candidate:
            repeating = _repeating(stored, plan)
            planner = Planner(live, repeating, observer, Criteria(repeating, DEFAULT_TOLERANCES), stored.paces())
            stored.require_profiles(planner.profiles)
            stored.require_workload(
                {name: profile_info(each, repeating) for name, each in planner.known_workloads.items() if each}
            )
            trials = _adopt(sides, planner.manifest, planner.criteria)
            # These are copied from the stored side, so that this folder can be the next gate's baseline.
            planner.manifest.settings |= {key: stored.manifest.settings.get(key) for key in ("load", "duration_s")}
        else:
            plan = plan.with_defaults(Plan.of(rounds=VERDICT_ROUNDS, extend=True))
            planner, trials = Planner(live, plan, observer, Criteria(plan, DEFAULT_TOLERANCES)), []
        _drop_throughput_if_unsafe(planner, saturation_was_requested=plan.load is not None)
        return cls(planner.manifest, _script(planner, stored, trials), planner.requirements, trials)

    def can_judge(self, digests: Sequence[Digest]) -> bool:
        """A crash decides a gate, even if it happened in a probe."""
        return super().can_judge(digests) or any(each.crashed for each in digests)

    def judge(self, digests: Sequence[Digest]) -> Judgement:
        manifest = self.manifest
        summary = describe(manifest, digests, evidence := gather_evidence(manifest, digests))
        warn_of_unlike_sides(summary, manifest, evidence)
        # The SLO applies to the candidate alone, and the gate's own checks already report a crash.
        slos = [check for check in check_slos(manifest, manifest.targets[1:], evidence) if check.rule != STAYS_UP]
        summary.checks = gate_checks(manifest, finished(digests)) + slos
        add_comparisons(summary, manifest, evidence, rank=False)
        conclude(summary, manifest)
        return Judgement(summary, evidence)


def _script(planner: Planner, stored: Stored | None, adopted: Sequence[Digest]) -> Script[None]:
    """Run the planned rounds, and then as many again for any metric that they left inconclusive."""
    first, *extended = planner.plan.analysis_rounds
    digests, all_workloads = list(adopted), []
    for name in planner.profiles:
        workloads = [(yield from planner.settle(name, GATE_LOAD))]
        if _needs_saturating_trials(planner, name):
            workloads.append((yield from _saturating_workload(planner, stored, name)))
            planner.observer.say(f"{name}: and as many at saturation, to gate throughput")
        all_workloads += workloads
        digests += (pairs := (yield from planner.rounds(workloads, range(1, first + 1), stop_on_crash=True)))
        if any(each.crashed for each in pairs):
            return
    if extended and should_extend(checks := gate_checks(planner.manifest, digests)):
        undecided = {
            (check.profile, check.metric == str(THROUGHPUT) and not planner.plan.concurrency)
            for check in checks
            if check.verdict == "inconclusive"
        }
        planner.observer.say(f"inconclusive after {first} rounds: extending once, to {extended[0]}")
        workloads = [each for each in all_workloads if (each.name, each.fills_queue) in undecided]
        yield from planner.rounds(workloads, range(first + 1, extended[0] + 1), stop_on_crash=True)


def _needs_saturating_trials(planner: Planner, name: str) -> bool:
    """In an open loop, throughput only echoes the rate, so gating it takes trials of its own."""
    tolerance, known = planner.criteria.throughput, planner.known_workloads[name]
    is_gated = tolerance is not None and tolerance.text in planner.manifest.question.rules[name].tolerances
    return is_gated and not (known and known.concurrency)


def _drop_throughput_if_unsafe(planner: Planner, saturation_was_requested: bool) -> None:
    criteria, may_saturate = planner.criteria, all(target.may_be_saturated for target in planner.targets)
    for name, rules in planner.manifest.question.rules.items():
        if criteria.throughput and _needs_saturating_trials(planner, name):
            if planner.plan.max_requests:
                criteria.drop(criteria.throughput, rules, "--max-requests cannot bound a saturating trial")
            elif criteria.is_default(criteria.throughput) and not (may_saturate or saturation_was_requested):
                criteria.drop(criteria.throughput, rules, "a URL is loaded to saturation only if you ask for that")


def _saturating_workload(planner: Planner, stored: Stored | None, name: str) -> Script[Workload]:
    """Both sides get the same closed loop, with enough users to saturate either."""
    probes = stored.saturating(name) if stored else []
    for target in () if stored else planner.targets:
        if probe := (yield from planner.probe(target, name, is_required=target is planner.targets[0])):
            probes.append(probe)
    concurrency = max(each.info.concurrency or 1 for each in probes)
    timing = max((each.info.timing for each in probes), key=lambda timing: timing.duration_s)
    return dataclasses.replace(planner.profiles[name].saturating(concurrency, timing.duration_s), timing=timing)


def _repeating(stored: Stored, plan: Plan) -> Plan:
    """The plan with which the live side repeats the stored side's workload."""
    if "profile" not in plan.given and (files := stored.profiles.keys() - built_in_profiles().keys()):
        raise InputError(f"{stored.name} ran {min(files)}, from a file: give it with --profile")
    if plan.load not in (None, stored.manifest.settings.get("load")):
        raise InputError(f"{stored.name} has its own rate, which the other side repeats: leave out --load")
    stored.require_rounds(max(2, plan.rounds))
    return dataclasses.replace(plan, load=None, extend=False, given=plan.given - {"load"}).with_defaults(stored.plan())


def _from_stored_sides(baseline: Stored, candidate: Stored, plan: Plan) -> tuple[Manifest, list[Digest]]:
    """A gate of two stored sides sends no load, and needs none of the files that they were run with."""
    chosen = [Path(each).stem for each in expanded(plan.profiles)] if "profile" in plan.given else []
    names = chosen or list(baseline.profiles | candidate.profiles)
    baseline.require_profiles(names)
    candidate.require_workload({name: baseline.profiles[name] for name in names})
    rounds = plan.rounds if "rounds" in plan.given else min(baseline.rounds, candidate.rounds)
    keys = plan.given & {*WORKLOAD_KEYS, "rate", "concurrency", "arrivals", "burstiness", *TIMING_KEYS}
    stated = {f"{key}_s" if key in TIMING_KEYS else key: plan.value_of(key) for key in keys}
    for side in (baseline, candidate):
        side.require_rounds(rounds)
        side.require_workload(
            {name: ProfileInfo(name=name, settings=side.profiles[name].settings | stated) for name in names}
        )
    plan = dataclasses.replace(plan, rounds=rounds, extend=False, timeout_s=baseline.trials[0].info.timeout_s)
    criteria = Criteria(plan, DEFAULT_TOLERANCES)
    manifest = new_manifest(plan, [], criteria.question({name: baseline.groups(name) for name in names}, []))
    manifest.profiles = [baseline.profiles[name] for name in names]
    manifest.settings = baseline.manifest.settings
    return manifest, _adopt([baseline, candidate], manifest, criteria)


def _adopt(sides: Sequence[Stored | None], manifest: Manifest, criteria: Criteria) -> list[Digest]:
    """Add the stored sides to the gate's manifest, and return the trials to copy into its folder."""
    trials, rules = [], manifest.question.rules
    for position, side in enumerate(sides):
        if side:
            label = side.label or ("baseline", "candidate")[position]
            label += "-2" * any(label == target.label for target in manifest.targets)
            manifest.targets.insert(
                position, TargetInfo(label=label, settings=side.target.settings, origin=side.origin)
            )
            for trial in side.trials:
                if trial.info.profile in rules and (
                    0 < trial.info.round <= manifest.question.analysis_rounds[0] or trial.crashed
                ):
                    trials.append(dataclasses.replace(trial, info=replace(trial.info, target=label)))
    for trial in trials:
        criteria.check_against(trial, manifest)
    stored = list(filter(None, sides))
    for name in rules:
        shapes = [{(each.info.concurrency, each.info.timing) for each in side.saturating(name)} for side in stored]
        is_open = not stored[0].profiles[name].settings.get("concurrency")
        if criteria.throughput and is_open and not (shapes[0] and shapes[0] == shapes[-1]):
            criteria.drop(
                criteria.throughput,
                rules[name],
                "the stored results have no saturating trials, or ones of different shapes",
            )
    return trials
