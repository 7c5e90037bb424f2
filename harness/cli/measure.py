"""The way from the flags of a command that sends load to its output and exit code."""

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

from harness.errors import Interrupted
from harness.report.text import printable
from harness.store.outcome import Outcome


def measure(
    command: str, targets: list[str | None], config: Path | None, out: Path | None, as_json: bool, **flags: Any
) -> int:
    from harness.cli.commands import conduct
    from harness.runner.progress import TerminalProgress

    given = {key: value for key, value in flags.items() if value != []}
    try:
        outcome = conduct(
            command, [each for each in targets if each is not None], given, config, out, TerminalProgress()
        )
    except Interrupted as interruption:
        if interruption.outcome is None:
            raise
        outcome = dataclasses.replace(interruption.outcome, exit_code=interruption.exit_code, error=None)
    show(outcome, as_json)
    if step_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(step_summary).open("ab") as page:
                page.write((outcome.folder / "summary.md").read_bytes() + b"\n")
        except OSError as error:  # the verdict matters more
            print(f"warning: cannot write $GITHUB_STEP_SUMMARY: {error.strerror}", file=sys.stderr)
    if outcome.error:
        print("error:", "\n".join(map(printable, outcome.error.splitlines())), file=sys.stderr)
    return outcome.exit_code


def show(outcome: Outcome, as_json: bool) -> None:
    if as_json:
        sys.stdout.buffer.write((outcome.folder / "summary.json").read_bytes())
    else:
        print(f"\n{outcome}")
