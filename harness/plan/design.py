"""Chooses a run's design: its rounds, its looks at the data, its restarts and, for a gate, its checks.

It depends on what the user asked for and on how long the work takes, and never on the noise or on a result.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from harness.analysis.metric import COST, ERROR_RATE, Metric
from harness.analysis.pairing import FALSE_PASS_RISK
from harness.analysis.queue_fit import LONG_LATENCY_S
from harness.analysis.verdicts.rules import parse_tolerance
from harness.analysis.verdicts.tolerances import samples_to_pass
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.plan.criteria import Criteria
from harness.plan.inputs import COUNTING_KEYS, Inputs, order_of, require_room
from harness.plan.shapes import Shapes
from harness.stats.intervals import requests_needed
from harness.stats.spending import risk_at_look
from harness.store.manifest import CurveDesign, Design
from harness.traffic.timing import Timing
from harness.traffic.workload import Workload

MAX_ROUNDS = 1000
SLICED_ROUNDS = 8
"""The rounds of a default budget, if they can be of any length."""
ROUNDS_WITH_STARTS = 3
"""The rounds of a default budget, if each starts a server."""
EVERY_LOOK_UP_TO = 6
LOOK_GROWTH = 1.5
RESTART_ROUNDS = (2, 3, 4, 5)
MIN_BURSTS = 5
SPARE_OF_A_LONG_ROUND = 0.4
"""Queued replies outlast the estimate, and must not cost a run its last round.

An SLO on several targets drains every hold, and cannot pass without all of its rounds, so each gets this much more.
"""
SLO_ROUNDS = 5
ENOUGH_TO_PASS_S = 150
"""An SLO can pass after `SLO_ROUNDS`, or once its holds have lasted this long."""

SCREENED = 3
"""The checked requests that are first sent alone."""
CHECKS_IN_A_ROUND = 80
"""The fewest that are then sent under load. Swaps that strike a tenth of all requests miss so many 1 time in 60."""
LONGEST_REPLY_ALONE_TOKENS = 96
VERIFYING_SHARE = 0.1
"""A gate checks the replies unasked if that takes no more than this share of its time."""

COST_TOLERANCE = "10%"
MEDIAN_TOLERANCE = "25%"
TAIL_TOLERANCE = "50%"
TAIL_PERCENTS = (95, 90, 75)
ERROR_PERCENTS = (1, 2, 3, 5, 10, 20)
SURE_SHARE = 0.8
"""Arrivals are random, so a plan counts on only this share of those that it expects."""
NO_STORED_CURVE = "the stored results have no bursts, or different ones"
TRAFFIC_SHARE, BURST_SHARE = 0.6, 0.4
"""About this much of the rounds' time goes to slices, and to bursts."""
SHORTEST_SLICE_S = 0.25
SLICE_REQUESTS = 3
SLICE_OVERHEAD_S = 0.06


class Sized(NamedTuple):
    """What is known of one profile before the measured load."""

    workload: Workload
    curve: CurveDesign | None = None
    bursts_s: float = 0
    """The time that one target takes for each of the curve's bursts once."""
    latency_s: float = 0
    """The expected latency under the workload, or 0 if it is not known."""
    shows: frozenset[str] = frozenset({"ttft", "tpot"})
    """Which of these two metrics the first target's replies have."""
    spares_targets: bool = False
    """Whether a round's bursts may hold no more requests than the workload would bring in that time."""
    seed_of: Callable[[int], int | None] = lambda round_number: None
    """The seed of each round's holds, if it is not the plan's."""

    @property
    def hold_s(self) -> float:
        """The time of one hold, to its last reply."""
        return self.workload.timing.load_s + self.latency_s

    @property
    def verifying_s(self) -> float:
        """About how long it takes to check one target's replies, if they are right. A full batch doubles a latency."""
        if not self.curve:
            return math.inf
        at_once = max(each.requests for each in self.curve.bursts)
        alone_share = min(1, LONGEST_REPLY_ALONE_TOKENS / Shapes.of(self.workload).mean_output_tokens)
        return self.latency_s * (2 * max(1, CHECKS_IN_A_ROUND / at_once) + SCREENED * alone_share)

    def most_sets(self, round_s: float) -> float:
        """How often a round may repeat the curve's bursts."""
        if not (self.curve and self.spares_targets and self.workload.rate_rps):
            return math.inf
        requests = min(self.workload.requests or math.inf, self.workload.requests_per_s * round_s)
        return requests / sum(each.requests for each in self.curve.bursts)


class Facts(NamedTuple):
    """All that a gate's default checks on one profile may depend on."""

    why_no_curve: str | None
    shows: frozenset[str]
    measured_requests: float
    sent_requests: float
    """These two are planned, for one side over all rounds."""


def choose_design(
    inputs: Inputs,
    targets: Sequence[Target],
    sized: Sequence[Sized],
    spent_s: float = 0,
    growth: int = 1,
    fewest: int | None = None,
) -> Design:
    """`growth` multiplies the default budget. That holds the rounds which the command needs, or the `fewest` given."""
    plan = inputs.plan
    order = order_of(targets, inputs.plan)
    holds_s = len(targets) * sum(each.hold_s for each in sized)
    round_s = holds_s + len(targets) * MIN_BURSTS * sum(each.bursts_s for each in sized)
    is_long = max(each.latency_s for each in sized) >= LONG_LATENCY_S
    if is_long:
        require_room(spent_s + round_s, plan)
    is_one_process = plan.local_workers == 1 and not plan.remote_workers
    may_slice = len(targets) > 1 and order == "together" and is_one_process
    may_slice = may_slice and not (plan.slos or plan.fresh or plan.given & COUNTING_KEYS)
    # A slice would lack the sessions that are under way, and their place in the cache.
    may_slice = may_slice and not any(each.workload.has_recorded_sessions for each in sized)
    budget_s = plan.budget_s
    if inputs.max_rounds:
        rounds = inputs.max_rounds
    else:
        fewest = fewest or inputs.pacing.rounds
        spare_s = SPARE_OF_A_LONG_ROUND * round_s if is_long and fewest > 1 else 0
        needed_s = spent_s + fewest * round_s + spare_s
        budget_s = budget_s or max(growth * inputs.default_budget_s, math.ceil(needed_s))
        rounds = max(1, min(MAX_ROUNDS, math.floor((budget_s - spent_s) / max(round_s, 1))))
        if may_slice and not is_long:  # A larger budget adds rounds, so that an early answer comes no later.
            rounds = min(rounds, math.floor(SLICED_ROUNDS * max(1, budget_s / inputs.default_budget_s)))
        if order == "one_at_a_time" and not plan.budget_s and not all(each.can_pause for each in targets):
            rounds = min(rounds, max(ROUNDS_WITH_STARTS, fewest))
        if is_long and plan.slos and len(targets) > 1 and not plan.budget_s:
            budget_s = max(budget_s, math.ceil(spent_s + rounds * round_s * (1 + SPARE_OF_A_LONG_ROUND)))
    is_limited_by_rounds = inputs.max_rounds and rounds * round_s <= (budget_s or math.inf)
    return Design(
        order=order,
        looks=looks_up_to(rounds),
        first_pass=1 if is_long else first_pass_of([each.workload.timing for each in sized]),
        limit="rounds" if is_limited_by_rounds else "budget",
        budget_s=budget_s,
        round_s=budget_s / rounds if budget_s else inputs.default_budget_s / SLICED_ROUNDS,
        may_slice=may_slice,
        verifies=bool(plan.verify),
        restart_rounds=tuple(range(2, rounds + 1)) if order == "fresh" else (),
        curves={each.workload.name: each.curve for each in sized if each.curve},
    )


def first_pass_of(timings: Sequence[Timing]) -> int:
    return min(SLO_ROUNDS, math.ceil(ENOUGH_TO_PASS_S / max(1, min(each.duration_s for each in timings))))


def looks_up_to(rounds: int) -> tuple[int, ...]:
    """A look costs a share of the risk, and one more round adds little to many, so later looks are further apart."""
    looks = [1]
    while looks[-1] < rounds:
        following = looks[-1] + 1 if looks[-1] < EVERY_LOOK_UP_TO else round(LOOK_GROWTH * looks[-1])
        looks.append(min(rounds, following))
    return tuple(looks)


def gate_design(inputs: Inputs, sized: Sequence[Sized], spent_s: float, has_stored_side: bool) -> Design:
    """The default budget is doubled if it holds too few requests for the highest percentile.

    So it is for short requests to one process a side, whose margin leaves less of each tolerance to the noise.
    """
    restarts = not has_stored_side and all(each.restarts_quickly for each in inputs.targets)
    is_long = max(each.latency_s for each in sized) >= LONG_LATENCY_S
    fewest = 1 if is_long and not inputs.plan.slos else None  # Its tolerances on traffic are wide enough for one.
    for growth in (1, 2):
        design = choose_design(inputs, inputs.targets, sized, spent_s, growth, fewest)
        facts = {each.workload.name: planned_facts(design, each, inputs) for each in sized}
        has_tail = all(_tail_percent(design, each) == TAIL_PERCENTS[0] for each in facts.values())
        is_sliced = design.may_slice and not is_long
        if has_tail and (restarts or not is_sliced):
            break
    if inputs.plan.verify is None and not inputs.why_no_bursts(inputs.targets):
        gate_s = design.budget_s or design.looks[-1] * len(inputs.targets) * sum(each.hold_s for each in sized)
        design = replace(design, verifies=sum(each.verifying_s for each in sized) <= VERIFYING_SHARE * gate_s)
    return with_checks(design, inputs.criteria, facts, restarts, has_stored_side)


def with_checks(
    design: Design, criteria: Criteria, facts: Mapping[str, Facts], restarts: bool, has_stored_side: bool
) -> Design:
    """Make it the design of a gate."""
    tolerances = {}
    not_gated: dict[str, str] = {}
    for name, each in facts.items():
        own = [tolerance.text for tolerance in criteria.tolerances_of(name)]
        if not criteria.tolerances:
            defaults = _default_tolerances(design, each, has_stored_side)
            own = [text for text, cause in defaults.items() if not cause]
            not_gated |= {text: cause for text, cause in defaults.items() if cause}
        metrics = [parse_tolerance(text).metric for text in own]
        if COST in metrics and each.why_no_curve:
            raise InputError(f"cost cannot be judged, as {each.why_no_curve}: leave it out")
        if ERROR_RATE not in metrics:
            own.append(_error_tolerance(design, each))
        tolerances[name] = own
    planned = tuple(each for each in RESTART_ROUNDS if restarts and each <= design.looks[-1])
    return replace(design, tolerances=tolerances, not_gated=not_gated, restart_rounds=design.restart_rounds or planned)


def _default_tolerances(design: Design, facts: Facts, has_stored_side: bool) -> dict[str, str | None]:
    """Each default, with the cause if it cannot apply. The drift since a stored run leaves room only for the widest."""
    cost = TAIL_TOLERANCE if has_stored_side else COST_TOLERANCE
    median = TAIL_TOLERANCE if has_stored_side else MEDIAN_TOLERANCE
    tail = f"p{_tail_percent(design, facts)}={TAIL_TOLERANCE}"
    lacks = {
        name: None if name in facts.shows else f"the baseline's replies have no {name}" for name in ("ttft", "tpot")
    }
    return {
        f"cost={cost}": facts.why_no_curve,
        f"tpot.p50={median}": lacks["tpot"],
        f"latency.p50={median}": None,
        f"latency.{tail}": None,
        f"ttft.{tail}": lacks["ttft"],
    }


def _tail_percent(design: Design, facts: Facts) -> int:
    needed = {each: samples_to_pass(Metric("latency", each), _last_risk(design)) for each in TAIL_PERCENTS}
    return max((each for each in TAIL_PERCENTS if needed[each] <= facts.measured_requests), default=TAIL_PERCENTS[-1])


def _error_tolerance(design: Design, facts: Facts) -> str:
    needed = {each: requests_needed(0, each / 100, _last_risk(design)) or 0 for each in ERROR_PERCENTS}
    provable = [each for each in ERROR_PERCENTS if needed[each] <= facts.sent_requests]
    return f"error_rate={min(provable, default=ERROR_PERCENTS[-1])}%"


def _last_risk(design: Design) -> float:
    return risk_at_look(FALSE_PASS_RISK, design.looks, design.looks[-1], is_last=True)


def planned_facts(design: Design, sized: Sized, inputs: Inputs) -> Facts:
    profiles = len(inputs.profiles)
    longest_s = inputs.plan.duration_s or math.inf
    workload = sized.workload
    rounds = design.looks[-1]
    timing = workload.timing
    rate_rps = SURE_SHARE * (workload.rate_rps or (workload.concurrency or 1) / max(sized.latency_s, 0.001))
    window_s = rounds * timing.duration_s
    if design.may_slice and sized.latency_s < LONG_LATENCY_S:
        slice_s = max(SHORTEST_SLICE_S, 2 * sized.latency_s, SLICE_REQUESTS / rate_rps)
        measured_share = slice_s / (slice_s + 2 * sized.latency_s + SLICE_OVERHEAD_S)
        sliced_s = min(longest_s, TRAFFIC_SHARE * design.round_s / 2 / profiles) * measured_share
        window_s = timing.duration_s + (rounds - 1) * sliced_s
    measured = rounds * workload.requests if workload.requests else rate_rps * window_s
    in_bursts = 0.0
    if sized.curve:
        burst_s = min(longest_s, BURST_SHARE * design.round_s / 2 / profiles)
        fitting = min(burst_s / sized.bursts_s, sized.most_sets(design.round_s))
        sets = MIN_BURSTS if sized.latency_s >= LONG_LATENCY_S else max(MIN_BURSTS, fitting)
        in_bursts = rounds * sets * sum(each.requests for each in sized.curve.bursts)
    sent = measured + rate_rps * timing.warmup_s + in_bursts
    why_no_curve = None if sized.curve else inputs.why_no_bursts(inputs.targets) or NO_STORED_CURVE
    return Facts(why_no_curve, sized.shows, measured, sent)
