"""Compare targets: every target gets the same work, until their order is known and any SLO is decided."""

from collections.abc import Sequence
from functools import partial
from typing import Self

from harness.analysis.digest import Digest
from harness.analysis.summary import field_of, is_slo_open
from harness.analysis.verdicts.windows import allowed_fraction
from harness.errors import InputError
from harness.plan.design import SLO_ROUNDS, Sized, choose_design
from harness.plan.inputs import Pacing, read_inputs
from harness.settings import Plan
from harness.studies.experiment import Experiment
from harness.studies.looks import may_go_on
from harness.studies.rounds import Wanted, play_rounds
from harness.studies.search_space import varied
from harness.studies.sizing import for_a_comparison, for_one_target, with_rate
from harness.studies.study import Observer, Script, Study
from harness.studies.work import BurstWork, TrafficWork, Work

MAX_VARIED = 64
SOAK_S = 600
"""With --duration, an SLO gets only as many holds as last about this long together."""
SLO_BUDGET_S, COMPARISON_BUDGET_S = 180, 25
"""Both are for each target."""
MIN_COMPARISON_BUDGET_S = 90
BURST_SETS = 3
EXPLAINING_WEIGHT = 0.3
"""The time for bursts that decide nothing, relative to the time for traffic."""


class Compare(Study):
    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        targets = varied(targets, plan, MAX_VARIED) if plan.vary else targets
        experiment = Experiment(read_inputs(targets, plan, cls.pacing(plan, len(targets))), observer)
        clauses = experiment.inputs.criteria.clauses
        has_sessions = any(each.has_sessions for each in experiment.inputs.profiles.values())
        if plan.abort_early and (plan.concurrency or has_sessions or not any(map(allowed_fraction, clauses))):
            needs = "an --slo on error_rate or on a percentile of latency or ttft, and an open loop of single requests"
            raise InputError(f"--abort-early needs {needs}")
        return cls(experiment.manifest, _script(experiment), experiment.requirements)

    @staticmethod
    def pacing(plan: Plan, targets: int) -> Pacing:
        if plan.slos:
            return Pacing(SLO_ROUNDS, SLO_BUDGET_S * targets, SLO_ROUNDS)
        budget_s = max(MIN_COMPARISON_BUDGET_S, COMPARISON_BUDGET_S * (targets - 1))
        return Pacing(3, budget_s if targets > 1 else None, holds=4)


class Measure(Compare):
    """Measure one target, and judge its SLO if it has one. That is a comparison with no other side."""

    @staticmethod
    def pacing(plan: Plan, targets: int) -> Pacing:
        """A soak is one long trial, whose parts take the place of rounds."""
        rounds = SLO_ROUNDS
        if plan.duration_s and not plan.budget_s:
            rounds = min(SLO_ROUNDS, round(SOAK_S / plan.duration_s))
        is_soak = plan.slo_window_s or plan.abort_early or rounds <= 1
        return Pacing(rounds, SLO_BUDGET_S, rounds) if plan.slos and not is_soak else Pacing(1)


def _script(experiment: Experiment) -> Script[None]:
    sized = []
    for name in experiment.inputs.profiles:
        workload = yield from with_rate(experiment, name)
        size = for_one_target if len(experiment.targets) == 1 else for_a_comparison
        own = yield from size(experiment, workload)
        sized.append(own)
    design = choose_design(experiment.inputs, experiment.targets, sized, experiment.spent_s)
    is_one_slo = len(experiment.targets) == 1 and bool(experiment.inputs.criteria.clauses)
    may_end_early = is_one_slo and design.first_pass == 1 < design.looks[-1]
    experiment.adopt(design, sized, sum(each.hold_s for each in sized) if may_end_early else 0)
    works: list[Work] = [_bursts(experiment, each) for each in sized if each.curve]
    works += [_traffic(experiment, each) for each in sized]
    yield from play_rounds(experiment, dict.fromkeys(works, experiment.targets), lambda: _look(experiment, works))


def _bursts(experiment: Experiment, sized: Sized) -> BurstWork:
    """A hold of sessions takes minutes, and bursts show no cache, so there they get only the least time."""
    return BurstWork(experiment, sized, 0 if sized.workload.has_sessions else EXPLAINING_WEIGHT, BURST_SETS)


def _traffic(experiment: Experiment, sized: Sized) -> TrafficWork:
    """Long requests take long to fill a server, so the rounds of an SLO on one target follow one another unbroken."""
    has_slo = bool(experiment.manifest.question.slos[sized.workload.name])
    if len(experiment.targets) == 1 and has_slo and sized.latency_s and may_go_on(sized.workload, experiment):
        return TrafficWork(experiment, sized, is_answered=partial(_is_answered, experiment))
    return TrafficWork(experiment, sized)


def _is_answered(experiment: Experiment, hold: Digest) -> bool:
    """A hold that the generator spoiled ends too, so that another can take its place."""
    digests = [*experiment.digests, hold]
    return not hold.is_valid or not is_slo_open(experiment.manifest, digests, hold.info.target, hold.info.profile)


def _look(experiment: Experiment, works: Sequence[Work]) -> Wanted:
    """The curves explain a result and decide none, so they are measured once."""
    wanted = {}
    for work in works:
        labels = {each.label for each in experiment.targets}
        if work.played:
            labels = _open_targets(experiment, work.name) if isinstance(work, TrafficWork) else set()
        if labels:
            wanted[work] = [each for each in experiment.targets if each.label in labels]
    return wanted


def _open_targets(experiment: Experiment, profile: str) -> set[str]:
    manifest = experiment.manifest
    digests = experiment.digests
    field = field_of(manifest, digests, profile)
    everyone = {each.label for each in experiment.targets}
    if len(everyone) == 1 and not manifest.question.slos[profile]:
        return everyone
    labels = {label for label in everyone if is_slo_open(manifest, digests, label, profile)}
    if len(everyone) == 1:
        return labels
    # A target with no valid trial cannot be placed, so the whole round is played again.
    if not all(any(each.is_valid or each.crashed for each in own) for own in field.traffic.values()):
        return everyone
    return labels | set(field.undecided_targets())
