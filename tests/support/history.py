"""Nightly runs of the simulator, stored as results folders."""

from msgspec.structs import replace

from harness.store.folder import ResultsFolder
from tests.support.trials import evenly, manifest_of, trial
from tests.support.virtual_clock import settings_of, simulated


def store_night(parent, night, fixed_ms=8, label="main", processor="one", rate_rps=20):
    """The folders' names do not sort in the order of the nights."""
    mode = f"none:model=synthetic,fixed_ms={fixed_ms},per_item_ms=0"
    made = simulated(mode, "steady", rate_rps, 10, night, target=label, started_unix_s=night)
    manifest = manifest_of("run", labels=[label], settings=settings_of(mode))
    manifest.profiles[0].settings["rate"] = rate_rps
    when = {"created": f"2026-03-{night:02}T01:00:00+00:00", "commit": f"{night:02}abcdef99"}
    folder = ResultsFolder.create(parent / f"night-{night}", "run")
    folder.write_run(replace(manifest, **when, machine={"processor": processor, "cores": 2}), [made])
    return folder.path


def store_plain_night(parent, night, command="run", label="main", rate_rps=20, settings=None, probes=False, **request):
    """A run whose requests are all alike. `request` has their `latency_s` and any fields of their records."""
    request = {"latency_s": 0.01} | request
    labels = ["base", label] if command == "gate" else [label]
    trials = [
        trial(evenly(count=200, **request), rate_rps=rate_rps, target=each, started_unix_s=night) for each in labels
    ]
    if probes:
        trials.append(trial(evenly(0.01, 200), role="probe", rate_rps=None, concurrency=4, target=labels[0]))
    manifest = manifest_of(command, labels=labels)
    manifest.profiles[0].settings["rate"] = rate_rps
    folder = ResultsFolder.create(parent / f"night-{night}", command)
    folder.write_run(replace(manifest, created=f"2026-03-{night:02}T01:00:00+00:00", settings=settings or {}), trials)
    return folder.path
