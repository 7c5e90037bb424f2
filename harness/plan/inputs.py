"""Reads and checks all that a command was given, before any server is started or contacted."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.endpoints.parse import parse_targets
from harness.endpoints.samples import sample_warnings
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.plan.criteria import Criteria, groups_of, with_room_for_limits
from harness.plan.traffic_checks import check_request_budget, check_workers
from harness.plan.workloads import ProfilePlan, read_traffic
from harness.settings import Plan
from harness.store.manifest import Order
from harness.traffic.rows import Vocabulary
from harness.traffic.workload import Workload
from harness.values import span

TRIAL_TIME_PER_WINDOW = 1.25
"""A trial's warm-up and drain add about this much to its window."""
COUNTING_KEYS = frozenset({"requests", "max_requests"})
LENGTH_KEYS = frozenset({"profile", "prompt_tokens", "output_tokens", "length_scale", "prompts", "replay"})


class Pacing(NamedTuple):
    """A command's defaults for the use of time."""

    rounds: int
    """The rounds that it needs at least. They are also its limit, if requests are counted or it has no budget."""
    budget_s: float | None = None
    """For each profile."""
    holds: int = 1
    """The budget must have room for this many holds of each target, which limits their default length."""


@dataclass(frozen=True)
class Inputs:
    plan: Plan
    pacing: Pacing
    targets: Sequence[Target]
    profiles: Mapping[str, ProfilePlan]
    known_workloads: Mapping[str, Workload | None]
    """The value is None for a profile whose rate depends on a probe or a search."""
    vocabulary: Vocabulary
    criteria: Criteria
    max_rounds: int | None
    """It is None if only the budget limits the rounds."""
    warnings: list[str]

    @property
    def default_budget_s(self) -> float:
        return (self.pacing.budget_s or 0) * len(self.profiles)

    def why_no_bursts(self, targets: Sequence[Target]) -> str | None:
        """Bursts come from this machine, and their number is not known beforehand."""
        if self.plan.remote_workers or self.plan.max_requests:
            return "bursts are not sent with --max-requests or remote workers"
        return next((f"{each.label} waits for full batches" for each in targets if each.awaits_full_batches), None)


def read_inputs(
    texts: Sequence[str],
    plan: Plan,
    pacing: Pacing,
    finds_rate: bool = False,
    paces: Mapping[str, Plan] | None = None,
    points: Mapping[str, Plan] | None = None,
) -> Inputs:
    """`paces` holds further defaults for each profile. With `points`, the one profile is played under each of them."""
    if not paces:  # A stored side has its timeouts already.
        plan = with_room_for_limits(plan)
    targets = parse_targets(texts, plan)
    check_workers(plan, targets)
    sources, vocabulary = read_traffic(plan, finds_rate, bool(paces))
    if points:
        if len(sources) > 1:
            raise InputError("a sweep varies one profile: give a single --profile")
        sources = dict.fromkeys(points, *sources.values())
        paces = points
    if any(each.verbatim_prompts for source in sources.values() for each in source.classes):
        plan = dataclasses.replace(plan, fresh=True)  # A warm server would answer them from its prefix cache.
    if (plan.slos or finds_rate) and not plan.given & LENGTH_KEYS:
        plan = dataclasses.replace(plan, judges_default_lengths=True)
    if plan.replay and not finds_rate and not all(each.is_started for each in targets):
        pacing = pacing._replace(rounds=1, budget_s=None)  # And a URL cannot be restarted.
    has_max_rounds = bool(plan.given & {"rounds", *COUNTING_KEYS}) or not pacing.budget_s
    plan = plan.with_defaults(Plan.of(rounds=pacing.rounds))
    criteria = Criteria.of(plan, {name: groups_of(each, plan) for name, each in sources.items()}, finds_rate)
    criteria.check_streaming(targets)
    budget_s = plan.budget_s or (math.inf if has_max_rounds else (pacing.budget_s or 0) * len(sources))
    holds = (plan.rounds if has_max_rounds else pacing.holds) * len(targets) * len(sources)
    max_window_s = float(f"{budget_s / holds / TRIAL_TIME_PER_WINDOW:.2g}")
    profiles = {}
    for name, source in sources.items():
        own_plan = plan.with_defaults(paces[name]) if paces and name in paces else plan
        profiles[name] = ProfilePlan(name, source, own_plan, targets, criteria.wanted_requests, max_window_s)
    known = {name: None if finds_rate else each.known_workload() for name, each in profiles.items()}
    check_request_budget(list(known.values()), plan, targets)
    timings = [each.timing if each else profiles[name].timing_at(None) for name, each in known.items()]
    if not plan.requests:
        require_room(len(targets) * sum(each.load_s for each in timings), plan)
    warnings = [text for each in sources.values() for text in each.warnings]
    warnings += [text for each in targets for text in sample_warnings(each.spec.samples)]
    return Inputs(
        plan=plan,
        pacing=pacing,
        targets=targets,
        profiles=profiles,
        known_workloads=known,
        vocabulary=vocabulary,
        criteria=criteria,
        max_rounds=plan.rounds if has_max_rounds else None,
        warnings=list(dict.fromkeys(warnings)),
    )


def require_room(round_s: float, plan: Plan) -> None:
    if plan.budget_s and round_s > plan.budget_s:
        cause = f"one round takes {span(round_s)}, which is more than --budget"
        raise InputError(f"{cause}: raise that, or give a shorter --duration")


def order_of(targets: Sequence[Target], plan: Plan) -> Order:
    started = [target for target in targets if target.is_started]
    if plan.fresh and started:
        return "fresh"
    return "together" if all(len(started) <= target.max_up for target in started) else "one_at_a_time"
