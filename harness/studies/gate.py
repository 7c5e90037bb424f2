"""`bench gate`: shuffled pairs of trials, and once more as many for the metrics that they left open."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from harness import values
from harness.analysis.comparison import THROUGHPUT
from harness.analysis.validity import died
from harness.analysis.verdicts.tolerances import gate_checks, should_extend
from harness.endpoints.target import is_running_already
from harness.errors import InputError
from harness.options import options_from
from harness.runner.progress import Progress
from harness.settings import Settings, as_arguments, listed, overlaid
from harness.store.folder import ResultsFolder
from harness.store.records import Manifest, ProfileInfo, TargetInfo
from harness.store.trial import Trial
from harness.studies.criteria import Criteria
from harness.studies.manifest import new_manifest, profile_info
from harness.studies.planner import Experiment
from harness.studies.stored import SHARED_KEYS, Stored, read_stored
from harness.traffic.catalog import built_in_profiles, expanded
from harness.traffic.workload import Workload


def prepare_gate(texts: Sequence[str], settings: Settings, progress: Progress) -> "Gate | StoredGate":
    baseline, candidate = sides = [read_stored(text) for text in texts]
    return (
        StoredGate(texts, baseline, candidate, settings)
        if baseline and candidate
        else Gate(texts, sides, settings, progress)
    )


class Gate:
    def __init__(
        self, texts: Sequence[str], sides: Sequence[Stored | None], settings: Settings, progress: Progress
    ) -> None:
        """At most one side is stored, and the other then repeats its workload."""
        self._stored = stored = sides[0] or sides[1]
        self._trials: list[Trial] = []
        live = [text for text, side in zip(texts, sides, strict=True) if not side]
        if stored:
            self._experiment = experiment = Experiment(
                "gate", live, _repeating(stored, settings), progress, stored.paces()
            )
            stored.require_profiles(experiment.sources)
            stored.require_workload(
                {name: profile_info(each, experiment.options) for name, each in experiment.known.items() if each}
            )
            self._trials = adopt(sides, self._manifest, experiment.criteria)
            self._manifest.arguments = ["gate", *texts, *as_arguments(settings)]
            # As the stored side has them, so that this folder can be the next gate's baseline.
            self._manifest.settings |= {key: stored.manifest.settings.get(key) for key in ("load", "duration_s")}
        else:
            self._experiment = Experiment("gate", live, settings, progress)
        self._settle_throughput(may_saturate="load" in settings)
        self._experiment.reach_targets()

    @property
    def _manifest(self) -> Manifest:
        return self._experiment.manifest

    def run(self, results: ResultsFolder) -> None:
        experiment = self._experiment
        experiment.begin(results)
        for trial in self._trials:
            results.copy_in(trial)
        first, *extended = self._manifest.question.looks
        plans = []
        for name in experiment.sources:
            workloads = [experiment.settle(name), *([self._saturating(name)] if self._saturates(name) else [])]
            plans += workloads
            if len(workloads) > 1:
                experiment.progress.say(f"{name}: and as many at saturation, to gate throughput")
            if not self._pairs(workloads, range(1, first + 1)):
                return
        if extended and should_extend(checks := gate_checks(self._manifest, self._trials)):
            undecided = {
                (check.profile, check.metric == str(THROUGHPUT) and not experiment.options.concurrency)
                for check in checks
                if check.verdict == "inconclusive"
            }
            experiment.progress.say(f"inconclusive after {first} rounds: extending once, to {extended[0]}")
            self._pairs(
                [each for each in plans if (each.name, each.is_probe) in undecided], range(first + 1, extended[0] + 1)
            )

    def _pairs(self, workloads: Sequence[Workload], numbers: range) -> bool:
        """False if a target died, which settles the gate."""
        for pair in self._experiment.rounds(workloads, numbers):
            self._trials += pair
            if any(map(died, pair)):
                return False
        return True

    def _settle_throughput(self, may_saturate: bool) -> None:
        """In an open loop it takes saturating trials, which not every gate may have."""
        experiment = self._experiment
        criteria, options, rules = experiment.criteria, experiment.options, self._manifest.question.rules
        for name in filter(self._saturates, experiment.sources):
            assert criteria.throughput
            has_url = any(map(is_running_already, experiment.targets))
            if options.max_requests:
                criteria.drop(criteria.throughput, rules[name], "--max-requests cannot bound a saturating trial")
            elif has_url and criteria.is_default(criteria.throughput) and not may_saturate:
                criteria.drop(criteria.throughput, rules[name], "a URL is not loaded to saturation unasked")

    def _saturates(self, name: str) -> bool:
        tolerance, known = self._experiment.criteria.throughput, self._experiment.known[name]
        is_gated = tolerance is not None and tolerance.text in self._manifest.question.rules[name].tolerances
        return is_gated and not (known and known.concurrency)

    def _saturating(self, name: str) -> Workload:
        """The same closed loop for both sides, with enough users for either."""
        experiment = self._experiment
        if self._stored:
            probes = self._stored.saturating(name)
        else:
            found = [
                experiment.probe(each, name, must_answer=each is experiment.targets[0]) for each in experiment.targets
            ]
            probes = list(filter(None, found))
        timing = max((each.info.timing for each in probes), key=lambda timing: timing.duration_s)
        return experiment.saturating(name, max(each.info.concurrency or 1 for each in probes), timing)


def _repeating(stored: Stored, settings: Settings) -> Settings:
    if "profile" not in settings and (files := stored.profiles.keys() - built_in_profiles().keys()):
        raise InputError(f"{stored.name} ran {min(files)}, from a file: give it with --profile")
    given = settings | {"extend": False}
    if given.pop("load", None) not in (None, stored.manifest.settings.get("load")):
        raise InputError(f"{stored.name} has its own rate, which the other side repeats: leave out --load")
    stored.require_rounds(max(2, given.get("rounds", 0)))
    return overlaid(stored.settings(), given)


def adopt(sides: Sequence[Stored | None], manifest: Manifest, criteria: Criteria) -> list[Trial]:
    """Puts the stored sides in a gate's manifest, and gives the trials to copy."""
    trials, rules = [], manifest.question.rules
    for position, side in enumerate(sides):
        if side:
            label = side.label or ("baseline", "candidate")[position]
            label += "-2" * any(label == target.label for target in manifest.targets)
            manifest.targets.insert(
                position, TargetInfo(label=label, settings=side.target.settings, origin=side.origin)
            )
            for trial in side.trials:
                if trial.info.profile in rules and (0 < trial.info.round <= manifest.question.looks[0] or died(trial)):
                    trials.append(dataclasses.replace(trial, info=replace(trial.info, target=label)))
    for trial in trials:
        criteria.check_against(trial, manifest)
    stored = list(filter(None, sides))
    for name in rules:
        shapes = [{(each.info.concurrency, each.info.timing) for each in side.saturating(name)} for side in stored]
        is_open = not stored[0].profiles[name].settings.get("concurrency")
        if criteria.throughput and is_open and not (shapes[0] and shapes[0] == shapes[-1]):
            criteria.drop(
                criteria.throughput, rules[name], "the stored results have no saturating trials, or unlike ones"
            )
    return trials


class StoredGate:
    """Of two stored sides. It sends nothing, and needs none of their files."""

    def __init__(self, texts: Sequence[str], baseline: Stored, candidate: Stored, settings: Settings) -> None:
        chosen = [Path(each).stem for each in expanded(listed(settings.get("profile")))]
        names = chosen or list(baseline.profiles | candidate.profiles)
        baseline.require_profiles(names)
        candidate.require_workload({name: baseline.profiles[name] for name in names})
        rounds = settings.get("rounds") or min(baseline.rounds, candidate.rounds)
        stated = {
            key: value
            for key, value in settings.items()
            if key in (*SHARED_KEYS, "rate", "concurrency", "arrivals", "burstiness")
        }
        for key in ("duration", "warmup", "cooldown", "timeout"):
            if key in settings:
                stated[f"{key}_s"] = values.seconds(f"--{key}", settings[key], True)
        for side in (baseline, candidate):
            side.require_rounds(rounds)
            side.require_workload(
                {name: ProfileInfo(name=name, settings=side.profiles[name].settings | stated) for name in names}
            )
        options = options_from({"rounds": rounds, "timeout": baseline.trials[0].info.timeout_s})
        criteria = Criteria("gate", settings)
        question = criteria.question({name: baseline.groups(name) for name in names}, options, [])
        self._manifest = new_manifest("gate", [*texts, *as_arguments(settings)], [], options, question)
        self._manifest.profiles = [baseline.profiles[name] for name in names]
        self._manifest.settings = baseline.manifest.settings
        self._trials = adopt([baseline, candidate], self._manifest, criteria)

    def run(self, results: ResultsFolder) -> None:
        results.write_manifest(self._manifest)
        for trial in self._trials:
            results.copy_in(trial)
