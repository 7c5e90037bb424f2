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
    verbose_text: str = field(default="", repr=False)
    """What it would print with `--verbose`."""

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


def overall_verdict(summary: Summary, ended_early: str | None) -> Verdict | None:
    """A failure stands, whatever else happened. Otherwise a run that is unfinished or spoiled is invalid."""
    if summary.verdict == "fail":
        return "fail"
    is_unfinished = bool(ended_early) or (summary.partial and not summary.verdict)
    # Tuning judges only the chosen setting.
    is_spoiled = not summary.tuning and not all(result.valid for result in summary.results)
    lacks_curve = not (summary.results or summary.checks) and not all(curve.points for curve in summary.curves)
    return "invalid" if is_unfinished or is_spoiled or lacks_curve else summary.verdict


def exit_code(summary: Summary, on_inconclusive: Verdict | None, ended_early: str | None = None) -> int:
    verdict = overall_verdict(summary, ended_early)
    if verdict == "inconclusive" and on_inconclusive:
        return EXIT_CODES[on_inconclusive]
    return EXIT_CODES[verdict or "pass"]
