"""Which trials can be judged, and how verdicts combine."""

from collections.abc import Iterable, Sequence

from harness.analysis.digest import Digest
from harness.store.summary import STAYS_UP, Check, Verdict

PRECEDENCE: tuple[Verdict, ...] = ("fail", "invalid", "inconclusive", "pass")


def worst(verdicts: Iterable[Verdict]) -> Verdict | None:
    return min(verdicts, key=PRECEDENCE.index, default=None)


def crash_check(trials: Sequence[Digest]) -> list[Check]:
    return [
        Check(
            target=trial.info.target,
            profile=trial.info.profile,
            rule=STAYS_UP,
            verdict="fail",
            reason="the server crashed under load: see its log",
        )
        for trial in trials
        if trial.crashed
    ][:1]


def deny_pass(check: Check, reason: str) -> None:
    if check.verdict == "pass":
        check.verdict, check.reason = "inconclusive", reason


def rule_out_pass(check: Check, reason: str) -> None:
    """For a reason that more data would not remove, so it also replaces any advice to gather more."""
    if check.verdict in ("pass", "inconclusive"):
        check.verdict, check.reason = "inconclusive", reason
        check.needed_rounds = check.needed_requests = None


def mark_invalid(check: Check) -> None:
    """Mark the check invalid, unless it failed: a fail was proven by the valid trials alone, so it stands."""
    if check.verdict != "fail":
        check.verdict, check.reason = "invalid", "a trial is invalid"
        check.needed_rounds = check.needed_requests = None
