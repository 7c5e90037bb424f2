"""How a study spends the user's time: a fixed number of rounds, or rounds until it knows, within a budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.endpoints.target import Target
from harness.settings import Plan
from harness.values import span

FIXING_KEYS = frozenset({"rounds", "requests", "max_requests"})
"""Giving any of these, or `--no-extend`, asks for a fixed number of rounds."""


class Pacing(NamedTuple):
    """A study's defaults for the use of time."""

    rounds: int
    """The number of rounds when the user fixes the design without giving one."""
    may_extend: bool
    budget_s: float | None
    """For each profile. None means that the study always runs its rounds, and no more."""
    windows: int
    """The budget must hold this many unbroken trials of each target, which limits their default length."""
    min_windows: int | None = None
    """If trials cannot be that short, the default budget grows to hold this many. None means `windows`."""


def is_fixed(plan: Plan) -> bool:
    return bool(plan.given & FIXING_KEYS) or ("extend" in plan.given and not plan.extend)


@dataclass
class Budget:
    limit_s: float
    spent_s: float = 0

    @property
    def left_s(self) -> float:
        return self.limit_s - self.spent_s


def time_notice(
    plan: Plan, is_adaptive: bool, budget_s: float, fixed_s: float | None, targets: Sequence[Target]
) -> str:
    """How long a study may take. `fixed_s` is the time of its planned rounds, if that is known."""
    starts = ", plus the time to start servers" * any(target.is_started for target in targets)
    if is_adaptive:
        return f"this takes at most {span(budget_s)} under load{starts}, and stops as soon as it knows (--budget)"
    if budget_s < (fixed_s or math.inf):
        return f"this takes at most {span(budget_s)} under load{starts}"
    if not fixed_s:
        return "the time that this takes depends on the targets" + ": --budget can bound it" * (not plan.axes)
    size = "about" if plan.rate_rps or plan.concurrency or (plan.axes and plan.duration_s) else "at least"
    return f"this takes {size} {span(fixed_s)} under load{starts}{', or twice that if inconclusive' * plan.extend}"
