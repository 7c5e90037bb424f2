"""Rounds that go on until a question is decided, or the budget is spent."""

import math
from collections.abc import Sequence
from statistics import fmean

from harness.analysis.digest import Digest
from harness.analysis.summary import trials_of
from harness.analysis.verdicts.clauses import ANALYSIS_ROUNDS, slo_checks
from harness.analysis.verdicts.doubts import withheld_doubts
from harness.analysis.verdicts.health_checks import worst
from harness.analysis.verdicts.rules import clauses_of
from harness.endpoints.target import Target
from harness.store.records import Role
from harness.studies.planner import TRIAL_TIME_PER_WINDOW, Planner
from harness.studies.slicing import longer_if_unsettled, sliced
from harness.studies.study import PlannedTrial, Script
from harness.traffic.slices import Slicing
from harness.traffic.workload import Workload

ANALYSES = 8
"""A comparison is analysed after each of at most this many rounds."""
SLICED_ROUNDS = 6
"""The sliced rounds are sized so that about this many use up the budget."""
MAX_ROUND_GROWTH = 2
"""A round may take this many times its share of the budget, if that lets it be played in slices."""


class Turns:
    """The rounds of one workload, in which the targets take turns: in slices where that is faithful, else unbroken.

    The first round is always unbroken. It gives the absolute figures, and shows how long the queues take to settle.
    """

    def __init__(self, planner: Planner, workload: Workload, share: float, basis: Sequence[Digest] = ()) -> None:
        """`share` is this workload's part of the budget. A saturating workload has probes as its `basis`."""
        self.workload, self._planner = workload, planner
        self._round_s = share * planner.budget.limit_s / (SLICED_ROUNDS + 1)
        self._latest = {each.info.target: each for each in basis}
        self._time_ratio = 1.0

    def play(self, number: int, targets: Sequence[Target], restart: bool = False) -> Script[list[Digest]]:
        """Play one round. Return no trials if the budget has no room for it."""
        planner, basis = self._planner, [self._latest[each.label] for each in targets if each.label in self._latest]
        round_s, left_s = (each / len(targets) for each in (self._round_s, planner.budget.left_s))
        can_slice = len(basis) == len(targets) and planner.can_interleave
        if can_slice and sliced(self.workload, basis, round_s, MAX_ROUND_GROWTH * round_s):
            time_s = min(round_s, left_s) / self._time_ratio
            if not (choice := sliced(self.workload, basis, time_s, left_s / self._time_ratio)):
                return []
            return (yield from self._play_sliced(number, targets, *choice, restart))
        if basis and "duration" not in planner.plan.given:
            self.workload = longer_if_unsettled(
                self.workload, basis, planner.budget.left_s / len(targets) / TRIAL_TIME_PER_WINDOW
            )
        if number > 1 and not planner.fits([self.workload], len(targets)):
            return []
        digests = yield from planner.rounds([self.workload], range(number, number + 1), targets, restart=restart)
        self._latest |= {each.info.target: each for each in digests if each.is_valid}
        return list(digests)

    def _play_sliced(
        self, number: int, targets: Sequence[Target], workload: Workload, slicing: Slicing, restart: bool
    ) -> Script[list[Digest]]:
        if not self._planner.fits([workload], len(targets)):
            return []
        role: Role = "saturating" if workload.fills_queue else "sliced"
        title = f"{'peak' if workload.fills_queue else 'round'} {number}"
        digests = yield from self._planner.run(
            *(
                PlannedTrial(title, each, workload, role, number, slicing, restart and each.restarts_quickly)
                for each in targets
            )
        )
        # The drains are only estimated, so later rounds are corrected by how long this one really took.
        self._time_ratio = max(1, fmean(each.info.load_s or 0 for each in digests) / slicing.expected_s)
        return list(digests)


def rounds_that_fit(planner: Planner, workloads: Sequence[Workload], share: float) -> range:
    """For targets that run in blocks, whose number of rounds must be chosen beforehand."""
    round_s = len(planner.targets) * sum(each.timing.duration_s for each in workloads) * TRIAL_TIME_PER_WINDOW
    return range(1, max(2, min(math.floor(share * planner.budget.left_s / round_s), 2 * ANALYSES)) + 1)


def slo_rounds(
    planner: Planner, workload: Workload, targets: Sequence[Target], until_s: float, earlier: Sequence[Digest] = ()
) -> Script[list[Digest]]:
    """Run unbroken rounds until each target's SLO is decided, or the budget has only `until_s` left."""
    question, digests = planner.manifest.question, list(earlier)
    clauses, count = (
        clauses_of(question, workload.name),
        len(targets) * sum(len(each.slos) for each in question.rules.values()),
    )

    def is_open(target: Target) -> bool:
        own = [each for each in trials_of(digests, target.label, workload.name) if each.info.role == "measured"]
        checks = slo_checks(target.label, workload.name, clauses, own, question, count)
        valid, verdict = sum(each.is_valid for each in own), worst(check.verdict for check in checks)
        if verdict == "fail" and (valid > 1 or any(each.crashed for each in own)):
            return False
        if valid > 1 and any(withheld_doubts([each.metric for each in clauses], own)):
            return False
        return len(own) < ANALYSIS_ROUNDS[-1] and not (verdict == "pass" and valid in ANALYSIS_ROUNDS)

    number = max((each.info.round for each in digests), default=0)
    while open_targets := list(filter(is_open, targets)):
        needed_s = len(open_targets) * (workload.timing.warmup_s + workload.timing.duration_s)
        if number and planner.budget.left_s - until_s < needed_s:
            planner.stop("budget")
            break
        number += 1
        digests += yield from planner.rounds([workload], range(number, number + 1), open_targets)
    planner.stop("decided")
    return digests[len(earlier) :]
