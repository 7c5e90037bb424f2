"""The checks on the content of replies, and what failing one costs a target: it wins and passes nothing."""

from collections.abc import Iterator, Mapping

from harness.analysis.verdicts.clauses import RISK
from harness.analysis.verdicts.health_checks import rule_out_verdict
from harness.analysis.verdicts.rules import wrong_rate_limit
from harness.stats.counts import chance_of_so_few
from harness.stats.intervals import requests_needed
from harness.store.manifest import Manifest, Question
from harness.store.replies import Degenerate, Replies
from harness.store.summary import NOT_DEGENERATE, WRONG_RATE, Capacity, Check, Finding, Summary

GROSS_FRACTION = 0.1
"""Without a limit of the user's, any proven fault fails, and a pass shows that fewer than this share are wrong."""


def allowed_wrong_fraction(question: Question) -> float:
    return wrong_rate_limit(question.wrong_rate) if question.wrong_rate else GROSS_FRACTION


def wrong_rate_check(replies: Replies, question: Question) -> Check:
    rule = question.wrong_rate
    limit = allowed_wrong_fraction(question)
    check = Check(rule=rule or WRONG_RATE, metric=WRONG_RATE, unit="fraction", limit=limit, verdict="inconclusive")
    if replies.low is None or replies.high is None:
        rule_out_verdict(check, f"the replies are unchecked, as {replies.unchecked_reason}")
        return check
    check.value, check.low, check.high = replies.wrong / replies.checked, replies.low, replies.high
    if replies.is_proven and (not rule or replies.low > limit):
        check.verdict, check.reason = "fail", wrong_in_words(replies)
    elif replies.high < limit:
        check.verdict = "pass"
    else:
        check.needed_requests = requests_needed(check.value, limit, RISK)
        check.reason = f"{replies.wrong:,} of {replies.checked:,} checked replies were wrong, which does not settle it"
    return check


def reply_checks(manifest: Manifest, profile: str, found: Mapping[str, Replies]) -> Iterator[Check]:
    """An undecided check is given if the user set its limit, or asked for it of a target that can be checked."""
    question, baseline = manifest.question, manifest.targets[0].label
    for target, replies in found.items():
        if replies.degenerate:
            reason = degenerate_in_words(replies.degenerate)
            yield Check(target=target, profile=profile, rule=NOT_DEGENERATE, verdict="fail", reason=reason)
        check = wrong_rate_check(replies, question)
        check.target, check.profile = target, profile
        is_promised = question.wrong_rate or (question.verifies and replies.is_checkable)
        if not question.verifies and _may_be_quantised(replies):
            yield from _against_the_baseline(check, replies, found.get(baseline))
        elif is_promised or check.verdict != "inconclusive":
            yield check


def _may_be_quantised(replies: Replies) -> bool:
    """Dynamic quantisation makes numbers depend on the batch."""
    return replies.is_proven and replies.method == "numbers" and not replies.foreign


def _against_the_baseline(check: Check, own: Replies, baseline: Replies | None) -> Iterator[Check]:
    """Unasked, a gate blames only a dependence on the batch that the baseline lacks."""
    if not (baseline and baseline.checked):
        remedy = "store it with --verify or, if that is meant, raise --verify-limit"
        rule_out_verdict(check, f"{check.reason}, and the baseline was not checked: {remedy}")
        yield check
    elif (
        not baseline.wrong or chance_of_so_few([baseline.wrong], [baseline.checked], [own.wrong], [own.checked]) < RISK
    ):
        yield check


def wrong_in_words(replies: Replies) -> str:
    text = f"{replies.wrong:,} of {replies.checked:,} checked replies were wrong with {replies.in_flight} in flight"
    if replies.foreign:
        content = "numbers" if replies.method == "numbers" else "words"
        text += f", and {replies.foreign:,} held another request's {content}"
    for trait in replies.traits[:1]:
        count = f"all {trait.wrong}" if trait.wrong == replies.wrong else f"{trait.wrong} of them"
        text += f"; {count} {trait.description}, against {trait.right} of {replies.checked - replies.wrong} right ones"
    return text


def degenerate_in_words(found: Degenerate) -> str:
    fault = "were stuck in a loop" if found.kind == "looping" else "were the same for different prompts"
    own, others = f"{found.count:,} of {found.of:,} replies {fault}", f"{found.other_count:,} of {found.other_of:,}"
    if found.other_target:
        return f"{own}, against {others} from {found.other_target}"
    return f"{own} with over {found.above_in_flight} in flight, against {others} under lighter load"


def finding_of(failed: Check, replies: Replies) -> Finding:
    advice = "Fix this before you trust any figure of its speed."
    if failed.rule == NOT_DEGENERATE:
        advice += " To read some replies, give --keep-replies 20."
    elif replies.method == "numbers" and not replies.foreign:
        advice += " If its numbers are meant to depend on the batch, as with dynamic int8, raise --verify-limit."
    return Finding(
        code="degenerate_replies" if failed.rule == NOT_DEGENERATE else "wrong_replies",
        target=failed.target,
        profile=failed.profile,
        message=f"{failed.reason}. {advice}",
        advice=advice,
        evidence={} if failed.value is None else {WRONG_RATE: failed.value},
    )


def disqualify(summary: Summary, failed: Check, is_baseline_of_gate: bool) -> None:
    """Wrong replies may have been quick to make, so nothing is concluded in this target's favour."""
    target, profile = failed.target, failed.profile
    for ranking in summary.rankings:
        if ranking.profile == profile and target in ranking.groups[0]:
            ranking.winner, ranking.is_shared = None, False
            ranking.reason = f"{target} leads, but its replies were wrong"
        if ranking.profile == profile:
            ranking.leaders = {metric: own for metric, own in ranking.leaders.items() if target not in own}
    for each in summary.comparisons:
        leader = {"better": each.candidate, "worse": each.baseline}.get(each.outcome)
        if (each.profile, leader) == (profile, target):
            each.outcome = "unclear"
    for position, found in enumerate(summary.capacity):
        if (found.target, found.profile) == (target, profile):
            summary.capacity[position] = _without_a_rate(found, failed.rule)
    if summary.tuning and summary.tuning.best == target:
        summary.tuning.best = None
        summary.tuning.confirmed[0].verdict = "fail"
    for check in summary.checks if is_baseline_of_gate else ():
        if check.profile == profile and check.unit == "ratio" and check.verdict == "fail":
            rule_out_verdict(check, "the baseline's replies were wrong, so its speed is no measure")


def _without_a_rate(found: Capacity, rule: str) -> Capacity:
    return Capacity(
        target=found.target,
        profile=found.profile,
        max_rps=None,
        at_least_rps=None,
        tenant=found.tenant,
        limited_by=rule,
        verdict="fail",
        launch_rate_rps=found.launch_rate_rps,
        headroom=None,
        replicas=None,
        curve=found.curve,
    )
