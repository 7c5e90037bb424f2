"""The outcome of a command, and its exit code."""

from dataclasses import dataclass, field
from pathlib import Path

from harness.store.summary import Summary, Verdict

EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3, "invalid": 4}


@dataclass(frozen=True)
class Outcome:
    folder: Path
    exit_code: int
    """The code that `bench` would exit with."""
    summary: Summary = field(repr=False)
    text: str = field(repr=False)
    """What `bench` would print."""
    error: str | None = None
    """Why the run ended early, if it did."""

    @property
    def verdict(self) -> Verdict | None:
        return self.summary.verdict

    def __bool__(self) -> bool:
        return self.exit_code == 0

    def __str__(self) -> str:
        return self.text


class Interrupted(BaseException):
    """Raised on SIGINT or SIGTERM, which exit with 130 or 143."""

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number
        self.outcome: Outcome | None = None
        """The report on what was measured before the signal, if anything was."""


def exit_code(summary: Summary, on_inconclusive: Verdict | None) -> int:
    # Tuning judges only the chosen setting.
    is_valid = bool(summary.tuning) or all(result.valid for result in summary.results)
    if summary.verdict != "fail" and not is_valid:
        return EXIT_CODES["invalid"]
    verdict = summary.verdict or "pass"
    return EXIT_CODES[on_inconclusive or verdict if verdict == "inconclusive" else verdict]
