"""What CI is given when a target could not be started or reached, so that nothing was measured."""

from contextlib import suppress

from harness.report import junit, markdown
from harness.report.answer import answer_of
from harness.store.folder import ResultsFolder, write_file
from harness.store.records import Manifest
from harness.store.summary import FINISHES, Check, Summary


def write_failure(results: ResultsFolder, manifest: Manifest, cause: str) -> None:
    check = Check(target="the run", profile="every profile", rule=FINISHES, verdict="invalid", reason=cause)
    answer = answer_of(Summary(verdict="invalid", partial=True, results=[], checks=[check]), manifest)
    with suppress(OSError):  # The target's error matters more.
        results.path.mkdir(parents=True, exist_ok=True)
        write_file(results.path / "junit.xml", junit.render(answer))
        write_file(results.path / "summary.md", markdown.render("summary.md", answer).encode())
