"""The table of a sweep: each point's figures, the frontier, and the best point that meets the SLO."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.analysis.digest import Digest, mostly_overloaded
from harness.analysis.evidence import Evidence
from harness.analysis.verdicts.clauses import clause_doubts
from harness.analysis.verdicts.ranked_settings import figures_of
from harness.analysis.verdicts.rules import Clause, clauses_of
from harness.store.manifest import Manifest
from harness.store.result import Miss, Result
from harness.store.summary import Check, SweepPoint


def pace_of(point: Mapping[str, Any]) -> float:
    return float(point.get("concurrency") or point["rate"])


def lengths_of(point: Mapping[str, Any]) -> tuple[object, object]:
    """Only points of the same lengths do the same work, so only they are held against one another."""
    return point.get("prompt_tokens"), point.get("output_tokens")


def is_past_overload(rounds: Sequence[Digest]) -> bool:
    """Whether a higher pace is not worth sending."""
    return mostly_overloaded(rounds, valid_only=True) or any(each.crashed for each in rounds)


def sweep_points(
    results: Sequence[Result],
    manifest: Manifest,
    evidence: Mapping[tuple[str, str], Evidence],
    on_replies: Sequence[Check] = (),
) -> list[SweepPoint]:
    found = {(each.target, each.profile): each for each in results}
    points = []
    for target in manifest.targets:
        overloaded = set()
        for profile in manifest.profiles:
            assert profile.point
            point = SweepPoint(target=target.label, profile=profile.name, point=profile.point, status="not_run")
            if result := found.get((target.label, profile.name)):
                rounds = evidence[target.label, profile.name].rounds
                _fill(point, result, rounds, clauses_of(manifest.question, profile.name))
                for check in on_replies:
                    if (check.target, check.profile) == (target.label, profile.name):
                        _add_check(point, check, has_slo=bool(manifest.question.wrong_rate))
                if is_past_overload(rounds):
                    overloaded.add(lengths_of(profile.point))
            elif lengths_of(profile.point) in overloaded:
                point.status = "skipped"
            points.append(point)
    for lengths in {lengths_of(each.point) for each in points}:
        _mark([each for each in points if each.status == "measured" and lengths_of(each.point) == lengths])
    return points


def _fill(point: SweepPoint, result: Result, rounds: Sequence[Digest], clauses: Sequence[Clause]) -> None:
    point.status = "invalid" if not result.valid else "overloaded" if result.overloaded else "measured"
    if result.partial and point.status == "measured":
        point.status = "partial"
    point.counts_conversations = result.conversations is not None
    point.throughput_rps = result.throughput_rps
    point.error_rate = result.error_rate
    point.cost = result.cost
    point.output_tokens_per_s = result.output_tokens_per_s or None
    point.latency_ms, point.ttft_ms, point.tpot_ms = result.latency_ms, result.ttft_ms, result.tpot_ms
    if result.tpot_ms and result.tpot_ms.mean:
        point.tokens_per_s_per_user = 1000 / result.tpot_ms.mean
    elif result.output_tokens and result.latency_ms:
        point.tokens_per_s_per_user = 1000 * result.output_tokens / result.requests.ok / result.latency_ms.mean
    if clauses and point.status in ("measured", "overloaded"):
        point.slo_figures = figures_of([each.metric for each in clauses], rounds, clauses)
        point.missed = [Miss(each.text, each.metric.name) for each in clauses if _is_missed(each, point, rounds)]
        point.doubt = next((doubt for each in clauses for doubt in clause_doubts(each, clauses, rounds)), None)
        if not point.doubt and not point.missed and None in point.slo_figures.values():
            point.doubt = "nothing measured one of its clauses"
        point.meets_slo = point.status == "measured" and not point.missed and not point.doubt


def _add_check(point: SweepPoint, on_replies: Check, has_slo: bool) -> None:
    """A point whose replies were wrong is on no frontier. `has_slo` says whether the user set a limit on those."""
    if has_slo and point.meets_slo is None:
        point.meets_slo = point.status == "measured"
    if on_replies.verdict == "fail":
        point.status = "invalid"
    if on_replies.verdict != "pass" and point.meets_slo is not None:
        point.meets_slo = False
        point.doubt = point.doubt or on_replies.reason


def _is_missed(clause: Clause, point: SweepPoint, rounds: Sequence[Digest]) -> bool:
    """A figure that has samples and no value fell on a failed request."""
    value = point.slo_figures[str(clause.metric)]
    if value is None:
        return any(len(clause.metric.sample(trial)) for trial in rounds)
    return not clause.is_met_by(value)


def _mark(points: Sequence[SweepPoint]) -> None:
    """Without tokens, the frontier is that of requests a second and the mean latency."""
    has_tokens = all(each.output_tokens_per_s and each.tokens_per_s_per_user for each in points)

    def total(point: SweepPoint) -> float:
        return (point.output_tokens_per_s if has_tokens else point.throughput_rps) or 0

    def speed(point: SweepPoint) -> float:
        if has_tokens:
            return point.tokens_per_s_per_user or 0
        return 1 / point.latency_ms.mean if point.latency_ms else 0

    highest = 0.0
    for each in sorted(points, key=lambda each: (-speed(each), -total(each))):
        each.on_frontier = total(each) > highest
        highest = max(highest, total(each))
    if best := max((each for each in points if each.meets_slo), key=total, default=None):
        best.is_best = True
