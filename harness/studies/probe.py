"""Probe: measure each target's cost curve, in under a minute."""

from collections.abc import Sequence
from typing import Self

from msgspec.structs import replace

from harness.analysis.curves import replica_curves
from harness.analysis.digest import Digest, finished, trials_of
from harness.errors import InputError
from harness.plan.design import Sized
from harness.plan.inputs import Pacing, order_of, read_inputs
from harness.settings import Plan
from harness.store.manifest import Design
from harness.studies.climb import FOR_A_CURVE, climb, curve_design, look_for_a_router
from harness.studies.experiment import Experiment
from harness.studies.rounds import play_rounds
from harness.studies.study import Judgement, Observer, Script, Study
from harness.studies.work import BurstWork, Work

BUDGET_S = 50
"""The most time under load, for each target."""
QUICK_S = 8
"""The time after which a quick server has shown enough."""


class Probe(Study):
    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        has_load = bool(plan.rate_rps or plan.concurrency)
        paced = plan if has_load else plan.with_defaults(Plan.of(concurrency=FOR_A_CURVE.requests))
        # No hold is played, so the budget need not have room for the ends of one.
        paced = paced.with_defaults(Plan.of(warmup=0, cooldown=0))
        experiment = Experiment(read_inputs(targets, paced, Pacing(1)), observer)
        if cause := experiment.inputs.why_no_bursts(experiment.targets):
            raise InputError(f"bursts would time only a wait, as {cause}: give it a shorter one")
        return cls(experiment.manifest, _script(experiment), experiment.requirements)

    def judge(self, digests: Sequence[Digest]) -> Judgement:
        judgement = super().judge(digests)
        for whole in [each for each in judgement.summary.curves if each.is_mixed]:
            trials = finished(trials_of(digests, whole.target, whole.profile))
            judgement.summary.curves += replica_curves(trials, self.manifest.design.curves[whole.profile])
        return judgement


def _script(experiment: Experiment) -> Script[None]:
    inputs = experiment.inputs
    targets = experiment.targets
    sized = []
    for name, workload in inputs.known_workloads.items():
        assert workload
        speeds = {}
        for target in targets:
            speeds[target.label] = yield from climb(experiment, target, name, FOR_A_CURVE, workload)
            yield from look_for_a_router(experiment, target, name, speeds[target.label])
        largest = [each.largest for each in speeds.values()]
        limits = [each.limit for each in speeds.values() if each.limit]
        # A router that goes round in turn then gives each replica every power of two, and every single request.
        replicas = max(each.replicas for each in speeds.values())
        powers = [replicas * 2**each for each in range((max(largest) // replicas).bit_length())]
        curve = curve_design(speeds, powers + limits + largest, FOR_A_CURVE, spares_each=True, repeats=replicas)
        sized.append(Sized(workload, *curve))
        experiment.record(workload)
    curves = len(targets) * len(sized)
    design = Design(order=order_of(targets, inputs.plan), budget_s=inputs.plan.budget_s or BUDGET_S * curves)
    enough_s = max(QUICK_S * curves, 3.5 * len(targets) * sum(each.bursts_s for each in sized))
    design = replace(design, round_s=inputs.plan.budget_s or experiment.spent_s + enough_s)
    experiment.adopt(replace(design, curves={each.workload.name: each.curve for each in sized if each.curve}))
    works: list[Work] = [BurstWork(experiment, each, weight=1, least_sets=1) for each in sized]
    wanted = dict.fromkeys(works, targets)
    yield from play_rounds(experiment, wanted, lambda: {each: targets for each in works if not each.played})
