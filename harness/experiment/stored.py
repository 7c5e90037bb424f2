"""A gate's side that was measured earlier: `FOLDER`, or `FOLDER:LABEL` for one of several targets."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from harness.analysis.groups import By, group_names
from harness.analysis.verdicts.standing import died
from harness.errors import InputError, unknown
from harness.experiment import values
from harness.experiment.manifest import new_manifest
from harness.experiment.options import options_from
from harness.experiment.question import Criteria, Groups
from harness.experiment.settings import Settings, as_arguments, checked, listed
from harness.results.folder import ResultsFolder
from harness.results.records import Manifest, Origin, ProfileInfo, TargetInfo
from harness.results.trial import Trial
from harness.traffic.catalog import ALL
from targets.settings import BUILT_IN, MODES

SHARED_KEYS = (
    "prompt_tokens",
    "output_tokens",
    "length_scale",
    "inputs_per_request",
    "stream",
    "ignore_eos",
    "api",
    "loop",
    "timeout",
    "requests",
)
UNCOMPARED = re.compile(r"description|api|lengths\.\d+\.prompts")
"""A file is known by its digest, wherever it lies."""


@dataclass(frozen=True)
class Stored:
    name: str
    label: str | None
    """As the user gave it."""
    manifest: Manifest
    target: TargetInfo
    trials: list[Trial]

    @property
    def origin(self) -> Origin:
        return self.target.origin or Origin(self.manifest.created, self.manifest.machine)

    @property
    def profiles(self) -> dict[str, ProfileInfo]:
        return {profile.name: profile for profile in self.manifest.profiles}

    @property
    def rounds(self) -> int:
        """A gate's first look, as its extension may have covered only some metrics."""
        return self.manifest.question.looks[0]

    def groups(self, profile: str) -> Groups:
        trials = [trial for trial in self.trials if trial.info.profile == profile]
        return {
            by: sorted({name for each in trials for name in group_names(by, each.records, each.info).unique()})
            for by in get_args(By)
        }

    def settings(self) -> Settings:
        """Its workload, for the other side to repeat. No file or download, so that a folder cannot ask for one."""
        first, given = self.manifest.profiles[0].settings, self.manifest.settings.get("sources", {})
        model = self.manifest.settings.get("request", {}).get("model")
        return checked(
            {key: first.get(key) for key in SHARED_KEYS}
            | {key: given.get(key) for key in ("arrivals", "burstiness")}
            | {
                "profile": list(self.profiles),
                "model": model if model in BUILT_IN else None,
                "seed": self.trials[0].info.seed,
                "rounds": self.rounds,
            }
        )

    def paces(self) -> dict[str, Settings]:
        paces = {}
        for name, profile in self.profiles.items():
            pace = {key: profile.settings.get(key) for key in ("rate", "concurrency")}
            pace |= {key: profile.settings.get(f"{key}_s") for key in ("duration", "warmup", "cooldown")}
            if profile.settings.get("requests"):
                pace["duration"] = self.manifest.settings.get("duration_s")
            paces[name] = checked(pace)
        return paces

    def saturating(self, profile: str) -> list[Trial]:
        return [
            each
            for each in self.trials
            if each.info.profile == profile and each.info.kind == "probe" and each.info.round
        ]

    def require_rounds(self, rounds: int) -> None:
        if rounds > self.rounds:
            raise InputError(
                f"{self.name} has {self.rounds} of the {rounds} rounds needed: store it with --rounds {max(rounds, 5)}"
            )

    def require_profiles(self, names: Iterable[str]) -> None:
        if missing := set(names) - self.profiles.keys():
            ran = f"it ran {', '.join(self.profiles)}, and not {', '.join(sorted(missing))}"
            raise InputError(f"{self.name} has another workload: {ran}. Give the same --profile")

    def require_workload(self, others: Mapping[str, ProfileInfo]) -> None:
        self.require_profiles(others)
        for name, other in others.items():
            if differences := workload_differences(self.profiles[name], other):
                raise InputError(f"{self.name} has another workload: in {name}, {'; '.join(differences[:6])}")


def workload_differences(there: ProfileInfo, here: ProfileInfo) -> list[str]:
    theirs, ours = dict(_flat(there.settings)), dict(_flat(here.settings))
    keys = [key for key in theirs | ours if theirs.get(key) != ours.get(key) and not UNCOMPARED.fullmatch(key)]
    return [f"{key} is {theirs.get(key)} there and {ours.get(key)} here" for key in keys]


def read_stored(text: str) -> Stored | None:
    """None if the text names no folder. A mode's name is the mode, even beside a folder of that name."""
    named = re.fullmatch(r"([\w.-]+)=(.+)", text)
    label, text = named.groups() if named else (None, text)
    name, _, chosen = text.partition(":")
    path = Path(name).expanduser()
    if name in MODES or chosen.startswith("//") or name.lower().endswith((".toml", ".py")):
        return None
    if not path.is_dir() and "/" not in name:
        return None
    results = ResultsFolder(path)
    manifest = results.read_manifest()
    targets = {target.label: target for target in manifest.targets}
    if manifest.question.finds_rate:
        raise InputError(f"{path} is a capacity search, at many rates: gate on the results of bench run")
    if chosen and chosen not in targets:
        raise unknown(f"target in {path}:", chosen, targets)
    if not chosen and len(targets) != 1:
        raise InputError(f"{path} holds {', '.join(targets)}: name one, as in {path}:{next(iter(targets), 'LABEL')}")
    target = targets[chosen] if chosen else manifest.targets[0]
    infos = {folder: folder.read_info() for folder in results.finished_trials()}
    trials = [folder.read() for folder, info in infos.items() if info.target == target.label]
    if not trials or not manifest.profiles:
        raise InputError(f"{path} holds no finished trial of {target.label}: run it again")
    ran = Counter(trial.info.profile for trial in trials if trial.info.kind == "round")
    if any(ran[name] < manifest.question.looks[0] for name in manifest.question.rules) and not any(map(died, trials)):
        raise InputError(f"{path} was stopped before {target.label} had all its rounds: run it again")
    return Stored(text, label, manifest, target, trials)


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
        chosen = [
            Path(each).stem
            for given in listed(settings.get("profile"))
            for each in (ALL if given == "all" else [given])
        ]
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
                stated[key if key == "timeout" else f"{key}_s"] = values.seconds(f"--{key}", settings[key], True)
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


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for inner, each in value.items() if isinstance(value, dict) else enumerate(value, 1):
            yield from _flat(each, f"{key}.{inner}" if key else str(inner))
    elif value is not None and (key, value) not in (("arrivals", "poisson"), ("arrivals", "gamma")):  # both are implied
        yield key, float(f"{value:.9g}") if isinstance(value, float) else value
