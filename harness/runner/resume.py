"""Takes up a run that was stopped, in its own results folder."""

import msgspec

from harness.analysis.digest import Digest
from harness.errors import InputError
from harness.store.folder import ResultsFolder
from harness.store.records import Manifest

FinishedTrials = dict[tuple[str, str, int], Digest]
"""By target, profile and round."""


def was_stopped(results: ResultsFolder, manifest: Manifest) -> bool:
    """Whether the folder holds an unfinished run of this command. Raises if that run measured something else."""
    if not (results.path / "manifest.json").is_file():
        return False
    if (stored := results.read_manifest()).command != manifest.command or not stored.ended_early:
        return False
    for name, field in (("flags", "arguments"), ("targets", "targets"), ("traffic", "profiles")):
        if msgspec.json.encode(getattr(stored, field)) != msgspec.json.encode(getattr(manifest, field)):
            cause = f"{results.path} holds an unfinished {stored.command} with other {name}"
            raise InputError(f"{cause}: repeat its command to go on with it, or give --out a new folder")
    return True


def finished_trials(results: ResultsFolder) -> FinishedTrials:
    """A trial that was cut short is moved to `interrupted/`, so that its new run takes its place."""
    finished = {}
    for folder in results.trial_folders():
        if folder.read_info().partial or (trial := Digest.of(folder.read())).crashed:
            results.set_aside(folder)
        else:
            finished[trial.info.target, trial.info.profile, trial.info.round] = trial
    return finished
