"""Gate a candidate against a baseline, in shuffled pairs of trials. Either side may come from a stored folder."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from harness.analysis.digest import Digest
from harness.analysis.intervals import BIAS_Z
from harness.analysis.metric import THROUGHPUT
from harness.analysis.sides import PROCESS_SD
from harness.analysis.summary import (
    add_comparisons,
    check_slos,
    conclude,
    describe,
    finished,
    gather_evidence,
    warn_of_unlike_sides,
)
from harness.analysis.verdicts.gate_checks import gate_checks
from harness.analysis.verdicts.health_checks import worst
from harness.analysis.verdicts.rules import clauses_of
from harness.errors import InputError
from harness.settings import WORKLOAD_KEYS, Plan
from harness.store.records import Manifest, ProfileInfo
from harness.store.summary import STAYS_UP
from harness.studies.adaptive import ANALYSES, Turns, rounds_that_fit, slo_rounds
from harness.studies.budget import Pacing, is_fixed
from harness.studies.compare import SLO_BUDGET_S
from harness.studies.criteria import Criteria
from harness.studies.manifest import new_manifest, profile_info
from harness.studies.planner import VERDICT_ROUNDS, Planner
from harness.studies.predictions import add_predictions
from harness.studies.stored import Stored, read_stored
from harness.studies.study import Judgement, Observer, Script, Study
from harness.traffic.catalog import built_in_profiles, expanded
from harness.traffic.workload import Workload

DEFAULT_TOLERANCES = ("latency.p50=10%", "latency.p95=25%", "ttft.p95=25%", "throughput=10%")
GATE_LOAD, BUDGET_S = 0.2, 90
"""A queue magnifies the machine's noise, so latency is gated under light load, and throughput at saturation."""
PACING = Pacing(VERDICT_ROUNDS, True, BUDGET_S, windows=6, min_windows=4)
PACING_WITH_SLO = Pacing(VERDICT_ROUNDS, True, BUDGET_S + SLO_BUDGET_S, windows=2 * VERDICT_ROUNDS)
SATURATING_WEIGHT = 0.6
"""The time for gating throughput, relative to the time for gating latency."""
RESTART_ROUNDS = (3, 4, 6)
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
            planner = Planner(live, repeating, observer, PACING, DEFAULT_TOLERANCES, paces=stored.paces())
            planner.manifest.question.is_adaptive = not is_fixed(plan)
            planner.vocabulary = stored.vocabulary(planner.vocabulary)
            stored.require_profiles(planner.profiles)
            stored.require_requests_like(planner.manifest.targets[0])
            stored.require_workload(
                {name: profile_info(each, repeating) for name, each in planner.known_workloads.items() if each}
            )
            trials = _adopt(sides, planner.manifest, planner.criteria)
            # These are copied from the stored side, so that this folder can be the next gate's baseline.
            planner.manifest.settings |= {key: stored.manifest.settings.get(key) for key in ("load", "duration_s")}
        else:
            pacing = PACING_WITH_SLO if plan.slos else PACING
            planner, trials = Planner(live, plan, observer, pacing, DEFAULT_TOLERANCES), []
            if planner.is_adaptive:
                planner.manifest.question.analysis_rounds = (
                    [1] if planner.runs_in_blocks else list(range(1, ANALYSES + 1))
                )
                if any(each.restarts_quickly for each in planner.targets):
                    planner.manifest.question.planned_starts = 1 + len(RESTART_ROUNDS)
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
        checks, too_noisy = gate_checks(manifest, finished(digests))
        summary.checks, summary.not_gated = checks + slos, summary.not_gated + too_noisy
        add_comparisons(summary, manifest, digests, evidence, rank=False)
        add_predictions(summary, manifest, evidence)
        conclude(summary, manifest)
        return Judgement(summary, evidence)


def _script(planner: Planner, stored: Stored | None, adopted: Sequence[Digest]) -> Script[None]:
    planner.announce()
    _warn_of_narrow_tolerances(planner)
    workloads, probes = [], []
    for name in planner.profiles:
        workloads.append((yield from planner.settle(name, GATE_LOAD)))
        if _needs_saturating_trials(planner, name):
            probes += (own := (yield from _probes(planner, stored, name)))
            workloads.append(_saturating_workload(planner, name, own))
            planner.observer.say(f"{name}: and trials at saturation, to gate throughput")
    if not planner.is_adaptive:
        yield from _fixed_rounds(planner, workloads, list(adopted))
    elif planner.runs_in_blocks:
        yield from planner.rounds(workloads, rounds_that_fit(planner, workloads, 1), stop_on_crash=True)
        planner.stop("budget")
    else:
        yield from _rounds_until_decided(planner, workloads, probes)


def _fixed_rounds(planner: Planner, workloads: Sequence[Workload], digests: list[Digest]) -> Script[None]:
    """Run the planned rounds, and then as many again for any metric that they left inconclusive."""
    done = 0
    for rounds in planner.plan.analysis_rounds:
        if done:
            if not (workloads := _undecided(planner, workloads, digests)):
                break
            planner.observer.say(f"inconclusive after {done} rounds: extending once, to {rounds}")
        played = yield from planner.rounds(workloads, range(done + 1, rounds + 1), stop_on_crash=True, restart=True)
        digests += played
        if any(each.crashed for each in played):
            return planner.stop("decided")
        done = rounds
    return planner.stop("rounds")


def _rounds_until_decided(planner: Planner, workloads: Sequence[Workload], probes: Sequence[Digest]) -> Script[None]:
    """Some rounds get new processes, where a restart is quick, so that no one process decides the gate."""
    weights = [SATURATING_WEIGHT if each.fills_queue else 1 for each in workloads]
    share = BUDGET_S / (BUDGET_S + SLO_BUDGET_S) if planner.plan.slos else 1
    all_turns = [
        Turns(
            planner,
            workload,
            share * weight / sum(weights),
            [each for each in probes if workload.fills_queue and each.info.profile == workload.name],
        )
        for workload, weight in zip(workloads, weights, strict=True)
    ]
    digests: list[Digest] = []
    undecided = [each for each in workloads if not each.fills_queue]
    for number in range(1, ANALYSES + 1):
        played: list[Digest] = []
        for workload, turns in zip(workloads, all_turns, strict=True):
            if any(workload is each for each in undecided):
                played += yield from turns.play(
                    number, planner.targets, restart=number in RESTART_ROUNDS and not played
                )
        digests += played
        if any(each.crashed for each in played):
            return planner.stop("decided")
        if not played or not (undecided := _undecided(planner, workloads, digests)):
            break
    has_failed = any(check.verdict == "fail" for check in gate_checks(planner.manifest, digests).checks)
    for workload in () if has_failed else workloads:
        if not workload.fills_queue and clauses_of(planner.manifest.question, workload.name):
            yield from slo_rounds(planner, workload, planner.targets[1:], 0, digests)
    return planner.stop("budget" if undecided else "decided")


def _undecided(planner: Planner, workloads: Sequence[Workload], digests: Sequence[Digest]) -> list[Workload]:
    """The workloads that more rounds could still decide a check with. There are none once a check has failed."""
    checks = gate_checks(planner.manifest, digests).checks
    may_change = ("inconclusive", "invalid") if planner.is_adaptive else ("inconclusive",)
    if worst(check.verdict for check in checks) not in may_change:
        return []
    undecided = {
        (check.profile, check.metric == str(THROUGHPUT) and not planner.plan.concurrency)
        for check in checks
        if check.verdict in may_change
    }
    return [each for each in workloads if (each.name, each.fills_queue) in undecided]


def _warn_of_narrow_tolerances(planner: Planner) -> None:
    starts = [
        1 + len(RESTART_ROUNDS) if each.restarts_quickly else ANALYSES if each.is_started and planner.plan.fresh else 1
        for each in planner.targets
    ]
    margin = BIAS_Z * PROCESS_SD * math.sqrt(sum(1 / count for count in starts))
    for tolerance in planner.criteria.tolerances if planner.is_adaptive else ():
        if tolerance.metric.name != "error_rate" and tolerance.fraction <= margin:
            planner.observer.say(
                f"warning: {tolerance.text} cannot pass for an unchanged server, as two processes of the same code may "
                f"differ by {margin:.1%}: give a wider tolerance, or --fresh with --rounds"
            )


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


def _probes(planner: Planner, stored: Stored | None, name: str) -> Script[list[Digest]]:
    if stored:
        return stored.saturating(name)
    probes = []
    for target in planner.targets[: 1 if planner.runs_in_blocks else 2]:
        if probe := (yield from planner.probe(target, name, is_required=target is planner.targets[0])):
            probes.append(probe)
    return probes


def _saturating_workload(planner: Planner, name: str, probes: Sequence[Digest]) -> Workload:
    """Both sides get the same closed loop, with enough users to saturate either."""
    concurrency = max(each.info.concurrency or 1 for each in probes)
    timing = max((each.info.timing for each in probes), key=lambda timing: timing.duration_s)
    return dataclasses.replace(planner.profiles[name].saturating(concurrency, timing.duration_s), timing=timing)


def _repeating(stored: Stored, plan: Plan) -> Plan:
    """The plan with which the live side repeats the stored side's workload."""
    if not plan.given & {"profile", "replay"} and (files := stored.profiles.keys() - built_in_profiles().keys()):
        raise InputError(f"{stored.name} ran {min(files)}, from a file: give it with --profile or --replay")
    if plan.load not in (None, stored.manifest.settings.get("load")):
        raise InputError(f"{stored.name} has its own rate, which the other side repeats: leave out --load")
    stored.require_rounds(max(2, plan.rounds) if is_fixed(plan) else 1)
    repeating = dataclasses.replace(plan, load=None, extend=False, given=plan.given - {"load"}).with_defaults(
        stored.plan()
    )
    return dataclasses.replace(repeating, given=repeating.given - {"profile"}) if plan.replay else repeating


def _from_stored_sides(baseline: Stored, candidate: Stored, plan: Plan) -> tuple[Manifest, list[Digest]]:
    """A gate of two stored sides sends no load, and needs none of the files that they were run with."""
    chosen = [Path(each).stem for each in expanded(plan.profiles)] if "profile" in plan.given else []
    names = chosen or list(baseline.profiles | candidate.profiles)
    baseline.require_profiles(names)
    baseline.require_requests_like(candidate.target)
    candidate.require_workload({name: baseline.profiles[name] for name in names})
    rounds = plan.rounds if "rounds" in plan.given else min(baseline.rounds, candidate.rounds)
    keys = plan.given & {*WORKLOAD_KEYS, "rate", "concurrency", "arrivals", "burstiness", *TIMING_KEYS}
    stated = {f"{key}_s" if key in TIMING_KEYS else key: plan.value_of(key) for key in keys}
    for side in (baseline, candidate):
        side.require_rounds(rounds)
        side.require_workload(
            {name: ProfileInfo(name=name, settings=side.profiles[name].settings | stated) for name in names}
        )
    is_adaptive = not is_fixed(plan)
    plan = dataclasses.replace(plan, rounds=rounds, extend=False, timeout_s=baseline.trials[0].info.timeout_s)
    criteria = Criteria(plan, DEFAULT_TOLERANCES)
    manifest = new_manifest(plan, [], criteria.question({name: baseline.groups(name) for name in names}, []))
    manifest.question.design, manifest.question.is_adaptive = "blocked", is_adaptive
    manifest.stopped_by = "rounds"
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
            manifest.targets.insert(position, replace(side.target, label=label, origin=side.origin))
            for trial in side.trials:
                if trial.info.profile in rules and (
                    0 < trial.info.round <= manifest.question.analysis_rounds[0] or trial.crashed
                ):
                    trials.append(dataclasses.replace(trial, info=replace(trial.info, target=label, is_stored=True)))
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
