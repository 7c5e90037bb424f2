"""Tune batching settings: calibrate the simulator, search in simulation, and confirm the best few live."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from harness.analysis.digest import Digest, finished
from harness.analysis.summary import add_comparisons, check_slos, conclude, describe, gather_evidence
from harness.analysis.verdicts.ranked_settings import by_figures, rank_settings
from harness.analysis.verdicts.rules import clauses_by_profile
from harness.endpoints.parse import parse_targets, split_label
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.plan.design import SLO_ROUNDS, Sized, choose_design
from harness.plan.inputs import Pacing, read_inputs
from harness.plan.manifest import target_infos
from harness.settings import Plan
from harness.simulator.search import Simulator, distinct
from harness.store.records import CostModel, Manifest, Simulation
from harness.studies.calibration import calibrate, stored_cost
from harness.studies.capacity import judge_searches, search
from harness.studies.experiment import Experiment
from harness.studies.rate_search import rounded_rps
from harness.studies.rounds import Wanted, play_rounds
from harness.studies.search_plan import Start, search_inputs
from harness.studies.search_space import varied
from harness.studies.sizing import with_rate
from harness.studies.study import Judgement, Observer, Script, Study
from harness.studies.work import TrafficWork, Work
from harness.traffic.workload import Workload

MAX_SETTINGS, FINALISTS = 2000, 3
BUDGET_S, CONTENDERS = 240, 2
"""After two rounds, only this many of the best settings go on."""
FIRST_OF_PREDICTED = 0.8
"""A live search for the highest rate starts at this fraction of the predicted one."""


class Tune(Study):
    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        if not plan.slos:
            raise InputError("tuning needs a goal: give --slo, like 'latency.p95<100ms'")
        if not (plan.telemetry or plan.calibration):
            raise InputError("bench tune calibrates its simulator from the batch log: leave out --no-telemetry")
        if plan.given & {"turns", "replay", "images", "audio"}:
            raise InputError(
                "the simulator runs single requests of known lengths: sweep this live with bench compare --vary"
            )
        if plan.max_requests or plan.inputs_per_request > 1:
            raise InputError("tuning takes neither --max-requests nor --inputs-per-request: use bench compare --vary")
        texts = list(dict.fromkeys(split_label(text)[1] for text in targets))
        inputs = read_inputs(
            texts, plan, Pacing(SLO_ROUNDS, BUDGET_S, math.ceil(SLO_ROUNDS * (1 + FINALISTS / len(texts))))
        )
        if not plan.load and not any(inputs.known_workloads.values()):
            inputs = search_inputs(texts, plan, len(texts) + FINALISTS)
        if any(each.turns for each in inputs.profiles.values()):
            raise InputError("the simulator runs no conversations: try the settings live with bench compare --vary")
        experiment = Experiment(inputs, observer)
        candidates = {text: parse_targets([text], plan)[0] for text in [*varied(texts, plan, MAX_SETTINGS), *texts]}
        deployments = [target.deployment for target in candidates.values()]
        if len(candidates) < 2:
            raise InputError("there is only one setting to try: give --vary, or another mode")
        if len({repr((each.common.model, each.common.device, each.model_keys)) for each in deployments}) > 1:
            raise InputError("a simulation has one model, on one device: vary those live, with bench compare --vary")
        cost = stored_cost(Path(plan.calibration), experiment, candidates) if plan.calibration else None
        return cls(experiment.manifest, _script(experiment, candidates, cost), experiment.requirements)

    def judge(self, digests: Sequence[Digest]) -> Judgement:
        return _judge(self.manifest, digests)


def _judge(manifest: Manifest, digests: Sequence[Digest]) -> Judgement:
    if manifest.question.finds_rate:
        summary, evidence = judge_searches(manifest, digests)
    else:
        summary = describe(manifest, digests, evidence := gather_evidence(manifest, digests))
        summary.checks = check_slos(manifest, manifest.targets, evidence)
        add_comparisons(summary, manifest, digests, evidence, rank=False)
    if manifest.simulation:
        rounds = {key: whole for key, each in evidence.items() if (whole := finished(each.rounds))}
        labels, clauses = [target.label for target in manifest.targets], clauses_by_profile(manifest.question)
        summary.tuning = rank_settings(summary, manifest.simulation, labels, clauses, rounds)
        if manifest.ended_early:
            summary.tuning.best = None
        # It is no fault that other settings miss the SLO, so only the first one's checks are kept.
        summary.checks = [check for check in summary.checks if check.target == summary.tuning.confirmed[0].target]
    conclude(summary, manifest)
    return Judgement(summary, evidence)


def _script(experiment: Experiment, candidates: Mapping[str, Target], cost: CostModel | None) -> Script[None]:
    workloads = []
    for name in () if experiment.inputs.criteria.finds_rate else experiment.inputs.profiles:
        workloads.append((yield from with_rate(experiment, name)))
    cost = cost or (yield from calibrate(experiment, candidates))
    experiment.observer.say(
        f"the cost model fits {cost.batches:,} batches, with a held-out error of {cost.held_out_error:.1%}; "
        f"simulating {len(candidates):,} settings"
    )
    simulation = experiment.manifest.simulation = _simulate(experiment, candidates, cost, workloads)
    finalists = [candidates[each.target] for each in distinct(simulation.predictions)[:FINALISTS]]
    experiment.targets += [each for each in finalists if each not in experiment.targets]
    experiment.manifest.targets = target_infos(experiment.targets, experiment.inputs.plan)
    experiment.observer.say(f"simulated in {simulation.simulation_s:.0f} s; running {len(experiment.targets)} live")
    if workloads:
        sized = list(map(Sized, workloads))
        experiment.adopt(choose_design(experiment.inputs, experiment.targets, sized, experiment.spent_s), sized)
        works: list[Work] = [TrafficWork(experiment, each) for each in sized]
        yield from play_rounds(experiment, dict.fromkeys(works, experiment.targets), lambda: _look(experiment, works))
        return
    predicted_rps = {
        each.target: each.rate_rps or (each.figures["peak_rps"] or 1) / 2 for each in simulation.predictions
    }
    starts = {
        each.label: Start(rounded_rps(FIRST_OF_PREDICTED * predicted_rps[each.label]), predicted_rps[each.label])
        for each in experiment.targets
    }
    yield from search(experiment, dict.fromkeys(experiment.inputs.profiles, starts))


def _simulate(
    experiment: Experiment, candidates: Mapping[str, Target], cost: CostModel, workloads: Sequence[Workload]
) -> Simulation:
    """Rank the settings on the workloads. Without workloads, rank them by the highest rate that meets the SLO."""
    began_s, profiles = experiment.observer.now_s(), experiment.inputs.profiles.values()
    simulator = Simulator(cost, clauses_by_profile(experiment.manifest.question), experiment.inputs.plan.seed)
    settings = {text: target.deployment for text, target in candidates.items()}
    if workloads:
        predictions = simulator.at_rates(settings, workloads)
    else:
        predictions = simulator.for_rate(
            settings,
            lambda rate_rps: [each.at_rate(rate_rps) for each in profiles],
            [each.saturating(1, 1) for each in profiles],
            [target.label for target in experiment.targets],
        )
    return Simulation(cost=cost, predictions=predictions, simulation_s=experiment.observer.now_s() - began_s)


def _look(experiment: Experiment, works: Sequence[Work]) -> Wanted:
    """The best settings go on, until the very best is shown to meet the SLO or every one has failed."""
    if max(each.info.round for each in experiment.digests) < 2:
        return dict.fromkeys(works, experiment.targets)
    tuning = _judge(experiment.manifest, experiment.digests).summary.tuning
    assert tuning
    open_settings = sorted((each for each in tuning.confirmed if each.verdict != "fail"), key=by_figures)
    if tuning.best or not open_settings:
        return {}
    labels = {tuning.confirmed[0].target, *(each.target for each in open_settings[:CONTENDERS])}
    return {work: [each for each in experiment.targets if each.label in labels] for work in works}
