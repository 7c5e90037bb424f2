"""Which trials can be judged, and how verdicts combine."""

from collections.abc import Iterable, Sequence

from harness.analysis.digest import Digest
from harness.store.manifest import Design
from harness.store.summary import STAYS_UP, Check, Verdict
from harness.values import as_flag_value

PRECEDENCE: tuple[Verdict, ...] = ("fail", "invalid", "inconclusive", "pass")
SPARE_TIME = 1.25


def worst(verdicts: Iterable[Verdict]) -> Verdict | None:
    return min(verdicts, key=PRECEDENCE.index, default=None)


def crash_check(trials: Sequence[Digest]) -> list[Check]:
    crashed = next((trial.info for trial in trials if trial.crashed), None)
    if not crashed:
        return []
    reason = "the server crashed under load: see its log"
    return [Check(target=crashed.target, profile=crashed.profile, rule=STAYS_UP, verdict="fail", reason=reason)]


def deny_pass(check: Check, reason: str) -> None:
    if check.verdict == "pass":
        check.verdict = "inconclusive"
        check.reason = reason


def rule_out_pass(check: Check, reason: str) -> None:
    """For a reason that more data would not remove, so it also replaces any advice to gather more."""
    if check.verdict in ("pass", "inconclusive"):
        rule_out_verdict(check, reason)


def rule_out_verdict(check: Check, reason: str) -> None:
    check.verdict = "inconclusive"
    check.reason = reason
    check.can_pass = False
    check.needed_rounds = check.needed_requests = None


def advise(check: Check, design: Design, trials: Sequence[Digest]) -> None:
    """Turn the rounds that an undecided check needs into the flag that would give them. `trials` spent the time."""
    if check.verdict != "inconclusive":
        return
    if not (check.rounds and check.needed_rounds):
        check.reason = check.reason or "it lies so near its limit that more time may not settle it"
        return
    lack = f"it needs {check.needed_requests:,} samples" if check.needed_requests else "more time would settle it"
    if design.limit == "budget" and design.budget_s:
        spent_s = max(design.budget_s, sum(each.info.load_s or 0 for each in trials))
        growth = max(SPARE_TIME, check.needed_rounds / check.rounds)
        remedy = f"--budget {as_flag_value(SPARE_TIME * growth * spent_s)}"
    else:
        remedy = f"--rounds {max(check.needed_rounds, design.looks[-1] + 1)}"
    check.reason = f"{check.reason or lack}: measure again with {remedy}"


def invalidate_if_spoiled(check: Check, trials: Sequence[Digest]) -> None:
    """Trials that the generator spoiled are left out, and others are run in their place, unless most are spoiled.

    A fail was proven by the valid trials alone, so it stands.
    """
    if check.verdict != "fail" and 2 * sum(each.is_valid for each in trials) < len(trials):
        check.verdict = "invalid"
        check.reason = "a trial is invalid"
        check.needed_rounds = check.needed_requests = None
