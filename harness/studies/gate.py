"""Gate a candidate against a baseline, in pairs of bursts and of traffic. Either side may come from a stored folder."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

from harness.analysis.digest import Digest, trials_of
from harness.analysis.metric import COST, ERROR_RATE, THROUGHPUT
from harness.analysis.pairing import BETWEEN_PROCESSES, BETWEEN_RUNS
from harness.analysis.queue_fit import LONG_LATENCY_S
from harness.analysis.replies import replies_by_target
from harness.analysis.summary import (
    add_comparisons,
    check_slos,
    conclude,
    describe,
    gather_evidence,
    is_slo_open,
    warn_of_unlike_sides,
)
from harness.analysis.verdicts.gate_checks import gate_checks
from harness.analysis.verdicts.reply_checks import reply_checks
from harness.analysis.verdicts.rules import Tolerance, parse_tolerance
from harness.endpoints.parse import parse_targets
from harness.errors import InputError
from harness.plan.design import MIN_BURSTS, SLO_ROUNDS, Sized, gate_design
from harness.plan.inputs import Pacing, order_of, read_inputs
from harness.settings import Plan
from harness.store.summary import STAYS_UP, Check
from harness.studies.compare import EXPLAINING_WEIGHT, SLO_BUDGET_S
from harness.studies.experiment import Experiment
from harness.studies.peak import probe_peak, required_probe
from harness.studies.predictions import add_predictions
from harness.studies.rounds import Wanted, play_rounds
from harness.studies.sizing import for_a_gate, like_stored, with_rate
from harness.studies.stored import Stored, adopt, from_stored_sides, read_stored
from harness.studies.study import Judgement, Observer, Requirements, Script, Study
from harness.studies.work import BurstWork, TrafficWork, Work
from harness.traffic.rows import Vocabulary

GATE_LOAD = 0.2
"""A queue magnifies the machine's noise, so the traffic is light. The bursts cover full batches."""
BUDGET_S = 165
BUDGET_WITH_RESTARTS_S = 110


class Gate(Study):
    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        sides = [read_stored(text) for text in targets]
        baseline, candidate = sides
        if baseline and candidate:
            manifest, trials = from_stored_sides(baseline, candidate, plan)
            no_load = Requirements(Plan(export_url=plan.export_url), [], [], Vocabulary())
            return cls(manifest, requirements=no_load, stored=trials)
        live = [text for text, side in zip(targets, sides, strict=True) if not side]
        if stored := baseline or candidate:
            inputs = stored.inputs_for(live, plan, Pacing(1, BUDGET_S))
        else:
            inputs = read_inputs(live, plan, _pacing(live, plan))
        if plan.max_requests and _gates_peak(inputs.criteria.tolerances) and not plan.concurrency:
            raise InputError("throughput cannot be judged, as --max-requests cannot bound saturation: leave it out")
        experiment = Experiment(inputs, observer)
        experiment.digests += adopt(sides, experiment.manifest, inputs.criteria)
        return cls(experiment.manifest, _script(experiment, stored), experiment.requirements, list(experiment.digests))

    def can_judge(self, digests: Sequence[Digest]) -> bool:
        """A crash decides a gate, even if it happened in a probe."""
        return super().can_judge(digests) or any(each.crashed for each in digests)

    def judge(self, digests: Sequence[Digest]) -> Judgement:
        manifest = self.manifest
        evidence = gather_evidence(manifest, digests)
        summary = describe(manifest, digests, evidence)
        warn_of_unlike_sides(summary, manifest, evidence)
        # The SLO applies to the candidate alone, and the gate's own checks already report a crash.
        slos = [check for check in check_slos(manifest, manifest.targets[1:], evidence) if check.rule != STAYS_UP]
        summary.checks = gate_checks(manifest, digests) + slos
        add_comparisons(summary, manifest, digests, evidence, rank=False)
        add_predictions(summary, manifest, evidence)
        conclude(summary, manifest, digests)
        return Judgement(summary, evidence)


def _pacing(texts: Sequence[str], plan: Plan) -> Pacing:
    targets = parse_targets(texts, plan)
    budget_s = BUDGET_WITH_RESTARTS_S if any(each.restarts_quickly for each in targets) else BUDGET_S
    if plan.slos:
        return Pacing(SLO_ROUNDS, budget_s + SLO_BUDGET_S, holds=2 * SLO_ROUNDS)
    return Pacing(3, budget_s, holds=14 if order_of(targets, plan) == "together" else 4)


def _script(experiment: Experiment, stored: Stored | None) -> Script[None]:
    inputs = experiment.inputs
    targets = experiment.targets
    sized = []
    for name in inputs.profiles:
        if stored:
            workload = inputs.known_workloads[name]
            assert workload
            experiment.loads[name] = stored.profiles[name].load
            sized.append(like_stored(experiment, workload, stored))
        else:
            workload = yield from with_rate(experiment, name, GATE_LOAD)
            own = yield from for_a_gate(experiment, workload)
            sized.append(own)
    metrics = [each.metric for each in inputs.criteria.tolerances]
    weight = 1 if COST in metrics or not metrics else EXPLAINING_WEIGHT
    works: list[Work] = [BurstWork(experiment, each, weight, MIN_BURSTS) for each in sized if each.curve]
    works += [TrafficWork(experiment, each) for each in sized]
    for each in sized:
        if _gates_peak(inputs.criteria.tolerances_of(each.workload.name)) and not each.workload.concurrency:
            saturating = yield from _saturating_work(experiment, stored, each.workload.name)
            works.append(saturating)
    experiment.adopt(gate_design(inputs, sized, experiment.spent_s, has_stored_side=bool(stored)), sized)
    _warn_of_narrow_tolerances(experiment, bool(stored))
    yield from play_rounds(experiment, dict.fromkeys(works, targets), lambda: _look(experiment, works, sized))


def _look(experiment: Experiment, works: Sequence[Work], sized: Sequence[Sized]) -> Wanted:
    manifest = experiment.manifest
    digests = experiment.digests
    checks = gate_checks(manifest, digests)
    candidate = manifest.targets[1].label
    slos = check_slos(manifest, manifest.targets[1:], gather_evidence(manifest, digests))
    open_slos = {name for name in manifest.question.slos if is_slo_open(manifest, digests, candidate, name)}
    has_failed_slo = any(each.verdict == "fail" and each.profile not in open_slos for each in slos)
    if any(each.crashed and each.info.round for each in digests):  # A crash while sizing only limited the bursts.
        return {}
    has_wrong_replies = any(
        each.verdict == "fail" and each.target == candidate
        for name in manifest.question.slos
        for each in reply_checks(manifest, name, replies_by_target(manifest, digests, name))
    )
    if has_failed_slo or has_wrong_replies or any(each.verdict == "fail" for each in checks):
        # A short hold is still worth its time, since it shows what the change does to the traffic, and why.
        short = {each.workload.name for each in sized if each.latency_s < LONG_LATENCY_S}
        return {each: experiment.targets for each in works if not each.played and each.name in short}
    undecided = [each for each in checks if each.verdict != "pass" and each.can_pass]
    # Any work adds requests to the count of errors, so that check gets work of its own only when time runs short.
    others = [each for each in undecided if each.metric != str(ERROR_RATE)]
    if others and max(each.info.round for each in digests if not each.info.is_stored) < manifest.design.looks[-1] - 2:
        undecided = others
    return {
        work: experiment.targets
        for work in works
        if not work.played
        or any(_would_help(work, each) for each in undecided if each.profile == work.name)
        or (work.name in open_slos and isinstance(work, TrafficWork))
    }


def _would_help(work: Work, check: Check) -> bool:
    if isinstance(work, BurstWork):
        return check.metric in (str(COST), str(ERROR_RATE))
    if work.workload.fills_queue:
        return check.metric == str(THROUGHPUT)
    return check.metric != str(COST) and (check.metric != str(THROUGHPUT) or bool(work.workload.concurrency))


def _gates_peak(tolerances: Sequence[Tolerance]) -> bool:
    return any(each.metric == THROUGHPUT for each in tolerances)


def _saturating_work(experiment: Experiment, stored: Stored | None, name: str) -> Script[Work]:
    """Both sides get the same closed loop, with enough users to saturate either."""
    baseline, *others = experiment.targets
    if stored:
        probes = [
            each for each in trials_of(stored.trials, stored.target.label, name) if each.info.role == "saturating"
        ]
        if not probes:
            raise InputError(f"throughput cannot be judged, as {stored.name} has no saturating holds: leave it out")
    else:
        first = yield from required_probe(experiment, baseline, name)
        probes = [first]
        if order_of(experiment.targets, experiment.inputs.plan) == "together":
            for target in others:
                probe = yield from probe_peak(experiment, target, name)
                if probe:
                    probes.append(probe)
    concurrency = max(each.info.concurrency or 1 for each in probes)
    timing = max((each.info.timing for each in probes), key=lambda timing: timing.duration_s)
    workload = experiment.inputs.profiles[name].saturating(concurrency, timing.duration_s)
    return TrafficWork(experiment, Sized(dataclasses.replace(workload, timing=timing)), probes)


def _warn_of_narrow_tolerances(experiment: Experiment, has_stored_side: bool) -> None:
    design = experiment.design
    processes = 1 + len(design.restart_rounds)
    margin = (BETWEEN_RUNS if has_stored_side else BETWEEN_PROCESSES).margin(processes)
    cause = "two processes of the same code may differ by"
    remedy = "give a wider tolerance, or --fresh with --rounds"
    if has_stored_side:
        cause = "the machine's speed may have changed by"
        remedy = "give a wider tolerance, or run both sides now"
    for text in dict.fromkeys(text for own in design.tolerances.values() for text in own):
        tolerance = parse_tolerance(text)
        if tolerance.metric.name != "error_rate" and abs(math.log(tolerance.limit)) <= margin:
            experiment.observer.say(
                f"warning: {text} cannot pass for an unchanged server, as {cause} {math.expm1(margin):.1%}: {remedy}"
            )
