"""All the checks of a gate: each tolerance on the trials that suit it, and the conditions for trusting them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.analysis.digest import Digest, falls_behind, mostly_overloaded
from harness.analysis.metric import THROUGHPUT, TIMES, Metric
from harness.analysis.overload import leaves_backlog, sheds_load
from harness.analysis.sides import Sides
from harness.analysis.validity import ran_on_unlike_machines
from harness.analysis.verdicts.doubts import withheld_doubts, work_doubts
from harness.analysis.verdicts.health_checks import crash_check, deny_pass, mark_invalid, rule_out_pass, worst
from harness.analysis.verdicts.rules import Tolerance, parse_tolerance
from harness.analysis.verdicts.tolerances import GateRisks, judge, widened
from harness.store.records import Manifest, Question, Role
from harness.store.summary import NOT_OVERLOADED, Check
from harness.values import as_flag_value

MIN_OUTPUT_RATIO = 0.95
ALWAYS_GATED = Metric("latency", 50)
UNITS_TO_KNOW_NOISE = 12
"""A default tolerance is not widened or dropped on fewer slices than this, while there is time for more."""


class GateChecks(NamedTuple):
    checks: list[Check]
    not_gated: list[str]
    """The default tolerances that were too noisy to settle."""


def gate_checks(manifest: Manifest, trials: Sequence[Digest]) -> GateChecks:
    question, found = manifest.question, GateChecks([], [])
    spent_s = sum(each.info.load_s or 0 for each in trials)
    is_final = bool(manifest.stopped_by) or not question.budget_s
    progress = 1 if manifest.stopped_by == "budget" or not question.budget_s else min(1, spent_s / question.budget_s)
    for profile, rules in question.rules.items():
        both = _Trials(
            *(
                [each for each in trials if (each.info.target, each.info.profile) == (target.label, profile)]
                for target in manifest.targets
            )
        )
        checks = []
        for tolerance in map(parse_tolerance, rules.tolerances):
            check = _check(tolerance, both, question)
            may_widen = question.is_adaptive and tolerance.text in rules.defaults and check.verdict == "inconclusive"
            # The median is the gate's main result, so it gets the whole budget before its tolerance is widened.
            knows_noise = is_final or (tolerance.metric != ALWAYS_GATED and (check.rounds or 0) >= UNITS_TO_KNOW_NOISE)
            if may_widen and knows_noise and (check.low or check.needed_requests):
                choice = widened(tolerance, check, progress)
                if not choice and tolerance.metric != ALWAYS_GATED and (is_final or check.low):
                    found.not_gated.append(f"{tolerance.text}: not gated, as it was too noisy to settle in this time")
                    continue
                if choice and choice.fraction != tolerance.fraction:
                    check = _check(choice, both, question)
                    note = f"the noise was too high for the default of {tolerance.fraction:.0%}, so it was widened"
                    check.reason = note if check.verdict == "pass" else check.reason
            if check.needed_rounds and question.budget_s and check.rounds:
                needed_s = max(1.5, check.needed_rounds / check.rounds) * question.budget_s
                check.reason = f"more time would settle it: measure again with --budget {as_flag_value(needed_s)}"
            checks.append(check)
        if rules.tolerances:
            checks += [*_overload_check(both, question), *crash_check(both.candidate)]
        for check in checks:
            if check.unit == "ratio" and check.verdict != "invalid" and ran_on_unlike_machines(manifest):
                check.verdict, check.needed_rounds = "inconclusive", None
                check.reason = "the sides ran on different kinds of machine: measure both on one"
            check.target, check.profile = manifest.targets[1].label, profile
        found.checks.extend(checks)
    return found


class _Trials(NamedTuple):
    baseline: list[Digest]
    candidate: list[Digest]

    def with_roles(self, *roles: Role) -> "_Trials":
        return _Trials(*([each for each in side if each.info.role in roles] for side in self))

    @property
    def valid(self) -> "_Trials":
        return _Trials(*([each for each in side if each.is_valid] for side in self))


def _check(tolerance: Tolerance, both: _Trials, question: Question) -> Check:
    metric, risks, unbroken = tolerance.metric, GateRisks.of(question), both.with_roles("measured")
    saturates = metric == THROUGHPUT and not any(trial.info.concurrency for side in unbroken for trial in side)
    ran = both.with_roles("saturating") if saturates else both.with_roles("measured", "sliced")
    valid = ran.valid

    def judged(counted: Metric) -> Check:
        sides = Sides.of(counted, valid.baseline, valid.candidate, question.is_adaptive)
        return judge(tolerance, replace(sides, bias_sd=sides.bias_sd * _early_caution(ran, question)), risks)

    check = judged(metric)
    has_no_failures = metric.name == "error_rate" and check.baseline_value == check.candidate_value == 0
    # A folder of release 1.0 has no design, and keeps the verdict that it was given.
    if has_no_failures and check.verdict == "inconclusive" and question.design:
        check.verdict, check.reason, check.needed_rounds = "pass", "no request failed on either side", None
    if metric.name == "error_rate" and any(each.info.slices for each in valid.candidate):
        # Slices may be too short to reach a queue's limit, so errors under unbroken load count as well.
        sustained = judge(tolerance, Sides.of(metric, unbroken.valid.baseline, unbroken.valid.candidate, True), risks)
        check = sustained if (sustained.value or 0) > tolerance.limit and check.verdict != "fail" else check
    if metric.name in TIMES and not all(trial.measured.ok.all() for trial in valid.baseline):
        # The baseline's failures would hide any slowdown, so also compare the successes alone.
        served = judged(replace(metric, counts_failures=False))
        if served.verdict == "fail" and any(trial.is_overloaded for trial in unbroken.valid.baseline):
            deny_pass(check, "its successes were slower than those of the baseline, which shed load")
        elif worst([check.verdict, served.verdict]) != check.verdict:
            check = served
            check.reason = check.reason or "this compares only the successes, as the baseline has failures too"
    if not question.is_adaptive and (count := min(map(len, ran))) not in question.analysis_rounds:
        deny_pass(check, stopped := f"it was stopped after {count} rounds")
        if check.needed_rounds and check.needed_rounds <= question.analysis_rounds[0]:
            check.reason = stopped
    if mostly_overloaded(unbroken.candidate, valid_only=True) and not saturates:
        deny_pass(check, "the candidate was overloaded, so its figures are not comparable")
    if metric.name != "error_rate" and _does_less_work(*unbroken.valid):
        deny_pass(check, "the candidate's outputs were shorter, so it did less work: pass --ignore-eos")
    for doubt in _doubts(tolerance, unbroken.valid):
        rule_out_pass(check, doubt)
    # An adaptive gate leaves out the pairs that the generator spoiled, and runs others in their place.
    if any(len(kept) < len(all_) * (0.5 if question.is_adaptive else 1) for kept, all_ in zip(valid, ran, strict=True)):
        mark_invalid(check)
    if saturates and not any(ran):
        check.reason = "it is measured at saturation, and the gate ended before those trials"
    check.reason = check.reason or ("it is measured at saturation, in trials of its own" if saturates else None)
    return check


def _doubts(tolerance: Tolerance, both: _Trials) -> Iterator[str]:
    """Two sides that fall short of the work in the same way can still be compared."""
    metric = tolerance.metric
    yield from withheld_doubts([metric], [*both.baseline, *both.candidate])
    if not any(work_doubts(metric, tolerance.limit, both.baseline)):
        yield from work_doubts(metric, tolerance.limit, both.candidate)


def _early_caution(ran: _Trials, question: Question) -> float:
    """The factor on the margin for the processes' own speeds, while restarts are still to come.

    Each new process is one more chance of a lucky pair, so an early analysis takes less of that risk than the last.
    This is the boundary of Wang and Tsiatis, with a shape of 0.25.
    """
    starts = max(len({each.info.start for each in side if each.info.slices}) for side in ran)
    return float(max(1, question.planned_starts / max(1, starts)) ** 0.25)


def _overload_check(both: _Trials, question: Question) -> Iterator[Check]:
    """Slices drain the queue, so only unbroken trials can show that the candidate does not sustain the load."""
    baseline, candidate = both.with_roles("measured").valid
    if not baseline or any(trial.is_overloaded for trial in baseline):
        return
    is_overloaded = mostly_overloaded(both.with_roles("measured").candidate, valid_only=True)
    if question.is_adaptive:
        is_overloaded |= leaves_backlog(candidate) and not leaves_backlog(baseline)
    if is_overloaded:
        # One short trial can fall behind because of other work on the machine.
        is_proven = (
            not question.budget_s or sum(falls_behind([trial]) for trial in candidate) > 1 or sheds_load(candidate[-1])
        )
        reason = "it shed load or fell behind, and the baseline did not"
        yield Check(rule=NOT_OVERLOADED, verdict="fail" if is_proven else "inconclusive", reason=reason)


def _does_less_work(baseline: Sequence[Digest], candidate: Sequence[Digest]) -> bool:
    def given_share(side: Sequence[Digest]) -> float:
        counted = [trial.succeeded.dropna(subset="tokens") for trial in side]
        asked = sum(each.requested_output_tokens.fillna(1).sum() for each in counted)
        return float(sum(each.tokens.sum() for each in counted) / asked) if asked else math.nan

    return given_share(candidate) < MIN_OUTPUT_RATIO * given_share(baseline)
