"""Which trials can be judged, and how verdicts combine."""

from collections.abc import Iterable, Sequence

from harness.analysis.peak import is_generator_bound
from harness.analysis.validity import died, trial_problems
from harness.store.summary import Check, Verdict
from harness.store.trial import Trial

PRECEDENCE: tuple[Verdict, ...] = ("fail", "invalid", "inconclusive", "pass")
STAYS_UP, NOT_OVERLOADED, FINISHES = "stays up", "keeps up", "the run finishes"


def worst(verdicts: Iterable[Verdict]) -> Verdict | None:
    return min(verdicts, key=PRECEDENCE.index, default=None)


def is_sound(trial: Trial) -> bool:
    """Whether its figures are those of a living target, and not of the generator."""
    if trial.info.kind == "probe":
        return not died(trial) and not is_generator_bound(trial)
    return not any(problem.invalidates for problem in trial_problems(trial))


def crash_check(trials: Sequence[Trial]) -> list[Check]:
    return [
        Check(
            target=trial.info.target,
            profile=trial.info.profile,
            rule=STAYS_UP,
            verdict="fail",
            reason="it died under load: see its log",
        )
        for trial in filter(died, trials)
    ][:1]


def deny_pass(check: Check, reason: str) -> None:
    if check.verdict == "pass":
        check.verdict, check.reason = "inconclusive", reason


def mark_invalid(check: Check) -> None:
    """A fail stands, as it was proven by the sound trials alone."""
    if check.verdict != "fail":
        check.verdict, check.reason = "invalid", "a trial is invalid"
        check.needed_rounds = check.needed_requests = None
