"""All the checks of a gate: each tolerance on the trials that suit it, and the conditions for trusting them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.analysis.curves import pieces_of
from harness.analysis.digest import Digest, falls_behind, finished, mostly_overloaded, trials_of
from harness.analysis.metric import COST, THROUGHPUT, TIMES
from harness.analysis.overload import leaves_backlog, sheds_load
from harness.analysis.pairing import Pairing, Sides
from harness.analysis.validity import ran_on_unlike_machines
from harness.analysis.verdicts.doubts import repeat_doubts, shortfall_in_work, withheld_doubts, work_doubts
from harness.analysis.verdicts.health_checks import (
    PRECEDENCE,
    advise,
    crash_check,
    deny_pass,
    invalidate_if_spoiled,
    rule_out_pass,
    rule_out_verdict,
)
from harness.analysis.verdicts.rules import Tolerance, parse_tolerance
from harness.analysis.verdicts.tolerances import error_check, ratio_check
from harness.store.manifest import Manifest
from harness.store.records import Role
from harness.store.summary import NOT_OVERLOADED, Check

TRAFFIC: tuple[Role, ...] = ("measured", "sliced")


def gate_checks(manifest: Manifest, digests: Sequence[Digest]) -> list[Check]:
    found = []
    for profile, tolerances in manifest.design.tolerances.items():
        sides = Sides(*(finished(trials_of(digests, target.label, profile)) for target in manifest.targets))
        pairing = Pairing(manifest, sides)
        checks = [_check(parse_tolerance(text), pairing, profile) for text in tolerances]
        checks += [*_overload_check(pairing), *crash_check(sides.candidate)]
        for check in checks:
            check.target = manifest.targets[1].label
            check.profile = profile
        found += checks
    if any(each.verdict == "fail" for each in found):
        for check in (each for each in found if each.verdict == "inconclusive" and each.can_pass):
            check.reason = "the gate had failed before this was decided"
    return found


def _check(tolerance: Tolerance, pairing: Pairing, profile: str) -> Check:
    metric = tolerance.metric
    design = pairing.manifest.design
    holds = pairing.valid("measured")
    is_closed_loop = any(each.info.concurrency for each in pairing.with_roles("measured").baseline)
    # In an open loop, throughput only echoes the rate, so it is measured in trials of its own.
    roles: tuple[Role, ...] = ("saturating",) if metric == THROUGHPUT and not is_closed_loop else TRAFFIC
    if metric == COST:
        roles = ("bursts",)
        check = _cost_check(tolerance, pairing, profile)
    elif metric.name == "error_rate":
        check = _error_check(tolerance, pairing)
    else:
        check = _traffic_check(tolerance, pairing, pairing.valid(*roles))
    advise(check, design, pairing.trials.baseline + pairing.trials.candidate)
    if check.verdict == "inconclusive" and check.value and design.order == "one_at_a_time":
        check.reason = f"{check.reason}. If both servers fit at once, coexist = true cancels most of the noise"
    if roles == TRAFFIC and mostly_overloaded(holds.candidate):
        deny_pass(check, "the candidate was overloaded, so its figures are not comparable")
    for doubt in _doubts(tolerance, holds):
        rule_out_pass(check, doubt)
    times_whole_calls = metric == COST and not design.curves[profile].streams
    grows_with_work = metric.name in ("latency", "throughput") or times_whole_calls
    if check.verdict == "fail" and grows_with_work:
        shortfall = shortfall_in_work(holds.baseline, holds.candidate)
        if shortfall:
            cause = f"the baseline may have done less work, as {shortfall}"
            rule_out_verdict(check, f"{cause}: only times per token compare")
    if check.unit == "ratio" and ran_on_unlike_machines(pairing.manifest):
        rule_out_verdict(check, "the sides ran on different kinds of machine: measure both on one")
    for side in pairing.with_roles(*roles):
        invalidate_if_spoiled(check, side)
    return check


def _cost_check(tolerance: Tolerance, pairing: Pairing, profile: str) -> Check:
    """The curve is within the tolerance if each point is, so the check is that of the worst point."""
    rounds = _rounds(pairing.valid("bursts"))
    checks = []
    for piece in pieces_of(pairing.manifest.design.curves[profile]):
        check = ratio_check(tolerance, pairing.cost_ratio(piece), rounds)
        check.point = str(piece)
        checks.append(check)
    failed = [each for each in checks if each.verdict == "fail"]
    if failed:
        return max(failed, key=lambda each: each.value or 0)
    return min(checks, key=lambda each: (PRECEDENCE.index(each.verdict), -(each.high or math.inf)))


def _error_check(tolerance: Tolerance, pairing: Pairing) -> Check:
    """All trials count together. So that none dilutes the errors of another, a kind that has more must pass alone."""
    kinds: list[tuple[Role, ...]] = [TRAFFIC] if tolerance.metric.group else [TRAFFIC, ("bursts",), ("saturating",)]
    trials = pairing.valid(*(role for roles in kinds for role in roles))
    risks = pairing.risks(trials)
    rounds = _rounds(trials)
    check = error_check(tolerance, trials, risks, rounds)
    for roles in kinds:
        own = error_check(tolerance, pairing.valid(*roles), risks, rounds)
        if (own.value or 0) > 0 and PRECEDENCE.index(own.verdict) < PRECEDENCE.index(check.verdict):
            check = own
    if not all(pairing.valid(*TRAFFIC)):
        deny_pass(check, "the traffic was not played")
    return check


def _traffic_check(tolerance: Tolerance, pairing: Pairing, trials: Sides) -> Check:
    metric = tolerance.metric
    rounds = _rounds(trials)
    check = ratio_check(tolerance, pairing.ratio(metric, trials), rounds)
    if metric.name not in TIMES or all(trial.measured.ok.all() for trial in trials.baseline):
        return check
    # The baseline's failures would hide any slowdown, so the successes are compared alone as well.
    served = ratio_check(tolerance, pairing.ratio(replace(metric, counts_failures=False), trials), rounds)
    if served.verdict == "fail" and any(trial.is_overloaded for trial in pairing.valid("measured").baseline):
        deny_pass(check, "its successes were slower than those of the baseline, which shed load")
    elif PRECEDENCE.index(served.verdict) < PRECEDENCE.index(check.verdict):
        served.reason = served.reason or "this compares only the successes, as the baseline has failures too"
        return served
    return check


def _rounds(trials: Sides) -> int:
    return min(len({each.info.round for each in side}) for side in trials)


def _doubts(tolerance: Tolerance, holds: Sides) -> Iterator[str]:
    """Two sides that fall short of the work in the same way can still be compared."""
    metric = tolerance.metric
    yield from withheld_doubts([metric], [*holds.baseline, *holds.candidate])
    before = work_doubts(metric, tolerance.limit, holds.baseline)
    after = work_doubts(metric, tolerance.limit, holds.candidate)
    yield from (doubt for kind, doubt in after.items() if kind not in before)
    yield from repeat_doubts(holds.candidate)
    if metric.name == "error_rate":
        return
    if shortfall := shortfall_in_work(holds.candidate, holds.baseline):
        yield f"the candidate may have done less work, as {shortfall}"


def _overload_check(pairing: Pairing) -> Iterator[Check]:
    """Slices drain the queue, so only holds can show that the candidate does not sustain the load."""
    baseline, candidate = pairing.valid("measured")
    if not baseline or any(trial.is_overloaded for trial in baseline):
        return
    if mostly_overloaded(candidate) or (leaves_backlog(candidate) and not leaves_backlog(baseline)):
        # One short hold can fall behind because of other work on the machine.
        is_repeated = sum(falls_behind([trial]) for trial in candidate) > 1
        is_proven = is_repeated or sheds_load(candidate[-1]) or pairing.manifest.design.looks == (1,)
        reason = "it shed load or fell behind, and the baseline did not"
        yield Check(rule=NOT_OVERLOADED, verdict="fail" if is_proven else "inconclusive", reason=reason)
