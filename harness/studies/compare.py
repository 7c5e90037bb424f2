"""Compare targets: every target runs the same rounds of each profile."""

from collections.abc import Sequence
from typing import Self

from harness.settings import Plan
from harness.studies.planner import VERDICT_ROUNDS, Planner
from harness.studies.search_space import varied
from harness.studies.study import Observer, Script, Study

MAX_VARIED = 64


class Compare(Study):
    rounds_without_slo = 3

    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        plan = plan.with_defaults(Plan.of(rounds=VERDICT_ROUNDS if plan.slos else cls.rounds_without_slo))
        planner = Planner(varied(targets, plan, MAX_VARIED) if plan.vary else targets, plan, observer)
        return cls(planner.manifest, _script(planner), planner.requirements)


class Measure(Compare):
    """Measure one target, and judge its SLO if it has one. That is a comparison with no other side."""

    rounds_without_slo = 1


def _script(planner: Planner) -> Script[None]:
    for name in planner.profiles:
        workload = yield from planner.settle(name)
        yield from planner.rounds([workload], range(1, planner.plan.rounds + 1))
