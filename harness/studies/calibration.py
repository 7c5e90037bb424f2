"""Fit the simulator's cost model: to a cost curve, to the batches of live trials, or to a stored folder."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from harness.analysis.bursts import mixes_replicas
from harness.analysis.digest import Digest
from harness.endpoints.target import Target
from harness.errors import InputError, TargetError
from harness.plan.holds import LongHolds
from harness.plan.shapes import Speed
from harness.plan.workloads import ProfilePlan
from harness.simulator.cost_model import MIN_BATCHES, SHAPE, fit
from harness.simulator.streams import FIELDS
from harness.store.folder import ResultsFolder
from harness.store.manifest import TERMS, CostModel
from harness.store.records import CANCELLED
from harness.studies.climb import FOR_A_CURVE, climb_for_a_model
from harness.studies.experiment import Experiment
from harness.studies.sizing import is_quick, long_holds
from harness.studies.study import PlannedTrial, Script
from harness.traffic.patience import Patience
from harness.traffic.timing import Timing
from harness.traffic.workload import Workload
from targets.settings import Deployment

LABEL = "calibration"
WINDOWS_S = (2, 8, 32)
LIGHT_LOAD = 0.4
LIGHT_WINDOW_LIMITS_S = (2, 120)
STEADY_ERROR = 0.03
NOISY_PASSES = 3
ONE_SERVER_ONLY = (
    "the replies came from several replicas, and the simulator plays one server: "
    "tune one replica at its own address, with its share of the rate"
)


class Calibration(NamedTuple):
    cost: CostModel
    holds: Mapping[str, LongHolds] = {}
    """For each profile whose requests take seconds."""


def needs_batches(target: Target) -> bool:
    """Whether it has a batch log, or says that it has one. Any other server is calibrated from its cost curve."""
    return bool(target.info.modes or target.spec.simulate_as)


def calibrate(experiment: Experiment, candidates: Mapping[str, Target]) -> Script[Calibration]:
    """Long streams take minutes to fill a server with traffic, so then even one with a batch log is sent bursts."""
    largest = max(candidates.values(), key=lambda target: _size(target.deployment))
    target = dataclasses.replace(largest, label=LABEL)
    profiles = experiment.inputs.profiles
    takes_bursts = not needs_batches(target)
    if not takes_bursts and all(each.deployment.mode == "continuous" for each in candidates.values()):
        for name in profiles:
            if not (yield from is_quick(experiment, target, name)):
                takes_bursts = True
                break
    if not takes_bursts:
        cost = yield from _from_batches(experiment, candidates)
        return Calibration(cost)
    full = {name: each.saturating(_size(target.deployment)[0], 1) for name, each in profiles.items()}
    return (yield from from_bursts(experiment, target, full))


def from_bursts(experiment: Experiment, target: Target, most: Mapping[str, Workload | None]) -> Script[Calibration]:
    """No burst is larger than a profile's workload in `most` would bring. The longest prompts give the costs."""
    speeds = []
    holds = {}
    for name, workload in most.items():
        speed = yield from climb_for_a_model(experiment, target, name, FOR_A_CURVE, workload)
        speeds.append(speed)
        own = yield from long_holds(experiment, target, name, workload)
        if own:
            holds[name] = own
    speed = max(speeds, key=lambda each: each.shapes.long_prompt_tokens)
    return Calibration(_from_curve(speed, experiment.digests[-1].info.kv_tokens), holds)


def _from_curve(speed: Speed, kv_tokens: int | None) -> CostModel:
    if mixes_replicas(speed.bursts):
        raise InputError(ONE_SERVER_ONLY)
    if not (model := speed.model):
        cause = "calibration timed steps at fewer than two batch sizes"
        remedy = "it needs streamed replies of 5 tokens or more, and a load at which two requests run at once"
        raise InputError(f"{cause}: {remedy}. Otherwise try settings live, with bench compare")
    costs_s = {term: getattr(model, field) for term, field in FIELDS.items()}
    return CostModel(
        kind="decoder",
        kv_tokens=kv_tokens,
        cost_ms={name: 1000 * float(costs_s.get(name, 0)) for name in TERMS},
        exponent=1,
        noise=[1],
        overhead_ms=[0],
        batches=0,
        held_out_error=None,
        bursts=len(speed.bursts),
        fitted_up_to=dict.fromkeys(SHAPE, 0.0) | {"sequences": max(each.streams for each in speed.bursts)},
        generated_fraction=speed.generated_fraction,
    )


def _from_batches(experiment: Experiment, candidates: Mapping[str, Target]) -> Script[CostModel]:
    """A machine whose speed drifts gets more passes, since one pass may fall within a single slow or fast period."""
    trials = yield from _one_pass(experiment, candidates)
    cost = fit(trials, _needs_sizes(candidates))
    if (cost.held_out_error or 0) < STEADY_ERROR:
        return cost
    for _ in range(NOISY_PASSES - 1):
        trials += yield from _one_pass(experiment, candidates)
    return fit(trials, _needs_sizes(candidates))


def stored_cost(folder: Path, experiment: Experiment, candidates: Mapping[str, Target]) -> CostModel:
    results = ResultsFolder(folder)
    target = experiment.targets[0]
    manifest = results.read_manifest()
    ours = target.info.settings
    # A folder from an earlier release lacks the keys that were added since.
    newer = {key: ours.get(key) for key in ("attention", "cuda_graphs", "kv_memory_fraction")}
    alike = {
        each.label
        for each in manifest.targets
        if all((newer | each.settings).get(key) == ours.get(key) for key in target.cost_keys)
    }
    if not alike:
        wanted = ", ".join(f"{key}={ours.get(key)}" for key in target.cost_keys)
        raise InputError(f"{folder} has no target with {wanted}: give --calibration a run of that model")
    has_lengths = manifest.settings.get("lengths") == experiment.manifest.settings["lengths"]
    if not has_lengths or experiment.inputs.profiles.keys() - {each.name for each in manifest.profiles}:
        raise InputError(
            f"{folder} ran other profiles or lengths, whose costs may not carry over: leave out --calibration"
        )
    trials = list(map(Digest.of, results.read_trials({*alike, LABEL}).values()))
    predates_paging = any(trial.info.model_kind == "decoder" and not trial.info.attention for trial in trials)
    if predates_paging and ours.get("attention") in ("auto", "paged"):
        experiment.manifest.remarks.append(
            "The calibration was measured before paged attention, so the simulation overstates the cost of long "
            "contexts: leave out --calibration to measure it again."
        )
    return fit(trials, _needs_sizes(candidates))


def _one_pass(experiment: Experiment, candidates: Mapping[str, Target]) -> Script[list[Digest]]:
    """Saturate each mode's largest setting, to time large batches. Then load it lightly, to time small ones."""
    by_size = sorted(candidates.values(), key=lambda target: _size(target.deployment))
    trials = []
    for profile in experiment.inputs.profiles.values():
        for largest in {target.deployment.mode: target for target in by_size}.values():
            target = dataclasses.replace(largest, label=LABEL)
            size = _size(largest.deployment)[0]
            for users in dict.fromkeys([2 * size, max(2, size // 4)]):
                trial = yield from _saturate(experiment, target, profile, users)
                trials.append(trial)
            rate_rps = LIGHT_LOAD * trials[-1].peak_rps
            shortest_s, longest_s = LIGHT_WINDOW_LIMITS_S
            timing = Timing(0.5, min(max(shortest_s, 2 * MIN_BATCHES / rate_rps), longest_s), 0)
            light = _lightly(profile, rate_rps, timing)
            trials += yield from experiment.play(PlannedTrial("calibrate", target, light, "search"))
    return trials


def _lightly(profile: ProfilePlan, requests_per_s: float, timing: Timing) -> Workload:
    workload = profile.at_rate(requests_per_s / profile.saturating(1, 1).mean_turns)
    return _eager(dataclasses.replace(workload, requests=None, timing=timing))


def _eager(workload: Workload) -> Workload:
    """Users who neither pause nor give up, since only the steps that they cause are timed."""
    tenants = [_eager(each) for each in workload.tenants]
    return dataclasses.replace(workload, think_s=0, patience=Patience(), tenants=tenants)


def _saturate(experiment: Experiment, target: Target, profile: ProfilePlan, users: int) -> Script[Digest]:
    for window_s in WINDOWS_S:
        workload = _eager(profile.saturating(users, window_s))
        [trial] = yield from experiment.play(PlannedTrial("calibrate", target, workload, "probe"))
        if trial.placement:
            raise InputError(ONE_SERVER_ONLY)
        failures = trial.measured.error_message[trial.measured.error != CANCELLED].dropna()
        if trial.crashed or (len(failures) and trial.completed_in_window.empty):
            cause = "crashed" if trial.crashed else f"only failed ({failures.iloc[0]})"
            raise TargetError(
                f"in calibration, with {users} in flight, the target {cause}: give --vary smaller batches"
            )
        if len(trial.completed_in_window) >= min(MIN_BATCHES, 4 * users):
            break
    if trial.completed_in_window.empty:
        raise TargetError(f"in calibration, the target completed no request in {window_s} s")
    return trial


def _needs_sizes(candidates: Mapping[str, Target]) -> bool:
    """Whether the cost model must have seen more than one batch size."""
    return any(target.deployment.new_policy().max_batch_size > 1 for target in candidates.values())


def _size(deployment: Deployment) -> tuple[int, float]:
    """Orders settings by their largest batch, and then by higher other limits and shorter waits."""
    numbers = {key: value for key, value in deployment.policy_arguments.items() if isinstance(value, int | float)}
    room = sum(-value if key in ("max_wait_ms", "flush_after_ms") else value for key, value in numbers.items())
    return deployment.new_policy().max_batch_size, room + (deployment.common.kv_blocks or 0)
