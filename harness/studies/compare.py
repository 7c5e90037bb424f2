"""Compare targets: every target gets the same traffic, until their order is known."""

from collections.abc import Sequence
from typing import Self

from harness.analysis.comparison import undecided_targets
from harness.analysis.digest import Digest
from harness.analysis.summary import compared_trials
from harness.analysis.verdicts.rules import clauses_of
from harness.analysis.verdicts.windows import allowed_fraction
from harness.errors import InputError
from harness.settings import Plan
from harness.studies.adaptive import ANALYSES, Turns, rounds_that_fit, slo_rounds
from harness.studies.budget import Pacing
from harness.studies.planner import VERDICT_ROUNDS, Planner
from harness.studies.search_space import varied
from harness.studies.study import Observer, Script, Study
from harness.traffic.workload import Workload

MAX_VARIED = 64
SOAK_S = 600
SLO_BUDGET_S, COMPARISON_BUDGET_S = 180, 20
"""Both are for each target."""
MIN_COMPARISON_BUDGET_S = 75


class Compare(Study):
    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        targets = varied(targets, plan, MAX_VARIED) if plan.vary else targets
        planner = Planner(targets, plan, observer, cls.pacing(plan, len(targets)))
        if planner.is_adaptive:
            planner.manifest.question.analysis_rounds = list(range(1, ANALYSES + 1))
        return cls(planner.manifest, _script(planner), planner.requirements)

    @staticmethod
    def pacing(plan: Plan, targets: int) -> Pacing:
        if plan.slos:
            return Pacing(VERDICT_ROUNDS, False, SLO_BUDGET_S * targets, VERDICT_ROUNDS)
        budget_s = max(MIN_COMPARISON_BUDGET_S, COMPARISON_BUDGET_S * (targets - 1))
        return Pacing(3, False, budget_s if targets > 1 else None, windows=3, min_windows=2)


class Measure(Compare):
    """Measure one target, and judge its SLO if it has one. That is a comparison with no other side."""

    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        study = super().prepare(targets, plan, observer)
        question = study.manifest.question
        question.slo_window_s = plan.slo_window_s
        clauses = [each for profile in question.rules for each in clauses_of(question, profile)]
        if plan.abort_early and (plan.concurrency or plan.turns or not any(map(allowed_fraction, clauses))):
            needs = "an --slo on error_rate or on a percentile of latency or ttft, and an open loop of single requests"
            raise InputError(f"--abort-early needs {needs}")
        return study

    @staticmethod
    def pacing(plan: Plan, targets: int) -> Pacing:
        """A soak is one long trial, whose parts take the place of rounds."""
        is_soak = plan.slo_window_s or plan.abort_early or ((plan.duration_s or 0) >= SOAK_S and not plan.budget_s)
        return Compare.pacing(plan, targets) if plan.slos and not is_soak else Pacing(1, False, None, 1)


def _script(planner: Planner) -> Script[None]:
    planner.announce()
    for position, name in enumerate(planner.profiles):
        workload = yield from planner.settle(name)
        profiles_left = len(planner.profiles) - position
        until_s = planner.budget.left_s * (1 - 1 / profiles_left)
        if not planner.is_adaptive:
            yield from planner.rounds([workload], range(1, planner.plan.rounds + 1))
            planner.stop("rounds")
        elif planner.runs_in_blocks:
            yield from planner.rounds([workload], rounds_that_fit(planner, [workload], 1 / profiles_left))
            planner.stop("budget")
        else:
            digests = []
            if clauses_of(planner.manifest.question, name):
                digests = yield from slo_rounds(planner, workload, planner.targets, until_s)
            if len(planner.targets) > 1:
                yield from _rank(planner, workload, digests, until_s)


def _rank(planner: Planner, workload: Workload, digests: list[Digest], until_s: float) -> Script[None]:
    """After the first round, only the targets whose place in the order is still open go on."""
    question, first = planner.manifest.question, max((each.info.round for each in digests), default=0) + 1
    turns = Turns(planner, workload, 1 / len(planner.profiles), [each for each in digests if each.is_valid])
    for number in range(first, first + ANALYSES):
        targets = planner.targets
        if digests:
            trials = {each.label: compared_trials(question, digests, each.label, workload.name) for each in targets}
            # A target with no valid trial cannot be placed, so the whole round is run again.
            is_spoiled = not all(any(each.is_valid or each.crashed for each in own) for own in trials.values())
            undecided = list(trials) if is_spoiled else undecided_targets(trials, question)
            if not (targets := [each for each in targets if each.label in undecided]):
                return planner.stop("decided")
        if (digests and planner.budget.left_s <= until_s) or not (played := (yield from turns.play(number, targets))):
            break
        digests += played
    return planner.stop("budget")
