"""Tune batching settings: calibrate the simulator, search in simulation, and confirm the best few live."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from harness.analysis.curves import batch_limit
from harness.analysis.digest import Digest, finished
from harness.analysis.summary import add_comparisons, check_slos, conclude, describe, gather_evidence
from harness.analysis.verdicts.ranked_settings import by_figures, rank_settings
from harness.analysis.verdicts.rules import clauses_by_profile
from harness.endpoints.batching_flags import continuous
from harness.endpoints.parse import parse_targets, split_label
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.plan.design import SLO_ROUNDS, Sized, choose_design
from harness.plan.inputs import Inputs, Pacing, order_of, read_inputs
from harness.plan.manifest import target_infos
from harness.settings import Plan
from harness.simulator.search import Simulator, distinct
from harness.store.manifest import CostModel, Manifest, Simulation
from harness.studies.assumptions import as_assumed, assumptions
from harness.studies.calibration import Calibration, calibrate, from_bursts, needs_batches, stored_cost
from harness.studies.capacity import judge_searches, search
from harness.studies.experiment import Experiment
from harness.studies.rate_guides import rounded_rps
from harness.studies.rounds import Wanted, play_rounds
from harness.studies.search_plan import Start, search_inputs
from harness.studies.search_space import BATCH_LIMITS, for_a_url, longest_request_tokens, varied, why_unfit
from harness.studies.sizing import with_long_holds, with_rate
from harness.studies.study import Judgement, Observer, Script, Study
from harness.studies.work import TrafficWork, Work
from harness.traffic.rows import tenants_of
from harness.traffic.workload import Workload
from targets.settings import Deployment

MAX_SETTINGS = 2000
FINALISTS = 3
MAX_STARTS = 4
UNCONFIRMED = 5
BUDGET_S = 240
CONTENDERS = 2
"""After two rounds, only this many of the best settings go on."""
FIRST_OF_PREDICTED = 0.8
"""A live search for the highest rate starts at this fraction of the predicted one."""


class Tune(Study):
    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        if not plan.slos:
            raise InputError("tuning needs a goal: give --slo, like 'latency.p95<100ms'")
        if plan.given & {"replay", "images", "audio"}:
            raise InputError("the simulator runs text of known lengths: sweep this live with bench compare --vary")
        if plan.max_requests or plan.inputs_per_request > 1:
            raise InputError("tuning takes neither --max-requests nor --inputs-per-request: use bench compare --vary")
        texts = list(dict.fromkeys(split_label(text)[1] for text in targets))
        is_one_url = len(texts) == 1 and not plan.vary and not parse_targets(texts, plan)[0].is_started
        finalists = 0 if is_one_url else FINALISTS
        pacing = Pacing(SLO_ROUNDS, BUDGET_S, math.ceil(SLO_ROUNDS * (1 + finalists / len(texts))))
        inputs = read_inputs(texts, plan, pacing)
        if not plan.load and not any(inputs.known_workloads.values()):
            inputs = search_inputs(texts, plan, len(texts) + finalists)
        _refuse_throttled_tenants(inputs)
        experiment = Experiment(inputs, observer)
        experiment.manifest.remarks += assumptions(inputs.targets[0], _traffic(inputs))
        if is_one_url:
            return cls(experiment.manifest, _url_script(experiment), experiment.requirements)
        candidates = _candidates(texts, plan, inputs)
        if not (plan.telemetry or plan.calibration) and any(map(needs_batches, candidates.values())):
            raise InputError("bench tune calibrates its simulator from the batch log: leave out --no-telemetry")
        cost = stored_cost(Path(plan.calibration), experiment, candidates) if plan.calibration else None
        return cls(experiment.manifest, _script(experiment, candidates, cost), experiment.requirements)

    def judge(self, digests: Sequence[Digest]) -> Judgement:
        return _judge(self.manifest, digests)


def _refuse_throttled_tenants(inputs: Inputs) -> None:
    for tenant in (each for workload in _traffic(inputs) for each in tenants_of(workload.classes)):
        if tenant.throttled:
            cause = f"the simulator cannot know how much of the throttled tenant {tenant.name} reaches the server"
            raise InputError(f"{cause}: give it the rate that gets through, and leave out throttled")


def _traffic(inputs: Inputs) -> list[Workload]:
    """Each profile's kind of traffic, at no pace in particular."""
    return [replace(each.saturating(1, 1), patience=each.patience) for each in inputs.profiles.values()]


def _judge(manifest: Manifest, digests: Sequence[Digest]) -> Judgement:
    if manifest.question.finds_rate:
        summary, evidence = judge_searches(manifest, digests)
    else:
        evidence = gather_evidence(manifest, digests)
        summary = describe(manifest, digests, evidence)
        summary.checks = check_slos(manifest, manifest.targets, evidence)
        add_comparisons(summary, manifest, digests, evidence, rank=False)
    if manifest.simulation:
        finished_rounds = {key: finished(each.rounds) for key, each in evidence.items()}
        rounds = {key: own for key, own in finished_rounds.items() if own}
        labels = [target.label for target in manifest.targets]
        clauses = clauses_by_profile(manifest.question)
        summary.tuning = rank_settings(summary, manifest.simulation, labels, clauses, rounds)
        if not (manifest.targets[0].modes or "program" in manifest.targets[0].settings):
            others = [each for each in manifest.simulation.predictions if each.target not in labels]
            summary.tuning.unconfirmed = distinct(others, manifest.simulation.cost, UNCONFIRMED)
        if manifest.ended_early:
            summary.tuning.best = None
        # It is no fault that other settings miss the SLO, so only the first one's checks are kept.
        summary.checks = [check for check in summary.checks if check.target == summary.tuning.confirmed[0].target]
    conclude(summary, manifest, digests)
    return Judgement(summary, evidence)


def _candidates(texts: Sequence[str], plan: Plan, inputs: Inputs) -> dict[str, Target]:
    """Of the settings that behave alike, the first is kept. So a starting one comes before the others."""
    parsed = {text: parse_targets([text], plan)[0] for text in [*texts, *varied(texts, plan, MAX_SETTINGS)]}
    longest_tokens = longest_request_tokens(inputs.profiles.values(), inputs.plan.seed)
    causes = {text: why_unfit(target, longest_tokens) for text, target in parsed.items()}
    for cause in filter(None, map(causes.get, texts)):
        raise InputError(cause)
    candidates = {text: target for text, target in parsed.items() if not causes[text]}
    deployments = [target.deployment for target in candidates.values()]
    if len(candidates) < 2:
        raise InputError(
            next(filter(None, causes.values()), "there is only one setting to try: give --vary, or another mode")
        )
    if len({repr((each.common.model, each.common.device, each.model_keys)) for each in deployments}) > 1:
        raise InputError("a simulation has one model, on one device: vary those live, with bench compare --vary")
    return candidates


def _script(experiment: Experiment, candidates: Mapping[str, Target], cost: CostModel | None) -> Script[None]:
    workloads = yield from _workloads(experiment)
    if cost:
        calibration = Calibration(cost)
    else:
        calibration = yield from calibrate(experiment, candidates)
    traffic = _traffic(experiment.inputs)
    settings = {text: as_assumed(target.deployment, target, traffic) for text, target in candidates.items()}
    simulation = _simulate(experiment, settings, calibration.cost, workloads)
    finalists = distinct(simulation.predictions, calibration.cost, FINALISTS)
    _add_finalists(experiment, [candidates[each.target] for each in finalists])
    experiment.observer.say(f"simulated in {simulation.simulation_s:.0f} s; running {len(experiment.targets)} live")
    if workloads:
        yield from _confirm(experiment, workloads, calibration)
        return
    predictions = {each.target: each for each in simulation.predictions}
    starts: dict[str, dict[str, Start]] = {name: {} for name in experiment.inputs.profiles}
    for name, target in itertools.product(starts, experiment.targets):
        predicted = predictions[target.label]
        rate_rps = predicted.rate_rps or (predicted.figures["peak_rps"] or 1) / 2
        limit_rps = predicted.rate_rps if (predicted.margin or 0) > 0 else None
        first_rps = rounded_rps(FIRST_OF_PREDICTED * rate_rps)
        starts[name][target.label] = Start(first_rps, limit_rps, calibration.holds.get(name))
    yield from search(experiment, starts)


def _url_script(experiment: Experiment) -> Script[None]:
    """Only the server as it is can run live. It may have other users, so bursts stay within the stated load."""
    [target] = experiment.targets
    workloads = yield from _workloads(experiment)
    most = {each.name: None if experiment.inputs.plan.load else each for each in workloads}
    calibration = yield from from_bursts(experiment, target, most)
    limit = batch_limit([each for trial in experiment.digests for each in trial.bursts], streams=True)
    as_it_is = continuous(limit or BATCH_LIMITS[-1], None)
    deployments = {target.label: as_it_is} | for_a_url()
    settings = {text: as_assumed(each, target, workloads) for text, each in deployments.items()}
    _simulate(experiment, settings, calibration.cost, workloads)
    yield from _confirm(experiment, workloads, calibration)


def _workloads(experiment: Experiment) -> Script[list[Workload]]:
    """There are none in a search for the highest rate."""
    if experiment.inputs.criteria.finds_rate:
        return []
    workloads = []
    for name in experiment.inputs.profiles:
        workload = yield from with_rate(experiment, name)
        workloads.append(workload)
    return workloads


def _simulate(
    experiment: Experiment, settings: Mapping[str, Deployment], cost: CostModel, workloads: Sequence[Workload]
) -> Simulation:
    """Rank the settings on the workloads. Without workloads, rank them by the highest rate that meets the SLO."""
    basis = f"a cost curve of {cost.bursts} bursts"
    if cost.held_out_error is not None:
        basis = f"{cost.batches:,} batches, with a held-out error of {cost.held_out_error:.1%}"
    experiment.observer.say(f"the cost model fits {basis}; simulating {len(settings):,} settings")
    began_s = experiment.observer.now_s()
    profiles = experiment.inputs.profiles.values()
    simulator = Simulator(cost, clauses_by_profile(experiment.manifest.question), experiment.inputs.plan.seed)
    if workloads:
        predictions = simulator.at_rates(settings, workloads)
    else:
        predictions = simulator.for_rate(
            settings,
            lambda rate_rps: [each.at_rate(rate_rps) for each in profiles],
            [each.saturating(1, 1) for each in profiles],
            [target.label for target in experiment.targets],
        )
    simulation_s = experiment.observer.now_s() - began_s
    experiment.manifest.simulation = Simulation(cost=cost, predictions=predictions, simulation_s=simulation_s)
    return experiment.manifest.simulation


def _add_finalists(experiment: Experiment, finalists: Sequence[Target]) -> None:
    """A server that must run alone may take minutes to start, so there are fewer of those. The best always runs."""
    plan = experiment.inputs.plan
    starts_so_far = len({each.info.target for each in experiment.digests})
    for target in finalists:
        targets = [*experiment.targets, target]
        has_room = order_of(targets, plan) != "one_at_a_time" or starts_so_far + len(targets) <= MAX_STARTS
        if target not in experiment.targets and (has_room or target is finalists[0]):
            experiment.targets.append(target)
    experiment.manifest.targets = target_infos(experiment.targets, plan)


def _confirm(experiment: Experiment, workloads: Sequence[Workload], calibration: Calibration) -> Script[None]:
    """A server that must run alone plays all of its rounds in one start.

    The highest batch limit comes first, since it is the least likely to need many rounds. Starting settings come last.
    """
    sized = []
    for workload in workloads:
        holds = calibration.holds.get(workload.name)
        sized.append(with_long_holds(Sized(workload), holds) if holds else Sized(workload))
    design = choose_design(experiment.inputs, experiment.targets, sized, experiment.spent_s)
    soonest_s = len(experiment.targets) * sum(each.hold_s for each in sized) if calibration.holds else 0
    experiment.adopt(design, sized, soonest_s)
    groups = [experiment.targets]
    if design.order == "one_at_a_time":
        by_limit = sorted(experiment.targets, key=lambda each: -each.deployment.new_policy().max_batch_size)
        groups = [[each] for each in sorted(by_limit, key=experiment.inputs.targets.__contains__)]
    for number, targets in enumerate(groups):
        later = len(groups) - number - 1
        reserved_s = experiment.left_s * later / (later + 1) if design.budget_s else 0
        experiment.manifest.stopped_by = None  # The limit that ended an earlier setting is no last look for this one.
        works: list[Work] = [TrafficWork(experiment, each) for each in sized]
        look = partial(_look, experiment, works, targets, reserved_s)
        yield from play_rounds(experiment, dict.fromkeys(works, targets), look)


def _look(experiment: Experiment, works: Sequence[Work], targets: Sequence[Target], reserved_s: float) -> Wanted:
    """The best settings go on, until the very best is shown to meet the SLO or every one has failed.

    `reserved_s` is the part of the budget that belongs to the settings that have not started yet.
    """
    if reserved_s and experiment.left_s - sum(each.played[-1].info.load_s or 0 for each in works) < reserved_s:
        return {}
    if experiment.digests[-1].info.round < min(2, experiment.design.first_pass):
        return dict.fromkeys(works, targets)
    tuning = _judge(experiment.manifest, experiment.digests).summary.tuning
    assert tuning
    played = [each for each in tuning.confirmed if each.measured]
    open_settings = sorted((each for each in played if each.verdict != "fail"), key=by_figures)
    if tuning.best or not open_settings:
        return {}
    labels = {played[0].target, *(each.target for each in open_settings[:CONTENDERS])}
    going_on = [each for each in targets if each.label in labels]
    return dict.fromkeys(works, going_on) if going_on else {}
