"""Finds out how long a profile's work takes, which settles its rate, its holds and its bursts."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from harness.analysis.digest import Digest
from harness.endpoints.target import Target
from harness.errors import TargetError
from harness.plan.design import LONG_LATENCY_S, Sized
from harness.plan.inputs import order_of
from harness.plan.shapes import Shapes, Speed
from harness.plan.workloads import long_enough
from harness.store.records import CurveDesign
from harness.studies.experiment import Experiment
from harness.studies.peak import probe_peak, required_probe
from harness.studies.study import PlannedTrial, Script
from harness.traffic.slices import Bursts
from harness.traffic.spread import mean_of
from harness.traffic.timing import Burst
from harness.traffic.workload import Workload

DEFAULT_LOAD = 0.8
SIZING_SHARE = 0.3
"""The search for a batch limit ends once this much of a --budget is spent."""
BURST_OVERHEAD_S = 0.015
MIN_LARGEST_FOR_A_MIDDLE = 12
WARMUP_LATENCIES, WINDOW_LATENCIES, TAIL_REQUESTS = 1, 3, 76


class Reach(NamedTuple):
    """The limits of the search for a batch limit."""

    requests: int
    longest_s: float
    prefill_s: float
    """About how long the prompts of one burst may take."""


FOR_PAIRS, FOR_A_CURVE = Reach(256, 3, 0.4), Reach(1024, 5, 1.5)


def with_rate(experiment: Experiment, name: str, default_load: float = DEFAULT_LOAD) -> Script[Workload]:
    """A profile that has no rate gets a fraction of the first target's peak throughput."""
    if workload := experiment.inputs.known_workloads[name]:
        return workload
    profile = experiment.inputs.profiles[name]
    load = experiment.inputs.plan.load or default_load
    experiment.loads[name] = load
    experiment.observer.say(f"{name}: finding peak throughput")
    peak_rps = yield from rough_peak_rps(experiment, experiment.targets[0], name)
    return profile.at_rate(load * peak_rps / mean_of(profile.turns or 1))


def rough_peak_rps(experiment: Experiment, target: Target, name: str) -> Script[float]:
    """A closed loop measures it best, but with long requests it takes minutes to settle. Then bursts estimate it."""
    if (yield from _is_quick(experiment, target, name)):
        return (yield from required_probe(experiment, target, name)).peak_rps
    return (yield from climb(experiment, target, name, FOR_PAIRS, None)).peak_rps


def _is_quick(experiment: Experiment, target: Target, name: str) -> Script[bool]:
    if experiment.inputs.why_no_bursts([target]):
        return True
    speed = yield from _alone(experiment, target, name)
    return not speed.is_known or speed.latency_s(1) < LONG_LATENCY_S


def for_pairs(experiment: Experiment, name: str, default_load: float, sizes_all: bool) -> Script[Sized]:
    """Size a gate or a comparison. With `sizes_all`, each target that is up gets bursts only up to its own limit."""
    inputs = experiment.inputs
    workload = yield from with_rate(experiment, name, default_load)
    targets = experiment.targets
    if sizes_all and not inputs.known_workloads[name] and order_of(targets, inputs.plan) == "together":
        for target in targets[1:]:  # Only the report needs these peaks, so a URL is spared.
            if target.may_be_saturated and (yield from _is_quick(experiment, target, name)):
                yield from probe_peak(experiment, target, name)
    able = [each for each in targets if not inputs.why_no_bursts([each])]
    if not able or (len(able) < len(targets) and not sizes_all):
        return Sized(workload, shows=_expected_metrics(experiment, workload))
    spares_urls = not (inputs.plan.load or all(each.may_be_saturated for each in targets))
    speeds = {}
    for target in able if sizes_all and order_of(targets, inputs.plan) == "together" else able[:1]:
        if sizes_all and not (yield from _alone(experiment, target, name)).is_known:
            continue  # A comparison goes on, and reports its failures.
        speeds[target.label] = yield from climb(experiment, target, name, FOR_PAIRS, workload if spares_urls else None)
    if not speeds:
        return Sized(workload, shows=_expected_metrics(experiment, workload))
    speed = next(iter(speeds.values()))
    largest = max(each.largest for each in speeds.values())
    middle = [round(math.sqrt(largest))] if speed.streams and largest >= MIN_LARGEST_FOR_A_MIDDLE else []
    sizes = [*middle, largest]
    if sizes_all:
        sizes += [each.largest for each in speeds.values()]
    curve, bursts_s = curve_design(speeds, sizes, FOR_PAIRS, sizes_all)
    rate_rps = _requests_per_s(workload)
    latency_s = speed.latency_s(workload.concurrency or speed.in_flight(rate_rps), rate_rps)
    if latency_s >= LONG_LATENCY_S and not inputs.plan.given & {"duration", "warmup", "requests"}:
        workload = _for_long_requests(workload, latency_s)
    shows = {"ttft"} if any(each.first_ms > 0 for each in speed.bursts) else set()
    if any(each.requests.tpot_ms.notna().any() for each in _sizing_trials(experiment, able[0], name)):
        shows.add("tpot")
    return Sized(workload, curve, bursts_s, latency_s, frozenset(shows))


def _for_long_requests(workload: Workload, latency_s: float) -> Workload:
    """There may be time for only one hold, so chance must not leave it too few requests for a tail."""
    warmup_s = math.ceil(WARMUP_LATENCIES * latency_s)
    window_s = max(workload.timing.duration_s, math.ceil(WINDOW_LATENCIES * latency_s))
    if not workload.rate_rps or not workload.timing.warmup_s or workload.turns or workload.arrivals.cycle_s:
        return long_enough(workload, warmup_s, window_s)
    requests = max(TAIL_REQUESTS, math.ceil(workload.rate_rps * window_s))
    return dataclasses.replace(long_enough(workload, warmup_s, requests / workload.rate_rps), requests=requests)


def curve_design(
    speeds: dict[str, Speed], sizes: Sequence[int], reach: Reach, spares_each: bool
) -> tuple[CurveDesign, float]:
    """Return the bursts, and about how long one target takes for them."""
    first = next(iter(speeds.values()))
    streams = all(each.streams for each in speeds.values())
    singles = first.shapes.singles if streams else [first.shapes.burst(1, first, reach.prefill_s)]
    bursts = singles + [first.shapes.burst(each, first, reach.prefill_s) for each in sorted({*sizes} - {1})]
    largest = {label: each.largest for label, each in speeds.items()} if spares_each else {}
    times_s = [
        speed.time_s(burst) + BURST_OVERHEAD_S
        for speed in speeds.values()
        for burst in bursts
        if burst.requests <= speed.largest
    ]
    return CurveDesign(bursts=bursts, streams=streams, largest_burst=largest), sum(times_s) / len(speeds)


def climb(experiment: Experiment, target: Target, name: str, reach: Reach, load: Workload | None) -> Script[Speed]:
    """Send larger and larger bursts, until one shows the batch limit. None is larger than `load` would bring."""
    speed = yield from _alone(experiment, target, name)
    if not speed.is_known:
        errors = _sizing_trials(experiment, target, name)[-1].records.error_message.dropna()
        raise TargetError(f"{target.label} completed no request in its probe: {next(iter(errors), 'none sent')}")
    while size := speed.next_size(min(reach.requests, _most_in_flight(speed, load)), reach.longest_s):
        answered = len(speed.bursts)
        speed = yield from _send(experiment, target, name, [speed.shapes.burst(size, speed, reach.prefill_s)])
        was_refused = len(speed.bursts) == answered
        if was_refused or experiment.spent_s > SIZING_SHARE * (experiment.inputs.plan.budget_s or math.inf):
            break
    return speed


def _most_in_flight(speed: Speed, load: Workload | None) -> float:
    """In an open loop, the number in flight is within two standard deviations of its mean nearly all the time."""
    if not load or load.concurrency:
        return (load and load.concurrency) or math.inf
    mean = speed.in_flight(_requests_per_s(load))
    return math.ceil(mean + 2 * math.sqrt(mean))


def _requests_per_s(workload: Workload) -> float:
    return (workload.rate_rps or 0) * mean_of(workload.turns or 1)


def _alone(experiment: Experiment, target: Target, name: str) -> Script[Speed]:
    """Time single requests, once. A server's first ones are slow, so the long one is repeated."""
    speed = _speed(experiment, target, name)
    if speed.bursts:
        return speed
    shapes = speed.shapes
    speed = yield from _send(experiment, target, name, [shapes.singles[-1]] * 3)
    if speed.bursts and not speed.streams:
        speed = yield from _send(experiment, target, name, [shapes.typical] * 2)
    return speed


def _send(experiment: Experiment, target: Target, name: str, bursts: list[Burst]) -> Script[Speed]:
    workload = experiment.inputs.profiles[name].for_bursts()
    turns = Bursts(bursts, Shapes.of(workload).length_class)
    yield from experiment.play(PlannedTrial("sizing", target, workload, "bursts", 0, turns))
    return _speed(experiment, target, name)


def _speed(experiment: Experiment, target: Target, name: str) -> Speed:
    bursts = [each for trial in _sizing_trials(experiment, target, name) for each in trial.bursts if each.whole_ms > 0]
    return Speed(Shapes.of(experiment.inputs.profiles[name].for_bursts()), bursts)


def _sizing_trials(experiment: Experiment, target: Target, name: str) -> list[Digest]:
    own = [each for each in experiment.digests if (each.info.target, each.info.profile) == (target.label, name)]
    return [each for each in own if each.info.role == "bursts" and not each.info.round]


def _expected_metrics(experiment: Experiment, workload: Workload) -> frozenset[str]:
    if any(each.spec.stream is False for each in experiment.targets) or workload.inputs_per_request > 1:
        return frozenset()
    return frozenset({"ttft", "tpot"} if Shapes.of(workload).mean_output_tokens > 1 else {"ttft"})
