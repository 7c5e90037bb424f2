"""Takes up a run that was stopped, in its own results folder."""

import msgspec
from msgspec.structs import replace

from harness.analysis.digest import Digest
from harness.errors import InputError
from harness.store.folder import ResultsFolder
from harness.store.manifest import Manifest
from harness.store.records import CHECKING
from harness.studies.study import PlannedTrial
from harness.traffic.slices import Bursts
from harness.traffic.timing import Burst

TrialKey = tuple[str, str, str, int, tuple[Burst, ...]]
"""The target, profile, role and round. The trials that size a run share a round, and differ in their bursts."""


def was_stopped(results: ResultsFolder, manifest: Manifest) -> bool:
    """Whether the folder holds an unfinished run of this command. Raises if that run measured something else."""
    if not (results.path / "manifest.json").is_file():
        return False
    stored = results.read_manifest()
    if stored.command != manifest.command or not stored.ended_early:
        return False
    difference = _difference(stored, manifest)
    if difference:
        cause = f"{results.path} holds an unfinished {stored.command} with {difference}"
        raise InputError(f"{cause}: repeat it as it was to go on with it, or give --out a new folder")
    return True


def _difference(stored: Manifest, manifest: Manifest) -> str | None:
    encode = msgspec.json.encode
    if stored.arguments != manifest.arguments:
        return "other flags"
    before, now = ([replace(each, start=None) for each in side.targets] for side in (stored, manifest))
    if encode(before) != encode(now):
        return "other targets"
    for old, new in zip(stored.targets, manifest.targets, strict=True):
        if old.start not in (None, new.start):  # An earlier release did not store it.
            return f"another start command, environment or model for {new.label}"
    return "other traffic" if encode(stored.profiles) != encode(manifest.profiles) else None


def key_of(trial: PlannedTrial) -> TrialKey:
    bursts = trial.turns.bursts if isinstance(trial.turns, Bursts) else ()
    return trial.target.label, trial.workload.name, trial.role, trial.round, tuple(bursts)


def finished_trials(results: ResultsFolder) -> dict[TrialKey, Digest]:
    """One that was cut short moves to `interrupted/`, so that its new run replaces it.

    So do checked requests, whose prompts are new in each run.
    """
    finished: dict[TrialKey, Digest] = {}
    for folder in results.trial_folders():
        info = folder.read_info()
        if info.partial or info.role in CHECKING or (trial := Digest.of(folder.read())).crashed:
            results.set_aside(folder)
        else:
            bursts = tuple(each.burst for each in trial.info.slices if each.burst)
            finished[trial.info.target, trial.info.profile, trial.info.role, trial.info.round, bursts] = trial
    return finished
