"""Finds out how long a profile's work takes, which settles its rate, its holds and its bursts."""

import dataclasses
import math
from functools import partial
from statistics import fmean

from msgspec.structs import replace

from harness.analysis.queue_fit import LONG_LATENCY_S
from harness.analysis.verdicts.rules import clauses_of
from harness.endpoints.target import Target
from harness.plan.design import Sized
from harness.plan.holds import LongHolds
from harness.plan.inputs import order_of
from harness.plan.shapes import Shapes, Speed, usual_most
from harness.plan.workloads import long_enough
from harness.settings import Plan
from harness.studies.climb import FOR_A_TAIL, FOR_PAIRS, alone, climb, climb_for_a_model, curve_design, sizing_trials
from harness.studies.experiment import Experiment
from harness.studies.peak import probe_peak, required_probe
from harness.studies.stored import Stored
from harness.studies.study import Script
from harness.traffic.workload import Workload

DEFAULT_LOAD = 0.8
MOST_SLOWDOWN = 5
"""Short of saturation, a request seldom takes more than this multiple of its time alone."""
OWN_TIMING = frozenset({"warmup", "requests"})
MIN_LARGEST_FOR_A_MIDDLE = 12
WARMUP_LATENCIES = 1
WINDOW_LATENCIES = 3
TAIL_REQUESTS = 76
LONGEST_WINDOW_FOR_A_TAIL_S = 120
CONVERSATIONS_FOR_A_RATIO, LONGEST_WINDOW_FOR_SESSIONS_S = 40, 60
"""Conversations take long to warm up, so one window that decides is quicker than a second round."""


def with_rate(experiment: Experiment, name: str, default_load: float = DEFAULT_LOAD) -> Script[Workload]:
    """A profile that has no rate gets a fraction of the first target's peak throughput."""
    if workload := experiment.inputs.known_workloads[name]:
        return workload
    profile = experiment.inputs.profiles[name]
    load = experiment.inputs.plan.load or default_load
    experiment.loads[name] = load
    experiment.observer.say(f"{name}: finding peak throughput")
    first = experiment.targets[0]
    peak_rps = yield from rough_peak_rps(experiment, first, name)
    if len(experiment.targets) > 1 and profile.has_sessions and not (yield from is_quick(experiment, first, name)):
        speed = yield from alone(experiment, first, name)
        peak_rps = _without_a_cache(peak_rps, speed, profile.saturating(1, 1))
    return profile.at_rate(load * peak_rps / profile.mean_turns)


def _without_a_cache(peak_rps: float, speed: Speed, workload: Workload) -> float:
    """Bursts have only first turns. One of the targets that are compared may compute every later turn's history too."""
    if workload.has_recorded_sessions or not speed.streams:
        return peak_rps
    schedule = workload.schedule(0, 0)
    turns = schedule["turns"].astype(float)
    turn_tokens = schedule["prompt_tokens"] + speed.generated_fraction * schedule["output_tokens"]
    history_tokens = float((turn_tokens * turns * (turns - 1) / 2).sum() / turns.sum())
    return 1 / (1 / peak_rps + history_tokens * speed.prefill_ms_per_token / 1000 / speed.replicas)


def rough_peak_rps(experiment: Experiment, target: Target, name: str) -> Script[float]:
    """A closed loop measures it best, but with long requests it takes minutes to settle. Then bursts estimate it."""
    if (yield from is_quick(experiment, target, name)):
        probe = yield from required_probe(experiment, target, name)
        return probe.peak_rps
    profile = experiment.inputs.profiles[name]
    if not profile.source.sessions:
        speed = yield from climb(experiment, target, name, FOR_PAIRS, None)
        return speed.peak_rps
    speed = yield from climb_for_a_model(experiment, target, name, FOR_PAIRS, None)
    return LongHolds(speed, profile.plan, []).peak_rps(profile.for_bursts()) * profile.mean_turns


def is_quick(experiment: Experiment, target: Target, name: str, slowdown: float = 1) -> Script[bool]:
    """Whether a request is quick if it takes this multiple of its time alone."""
    if experiment.inputs.why_no_bursts([target]):
        return True
    speed = yield from alone(experiment, target, name)
    if speed.is_known and experiment.inputs.profiles[name].for_bursts().has_recorded_sessions:
        return False  # However quick their turns are, a hold must first join them.
    return not speed.is_known or slowdown * speed.latency_s(1) < LONG_LATENCY_S


def long_holds(experiment: Experiment, target: Target, name: str, most: Workload | None) -> Script[LongHolds | None]:
    """There are none if requests stay quick under load, or if the user set the timing or gave the requests to send.

    `most` is the heaviest load, and no burst is larger than it would bring. Without it, the load comes near the peak.
    """
    profile = experiment.inputs.profiles[name]
    plan = profile.plan
    if plan.given & OWN_TIMING or plan.replay:
        return None
    if (yield from is_quick(experiment, target, name, MOST_SLOWDOWN)):
        return None
    clauses = clauses_of(experiment.manifest.question, name)
    speed = yield from climb_for_a_model(experiment, target, name, FOR_A_TAIL if clauses else FOR_PAIRS, most)
    holds = LongHolds(speed, plan, clauses)
    if not (yield from is_quick(experiment, target, name)):
        return holds
    heaviest = most or profile.at_rate(DEFAULT_LOAD * holds.peak_rps(profile.for_bursts()))
    return holds if holds.latency_s(heaviest) >= LONG_LATENCY_S else None


def for_one_target(experiment: Experiment, workload: Workload) -> Script[Sized]:
    holds = yield from long_holds(experiment, experiment.targets[0], workload.name, workload)
    return with_long_holds(Sized(workload), holds) if holds else Sized(workload)


def with_long_holds(sized: Sized, holds: LongHolds) -> Sized:
    workload = holds.fitted(sized.workload)
    seed_of = partial(holds.typical_seed, workload)
    return sized._replace(workload=workload, latency_s=holds.latency_s(workload), seed_of=seed_of)


def for_a_gate(experiment: Experiment, workload: Workload) -> Script[Sized]:
    """The bursts are sized by the baseline, and the candidate must take them all."""
    if experiment.inputs.why_no_bursts(experiment.targets):
        return Sized(workload, shows=_expected_metrics(experiment, workload))
    baseline = experiment.targets[0]
    speed = yield from climb(experiment, baseline, workload.name, FOR_PAIRS, _most_load(experiment, workload))
    shows = {"ttft"} if any(each.first_ms > 0 for each in speed.bursts) else set()
    if any(each.requests.tpot_ms.notna().any() for each in sizing_trials(experiment, baseline, workload.name)):
        shows.add("tpot")
    sized = _sized(experiment, workload, {baseline.label: speed}, spares_each=False)
    return sized._replace(shows=frozenset(shows))


def like_stored(experiment: Experiment, workload: Workload, stored: Stored) -> Sized:
    """The live side of a gate repeats the stored side's bursts, and its holds."""
    name = workload.name
    if recorded := next((each.info.recorded_sessions for each in stored.holds(name)), None):
        workload = dataclasses.replace(workload, joining=recorded.joining)
    answered = [each.succeeded.latency_ms.mean() / 1000 for each in stored.holds(name) if len(each.succeeded)]
    latency_s = fmean(answered) if answered else 0
    curve = None if experiment.inputs.why_no_bursts(experiment.targets) else stored.curve(name)
    spares_targets = bool(_most_load(experiment, workload))
    if curve and spares_targets:
        most = workload.concurrency or max(1, usual_most(workload.requests_per_s * latency_s))
        curve = replace(curve, bursts=[each for each in curve.bursts if each.requests <= most])
    is_baseline = experiment.manifest.targets[0].origin is not None
    shows = stored.shows(name) if is_baseline else _expected_metrics(experiment, workload)
    seeds = {each.info.round: each.info.seed for each in stored.holds(name)}
    return Sized(workload, curve, stored.bursts_s(name), latency_s, shows, spares_targets, seeds.get)


def for_a_comparison(experiment: Experiment, workload: Workload) -> Script[Sized]:
    """Each target that is up gets bursts only up to its own limit. One that answers none still gets the traffic."""
    inputs = experiment.inputs
    name = workload.name
    is_together = order_of(experiment.targets, inputs.plan) == "together"
    if is_together and not inputs.known_workloads[name]:
        for target in experiment.targets[1:]:  # Only the report needs these peaks, so a URL is spared.
            if target.may_be_saturated and (yield from is_quick(experiment, target, name)):
                yield from probe_peak(experiment, target, name)
    able = [each for each in experiment.targets if not inputs.why_no_bursts([each])]
    speeds = {}
    for target in able if is_together else able[:1]:
        speed = yield from alone(experiment, target, name)
        if speed.is_known:
            most = _most_load(experiment, workload)
            speeds[target.label] = yield from climb(experiment, target, name, FOR_PAIRS, most)
    return _sized(experiment, workload, speeds, spares_each=True) if speeds else Sized(workload)


def _most_load(experiment: Experiment, workload: Workload) -> Workload | None:
    """A URL may have other users, so its bursts stay within the stated load unless --load asked for saturation."""
    may_saturate = experiment.inputs.plan.load or all(each.may_be_saturated for each in experiment.targets)
    return None if may_saturate else workload


def _sized(experiment: Experiment, workload: Workload, speeds: dict[str, Speed], spares_each: bool) -> Sized:
    speed = next(iter(speeds.values()))
    sizes = [each.largest for each in speeds.values()]
    if speed.streams and max(sizes) >= MIN_LARGEST_FOR_A_MIDDLE:
        sizes.append(round(math.sqrt(max(sizes))))
    curve, bursts_s = curve_design(speeds, sizes, FOR_PAIRS, spares_each)
    plan = experiment.inputs.plan
    holds = LongHolds(speed, plan, clauses_of(experiment.manifest.question, workload.name))
    latency_s = holds.latency_s(workload)
    timeout_s = max(dataclasses.replace(holds, speed=each).timeout_s(workload) for each in speeds.values())
    workload = dataclasses.replace(workload, timeout_s=timeout_s)
    sized = Sized(workload, curve, bursts_s, latency_s, spares_targets=bool(_most_load(experiment, workload)))
    if plan.given & OWN_TIMING or (latency_s < LONG_LATENCY_S and not workload.has_recorded_sessions):
        return sized
    if holds.clauses or workload.has_recorded_sessions:
        return with_long_holds(sized, holds)
    return sized._replace(workload=_for_a_ratio(workload, latency_s, plan))


def _for_a_ratio(workload: Workload, latency_s: float, plan: Plan) -> Workload:
    """Both sides share the luck of a hold, so it can be short. Chance must not leave it too few requests for a tail."""
    warmup_s = math.ceil(WARMUP_LATENCIES * latency_s + workload.life_s(latency_s))
    if plan.duration_s:
        return long_enough(workload, warmup_s, 0)
    window_s = max(workload.timing.duration_s, math.ceil(WINDOW_LATENCIES * latency_s))
    if workload.has_sessions and workload.rate_rps:
        longest_s = min(LONGEST_WINDOW_FOR_SESSIONS_S, (plan.budget_s or math.inf) / 8)
        window_s = max(window_s, math.ceil(min(CONVERSATIONS_FOR_A_RATIO / workload.arrivals_per_s, longest_s)))
    if not workload.rate_rps or not workload.timing.warmup_s or workload.has_sessions or workload.arrivals.cycle_s:
        return long_enough(workload, warmup_s, window_s)
    longest_s = plan.budget_s / 4 if plan.budget_s else LONGEST_WINDOW_FOR_A_TAIL_S
    requests = math.ceil(max(workload.rate_rps * window_s, min(TAIL_REQUESTS, workload.rate_rps * longest_s)))
    return dataclasses.replace(long_enough(workload, warmup_s, requests / workload.rate_rps), requests=requests)


def _expected_metrics(experiment: Experiment, workload: Workload) -> frozenset[str]:
    if any(each.spec.stream is False for each in experiment.targets) or workload.inputs_per_request > 1:
        return frozenset()
    return frozenset({"ttft", "tpot"} if Shapes.of(workload).mean_output_tokens > 1 else {"ttft"})
