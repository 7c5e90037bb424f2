"""Derive every output from a results folder alone. A live run and `bench report` both come through here."""

import shutil

import pandas as pd

from harness.analysis.join import NO_SPLITS, split_latencies
from harness.analysis.summarize import summarize
from harness.errors import InputError
from harness.report import junit, markdown, terminal
from harness.results.folder import ResultsFolder, write_file, write_json
from harness.results.histogram import interval_log
from harness.results.outcome import Outcome, exit_code


def write_outputs(results: ResultsFolder) -> Outcome:
    manifest = results.read_manifest()
    trials = {folder: folder.read() for folder in results.finished_trials()}
    splits = {folder: split_latencies(trial) for folder, trial in trials.items() if trial.info.kind != "probe"}
    if not (splits or (trials and manifest.command == "gate")):
        raise InputError(f"{results.path} holds no finished trial, so there is nothing to report: run it again")
    joined = pd.concat([NO_SPLITS, *splits.values()])
    summary = summarize(manifest, list(trials.values()), joined[~joined.index.duplicated()])
    try:
        for folder, split in splits.items():
            trial = trials[folder]
            write_file(folder.path / "latency.hlog", interval_log(trial.succeeded, trial.info.started_at or 0).encode())
            if trial.batches is not None:
                write_file(folder.path / "split.parquet", split.add_suffix("_ms").reset_index().to_parquet())
        write_json(results.path / "summary.json", summary)
        for name in ("report.md", "summary.md"):
            write_file(results.path / name, markdown.render(name, summary, manifest).encode())
        write_file(results.path / "junit.xml", junit.render(summary, manifest))
    except OSError as fault:
        raise InputError(
            f"cannot write in {results.path}: {fault.strerror}; mend that, then run bench report"
        ) from None
    text = terminal.render(summary, results.path / "report.md", max(60, min(shutil.get_terminal_size().columns, 120)))
    return Outcome(
        results.path, exit_code(summary, manifest.question.on_inconclusive, bool(manifest.ended_early)), summary, text, manifest.ended_early
    )
