"""Learns a target's rough speed and its batch limit, from bursts that grow."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.analysis.curves import answered_in
from harness.analysis.digest import Digest, trials_of
from harness.endpoints.preflight import scale_to_fit
from harness.endpoints.target import Target
from harness.errors import InputError, TargetError
from harness.plan.shapes import Shapes, Speed, usual_most
from harness.store.manifest import CurveDesign
from harness.studies.experiment import Experiment
from harness.studies.study import PlannedTrial, Script
from harness.traffic.slices import Bursts
from harness.traffic.timing import Burst
from harness.traffic.workload import Workload

SIZING_SHARE = 0.3
"""The search for a batch limit ends once this much of a --budget is spent."""
SELDOM_REACHED_TOKENS = 500
"""A limit this high says little of how long replies are, so one reply is waited for."""
BURST_OVERHEAD_S = 0.015
UNEVEN_SIZES = (3, 5, 7, 11)


class Reach(NamedTuple):
    """The limits of the search for a batch limit."""

    requests: int
    longest_s: float
    prefill_s: float
    """About how long the prompts of one burst may take."""
    deviations: float = 2
    """How far a burst may exceed the mean number in flight under a stated load, in standard deviations."""


FOR_PAIRS = Reach(256, 3, 0.4)
FOR_A_CURVE = Reach(1024, 5, 1.5)
FOR_A_TAIL = FOR_PAIRS._replace(deviations=5)
"""A tail is made in the busiest moments, so its verdict must know whether the server has room for those."""


def climb(experiment: Experiment, target: Target, name: str, reach: Reach, load: Workload | None) -> Script[Speed]:
    """Send larger and larger bursts, until one shows the batch limit. None is larger than `load` would bring."""
    speed = yield from alone(experiment, target, name)
    if not speed.is_known:
        errors = sizing_trials(experiment, target, name)[-1].records.error_message.dropna()
        raise TargetError(f"{target.label} completed no request in its probe: {next(iter(errors), 'none sent')}")
    while size := speed.next_size(_largest_allowed(speed, load, reach), reach.longest_s):
        answered = len(speed.bursts)
        speed = yield from _send(experiment, target, name, [speed.shapes.burst(size, speed, reach.prefill_s)])
        was_refused = len(speed.bursts) == answered
        if was_refused or experiment.spent_s > SIZING_SHARE * (experiment.inputs.plan.budget_s or math.inf):
            break
    return speed


def climb_for_a_model(
    experiment: Experiment, target: Target, name: str, reach: Reach, load: Workload | None
) -> Script[Speed]:
    """The queue model also needs a short prompt, which shows the part of a prefill that every length pays."""
    speed = yield from climb(experiment, target, name, reach, load)
    short = speed.shapes.singles[0]
    if speed.streams and all(each.burst != short for each in speed.bursts):
        speed = yield from _send(experiment, target, name, [short] * 3)
    return speed


def look_for_a_router(experiment: Experiment, target: Target, name: str, speed: Speed) -> Script[None]:
    """Equal replicas that get equal parts of a burst keep in step like one server, so these bursts divide unevenly."""
    sizes = [each for each in UNEVEN_SIZES if each <= speed.largest]
    if sizes and speed.streams and speed.replicas == 1 and not target.info.modes:
        yield from _send(experiment, target, name, [speed.shapes.burst(max(sizes), speed, FOR_A_CURVE.prefill_s)] * 2)


def _largest_allowed(speed: Speed, load: Workload | None, reach: Reach) -> float:
    """Each replica of a fleet is tried as far as one server would be under its share of the load."""
    most = min(reach.requests * speed.replicas, FOR_A_CURVE.requests)
    if not load:
        return most
    if load.concurrency:
        return min(most, load.concurrency)
    on_each = usual_most(speed.in_flight(load.requests_per_s) / speed.replicas, reach.deviations)
    return min(most, on_each * speed.replicas)


def alone(experiment: Experiment, target: Target, name: str) -> Script[Speed]:
    """Time single requests, once. A server's first ones are slow, so the long one is repeated."""
    speed = _speed(experiment, target, name)
    if speed.bursts:
        return speed
    shapes = speed.shapes
    speed = yield from _send(experiment, target, name, [shapes.singles[-1]] * 3)
    if speed.kv_tokens and not target.sends_first_request:
        _require_room_for_turns(experiment.inputs.profiles[name].for_bursts(), target, speed.kv_tokens)
    if speed.bursts and not speed.streams:
        speed = yield from _send(experiment, target, name, [shapes.typical] * 2)
    elif speed.bursts and shapes.mean_output_tokens > SELDOM_REACHED_TOKENS:
        speed = yield from _send(experiment, target, name, [shapes.typical])
    return speed


def _require_room_for_turns(workload: Workload, target: Target, kv_tokens: int) -> None:
    """Any other target is sent the longest turn before its first trial."""
    loads = filter(None, (each.session_load for each in [workload, *workload.tenants]))
    tokens = max((each.longest_tokens for each in loads), default=0)
    if tokens > kv_tokens:
        cause = (
            f"a turn of {workload.name} has {tokens:,} tokens, and the KV cache of {target.label} holds {kv_tokens:,}"
        )
        scale = scale_to_fit(tokens, kv_tokens, workload.overrides.scale)
        raise InputError(f"{cause}: give --length-scale {scale:g}, or raise kv_blocks")


def _send(experiment: Experiment, target: Target, name: str, bursts: list[Burst]) -> Script[Speed]:
    profile = experiment.inputs.profiles[name]
    timeout_s = profile.plan.timeout_for(_speed(experiment, target, name).most_s(bursts[-1]))
    workload = replace(profile.for_bursts(), timeout_s=timeout_s)
    turns = Bursts(bursts, Shapes.of(workload).length_class)
    [trial] = yield from experiment.play(PlannedTrial("sizing", target, workload, "bursts", 0, turns))
    if trial.crashed:
        experiment.observer.say(f"warning: {target.label} crashed with {bursts[-1].requests} requests at once")
    return _speed(experiment, target, name)


def _speed(experiment: Experiment, target: Target, name: str) -> Speed:
    trials = sizing_trials(experiment, target, name)
    bursts = answered_in(trials)
    kv_tokens = trials[-1].info.kv_tokens if trials else None
    return Speed(Shapes.of(experiment.inputs.profiles[name].for_bursts()), bursts, kv_tokens)


def sizing_trials(experiment: Experiment, target: Target, name: str) -> list[Digest]:
    own = trials_of(experiment.digests, target.label, name)
    return [each for each in own if each.info.role == "bursts" and not each.info.round]


def curve_design(
    speeds: dict[str, Speed], sizes: Sequence[int], reach: Reach, spares_each: bool, repeats: int = 1
) -> tuple[CurveDesign, float]:
    """Return the bursts, and about how long one target takes for them. `repeats` is for the single requests."""
    first = next(iter(speeds.values()))
    streams = all(each.streams for each in speeds.values())
    singles = first.shapes.singles if streams else [first.shapes.burst(1, first, reach.prefill_s)]
    bursts = repeats * singles + [first.shapes.burst(each, first, reach.prefill_s) for each in sorted({*sizes} - {1})]
    largest = {label: each.largest for label, each in speeds.items()} if spares_each else {}
    times_s = [
        speed.time_s(burst.requests) + BURST_OVERHEAD_S
        for speed in speeds.values()
        for burst in bursts
        if burst.requests <= speed.largest
    ]
    return CurveDesign(bursts=bursts, streams=streams, largest_burst=largest), sum(times_s) / len(speeds)
