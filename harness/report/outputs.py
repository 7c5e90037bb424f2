"""Writes every report of a results folder, and renders the text for the terminal."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from harness.analysis.digest import Digest
from harness.analysis.summary import EvidenceByResult
from harness.report import junit, markdown, replies, screen, spreadsheets, terminal
from harness.report.answer import answer_of
from harness.report.html import page
from harness.store.folder import ResultsFolder, TrialFolder, as_json, write_file, writing_in
from harness.store.histogram import interval_log
from harness.store.manifest import Manifest
from harness.store.outcome import Outcome
from harness.store.summary import FINISHES, Check, Summary

MIN_WIDTH, DEFAULT_WIDTH, MAX_WIDTH = 60, 100, 120


def write_outputs(
    results: ResultsFolder,
    manifest: Manifest,
    digests: Mapping[TrialFolder, Digest],
    summary: Summary,
    evidence: EvidenceByResult,
) -> Outcome:
    answer = answer_of(summary, manifest)
    by_name = {(answer.short_names.get(label, label), profile): each for (label, profile), each in evidence.items()}
    with writing_in(results):
        write_file(results.path / "summary.json", as_json(summary))
        write_file(results.path / "junit.xml", junit.render(answer))
        for name in ("summary.md", "report.md"):
            write_file(results.path / name, markdown.render(name, answer).encode())
        for name, data in spreadsheets.render(summary):
            write_file(results.path / name, data)
        if kept := replies.kept_as_json_lines(digests.values()):
            write_file(results.path / "replies.jsonl", kept)
        for path, data in _trial_files(digests):
            write_file(path, data)
        write_file(results.path / "report.html", page.render(answer, by_name).encode())
    width = max(MIN_WIDTH, min(shutil.get_terminal_size((DEFAULT_WIDTH, 0)).columns, MAX_WIDTH))
    text = screen.render(answer, results.path / "report.html", width)
    verbose_text = terminal.render(answer, results.path / "report.html", width)
    return Outcome(results.path, answer.exit_code, summary, text, manifest.ended_early, verbose_text)


def write_failure(results: ResultsFolder, manifest: Manifest, cause: str) -> None:
    """What CI is given when a target could not be started or reached, so that nothing was measured."""
    check = Check(target="the run", profile="every profile", rule=FINISHES, verdict="invalid", reason=cause)
    answer = answer_of(Summary(verdict="invalid", partial=True, results=[], checks=[check]), manifest)
    with suppress(OSError):  # The target's error matters more.
        results.path.mkdir(parents=True, exist_ok=True)
        write_file(results.path / "junit.xml", junit.render(answer))
        write_file(results.path / "summary.md", markdown.render("summary.md", answer).encode())


def _trial_files(digests: Mapping[TrialFolder, Digest]) -> Iterator[tuple[Path, bytes]]:
    for folder, trial in digests.items():
        if trial.info.gives_results:
            yield folder.path / "latency.hlog", interval_log(trial.succeeded, trial.info.started_unix_s or 0).encode()
            if trial.batches is not None:
                named = trial.requests[["id", "tenant"] if trial.info.tenants else ["id"]].join(
                    trial.split.add_suffix("_ms"), how="inner"
                )
                yield folder.path / "split.parquet", named.to_parquet(index=False)
