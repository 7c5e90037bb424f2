"""From a run's trials to its summary."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import pandas as pd

from harness.analysis.comparison import compare, ranking
from harness.analysis.merge import merge
from harness.analysis.verdicts.capacity import Point, Search
from harness.analysis.verdicts.gate import gate_checks
from harness.analysis.verdicts.rules import Clause, parse_clause
from harness.analysis.verdicts.slo import meets_limits, slo_checks
from harness.analysis.verdicts.standing import FINISHES, STAYS_UP, worst
from harness.results.records import Manifest, Rules, TargetInfo
from harness.results.summary import Check, CurvePoint, Problem, Summary, Verdict
from harness.results.trial import Trial

Rounds = dict[tuple[str, str], list[Trial]]
"""By target and profile."""


def summarize(manifest: Manifest, trials: Sequence[Trial], splits: pd.DataFrame) -> Summary:
    """`splits` holds the split latencies of all the trials, by request id."""
    summary, reported = Summary(results=[]), reported_trials(manifest, trials)
    summary.checks = gate_checks(manifest, trials)
    for target in manifest.targets:
        for profile in _profiles(manifest):
            own = _own(trials, target.label, profile)
            clauses, rounds = _clauses(manifest, profile), reported.get((target.label, profile), [])
            if rounds:
                summary.results.append(
                    result := merge(rounds, [each for each in own if each.info.kind == "probe"], splits)
                )
                result.problems += _origin_problems(target, manifest)
                result.goodput_rps = _goodput_rps(clauses, rounds)
            if manifest.command == "capacity":
                _add_capacity(summary, target.label, profile, Search(clauses, manifest.question, own), splits)
            elif manifest.command != "gate" or target is manifest.targets[1]:
                summary.checks += _slo_checks(manifest, target.label, profile, rounds)
    if manifest.command != "capacity":
        _add_comparisons(summary, manifest, reported)
    if manifest.command == "gate":
        _add_gate_caveats(summary, manifest, reported)
    if manifest.ended_early and (summary.checks or summary.capacity):
        where = summary.checks[-1] if summary.checks else summary.capacity[-1]
        summary.checks.append(Check(target=where.target, profile=where.profile, rule=FINISHES, verdict="invalid", reason=manifest.ended_early))
    summary.verdict = _verdict(summary)
    return summary


def reported_trials(manifest: Manifest, trials: Sequence[Trial]) -> Rounds:
    """Those that each result is merged from: for a capacity, the ones at the rate that it found."""
    found: Rounds = defaultdict(list)
    for trial in trials:
        if trial.info.kind != "probe":
            found[trial.info.target, trial.info.profile].append(trial)
    if manifest.command != "capacity":
        return dict(found)
    return {
        key: Search(_clauses(manifest, key[1]), manifest.question, own).reported.trials for key, own in found.items()
    }


def _profiles(manifest: Manifest) -> list[str]:
    """Also those that a stopped run never reached."""
    return list(dict.fromkeys([*manifest.question.rules, *(profile.name for profile in manifest.profiles)]))


def _own(trials: Sequence[Trial], target: str, profile: str) -> list[Trial]:
    return [trial for trial in trials if (trial.info.target, trial.info.profile) == (target, profile)]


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


def _origin_problems(target: TargetInfo, manifest: Manifest) -> Iterator[Problem]:
    if target.origin:
        cause = f"it was measured apart, on {target.origin.created}"
        yield Problem("stored_side", f"{cause}, so no interval covers a change in the machine since")
        here = [
            each.origin.machine if each.origin else manifest.machine for each in manifest.targets if each is not target
        ]
        theirs, ours = target.origin.machine, here[0]
        if differences := [
            f"{key} {theirs.get(key)}, not {ours.get(key)}" for key in ours if theirs.get(key) != ours[key]
        ]:
            cause = f"it was measured on another machine ({'; '.join(differences)})"
            yield Problem("other_machine", f"{cause}: take the verdict as advice, or measure both sides here")


def _add_gate_caveats(summary: Summary, manifest: Manifest, reported: Rounds) -> None:
    dropped = (each for rules in manifest.question.rules.values() for each in rules.dropped.items())
    summary.not_gated = [f"{rule}: not gated, as {cause}" for rule, cause in dict.fromkeys(dropped)]
    for result in summary.results:
        if baseline := reported.get((manifest.targets[0].label, result.profile)):
            theirs, own = baseline[0].info, reported[result.target, result.profile][0].info
            pairs = {key: (getattr(own, key), getattr(theirs, key)) for key in ("model", "device", "api")}
            if unlike := [f"its {key} is {pair[0]}, and the baseline's {pair[1]}" for key, pair in pairs.items() if all(pair) and pair[0] != pair[1]]:
                result.problems.append(Problem("unlike_sides", f"{'; '.join(unlike)}: check that this is the change meant"))


def _add_comparisons(summary: Summary, manifest: Manifest, reported: Rounds) -> None:
    for profile in _profiles(manifest):
        results = [result for result in summary.results if result.profile == profile]
        rounds = {result.target: reported[result.target, profile] for result in results}
        if len(results) > 1 and results[0].target == manifest.targets[0].label:
            baseline, *others = results
            for result in others:
                summary.comparisons += compare(
                    rounds[baseline.target], rounds[result.target], baseline.valid and result.valid
                )
            if manifest.command == "compare":
                summary.rankings.append(ranking(results, rounds))


def _add_capacity(summary: Summary, target: str, profile: str, search: Search, splits: pd.DataFrame) -> None:
    if not search.points:
        reason = "the run was stopped before its search"
        summary.checks.append(
            Check(target=target, profile=profile, rule="capacity", verdict="inconclusive", reason=reason)
        )
        return
    summary.capacity.append(capacity := search.conclusion())
    capacity.curve = [_curve_point(point, splits[:0]) for point in search.points]
    if search.reported.step.kind == "round":
        summary.checks += search.reported.checks


def _curve_point(point: Point, splits: pd.DataFrame) -> CurvePoint:
    result = merge(point.trials, [], splits)
    return CurvePoint(
        stage="search" if point.step.kind == "search" else "confirmation",
        rate_rps=point.step.rate_rps,
        rounds=result.rounds,
        throughput_rps=result.throughput_rps,
        requests=result.requests,
        latency_ms=result.latency_ms,
        ttft_ms=result.ttft_ms,
        missed=point.missed,
    )


def _verdict(summary: Summary) -> Verdict | None:
    verdicts = [
        *(check.verdict for check in summary.checks),
        *(each.verdict for each in summary.capacity if each.verdict),
    ]
    if verdicts and not all(result.valid for result in summary.results):
        verdicts.append("invalid")
    return worst(verdicts)
