"""A gate's side that was measured earlier: `FOLDER`, or `FOLDER:LABEL` for one of several targets."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from harness.analysis.digest import Digest, finished, trials_of
from harness.analysis.groups import By, group_names
from harness.analysis.metric import Metric
from harness.endpoints.parse import split_label, unused_name
from harness.errors import InputError, unknown
from harness.plan.criteria import Criteria, Groups
from harness.plan.design import NO_STORED_CURVE, Facts, with_checks
from harness.plan.inputs import Inputs, Pacing, read_inputs
from harness.plan.manifest import new_manifest, profile_info
from harness.settings import WORKLOAD_KEYS, Plan
from harness.store.folder import ResultsFolder
from harness.store.manifest import CurveDesign, Design, Manifest, Origin, ProfileInfo, TargetInfo
from harness.store.partial import first_round
from harness.traffic.catalog import built_in_profiles, expanded
from harness.traffic.rows import Vocabulary
from harness.traffic.timing import MAX_DURATION_S, Burst
from targets.settings import BUILT_IN, MODES, path_from

UNCOMPARED = re.compile(r"(tenants\.\d+\.)?(description|api|lengths\.\d+\.prompts)")
"""These settings may differ between two runs of one workload. A file is identified by its hash, and not its path."""
TIMING_KEYS = ("duration", "warmup", "cooldown", "timeout")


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
        return min(len(self.holds(name)) for name in self.profiles)

    @property
    def timeout_s(self) -> float:
        """The longest, since each profile may have its own."""
        return max(each.info.timeout_s for each in self.trials)

    def holds(self, profile: str) -> list[Digest]:
        return [each for each in trials_of(self.trials, self.target.label, profile) if each.info.role == "measured"]

    def curve(self, profile: str) -> CurveDesign | None:
        """Those of the stored run's bursts that this side answered."""
        sent = self._burst_times_ms(profile)
        if not any(each.requests == 1 for each in sent):
            return None
        curve = self.manifest.design.curves[profile]
        return replace(curve, bursts=[each for each in curve.bursts if each in sent], largest_burst={})

    def shows(self, profile: str) -> frozenset[str]:
        holds = self.holds(profile)
        return frozenset(name for name in ("ttft", "tpot") if not any(map(Metric(name).is_lacking_in, holds)))

    def bursts_s(self, profile: str) -> float:
        return sum(self._burst_times_ms(profile).values()) / 1000

    def _burst_times_ms(self, profile: str) -> dict[Burst, float]:
        bursts = [each for trial in trials_of(self.trials, self.target.label, profile) for each in trial.bursts]
        return {each.burst: each.whole_ms for each in bursts if each.whole_ms > 0}

    def inputs_for(self, live: Sequence[str], plan: Plan, pacing: Pacing) -> Inputs:
        """The inputs with which the live side repeats this side's workload."""
        if not plan.given & {"profile", "replay"}:
            files = self.profiles.keys() - built_in_profiles().keys()
            if files:
                raise InputError(f"{self.name} ran {min(files)}, from a file: give it with --profile or --replay")
        if plan.load not in (None, self.manifest.settings.get("load")):
            raise InputError(f"{self.name} has its own rate, which the other side repeats: leave out --load")
        repeating = dataclasses.replace(plan, load=None, given=plan.given - {"load"}).with_defaults(self.plan())
        if plan.replay:
            repeating = dataclasses.replace(repeating, given=repeating.given - {"profile"})
        if "timeout" not in plan.given:  # Each profile then takes its own from the paces.
            repeating = dataclasses.replace(repeating, given=repeating.given - {"timeout"})
        inputs = read_inputs(live, repeating, pacing, paces=self.paces())
        self.require_profiles(inputs.profiles)
        self.require_requests_like(inputs.targets[0].info)
        known = {name: profile_info(each, repeating) for name, each in inputs.known_workloads.items() if each}
        self.require_workload(known)
        return dataclasses.replace(inputs, vocabulary=self.vocabulary(inputs.vocabulary))

    def groups(self, profile: str) -> Groups:
        trials = [trial for trial in self.trials if trial.info.profile == profile and trial.info.role != "bursts"]
        return {
            by: sorted(
                {name for each in trials for name in group_names(by, each.requests, each.info).dropna().unique()}
            )
            for by in get_args(By)
        }

    def plan(self) -> Plan:
        """Return a plan that repeats the stored workload. It never makes the live side read or download a file."""
        first = self.manifest.profiles[0].settings
        given = self.manifest.settings
        model = given.get("model")
        keys = {key: first.get(key) for key in WORKLOAD_KEYS}
        keys |= {key: given.get(key) for key in ("arrivals", "burstiness")}
        keys |= {
            "profile": list(self.profiles),
            "timeout": self.timeout_s,
            "model": model if model in BUILT_IN else None,
            "seed": self.trials[0].info.seed,
            "rounds": self.rounds,
        }
        return Plan.of(**keys)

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
            pace |= {key: profile.settings.get(f"{key}_s") for key in TIMING_KEYS}
            if profile.settings.get("requests") or pace["duration"] == MAX_DURATION_S:
                pace["duration"] = self.manifest.settings.get("duration_s")
            paces[name] = Plan.of(**pace)
        return paces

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
    theirs = dict(_flat(there.settings))
    ours = dict(_flat(here.settings))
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
    digests = finished(list(map(Digest.of, results.read_trials({target.label}).values())))
    # Slices mean something only beside those of the other side, and the trials of round 0 only sized the run.
    unsliced = [each for each in digests if each.info.role == "bursts" or not each.info.slices]
    # The other side repeats a hold of one round, and must have the same work.
    trials = [first_round(each) for each in unsliced if each.info.round or each.crashed]
    stored = Stored(text, label, manifest, target, trials)
    has_crashed = any(trial.crashed for trial in trials)
    if manifest.ended_early and not has_crashed:
        raise InputError(f"{path} was stopped before {target.label} had all its rounds: run it again")
    if not manifest.profiles or not (stored.rounds or has_crashed):
        raise InputError(f"{path} holds no finished trial of traffic for {target.label}: store one with bench run")
    return stored


def from_stored_sides(baseline: Stored, candidate: Stored, plan: Plan) -> tuple[Manifest, list[Digest]]:
    """A gate of two stored sides sends no load, and needs none of the files that they were run with."""
    chosen = [Path(each).stem for each in expanded(plan.profiles)] if "profile" in plan.given else []
    names = chosen or list(baseline.profiles | candidate.profiles)
    baseline.require_profiles(names)
    baseline.require_requests_like(candidate.target)
    candidate.require_workload({name: baseline.profiles[name] for name in names})
    keys = plan.given & {*WORKLOAD_KEYS, "rate", "concurrency", "arrivals", "burstiness", *TIMING_KEYS}
    stated = {f"{key}_s" if key in TIMING_KEYS else key: plan.value_of(key) for key in keys}
    for side in (baseline, candidate):
        side.require_workload(
            {name: ProfileInfo(name=name, settings=side.profiles[name].settings | stated) for name in names}
        )
    plan = dataclasses.replace(plan, timeout_s=baseline.timeout_s)
    criteria = Criteria.of(plan, {name: baseline.groups(name) for name in names})
    manifest = new_manifest(plan, [], criteria.question)
    manifest.profiles = [baseline.profiles[name] for name in names]
    manifest.stopped_by = "rounds"
    trials = adopt([baseline, candidate], manifest, criteria)
    curves = {}
    for name in names:
        curve = baseline.curve(name)
        if curve and curve == candidate.curve(name):
            curves[name] = curve
    facts = {}
    for name in names:
        requests = min(sum(len(each.measured) for each in side.holds(name)) for side in (baseline, candidate))
        facts[name] = Facts(None if name in curves else NO_STORED_CURVE, baseline.shows(name), requests, requests)
    design = Design(curves=curves)
    manifest.design = with_checks(design, criteria, facts, restarts=False, has_stored_side=True)
    return manifest, trials


def adopt(sides: Sequence[Stored | None], manifest: Manifest, criteria: Criteria) -> list[Digest]:
    """Add the stored sides to the gate's manifest, and return the trials to copy into its folder."""
    trials = []
    for position, side in enumerate(sides):
        if not side:
            continue
        wanted = side.label or ("baseline", "candidate")[position]
        label = unused_name(wanted, [each.label for each in manifest.targets])
        manifest.targets.insert(position, replace(side.target, label=label, origin=side.origin))
        # These are kept, so that this folder can be the next gate's baseline.
        manifest.settings |= {key: side.manifest.settings.get(key) for key in ("load", "duration_s")}
        for trial in side.trials:
            if trial.info.profile in criteria.groups:
                trials.append(dataclasses.replace(trial, info=replace(trial.info, target=label, is_stored=True)))
                criteria.check_against(trials[-1])
    return trials


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for inner, each in value.items() if isinstance(value, dict) else enumerate(value, 1):
            yield from _flat(each, f"{key}.{inner}" if key else str(inner))
    # Poisson and gamma arrivals are left out, because other keys imply them.
    elif value is not None and (key, value) not in (("arrivals", "poisson"), ("arrivals", "gamma")):
        yield key, float(f"{value:.9g}") if isinstance(value, float) else value
