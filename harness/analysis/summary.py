"""From a run's trials to its summary."""

from collections import defaultdict
from collections.abc import Sequence

from harness.analysis.comparison import compare, ranking
from harness.analysis.evidence import Evidence
from harness.analysis.findings import findings
from harness.analysis.result import merge
from harness.analysis.validity import origin_problems, unlike_sides
from harness.analysis.verdicts.clauses import meets_limits, slo_checks
from harness.analysis.verdicts.health_checks import FINISHES, STAYS_UP, deny_pass, worst
from harness.analysis.verdicts.ranked_settings import tuning
from harness.analysis.verdicts.rules import Clause, parse_clause
from harness.analysis.verdicts.tolerances import gate_checks
from harness.store.records import Manifest, Rules, Simulation, TargetInfo
from harness.store.summary import Check, CurvePoint, Result, Summary, Verdict
from harness.store.trial import Trial
from harness.studies.rate_search import Point, Search

Gathered = dict[tuple[str, str], Evidence]
"""By target and profile."""


def gather(manifest: Manifest, trials: Sequence[Trial]) -> Gathered:
    """The trials that each result is merged from: for a capacity, the ones at the rate that it found."""
    found, labels = defaultdict(list), {target.label for target in manifest.targets}
    for trial in trials:
        if trial.info.kind != "probe" and trial.info.target in labels:
            found[trial.info.target, trial.info.profile].append(trial)
    if not manifest.question.finds_rate:
        return {key: Evidence(rounds) for key, rounds in found.items()}
    searches = {key: Search(_clauses(manifest, key[1]), manifest.question, _whole(own)) for key, own in found.items()}
    return {key: Evidence(search.reported.trials) for key, search in searches.items()}


def summarize(manifest: Manifest, trials: Sequence[Trial], gathered: Gathered) -> Summary:
    """A partial trial is part of its result, but of no comparison or verdict."""
    dropped = dict.fromkeys(each for rules in manifest.question.rules.values() for each in rules.dropped.items())
    summary = Summary(
        partial=bool(manifest.ended_early) or any(trial.info.partial for trial in trials),
        results=[],
        checks=gate_checks(manifest, _whole(trials)),
        not_gated=[f"{rule}: not gated, as {cause}" for rule, cause in dropped],
    )
    for target in manifest.targets:
        for profile in _profiles(manifest):
            own, evidence = _own(trials, target.label, profile), gathered.get((target.label, profile))
            if evidence:
                summary.results.append(result := _result(manifest, target, own, gathered))
                summary.findings += findings(result, evidence, target.settings)
            if manifest.question.finds_rate:
                _add_capacity(
                    summary, target.label, profile, Search(_clauses(manifest, profile), manifest.question, _whole(own))
                )
            elif manifest.command != "gate" or target is manifest.targets[1]:
                summary.checks += _slo_checks(
                    manifest, target.label, profile, _whole(evidence.rounds if evidence else [])
                )
    if not manifest.question.finds_rate:
        _add_comparisons(summary, manifest, gathered)
    if manifest.simulation:
        _add_tuning(summary, manifest, manifest.simulation, gathered)
    if manifest.ended_early and (summary.checks or summary.capacity):
        where = summary.checks[-1] if summary.checks else summary.capacity[-1]
        summary.checks.append(
            Check(
                target=where.target,
                profile=where.profile,
                rule=FINISHES,
                verdict="invalid",
                reason=manifest.ended_early,
            )
        )
    summary.verdict = _verdict(summary)
    return summary


def _result(manifest: Manifest, target: TargetInfo, own: Sequence[Trial], gathered: Gathered) -> Result:
    evidence = gathered[target.label, profile := own[0].info.profile]
    result = merge(evidence, [trial for trial in own if trial.info.kind == "probe"])
    result.goodput_rps = _goodput_rps(_clauses(manifest, profile), evidence.rounds)
    result.problems += origin_problems(target, manifest)
    if manifest.command in ("gate", "report") and (baseline := gathered.get((manifest.targets[0].label, profile))):
        result.problems += unlike_sides(evidence.rounds[0].info, baseline.rounds[0].info)
    return result


def _profiles(manifest: Manifest) -> list[str]:
    """Also those that a stopped run never reached."""
    return list(dict.fromkeys([*manifest.question.rules, *(profile.name for profile in manifest.profiles)]))


def _own(trials: Sequence[Trial], target: str, profile: str) -> list[Trial]:
    return [trial for trial in trials if (trial.info.target, trial.info.profile) == (target, profile)]


def _whole(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if not trial.info.partial]


def _clauses(manifest: Manifest, profile: str) -> list[Clause]:
    return list(map(parse_clause, manifest.question.rules.get(profile, Rules()).slos))


def _slo_checks(manifest: Manifest, target: str, profile: str, rounds: Sequence[Trial]) -> list[Check]:
    if not (clauses := _clauses(manifest, profile)):
        return []
    is_gate = manifest.command == "gate"
    count = sum(len(rules.slos) for rules in manifest.question.rules.values()) * (
        1 if is_gate else len(manifest.targets)
    )
    checks = slo_checks(target, profile, clauses, rounds, manifest.question.looks[0], count)
    return [check for check in checks if not (is_gate and check.rule == STAYS_UP)]  # the gate has said so


def _goodput_rps(clauses: Sequence[Clause], rounds: Sequence[Trial]) -> float | None:
    if not clauses:
        return None
    good = sum(meets_limits(clauses, trial)[trial.completed_in_window.index].sum() for trial in rounds)
    return float(good / sum(trial.info.timing.duration_s for trial in rounds))


def _add_comparisons(summary: Summary, manifest: Manifest, gathered: Gathered) -> None:
    for profile in _profiles(manifest):
        results = [result for result in summary.results if result.profile == profile]
        rounds = {result.target: _whole(gathered[result.target, profile].rounds) for result in results}
        if (len(rounds) < len(manifest.targets) and manifest.ended_early) or not all(rounds.values()):
            continue
        results = [merge(Evidence(rounds[each.target]), []) if each.partial else each for each in results]
        for result in results[1:]:
            summary.comparisons += compare(
                rounds[results[0].target], rounds[result.target], results[0].valid and result.valid
            )
        if len(results) > 1 and manifest.command not in ("gate", "tune"):
            summary.rankings.append(ranking(results, rounds))


def _add_tuning(summary: Summary, manifest: Manifest, simulation: Simulation, gathered: Gathered) -> None:
    """Only the pick's checks stay, or the nearest's: that others fail is no fault."""
    clauses = {profile: _clauses(manifest, profile) for profile in _profiles(manifest)}
    rounds = {key: whole for key, evidence in gathered.items() if (whole := _whole(evidence.rounds))}
    summary.tuning = tuning(summary, simulation, [target.label for target in manifest.targets], clauses, rounds)
    if manifest.ended_early:
        summary.tuning.best = None
    summary.checks = [check for check in summary.checks if check.target == summary.tuning.confirmed[0].target]


def _add_capacity(summary: Summary, target: str, profile: str, search: Search) -> None:
    if not search.points:
        reason = "the run was stopped before its search"
        summary.checks.append(
            Check(target=target, profile=profile, rule="capacity", verdict="inconclusive", reason=reason)
        )
        return
    summary.capacity.append(capacity := search.conclusion())
    capacity.curve = [_curve_point(point) for point in search.points]
    if search.reported.step.kind == "round":
        summary.checks += (checks := search.reported.checks)
        for check in checks if search.next_step() else ():
            deny_pass(check, "the search was stopped before its end")


def _curve_point(point: Point) -> CurvePoint:
    result = merge(Evidence(point.trials), [])
    return CurvePoint(
        stage="search" if point.step.kind == "search" else "confirmation",
        rate_rps=point.step.rate_rps,
        rounds=result.rounds,
        throughput_rps=result.throughput_rps,
        requests=result.requests,
        latency_ms=result.latency_ms,
        ttft_ms=result.ttft_ms,
        tpot_ms=result.tpot_ms,
        itl_ms=result.itl_ms,
        missed=point.missed,
    )


def _verdict(summary: Summary) -> Verdict | None:
    if summary.tuning:
        return worst([summary.tuning.confirmed[0].verdict, *(check.verdict for check in summary.checks)])
    verdicts = [
        *(check.verdict for check in summary.checks),
        *(each.verdict for each in summary.capacity if each.verdict),
    ]
    if verdicts and not all(result.valid for result in summary.results):
        verdicts.append("invalid")
    return worst(verdicts)
