"""Tune batching settings: calibrate the simulator, search in simulation, and confirm the best few live."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from harness.analysis.digest import Digest
from harness.analysis.summary import add_comparisons, check_slos, conclude, describe, finished, gather_evidence
from harness.analysis.verdicts.clauses import ANALYSIS_ROUNDS
from harness.analysis.verdicts.health_checks import worst
from harness.analysis.verdicts.ranked_settings import by_figures, rank_settings
from harness.analysis.verdicts.rules import clauses_by_profile
from harness.endpoints.parse import parse_targets, split_label
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.settings import Plan
from harness.simulator.search import Simulator, distinct
from harness.store.records import CostModel, Manifest, Simulation
from harness.studies.adaptive import rounds_that_fit
from harness.studies.budget import Pacing
from harness.studies.calibration import calibrate, stored_cost
from harness.studies.capacity import judge_searches, rate_search_planner, search_profile
from harness.studies.manifest import target_infos
from harness.studies.planner import VERDICT_ROUNDS, Planner
from harness.studies.rate_search import rounded_rps
from harness.studies.search_space import varied
from harness.studies.study import Judgement, Observer, Script, Study
from harness.traffic.workload import Workload

MAX_SETTINGS, FINALISTS, TUNING_ROUNDS = 2000, 3, 3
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
        pacing = Pacing(TUNING_ROUNDS, True, BUDGET_S, math.ceil(VERDICT_ROUNDS * (1 + FINALISTS / len(texts))))
        planner = Planner(texts, plan, observer, pacing)
        if not plan.load and not any(planner.known_workloads.values()):
            planner = rate_search_planner(texts, plan, observer, len(texts) + FINALISTS)
        candidates = {text: parse_targets([text], plan)[0] for text in [*varied(texts, plan, MAX_SETTINGS), *texts]}
        deployments = [target.deployment for target in candidates.values()]
        if len(candidates) < 2:
            raise InputError("there is only one setting to try: give --vary, or another mode")
        if len({repr((each.common.model, each.common.device, each.model_keys)) for each in deployments}) > 1:
            raise InputError("a simulation has one model, on one device: vary those live, with bench compare --vary")
        cost = stored_cost(Path(plan.calibration), planner, candidates) if plan.calibration else None
        return cls(planner.manifest, _script(planner, candidates, cost), planner.requirements)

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


def _script(planner: Planner, candidates: Mapping[str, Target], cost: CostModel | None) -> Script[None]:
    planner.announce()
    workloads = []
    for name in () if planner.criteria.finds_rate else planner.profiles:
        workloads.append((yield from planner.settle(name, probe_all=False)))
    cost = cost or (yield from calibrate(planner, candidates))
    planner.observer.say(
        f"the cost model fits {cost.batches:,} batches, with a held-out error of {cost.held_out_error:.1%}; "
        f"simulating {len(candidates):,} settings"
    )
    simulation = planner.manifest.simulation = _simulate(planner, candidates, cost, workloads)
    finalists = [candidates[each.target] for each in distinct(simulation.predictions)[:FINALISTS]]
    planner.targets += [each for each in finalists if each not in planner.targets]
    planner.manifest.targets = target_infos(planner.targets, planner.plan)
    planner.observer.say(f"simulated in {simulation.simulation_s:.0f} s; running {len(planner.targets)} live")
    if workloads:
        is_race = planner.is_adaptive and not planner.runs_in_blocks
        yield from (_race if is_race else _confirm)(planner, workloads)
        return
    predicted_rps = {
        each.target: each.rate_rps or (each.figures["peak_rps"] or 1) / 2 for each in simulation.predictions
    }
    first_rps = {each.label: rounded_rps(FIRST_OF_PREDICTED * predicted_rps[each.label]) for each in planner.targets}
    for name in planner.profiles:
        yield from search_profile(planner, name, first_rps)


def _simulate(
    planner: Planner, candidates: Mapping[str, Target], cost: CostModel, workloads: Sequence[Workload]
) -> Simulation:
    """Rank the settings on the workloads. Without workloads, rank them by the highest rate that meets the SLO."""
    began_s, profiles = planner.observer.now_s(), planner.profiles.values()
    simulator = Simulator(cost, clauses_by_profile(planner.manifest.question), planner.plan.seed)
    settings = {text: target.deployment for text, target in candidates.items()}
    if workloads:
        predictions = simulator.at_rates(settings, workloads)
    else:
        predictions = simulator.for_rate(
            settings,
            lambda rate_rps: [each.at_rate(rate_rps) for each in profiles],
            [each.saturating(1, 1) for each in profiles],
            [target.label for target in planner.targets],
        )
    return Simulation(cost=cost, predictions=predictions, simulation_s=planner.observer.now_s() - began_s)


def _race(planner: Planner, workloads: Sequence[Workload]) -> Script[None]:
    """Run rounds of the best settings until the very best is shown to meet the SLO, or every one has failed."""
    targets, digests = planner.targets, list[Digest]()
    for number in range(1, ANALYSIS_ROUNDS[-1] + 1):
        if number > 1 and not planner.fits(workloads, len(targets)):
            break
        digests += yield from planner.rounds(workloads, range(number, number + 1), targets)
        if number == 1:
            continue
        tuning = _judge(planner.manifest, digests).summary.tuning
        assert tuning
        open_settings = sorted((each for each in tuning.confirmed if each.verdict != "fail"), key=by_figures)
        rounds = sum(each.is_valid and each.info.target == tuning.best for each in digests) / len(workloads)
        if not open_settings or (rounds in ANALYSIS_ROUNDS):
            return planner.stop("decided")
        labels = {tuning.confirmed[0].target, *(each.target for each in open_settings[:CONTENDERS])}
        targets = [each for each in planner.targets if each.label in labels]
    return planner.stop("budget")


def _confirm(planner: Planner, workloads: Sequence[Workload]) -> Script[None]:
    """Run the planned rounds, and then as many again if no setting has passed and one still may."""
    if planner.is_adaptive:
        yield from planner.rounds(workloads, rounds_that_fit(planner, workloads, 1))
        return planner.stop("budget")
    first, *extended = planner.plan.analysis_rounds
    digests = yield from planner.rounds(workloads, range(1, first + 1))
    manifest = planner.manifest
    checks = check_slos(manifest, manifest.targets, gather_evidence(manifest, digests))
    verdicts = {worst(check.verdict for check in checks if check.target == each.label) for each in planner.targets}
    if extended and "pass" not in verdicts and "inconclusive" in verdicts:
        planner.observer.say(f"inconclusive after {first} rounds: extending once, to {extended[0]}")
        yield from planner.rounds(workloads, range(first + 1, extended[0] + 1))
    return planner.stop("rounds")
