"""Derive every output from a results folder alone. A live run and `bench report` both come through here."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.analysis.evidence import Evidence
from harness.analysis.join import split_latencies
from harness.analysis.summarize import gather, summarize
from harness.errors import InputError
from harness.report import junit, markdown, spreadsheets, terminal
from harness.report.html import page
from harness.report.notes import run_warnings
from harness.report.tuning import handed_over
from harness.results.folder import ResultsFolder, TrialFolder, as_json, write_file
from harness.results.histogram import interval_log
from harness.results.outcome import Outcome, exit_code
from harness.results.trial import Trial

NARROWEST, WIDEST = 60, 120


def write_outputs(results: ResultsFolder) -> Outcome:
    manifest = results.read_manifest()
    trials = {folder: folder.read() for folder in results.finished_trials()}
    labels = {target.label for target in manifest.targets}
    if not any(
        (trial.info.kind != "probe" and trial.info.target in labels) or manifest.command == "gate"
        for trial in trials.values()
    ):
        raise InputError(f"{results.path} holds no finished trial, so there is nothing to report: run it again")
    evidence = gather(manifest, list(trials.values()))
    summary = summarize(manifest, list(trials.values()), evidence)
    try:
        write_file(results.path / "summary.json", as_json(summary))
        write_file(results.path / "junit.xml", junit.render(summary, manifest))
        for name in ("summary.md", "report.md"):
            write_file(results.path / name, markdown.render(name, summary, manifest).encode())
        for name, data in spreadsheets.render(summary):
            write_file(results.path / name, data)
        for path, data in _trial_files(trials, evidence):
            write_file(path, data)
        write_file(results.path / "report.html", page.render(summary, manifest, evidence).encode())
    except OSError as fault:
        raise InputError(
            f"cannot write in {results.path}: {fault.strerror}; mend that, then run bench report"
        ) from None
    width = max(NARROWEST, min(shutil.get_terminal_size().columns, WIDEST))
    code = exit_code(summary, manifest.question.on_inconclusive, bool(manifest.ended_early))
    text = terminal.render(
        summary, results.path / "report.html", width, run_warnings(summary, manifest), handed_over(summary, manifest)
    )
    return Outcome(results.path, code, summary, text, manifest.ended_early)


def _trial_files(
    trials: Mapping[TrialFolder, Trial], evidence: Mapping[tuple[str, str], Evidence]
) -> Iterator[tuple[Path, bytes]]:
    splits = {
        id(trial): split for each in evidence.values() for trial, split in zip(each.rounds, each.splits, strict=True)
    }
    for folder, trial in trials.items():
        if trial.info.kind != "probe":
            yield folder.path / "latency.hlog", interval_log(trial.succeeded, trial.info.started_at or 0).encode()
            if trial.batches is not None:
                split = splits[id(trial)] if id(trial) in splits else split_latencies(trial)
                named = trial.records[["id"]].join(split.add_suffix("_ms"), how="inner")
                yield folder.path / "split.parquet", named.to_parquet(index=False)
