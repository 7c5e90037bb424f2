"""A gate's side that was measured earlier: `FOLDER`, or `FOLDER:LABEL` for one of several targets."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from msgspec.structs import replace

from harness.analysis.digest import Digest
from harness.analysis.groups import By, group_names
from harness.endpoints.parse import split_label
from harness.errors import InputError, unknown
from harness.settings import WORKLOAD_KEYS, Plan
from harness.store.folder import ResultsFolder
from harness.store.records import Manifest, Origin, ProfileInfo, TargetInfo
from harness.studies.criteria import Groups
from harness.traffic.rows import Vocabulary
from targets.settings import BUILT_IN, MODES, path_from

UNCOMPARED = re.compile(r"description|api|lengths\.\d+\.prompts")
"""These settings may differ between two runs of one workload. A file is identified by its hash, and not its path."""


@dataclass(frozen=True)
class Stored:
    name: str
    label: str | None
    """The `LABEL=` that the user put before the folder, if any."""
    manifest: Manifest
    target: TargetInfo
    trials: list[Digest]

    @property
    def origin(self) -> Origin:
        return self.target.origin or Origin(self.manifest.created, self.manifest.machine)

    @property
    def profiles(self) -> dict[str, ProfileInfo]:
        return {profile.name: profile for profile in self.manifest.profiles}

    @property
    def rounds(self) -> int:
        """The unbroken rounds of every profile. A fixed gate's extension may have covered only some metrics."""
        question = self.manifest.question
        if not (question.is_adaptive and question.budget_s):
            return question.analysis_rounds[0]
        first_duration_s = {
            each.info.profile: each.info.timing.duration_s
            for each in reversed(self.trials)
            if each.info.role == "measured"
        }
        numbers = [
            {
                each.info.round
                for each in self.trials
                if (each.info.role, each.info.profile, each.info.timing.duration_s) == ("measured", *profile)
            }
            for profile in first_duration_s.items()
        ]
        return max(
            1,
            next(count for count in itertools.count() if not numbers or any(count + 1 not in each for each in numbers)),
        )

    def groups(self, profile: str) -> Groups:
        trials = [trial for trial in self.trials if trial.info.profile == profile]
        return {
            by: sorted({name for each in trials for name in group_names(by, each.records, each.info).unique()})
            for by in get_args(By)
        }

    def plan(self) -> Plan:
        """Return a plan that repeats the stored workload. It never makes the live side read or download a file."""
        first, given = self.manifest.profiles[0].settings, self.manifest.settings
        model = given.get("model")
        return Plan.of(
            **{key: first.get(key) for key in WORKLOAD_KEYS}
            | {key: given.get(key) for key in ("arrivals", "burstiness")}
            | {
                "profile": list(self.profiles),
                "timeout": first.get("timeout_s"),
                "model": model if model in BUILT_IN else None,
                "seed": self.trials[0].info.seed,
                "rounds": self.rounds,
            }
        )

    def vocabulary(self, default: Vocabulary) -> Vocabulary:
        """The words that make a live side's prompts as long as the stored side's, whatever its own server counts."""
        info = self.trials[0].info
        if info.added_tokens is None:
            return replace(default, is_final=True)
        return Vocabulary.counted(info.tokens_per_word, info.added_tokens)

    def paces(self) -> dict[str, Plan]:
        """The rate or concurrency, and the timing, of each profile."""
        paces = {}
        for name, profile in self.profiles.items():
            pace = {key: profile.settings.get(key) for key in ("rate", "concurrency")}
            pace |= {key: profile.settings.get(f"{key}_s") for key in ("duration", "warmup", "cooldown")}
            if profile.settings.get("requests"):
                pace["duration"] = self.manifest.settings.get("duration_s")
            paces[name] = Plan.of(**pace)
        return paces

    def saturating(self, profile: str) -> list[Digest]:
        return [each for each in self.trials if each.info.profile == profile and each.info.role == "saturating"]

    def require_rounds(self, rounds: int) -> None:
        if rounds > self.rounds:
            raise InputError(
                f"{self.name} has {self.rounds} of the {rounds} rounds needed: store it with --rounds {max(rounds, 5)}"
            )

    def require_profiles(self, names: Iterable[str]) -> None:
        if missing := set(names) - self.profiles.keys():
            ran = f"it ran {', '.join(self.profiles)}, and not {', '.join(sorted(missing))}"
            raise InputError(f"{self.name} has another workload: {ran}. Give the same --profile")

    def require_requests_like(self, other: TargetInfo) -> None:
        if differences := self.target.request_differences(other):
            cause = f"its requests and those of {other.label} differ in {', '.join(differences[:6])}"
            raise InputError(f"{self.name} has another workload: {cause}. Give both sides the same")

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
    """Return None if the text names no folder. A mode's name means the mode, even if a folder has that name."""
    label, text = split_label(text)
    name, _, chosen = text.partition(":")
    path = path_from(name)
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
    trials = [
        Digest.of(trial)
        for trial in results.read_trials({target.label}).values()
        if not (trial.info.partial or trial.info.slices)
    ]
    if not trials or not manifest.profiles:
        raise InputError(f"{path} holds no finished trial of {target.label}: run it again")
    ran = Counter(trial.info.profile for trial in trials if trial.info.role == "measured")
    was_stopped = manifest.question.is_adaptive and manifest.ended_early
    if (
        was_stopped or any(ran[name] < manifest.question.analysis_rounds[0] for name in manifest.question.rules)
    ) and not any(trial.crashed for trial in trials):
        raise InputError(f"{path} was stopped before {target.label} had all its rounds: run it again")
    return Stored(text, label, manifest, target, trials)


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for inner, each in value.items() if isinstance(value, dict) else enumerate(value, 1):
            yield from _flat(each, f"{key}.{inner}" if key else str(inner))
    # Poisson and gamma arrivals are left out, because other keys imply them.
    elif value is not None and (key, value) not in (("arrivals", "poisson"), ("arrivals", "gamma")):
        yield key, float(f"{value:.9g}") if isinstance(value, float) else value
