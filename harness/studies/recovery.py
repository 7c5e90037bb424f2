"""Under --retries, the trials that follow a capacity search, and what they add to its summary."""

import math
from collections.abc import Sequence
from dataclasses import replace

from harness.analysis.aftermath import LIFE_WINDOWS, WINDOWS
from harness.analysis.digest import Digest, finished, trials_of
from harness.analysis.findings.storm import storm_after_spike
from harness.analysis.peak import best_probe
from harness.analysis.verdicts.rules import clauses_of
from harness.endpoints.target import Target
from harness.plan.spike import Spiked, SpikeTimes
from harness.plan.workloads import MAX_TRIAL_INPUTS, ProfilePlan
from harness.store.manifest import Manifest
from harness.store.summary import Capacity, Finding, SpikeRecovery, SpikeTrial
from harness.studies.experiment import Experiment
from harness.studies.rate_search import RateSearch
from harness.studies.recovery_search import RecoverySearch, SpikeStep
from harness.studies.replica_needs import replicas_for
from harness.studies.search_plan import Start, Starts
from harness.studies.study import Looks, PlannedTrial, Script
from harness.values import span

MOST_TRIALS = 6
"""The default budget holds this many whole trials for each search. Most end early, so more than that may be played."""
USUAL_TRIALS = 2
LOOKS = 15
LEAST_BETWEEN_LOOKS_S = 8


def recovery_allowance_s(experiment: Experiment, starts: Starts) -> float:
    """The time that the default budget gains for these trials."""
    if not experiment.inputs.plan.retries:
        return 0
    profiles = experiment.inputs.profiles
    return MOST_TRIALS * sum(_times(profiles[name], each).load_s for name in starts for each in starts[name].values())


def time_notice(allowance_s: float) -> str:
    usual = span(allowance_s * USUAL_TRIALS / MOST_TRIALS)
    return f"with --retries, spikes then overload it to find the rate that it recovers from: about {usual} more"


def find_recovery(
    experiment: Experiment, target: Target, name: str, start: Start, found: RateSearch, share_s: float
) -> Script[None]:
    if not (search := _search_after(found, experiment.manifest)):
        return
    profile = experiment.inputs.profiles[name]
    say = experiment.observer.say
    times = _times(profile, start)
    peak_rps = _peak_rps(experiment, target, name, start, found)
    say(f"{name}: searching for the highest rate from which {target.label} recovers after a spike")
    while step := search.next_step(peak_rps, attempts=profile.patience.retries + 1):
        if share_s < times.load_s:
            return
        [trial] = yield from experiment.play(_planned(profile, target, start, search, step, times))
        share_s -= trial.info.load_s or 0
        search = search.after(trial)
        say(f"    {_in_words(search.outline(search.tried[-1]))}")


def add_recovery(capacity: Capacity, found: RateSearch, manifest: Manifest, digests: Sequence[Digest]) -> list[Finding]:
    """Replay the search from its trials. Return its finding, if it saw a storm."""
    holds = found.tries.reported.trials
    if not (search := _search_after(found, manifest)):
        capacity.recovery = SpikeRecovery(reason="no capacity was found to start from")
        return []
    for trial in finished(trials_of(digests, capacity.target, capacity.profile)):
        if trial.info.role == "recovery":
            search = search.after(trial)
    recovery = search.conclusion()
    capacity.recovery = recovery
    capacity.recovers_at_rps = None if recovery.reason else recovery.at_least_rps
    if capacity.launch_rate_rps and capacity.recovers_at_rps and capacity.fleet_size:
        recovery.replicas = replicas_for(capacity.launch_rate_rps, capacity.recovers_at_rps, capacity)
    storms = (storm_after_spike(each, holds, search.capacity_rps) for each in search.failed)
    return list(filter(None, storms))[:1]


def _search_after(found: RateSearch, manifest: Manifest) -> RecoverySearch | None:
    capacity = found.conclusion(was_interrupted=bool(manifest.ended_early))
    if not capacity.max_rps:
        return None
    clauses = clauses_of(manifest.question, capacity.profile)
    return RecoverySearch.of(capacity.max_rps, found.tries.reported.trials, clauses, manifest)


def _times(profile: ProfilePlan, start: Start) -> SpikeTimes:
    workload = profile.at_rate(start.rate_rps or 1)
    return SpikeTimes.of(workload, start.holds.latency_s(workload) if start.holds else 0)


def _peak_rps(experiment: Experiment, target: Target, name: str, start: Start, found: RateSearch) -> float:
    """The most that anything so far has shown the target to serve. It only sizes the spike and places the first try."""
    rates_rps = [point.served_rps for point in found.tries.points]
    turns = experiment.inputs.profiles[name].mean_turns
    probes = [each for each in trials_of(experiment.digests, target.label, name) if each.info.role == "probe"]
    if probe := best_probe(probes):
        rates_rps.append(probe.peak_rps / turns)
    if start.holds:
        rates_rps.append(start.holds.speed.peak_rps / turns)
    return max(rates_rps)


def _planned(
    profile: ProfilePlan, target: Target, start: Start, search: RecoverySearch, step: SpikeStep, times: SpikeTimes
) -> PlannedTrial:
    steady = profile.at_rate(step.rate_rps)
    if start.holds:
        steady = replace(steady, timeout_s=start.holds.timeout_s(steady))
    most_rps = MAX_TRIAL_INPUTS / steady.inputs_per_request / times.spike_s
    workload = Spiked.of(steady, times, min(step.spike_rps, most_rps) / step.rate_rps)
    rounds = min(LOOKS, math.floor(workload.timing.duration_s / LEAST_BETWEEN_LOOKS_S))
    round_s = workload.timing.duration_s / rounds
    earliest_s = times.spike_s + times.watch_s * LIFE_WINDOWS / WINDOWS - 2 * times.attempt_s
    looks = Looks(
        round_s,
        range(max(1, math.ceil(earliest_s / round_s)), rounds + 1),
        delay_s=times.attempt_s,
        is_answered=lambda trial: search.aftermath_of(trial).is_answered,
    )
    title = f"spike, then {step.rate_rps:g}/s"
    return PlannedTrial(title, target, workload, "recovery", len(search.tried) + 1, looks=looks)


def _in_words(trial: SpikeTrial) -> str:
    return {
        "recovered": f"goodput was back after {span(trial.recovery_s or 0)}",
        "not_recovered": f"goodput was not back after {span(trial.watched_s)}",
        "not_overloaded": "the spike did not overload it",
        "invalid": "the load generator fell behind",
        "crash": "it crashed",
    }[trial.outcome]
