"""What is settled before a search for a rate: its inputs, where it starts, and its design."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from harness.analysis.verdicts.health_checks import SPARE_TIME
from harness.analysis.verdicts.rules import clauses_of
from harness.endpoints.parse import parse_targets
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.plan.holds import LongHolds
from harness.plan.inputs import TRIAL_TIME_PER_WINDOW, Inputs, Pacing, order_of, read_inputs
from harness.settings import Plan
from harness.store.manifest import Design
from harness.studies.experiment import Experiment
from harness.studies.rate_guides import BELOW_LIMIT, rounded_rps
from harness.studies.sizing import long_holds
from harness.studies.study import Script
from harness.values import as_flag_value, span

FIRST_OF_PEAK, FIRST_OF_MAX_RATE = 0.5, 0.3
"""A search starts at this fraction of the peak throughput, or of `--max-rate`."""
LOOKS = (5, 8, 12, 20)
LONG_LOOKS = (1, 2, 3, 5)
LONG_ATTEMPTS = 10
"""The default budget holds this many steps and rounds of long requests. Without a model, a confirmation takes five."""
WINDOWS_PER_SEARCH = 21
"""The default budget of one search holds this many trials of the shortest default length."""


class Start(NamedTuple):
    """What is known of one target on one profile before its search."""

    rate_rps: float | None
    """The first rate to try. Without one, the target is probed for it."""
    predicted_rps: float | None = None
    holds: LongHolds | None = None


Starts = Mapping[str, Mapping[str, Start]]
"""By profile and target."""


def search_inputs(texts: Sequence[str], plan: Plan, searches: int) -> Inputs:
    """`searches` is the number of targets that will be searched on each profile."""
    window_s = max(each.shortest_default_window_s for each in parse_targets(texts, plan))
    windows = WINDOWS_PER_SEARCH * searches
    pacing = Pacing(LOOKS[0], math.ceil(windows * window_s * TRIAL_TIME_PER_WINDOW), windows // len(texts))
    inputs = read_inputs(texts, plan, pacing, finds_rate=True)
    for name, profile in inputs.profiles.items():
        if profile.for_bursts().has_recorded_sessions and not clauses_of(inputs.criteria.question, name):
            cause = f"the sessions of {name} slow down with the server, so no hold of minutes shows its saturation"
            raise InputError(f"{cause}: give an SLO, such as --slo 'ttft.p90<2s'")
    return inputs


def search_design(inputs: Inputs, targets: Sequence[Target], starts: Starts, spent_s: float) -> Design:
    """The looks are those of each confirmation. The default budget grows with the length of the holds."""
    long_s = long_holds_s(inputs, starts)
    looks: tuple[int, ...] = LONG_LOOKS if long_s else LOOKS
    predicted_rps = {
        name: {label: each.predicted_rps for label, each in own.items() if each.predicted_rps}
        for name, own in starts.items()
    }
    design = Design(
        order=order_of(targets, inputs.plan),
        first_pass=looks[0],
        predicted_rps=predicted_rps,
        verifies=bool(inputs.plan.verify),
    )
    least_s = spent_s + SPARE_TIME * long_s
    if long_s and inputs.plan.budget_s and inputs.plan.budget_s < least_s:
        cause = f"a step of the search and its confirmation take up to {span(least_s)} with requests this long"
        raise InputError(f"{cause}: give --budget {as_flag_value(SPARE_TIME * least_s)}, or leave it out")
    if inputs.max_rounds:
        looks = (*(each for each in looks if each < inputs.max_rounds), inputs.max_rounds)
        return replace(design, looks=looks, budget_s=inputs.plan.budget_s)
    holds_s = sum(each.timing_at(each.source.own_rps).load_s for each in inputs.profiles.values())
    needed_s = max(inputs.pacing.holds * len(inputs.targets) * holds_s, math.ceil(spent_s + LONG_ATTEMPTS * long_s))
    budget_s = inputs.plan.budget_s or max(inputs.default_budget_s, needed_s)
    return replace(design, looks=looks, limit="budget", budget_s=budget_s)


def long_holds_s(inputs: Inputs, starts: Starts) -> float:
    """The time of one step and one confirmation, over all the searches that have long requests."""
    total_s = 0.0
    for name, own in starts.items():
        for start in own.values():
            if start.holds and start.rate_rps:
                workload = inputs.profiles[name].at_rate(start.rate_rps)
                step = start.holds.fitted(workload, is_search=True)
                confirmation = start.holds.fitted(workload)
                total_s += step.timing.load_s + confirmation.timing.load_s
                total_s += 2 * start.holds.latency_s(workload)
    return total_s


def start_of(experiment: Experiment, target: Target, name: str, given_rps: float | None) -> Script[Start]:
    profile = experiment.inputs.profiles[name]
    plan = experiment.inputs.plan
    workload = profile.at_rate(plan.max_rate_rps or given_rps or 1 / profile.mean_turns)
    holds = yield from long_holds(experiment, target, name, workload if plan.max_rate_rps else None)
    if not holds:
        return Start(given_rps)
    if not (predicted_rps := holds.predicted_rps(workload)):
        return Start(given_rps or rounded_rps(FIRST_OF_PEAK * holds.peak_rps(workload)), holds=holds)
    experiment.observer.say(f"{name}: the cost curve of {target.label} predicts a limit of {predicted_rps:.3g}/s")
    first_rps = plan.rate_rps or min(BELOW_LIMIT * predicted_rps, plan.max_rate_rps or math.inf)
    return Start(rounded_rps(first_rps), predicted_rps, holds)
