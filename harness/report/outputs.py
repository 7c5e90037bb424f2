"""Derive every output from a results folder alone. A live run and `bench report` both come through here."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.analysis.evidence import Evidence
from harness.analysis.join import split_latencies
from harness.analysis.summary import gather, summarize
from harness.analysis.validity import died
from harness.errors import InputError
from harness.report import junit, markdown, spreadsheets, terminal
from harness.report.html import page
from harness.report.notes import run_warnings
from harness.report.tuning import configs_of_best
from harness.store.folder import ResultsFolder, TrialFolder, as_json, write_file, writing_in
from harness.store.histogram import interval_log
from harness.store.outcome import Outcome, exit_code
from harness.store.trial import Trial

NARROWEST, WITHOUT_A_TERMINAL, WIDEST = 60, 100, 120


class NothingMeasured(InputError):
    pass


def write_outputs(results: ResultsFolder) -> Outcome:
    manifest, trials = results.read_manifest(), results.read_trials()
    labels = {target.label for target in manifest.targets}
    if not any(
        (info.kind != "probe" and info.target in labels) or (manifest.command == "gate" and died(trial))
        for trial in trials.values()
        for info in [trial.info]
    ):
        raise NothingMeasured(f"{results.path} holds no measured trial, so there is nothing to report: run it again")
    evidence = gather(manifest, list(trials.values()))
    summary = summarize(manifest, list(trials.values()), evidence)
    with writing_in(results):
        write_file(results.path / "summary.json", as_json(summary))
        write_file(results.path / "junit.xml", junit.render(summary, manifest))
        for name in ("summary.md", "report.md"):
            write_file(results.path / name, markdown.render(name, summary, manifest).encode())
        for name, data in spreadsheets.render(summary):
            write_file(results.path / name, data)
        for path, data in _trial_files(trials, evidence):
            write_file(path, data)
        write_file(results.path / "report.html", page.render(summary, manifest, evidence).encode())
    width = max(NARROWEST, min(shutil.get_terminal_size((WITHOUT_A_TERMINAL, 0)).columns, WIDEST))
    code = exit_code(summary, manifest.question.on_inconclusive)
    text = terminal.render(
        summary,
        results.path / "report.html",
        width,
        run_warnings(summary, manifest),
        configs_of_best(summary, manifest),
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
            yield folder.path / "latency.hlog", interval_log(trial.succeeded, trial.info.started_unix_s or 0).encode()
            if trial.batches is not None:
                split = splits[id(trial)] if id(trial) in splits else split_latencies(trial)
                named = trial.records[["id"]].join(split.add_suffix("_ms"), how="inner")
                yield folder.path / "split.parquet", named.to_parquet(index=False)
