"""What the commands print. Text from users and servers stays text, and holds no key."""

import os
import sys
from pathlib import Path

from harness.report.text import inert, printable
from harness.store.outcome import Outcome


def print_text(text: str) -> None:
    print(inert(text))


def print_json(folder: Path) -> None:
    """No line of JSON starts with a command, but some runners find theirs anywhere. An escape keeps the value."""
    sys.stdout.buffer.write((folder / "summary.json").read_bytes().replace(b"##", rb"#\u0023"))


def print_error(lines: list[str]) -> None:
    from harness.apis.secrets import without_evident_secrets

    text = "\n".join(map(printable, lines))
    print(inert(f"error: {without_evident_secrets(text)}"), file=sys.stderr)


def add_to_step_summary(folder: Path) -> None:
    if step_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(step_summary).open("ab") as page:
                page.write((folder / "summary.md").read_bytes() + b"\n")
        except OSError as error:  # the exit code must still give the verdict
            print(f"warning: cannot write $GITHUB_STEP_SUMMARY: {error.strerror}", file=sys.stderr)


def show(outcome: Outcome, as_json: bool, verbose: bool) -> None:
    if as_json:
        print_json(outcome.folder)
    else:
        print(f"\n{outcome.verbose_text if verbose else outcome.text}")
