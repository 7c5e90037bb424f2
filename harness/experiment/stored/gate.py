"""Stored sides in a gate."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from harness.analysis.validity import died
from harness.experiment.manifest import new_manifest
from harness.experiment.plan import values
from harness.experiment.plan.options import options_from
from harness.experiment.plan.question import Criteria
from harness.experiment.plan.settings import Settings, as_arguments, listed
from harness.experiment.stored.side import SHARED_KEYS, Stored
from harness.results.folder import ResultsFolder
from harness.results.records import Manifest, ProfileInfo, TargetInfo
from harness.results.trial import Trial
from harness.traffic.catalog import expanded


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
