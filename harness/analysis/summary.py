"""The parts of a summary that all studies share. Each study's `judge` puts them together."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Literal

from harness.analysis.cache import cache_of
from harness.analysis.comparison import COMPARED_METRICS, PER_TOKEN, Field
from harness.analysis.difference import changed_settings, explain
from harness.analysis.digest import Digest, finished, rounds_in, trials_of, usable
from harness.analysis.estimates import add_estimates
from harness.analysis.evidence import Evidence
from harness.analysis.findings import findings
from harness.analysis.fleet.figures import add_replicas
from harness.analysis.pairing import DRIFT_SD, PROCESS_SD
from harness.analysis.peak import best_probe
from harness.analysis.replies import replies_by_target
from harness.analysis.result import cost_of, merge
from harness.analysis.soak import drifts, windows_of
from harness.analysis.tenants import add_tenant_figures, goodput_rps
from harness.analysis.validity import leftover_problems, origin_problems, unlike_sides
from harness.analysis.verdicts.clauses import slo_checks
from harness.analysis.verdicts.health_checks import crash_check, worst
from harness.analysis.verdicts.reply_checks import disqualify, finding_of, reply_checks
from harness.analysis.verdicts.rules import clauses_of
from harness.analysis.verdicts.windows import fail_if_aborted, window_check
from harness.store.manifest import Manifest, Question, TargetInfo
from harness.store.records import CHECKING
from harness.store.result import Problem, Result
from harness.store.summary import FINISHES, STAYS_UP, Check, Probe, Summary, TimeUse

EvidenceByResult = dict[tuple[str, str], Evidence]
"""The rounds behind each result, by target and profile."""


def gather_evidence(manifest: Manifest, digests: Sequence[Digest]) -> EvidenceByResult:
    evidence = {}
    for target, profile in product(manifest.targets, profile_names(manifest)):
        own = trials_of(digests, target.label, profile)
        slices = [each for each in finished(own) if each.info.role == "sliced" and each.is_valid]
        if holds := [each for each in own if each.info.gives_results]:
            evidence[target.label, profile] = Evidence(usable(holds), slices=slices)
    return evidence


def describe(manifest: Manifest, digests: Sequence[Digest], evidence: EvidenceByResult) -> Summary:
    """Start a summary with the results and findings of every target. It has no verdicts yet."""
    summary = Summary(
        partial=bool(manifest.ended_early) or any(each.info.partial for each in digests),
        results=[],
        design=_time_use(manifest, digests),
        not_gated=[f"{rule}: not gated, as {cause}" for rule, cause in manifest.design.not_gated.items()],
    )
    points = {each.name: each.point for each in manifest.profiles}
    for target, profile in product(manifest.targets, profile_names(manifest)):
        trials = trials_of(digests, target.label, profile)
        if own := evidence.get((target.label, profile)):
            clauses = clauses_of(manifest.question, profile)
            result = merge(own, [each for each in finished(trials) if each.info.fills_queue])
            result.goodput_rps = goodput_rps(clauses, own.rounds)
            result.point = points.get(profile)
            result.cost = cost_of(result, target.cost_per_hour)
            result.problems += origin_problems(target, manifest)
            result.problems += leftover_problems(trials)
            _add_windows(result, own.rounds, manifest.question)
            result.cache = cache_of(own, target)
            add_estimates(result, own)
            add_replicas(result, own)
            add_tenant_figures(result, own, clauses)
            summary.results.append(result)
            summary.findings += findings(result, own.with_log, target)
            result.problems += _spoiled_trials(manifest.question, trials, own)
            continue
        probe = best_probe([each for each in trials if each.info.role == "probe"])
        if probe and (probe.has_steady_throughput or probe.info.partial):
            found = Probe(
                target=target.label,
                profile=profile,
                concurrency=probe.info.concurrency,
                peak_rps=probe.peak_rps,
                partial=probe.info.partial,
            )
            summary.probes.append(found)
    return summary


def check_slos(manifest: Manifest, targets: Sequence[TargetInfo], evidence: EvidenceByResult) -> list[Check]:
    question = manifest.question
    checks = []
    count = len(targets) * sum(map(len, question.slos.values()))
    for target, profile in product(targets, profile_names(manifest)):
        holds = evidence[target.label, profile].rounds if (target.label, profile) in evidence else []
        valid = [each for each in finished(holds) if each.is_valid]
        clauses = clauses_of(question, profile)
        own_checks = slo_checks(target.label, profile, clauses, finished(holds), manifest, count)
        checks += own_checks
        for clause, check in zip(clauses, own_checks, strict=False):
            fail_if_aborted(check, clause, holds)
            if question.slo_window_s and valid:
                checks.append(window_check(check, clause, clauses, valid, question.slo_window_s))
    return checks


def is_slo_open(manifest: Manifest, digests: Sequence[Digest], target: str, profile: str) -> bool:
    """Whether another round may change the verdict.

    One that fails may be bad luck, so a second must agree, unless the queue model took the luck out of it.
    """
    holds = [each for each in trials_of(digests, target, profile) if each.info.role == "measured"]
    count = len(manifest.targets) * sum(map(len, manifest.question.slos.values()))
    checks = slo_checks(target, profile, clauses_of(manifest.question, profile), holds, manifest, count)
    verdict = worst(check.verdict for check in checks)
    if verdict in (None, "pass") or any(each.crashed for each in holds):
        return False
    is_settled = verdict == "fail" or all(check.verdict == "pass" or not check.can_pass for check in checks)
    is_modelled = any(each.is_valid and each.queue_fit for each in holds)
    return not (is_settled and (rounds_in(holds) > 1 or is_modelled))


def add_comparisons(
    summary: Summary, manifest: Manifest, digests: Sequence[Digest], evidence: EvidenceByResult, rank: bool
) -> None:
    """Give each target its curve, and compare it with the first. With `rank`, also look for the best target."""
    for profile in profile_names(manifest):
        field = field_of(manifest, digests, profile)
        design = manifest.design.curves.get(profile)
        curves = list(field.curves(design)) if design else []
        summary.curves += curves
        results = [result for result in summary.results if result.profile == profile]
        if len(field.traffic) < 2 or not all(field.traffic.values()):
            continue
        summary.comparisons += field.comparisons()
        if rank and not (len(field.traffic) < len(manifest.targets) and manifest.ended_early):
            summary.rankings.append(field.ranking(results, curves))
    targets = {each.label: each for each in manifest.targets}
    for each in [*summary.comparisons, *(ranked.margin for ranked in summary.rankings if ranked.margin)]:
        each.changed_settings = changed_settings(targets[each.baseline], targets[each.candidate])
        sides = evidence[each.baseline, each.profile], evidence[each.candidate, each.profile]
        if each.metric != str(PER_TOKEN):
            explain(each, COMPARED_METRICS[each.metric], *sides)


def field_of(manifest: Manifest, digests: Sequence[Digest], profile: str) -> Field:
    trials = {each.label: finished(trials_of(digests, each.label, profile)) for each in manifest.targets}
    return Field(manifest, {label: own for label, own in trials.items() if own} or trials)


def warn_of_unlike_sides(summary: Summary, manifest: Manifest, evidence: EvidenceByResult) -> None:
    """Add a caveat to each result whose model, device, API or requests differ from the first target's."""
    differences = {each.label: each.request_differences(manifest.targets[0]) for each in manifest.targets}
    for result in summary.results:
        if baseline := evidence.get((manifest.targets[0].label, result.profile)):
            own = evidence[result.target, result.profile]
            result.problems += unlike_sides(own.rounds[0].info, baseline.rounds[0].info, differences[result.target])


def judge_replies(summary: Summary, manifest: Manifest, digests: Sequence[Digest]) -> list[Check]:
    """Add what is known of each target's replies to the summary, and return the checks on them."""
    checks: list[Check] = []
    for profile in profile_names(manifest):
        found = replies_by_target(manifest, digests, profile)
        for result in summary.results:
            if result.profile == profile:
                result.replies = found.get(result.target)
        checks += reply_checks(manifest, profile, found)
        for failed in (each for each in checks if each.profile == profile and each.verdict == "fail"):
            summary.findings.insert(0, finding_of(failed, found[failed.target]))
            disqualify(summary, failed, _is_baseline_of_gate(failed.target, manifest))
    return checks


def _is_baseline_of_gate(target: str, manifest: Manifest) -> bool:
    return bool(manifest.design.tolerances) and target == manifest.targets[0].label


def _counts_for_the_verdict(check: Check, summary: Summary, manifest: Manifest) -> bool:
    """A run that was asked for no verdict gets one only if it was asked to check the replies, and they were wrong."""
    if _is_baseline_of_gate(check.target, manifest):
        return False
    if summary.tuning:
        return check.target == summary.tuning.confirmed[0].target
    question = manifest.question
    has_verdict = summary.checks or summary.capacity or question.wrong_rate
    return bool(has_verdict) or (question.verifies and check.verdict == "fail")


def _crashes_in_checks(summary: Summary, digests: Sequence[Digest]) -> list[Check]:
    """An SLO's own check of crashes sees only the holds."""
    known = {each.target for each in summary.checks if each.rule == STAYS_UP}
    return crash_check([each for each in digests if each.info.role in CHECKING and each.info.target not in known])


def conclude(summary: Summary, manifest: Manifest, digests: Sequence[Digest]) -> None:
    """Judge the replies, and set the overall verdict. Nothing passes in a run that ended early."""
    on_replies = judge_replies(summary, manifest, digests) + _crashes_in_checks(summary, digests)
    on_replies = [each for each in on_replies if _counts_for_the_verdict(each, summary, manifest)]
    failed = [each for each in on_replies if each.verdict == "fail"]
    summary.checks = [*failed, *summary.checks, *(each for each in on_replies if each.verdict != "fail")]
    if manifest.ended_early and (summary.checks or summary.capacity):
        last = summary.checks[-1] if summary.checks else summary.capacity[-1]
        reason = manifest.ended_early
        check = Check(target=last.target, profile=last.profile, rule=FINISHES, verdict="invalid", reason=reason)
        summary.checks.append(check)
    verdicts = [check.verdict for check in summary.checks]
    if summary.tuning:  # only the chosen setting counts
        verdicts.append(summary.tuning.confirmed[0].verdict)
    else:
        verdicts += [each.verdict for each in summary.capacity if each.verdict]
        if verdicts and not all(result.valid for result in summary.results):
            verdicts.append("invalid")
    summary.verdict = worst(verdicts)


def profile_names(manifest: Manifest) -> list[str]:
    """Every profile of the plan, including any that a stopped run never reached."""
    return list(dict.fromkeys([*manifest.question.slos, *(profile.name for profile in manifest.profiles)]))


def _time_use(manifest: Manifest, digests: Sequence[Digest]) -> TimeUse:
    """How the run used its time, and what its confidence intervals cover."""
    live = [each for each in digests if not each.info.is_stored]
    slices: Counter[str] = Counter()
    for each in live:
        if each.info.role != "bursts":
            slices[each.info.target] += len(each.info.slices)
    kind: Literal["interleaved", "fresh", "blocked"] = "blocked"
    if slices.total():
        kind = "interleaved"
    elif manifest.design.order == "fresh":
        kind = "fresh"
    return TimeUse(
        kind=kind,
        slices=max(slices.values(), default=0),
        starts=len({(each.info.target, each.info.start) for each in live if each.info.start}),
        stopped_by=manifest.stopped_by,
        load_s=round(sum(each.info.load_s or 0 for each in live), 3),
        budget_s=manifest.design.budget_s,
        caveats=list(_caveats(manifest, [each for each in live if each.info.role in ("measured", "sliced")])),
    )


def _caveats(manifest: Manifest, timed: Sequence[Digest]) -> Iterator[str]:
    if differences := {key: None for each in manifest.targets for key in each.request_differences(manifest.targets[0])}:
        yield f"The targets were sent different requests: they differ in {', '.join(differences)}."
    if any(each.info.slices for each in timed):
        yield "Latencies and ratios come from all of the traffic, and their causes from the unbroken part of it."
    if len(manifest.targets) > 1 and not manifest.question.finds_rate:
        yield f"Each ratio's interval allows for processes of the same code differing in speed by {PROCESS_SD:.0%}."
        if any(each.origin for each in manifest.targets):
            yield f"It also allows for the machine's speed differing by {DRIFT_SD:.0%} from one run to another."
    elif len({each.info.start for each in timed}) < len(timed):
        remedy = " (see --fresh)" if any(each.info.start for each in timed) else ""
        yield f"The intervals leave out how a new process of the same server would differ{remedy}."


def _spoiled_trials(question: Question, own: Sequence[Digest], evidence: Evidence) -> list[Problem]:
    if crashed := next((each for each in own if each.crashed and each.info.slices), None):
        return [problem for problem in crashed.problems if problem.code == "target_died"]
    timed = [each for each in finished(own) if each.info.role in ("measured", "sliced")]
    spoiled = [each for each in timed if not any(each is kept for kept in evidence.timed)]
    if question.finds_rate or not spoiled:
        return []
    cause = next(problem.message for problem in spoiled[0].problems if problem.invalidates)
    return [Problem("trials_left_out", f"{len(spoiled)} of {len(timed)} trials were left out, because {cause}")]


def _add_windows(result: Result, rounds: Sequence[Digest], question: Question) -> None:
    for trial in rounds:
        windows = windows_of(trial, clauses_of(question, result.profile), question.slo_window_s)
        result.windows += windows
        result.drift += drifts(trial, windows)
    missed = [each for each in result.windows if each.missed]
    if missed and not question.slo_window_s:
        cause = f"{len(missed)} of its {len(result.windows)} windows miss {missed[0].missed[0]} or another clause"
        message = f"{cause}, the first at {missed[0].start_s:.0f} s: with --slo-window, that is a fail"
        result.problems.append(Problem("window_missed", message))
