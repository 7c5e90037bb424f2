"""The one thing to do next. It follows from whatever decided the run: a problem, a check, a search or a ranking."""

from harness.analysis.findings.relevance import OF_GAPS, OF_REPLIES, explains, is_about_failures, metric_name
from harness.analysis.overload import SHED_FRACTION
from harness.report import checks, curves, differences, notes, recovery, replica_needs, replies
from harness.report.text import number, rate
from harness.store.manifest import Manifest
from harness.store.result import Result
from harness.store.summary import (
    BUDGET,
    CRASH,
    GENERATOR,
    MAX_RATE,
    NO_REQUESTS,
    QUOTA,
    SATURATION,
    STAYS_UP,
    UNFINISHED,
    Capacity,
    Check,
    Finding,
    Ranking,
    Summary,
    Verdict,
    in_words,
)
from harness.values import in_series

AFTER_A_CRASH = "Find the cause of the crash in the server's log, and measure again."
TO_GO_FURTHER = {
    MAX_RATE: "raise --max-rate",
    BUDGET: "raise --budget",
    GENERATOR: "add --workers",
    QUOTA: "lift the quota",
    NO_REQUESTS: "raise --duration",
    UNFINISHED: "let the search finish, with a larger --budget if it ran out",
}
"""By what ended a search before it met the target's own limit."""


def next_step(verdict: Verdict | None, summary: Summary, manifest: Manifest) -> str:
    problems = [each for result in summary.results for each in result.problems if each.invalidates]
    deciding = checks.deciding(summary, verdict)
    if problems and verdict != "fail" and not summary.tuning:
        return f"Measure again, once this is put right: {problems[0].message}."
    if verdict in ("invalid", "inconclusive") and deciding and deciding.reason:
        return f"Do not decide on this run. For {checks.subject_of(deciding)}, {deciding.reason}."
    if verdict == "invalid":
        return "Do not decide on this run: measure again."
    if deciding and deciding.rule == STAYS_UP:
        return AFTER_A_CRASH
    for finding in summary.findings:
        if finding.code in OF_REPLIES and (replies.failures(summary) or not verdict):
            return _advice_of(finding, summary)
    predicted = summary.tuning.unconfirmed if summary.tuning else []
    if verdict != "pass" and predicted and (predicted[0].margin or 0) > 0:
        return "To confirm another setting, give bench tune a target file that starts the server."
    if summary.tuning and summary.tuning.best and not predicted:
        return f"Set your server like {summary.tuning.best}, and confirm it there with bench run --slo."
    if summary.sweep:
        return _after_a_sweep(verdict, summary)
    if summary.capacity:
        return _after_searches(summary, manifest)
    if verdict == "inconclusive":
        return "Do not decide on this run: measure for longer."
    if verdict == "pass":
        return _after_a_pass(summary, manifest)
    if deciding:
        return _after_a_fail(deciding, summary, manifest)
    if curves.stand_alone(summary):
        return "Bursts show no queue. To see the latency of your traffic, use bench run."
    if summary.rankings:
        return _after_rankings(summary)
    for finding in notes.top_findings(summary):
        return _advice_of(finding, summary)
    return "Lower the rate, or add replicas." if verdict else "Give an --slo to get a verdict."


def _after_a_sweep(verdict: Verdict | None, summary: Summary) -> str:
    if verdict == "fail":
        return "Sweep lower loads or shorter lengths, or loosen the clause that the lightest point misses."
    if best := [each.profile for each in summary.sweep if each.is_best]:
        return f"Confirm {' or '.join(best)} with bench run --slo, which gives an interval."
    return "Choose the point of the chart that suits your users, and check it against your SLO."


def _after_a_pass(summary: Summary, manifest: Manifest) -> str:
    if checks.is_gate(summary):
        return "Merge the change: it is within every tolerance."
    for loss in summary.one_lost:
        if loss.survives is False:
            return f"To survive the loss of a replica, add one, or keep the rate within {rate(loss.max_rps)} a second."
    if manifest.question.slo_window_s:
        return "It held throughout. To keep it so, check each later change with bench gate."
    return "Find the headroom with bench capacity."


def _after_a_fail(check: Check, summary: Summary, manifest: Manifest) -> str:
    if checks.is_gate(summary) and (checks.is_tolerance(check) or not check.metric):
        changed = differences.changed_by_candidate(manifest)
        cause = f"change of {in_series(changed)}" if changed else "change"
        otherwise = " If the slowdown is intended, raise the --tolerance." if check.unit == "ratio" else ""
        return f"Undo or fix the {cause}.{otherwise}"
    not_passed = {each.target for each in summary.checks if each.verdict != "pass"}
    if passed := [each.target for each in summary.checks if each.target not in not_passed]:
        return f"Choose among those that met the SLO: {in_series(passed)}."
    results = (each for each in summary.results if (each.target, each.profile) == (check.target, check.profile))
    result = next(results, None)
    if result and _lacked_load(check, result):
        return f"It served all of the {number(result.offered_rps)} a second that it got: raise the load to test more."
    for finding in notes.helpful_findings(summary):
        if explains(finding, check):
            return _advice_of(finding, summary)
    return _remedy_for(check, result)


def _lacked_load(check: Check, result: Result) -> bool:
    """Whether a rate fell short only because too little was asked. A closed loop asks for all that it can get."""
    if check.unit != "per_s" or result.overloaded or result.concurrency or _often_failed(result):
        return False
    return metric_name(check.metric or "") != "goodput" or result.offered_rps < (check.limit or 0)


def _often_failed(result: Result) -> bool:
    return (result.error_rate or 0) > SHED_FRACTION


def _remedy_for(check: Check, result: Result | None) -> str:
    """For a missed clause that no finding explains."""
    metric = metric_name(check.metric or "")
    lost_to_failures = result and check.unit == "per_s" and _often_failed(result)
    if result and result.requests.faults and (is_about_failures(check) or lost_to_failures):
        commonest = max(result.errors, key=lambda cause: result.errors[cause] - result.throttled.get(cause, 0))
        return f"To meet {check.rule}, remove the cause of the failed requests: the commonest is {commonest}."
    if metric in ("throughput", "output_tokens_per_s") and result and result.concurrency:
        return f"To meet {check.rule}, raise --concurrency or, if the server is full, add replicas."
    if not check.metric:
        return "Lower the rate, or add replicas: bench capacity finds the rate that it sustains."
    load = "run fewer requests at once, with a lower rate or more replicas"
    if metric not in OF_GAPS:
        load = "lower the rate or add replicas"
    return f"To meet {check.rule}, {load}. bench capacity finds the highest rate that does, if any."


def _after_searches(summary: Summary, manifest: Manifest) -> str:
    for search in summary.capacity:
        if recovery.is_below_capacity(search):
            step = recovery.next_step(search, summary)
            return f"For {search.target}: {step}" if len(manifest.targets) > 1 else step
    # A target is as good as its worst profile.
    worst = [
        min((each for each in summary.capacity if each.target == target), key=_confirmed_rps)
        for target in dict.fromkeys(each.target for each in summary.capacity)
    ]
    best = max(worst, key=_confirmed_rps)
    if best.at_least_rps:
        step = f"The true limit is higher. To find it, {TO_GO_FURTHER[best.limited_by]}."
    else:
        step = _plan_for(best) if best.max_rps else _without_a_rate(best, summary)
    if len(summary.capacity) == 1:
        return step
    subject = best.target if len(worst) == len(summary.capacity) else f"{best.target} on {best.profile}"
    return f"For {subject}: {step}"


def _confirmed_rps(search: Capacity) -> float:
    return search.max_rps or search.at_least_rps or 0


def _plan_for(search: Capacity) -> str:
    plan = f"at most {rate(search.max_rps)} {recovery.unit_of(search)} a second {replica_needs.where(search)}"
    if search.one_lost:
        plan += f", or {rate(search.one_lost.max_rps)} to survive the loss of one (an estimate)"
    return f"Plan for {plan}. Soak-test the rate that you choose."


def _without_a_rate(search: Capacity, summary: Summary) -> str:
    limit = search.limited_by
    if limit == CRASH:
        return AFTER_A_CRASH
    if limit in TO_GO_FURTHER:
        return f"To get a rate, {TO_GO_FURTHER[limit]}."
    if search.verdict == "inconclusive":
        return f"Do not decide on this run. To settle {in_words(limit)}, raise --budget."
    for finding in notes.helpful_findings(summary):
        if (finding.target, finding.profile) == (search.target, search.profile):
            return f"{finding.advice} Then search again."
    if limit == SATURATION:
        return "It fell behind at every rate that was tried: search again from a lower --rate."
    return f"No rate was shown to meet {limit}: search again from a lower --rate, or loosen that clause."


def _after_rankings(summary: Summary) -> str:
    winners = list(dict.fromkeys(each.winner for each in summary.rankings if each.winner))
    if len(winners) > 1:
        return "Choose by the profile that is most like your traffic."
    if winners:
        return f"Use {winners[0]} for traffic like this, and check it against your SLO with bench run --slo."
    return _without_a_winner(summary.rankings[0], summary)


def _without_a_winner(ranking: Ranking, summary: Summary) -> str:
    leaders = ranking.groups[0] if ranking.groups else ranking.order
    own = [each for each in summary.results if each.profile == ranking.profile and each.target in leaders]
    if all(each.overloaded for each in own):
        return "Compare them again at a lower rate, or find each one's limit with bench capacity."
    if len(leaders) == 1 or not ranking.margin:
        return f"Compare them again, once this is put right: {ranking.reason}."
    choice = f"This run does not tell {in_series(leaders)} apart: choose on other grounds, such as cost"
    if summary.design and summary.design.stopped_by in ("budget", "rounds"):
        return f"{choice}, or try again with more load or a higher --{summary.design.stopped_by}."
    return f"{choice}, or try again with more load."


def _advice_of(finding: Finding, summary: Summary) -> str:
    subjects = [f"replica {finding.replica}"] if finding.replica else []
    if len(summary.results) > 1:
        subjects.append(finding.target)
    return f"For {' of '.join(subjects)}: {finding.advice}" if subjects else finding.advice
