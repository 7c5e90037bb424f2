"""Compare the targets of several results folders, as if one run had measured them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from harness.analysis.digest import Digest
from harness.analysis.summary import warn_of_unlike_sides
from harness.endpoints.parse import unused_name
from harness.errors import InputError
from harness.store.folder import ResultsFolder
from harness.store.manifest import Design, Origin, ProfileInfo, Question, TargetInfo
from harness.studies.stored import workload_differences
from harness.studies.study import Judgement, Study


class SideBySide(Study):
    def judge(self, digests: Sequence[Digest]) -> Judgement:
        summary, evidence = super().judge(digests)
        warn_of_unlike_sides(summary, self.manifest, evidence)
        return Judgement(summary, evidence)


def combine_folders(paths: Sequence[Path]) -> SideBySide:
    """Profiles with the same name but different workloads are kept apart, and never compared. No SLO is judged."""
    sources = [(folder, folder.read_manifest()) for folder in map(ResultsFolder, paths)]
    targets: dict[str, TargetInfo] = {}
    profiles: dict[str, ProfileInfo] = {}
    trials = []
    remarks = []
    early = []
    for folder, manifest in sources:
        if manifest.question.finds_rate:
            raise InputError(f"{folder.path} is a capacity search, at many rates: report it alone")
        labels = {}
        names = {}
        stem = folder.path.resolve().name
        for target in manifest.targets:
            wanted = f"{stem}/{target.label}" if len(manifest.targets) > 1 else stem
            label = unused_name(wanted, targets)
            labels[target.label] = label
            origin = target.origin or Origin(manifest.created, manifest.machine)
            targets[label] = replace(target, label=label, origin=origin)
        for profile in manifest.profiles:
            different = [name for name, other in profiles.items() if workload_differences(other, profile)]
            name = unused_name(profile.name, different)
            names[profile.name] = name
            if name != profile.name:
                differences = "; ".join(workload_differences(profiles[profile.name], profile)[:3])
                remarks.append(
                    f"In {stem}, {profile.name} is a different workload, so it is shown as {name}: {differences}."
                )
            profiles.setdefault(name, replace(profile, name=name))
        if manifest.ended_early:
            early.append(f"in {stem}, {manifest.ended_early}")
        stored = folder.read_trials(labels).values()
        found = [each for each in stored if each.info.profile in names and each.info.role != "bursts"]
        if not found:
            raise InputError(f"{folder.path} holds no measured trial, so there is nothing to report: run it again")
        for trial in found:
            info = replace(trial.info, target=labels[trial.info.target], profile=names[trial.info.profile])
            trials.append(Digest.of(dataclasses.replace(trial, info=info)))
    combined = replace(
        sources[0][1],
        targets=list(targets.values()),
        profiles=list(profiles.values()),
        question=Question(),
        design=Design(),
        stopped_by="rounds",
        ended_early="; ".join(early) or None,
        remarks=remarks,
        simulation=None,
    )
    return SideBySide(combined, stored=trials)
