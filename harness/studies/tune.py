"""`bench tune`: calibrate, search in simulation, and confirm the best few live."""

import dataclasses
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

from harness.analysis.peak import probe_rps
from harness.analysis.validity import died
from harness.analysis.verdicts.clauses import slo_checks
from harness.analysis.verdicts.health_checks import worst
from harness.analysis.verdicts.rules import clauses_by_profile
from harness.endpoints.target import ReferenceTarget, Target, parse_targets, split_label
from harness.errors import InputError, TargetError
from harness.runner.progress import Progress
from harness.settings import Settings, as_arguments, listed
from harness.simulator.cost_model import FEWEST_BATCHES, fit
from harness.simulator.search import Simulator, distinct
from harness.store.folder import ResultsFolder
from harness.store.records import CANCELLED, CostModel, Prediction, Simulation
from harness.store.trial import Trial
from harness.studies.capacity import search_profile
from harness.studies.manifest import target_info
from harness.studies.planner import Experiment
from harness.studies.rate_search import rounded_rps
from harness.studies.search_space import varied
from harness.traffic.timing import Timing
from harness.traffic.workload import Workload
from targets.settings import Deployment, parse_setup

MOST_SETTINGS, FINALISTS = 2000, 3
CALIBRATION = "calibration"
CALIBRATION_WINDOWS_S = (2, 8, 32)
CALM_LOAD, CALM_S = 0.4, (2, 120)
STEADY_ERROR, NOISY_PASSES = 0.03, 3
FIRST_OF_PREDICTED = 0.6


class Tune:
    def __init__(self, texts: Sequence[str], settings: Settings, progress: Progress) -> None:
        if not settings.get("slo"):
            raise InputError("tuning needs a goal: give --slo, like 'latency.p95<100ms'")
        if "max_requests" in settings or settings.get("inputs_per_request", 1) > 1:
            raise InputError("tuning takes neither --max-requests nor --inputs-per-request: use bench compare --vary")
        texts = list(dict.fromkeys(split_label(text)[1] for text in texts))
        self.experiment = experiment = Experiment("tune", texts, settings, progress)
        self._finds_rate = not experiment.options.load and not any(experiment.known.values())
        if self._finds_rate:
            experiment = self.experiment = Experiment("capacity", texts, settings, progress)
        experiment.manifest.command, experiment.manifest.arguments = "tune", ["tune", *texts, *as_arguments(settings)]
        flags = experiment.options.request
        names = dict.fromkeys([*varied(texts, listed(settings.get("vary")), flags, MOST_SETTINGS), *texts])
        self._targets = {name: parse_targets([name], flags)[0] for name in names}
        self.settings = {name: _deployment(target) for name, target in self._targets.items()}
        if len(self.settings) < 2:
            raise InputError("there is only one setting to try: give --vary, or another mode")
        if len({repr((each.common.model, each.common.device, each.model_keys)) for each in self.settings.values()}) > 1:
            raise InputError("a simulation has one model, on one device: vary those live, with bench compare --vary")
        self._cost = self._stored_cost(Path(settings["calibration"])) if "calibration" in settings else None
        experiment.reach_targets()

    def run(self, results: ResultsFolder) -> None:
        experiment = self.experiment
        experiment.begin(results)
        workloads = [] if self._finds_rate else [experiment.settle(name) for name in experiment.sources]
        cost = self._cost or self.calibrate()
        experiment.progress.say(
            f"a step's cost fits {cost.batches:,} batches, to {cost.held_out_error:.1%} on those held out; "
            f"simulating {len(self.settings):,} settings"
        )
        starting = [target.label for target in experiment.targets]
        began_s, simulator = time.monotonic(), self.simulator(cost)
        if workloads:
            predictions = simulator.at_rates(self.settings, workloads)
        else:
            saturating = [experiment.saturating(name, 1, Timing(0, 1, 0)) for name in experiment.sources]
            predictions = simulator.for_rate(
                self.settings,
                lambda rps: [experiment.workload_at(rps, name) for name in experiment.sources],
                saturating,
                starting,
            )
        experiment.manifest.simulation = Simulation(
            cost=cost, predictions=predictions, simulation_s=time.monotonic() - began_s
        )
        experiment.targets += [
            self._targets[each.target] for each in distinct(predictions)[:FINALISTS] if each.target not in starting
        ]
        experiment.manifest.targets = list(map(target_info, experiment.targets))
        results.write_manifest(experiment.manifest)
        experiment.progress.say(
            f"simulated in {experiment.manifest.simulation.simulation_s:.0f} s; running {len(experiment.targets)} live"
        )
        if workloads:
            self._confirm(workloads)
        else:
            for name in experiment.sources:
                search_profile(experiment, name, _first_rates(predictions, experiment.targets))

    def simulator(self, cost: CostModel) -> Simulator:
        return Simulator(cost, clauses_by_profile(self.experiment.manifest.question), self.experiment.options.seed)

    def calibrate(self) -> CostModel:
        """A machine whose speed wanders gets more passes, as one may fall within a single slow or quick spell."""
        trials = self._calibration_pass()
        if (cost := fit(trials, self._needs_sizes)).held_out_error < STEADY_ERROR:
            return cost
        for _ in range(NOISY_PASSES - 1):
            trials += self._calibration_pass()
        return fit(trials, self._needs_sizes)

    def _calibration_pass(self) -> list[Trial]:
        """Each mode's widest setting is kept full, for large batches, and then loaded lightly, for small ones."""
        experiment, trials = self.experiment, []
        by_width = sorted(self.settings, key=lambda name: _width(self.settings[name]))
        for profile in experiment.sources:
            for name in {self.settings[name].mode: name for name in by_width}.values():
                target, size = (
                    dataclasses.replace(self._targets[name], label=CALIBRATION),
                    _width(self.settings[name])[0],
                )
                trials += [
                    self._kept_full(target, profile, users) for users in dict.fromkeys([2 * size, max(2, size // 4)])
                ]
                calm = experiment.workload_at(rate_rps := CALM_LOAD * probe_rps(trials[-1]), profile)
                window_s = min(max(CALM_S[0], 2 * FEWEST_BATCHES / rate_rps), CALM_S[1])
                calm = dataclasses.replace(calm, requests=None, timing=Timing(0.5, window_s, 0))
                trials.append(experiment.trial("calibrate", target, calm, 0, "search"))
        return trials

    @property
    def _needs_sizes(self) -> bool:
        return any(each.new_policy().max_batch_size > 1 for each in self.settings.values())

    def _kept_full(self, target: Target, profile: str, users: int) -> Trial:
        experiment = self.experiment
        for window_s in CALIBRATION_WINDOWS_S:
            trial = experiment.trial(
                "calibrate", target, experiment.saturating(profile, users, Timing(window_s / 4, window_s, 0)), 0
            )
            failures = trial.measured.error_message[trial.measured.error != CANCELLED].dropna()
            if died(trial) or (len(failures) and trial.completed_in_window.empty):
                cause = "died" if died(trial) else f"only failed ({failures.iloc[0]})"
                raise TargetError(
                    f"in calibration, with {users} in flight, the target {cause}: give --vary smaller batches"
                )
            if len(trial.completed_in_window) >= min(FEWEST_BATCHES, 4 * users):
                break
        if trial.completed_in_window.empty:
            raise TargetError(f"in calibration, the target completed no request in {window_s} s")
        return trial

    def _stored_cost(self, folder: Path) -> CostModel:
        results = ResultsFolder(folder)
        manifest, ours = results.read_manifest(), target_info(self.experiment.targets[0]).settings
        model_keys = (
            ["program"] if "url" in ours else ["model", "device", *next(iter(self.settings.values())).model_keys]
        )
        # A folder from an earlier release does not name the keys that were added since.
        newer = {key: ours.get(key) for key in ("attention", "cuda_graphs", "kv_memory_fraction")}
        alike = {
            each.label
            for each in manifest.targets
            if all((newer | each.settings).get(key) == ours.get(key) for key in model_keys)
        }
        if not alike:
            wanted = ", ".join(f"{key}={ours.get(key)}" for key in model_keys)
            raise InputError(f"{folder} has no target with {wanted}: give --calibration a run of that model")
        has_lengths = manifest.settings.get("lengths") == self.experiment.manifest.settings["lengths"]
        if not has_lengths or self.experiment.sources.keys() - {each.name for each in manifest.profiles}:
            raise InputError(
                f"{folder} ran other profiles or lengths, whose costs may not carry over: leave out --calibration"
            )
        trials = list(results.read_trials({*alike, CALIBRATION}).values())
        predates_paging = any(trial.info.model_kind == "decoder" and not trial.info.attention for trial in trials)
        if predates_paging and ours.get("attention") in ("auto", "paged"):
            self.experiment.manifest.remarks.append(
                "The calibration was measured before paged attention, so the simulation overstates the cost of long "
                "contexts: leave out --calibration to measure it again."
            )
        return fit(trials, self._needs_sizes)

    def _confirm(self, workloads: Sequence[Workload]) -> None:
        """Once more as many rounds, if none has passed and one still may."""
        experiment, done = self.experiment, 0
        trials: dict[tuple[str, str], list[Trial]] = {}
        for rounds in experiment.manifest.question.looks:
            if done:
                experiment.progress.say(f"inconclusive after {done} rounds: extending once, to {rounds}")
            for trial in itertools.chain.from_iterable(experiment.rounds(workloads, range(done + 1, rounds + 1))):
                trials.setdefault((trial.info.target, trial.info.profile), []).append(trial)
            done, clauses = rounds, clauses_by_profile(experiment.manifest.question)
            count = len(experiment.targets) * sum(map(len, clauses.values()))
            verdicts = {
                worst(
                    check.verdict
                    for name, own in clauses.items()
                    for check in slo_checks(target.label, name, own, trials[target.label, name], rounds, count)
                )
                for target in experiment.targets
            }
            if "pass" in verdicts or "inconclusive" not in verdicts:
                return


def _deployment(target: Target) -> Deployment:
    if isinstance(target, ReferenceTarget):
        setup = target.setup
    elif target.spec.simulate_as and target.spec.start:
        setup = parse_setup(target.spec.simulate_as, "synthetic")
    else:
        cause = f"{target.label} cannot be simulated without simulate_as and [start] in its file"
        raise InputError(f"{cause}: add those, or sweep it live with bench compare --vary")
    if len(setup.models) > 1:
        raise InputError(
            f"{target.label} has several models, and a simulation one: sweep it live with bench compare --vary"
        )
    return next(iter(setup.models.values()))


def _width(deployment: Deployment) -> tuple[int, float]:
    """Of those with the largest batch, the one with the most room in every other way, and the least wait."""
    numbers = {key: value for key, value in deployment.policy_arguments.items() if isinstance(value, int | float)}
    room = sum(-value if key in ("max_wait_ms", "flush_after_ms") else value for key, value in numbers.items())
    return deployment.new_policy().max_batch_size, room + (deployment.common.kv_blocks or 0)


def _first_rates(predictions: Sequence[Prediction], targets: Sequence[Target]) -> dict[str, float]:
    rates = {each.target: each.rate_rps or (each.figures["peak_rps"] or 1) / 2 for each in predictions}
    return {target.label: rounded_rps(FIRST_OF_PREDICTED * rates[target.label]) for target in targets}
