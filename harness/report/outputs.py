"""Derive every output from a results folder alone. A live run and `bench report` both come through here."""

import pandas as pd

from harness.analysis.join import split_latencies
from harness.analysis.summarize import summarize
from harness.errors import InputError
from harness.report import markdown
from harness.results.folder import ResultsFolder, write_file, write_json
from harness.results.histogram import interval_log
from harness.results.summary import Summary


def write_outputs(results: ResultsFolder) -> Summary:
    manifest = results.read_manifest()
    trials = {folder: folder.read() for folder in results.finished_trials()}
    splits = {folder: split_latencies(trial) for folder, trial in trials.items() if trial.info.kind == "round"}
    if not splits:
        raise InputError(f"{results.path} holds no finished trial, so there is nothing to report: run it again")
    summary = summarize(manifest, list(trials.values()), pd.concat(splits.values()))
    try:
        for folder, split in splits.items():
            trial = trials[folder]
            write_file(folder.path / "latency.hlog", interval_log(trial.succeeded, trial.info.started_at or 0).encode())
            if trial.batches is not None:
                write_file(folder.path / "split.parquet", split.add_suffix("_ms").reset_index().to_parquet())
        write_json(results.path / "summary.json", summary)
        write_file(results.path / "report.md", markdown.render(summary, manifest).encode())
    except OSError as error:
        raise InputError(
            f"cannot write in {results.path}: {error.strerror}; mend that, then run bench report"
        ) from None
    return summary
