"""The table of a sweep: each point's figures, the frontier, and the best point that meets the SLO."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from harness.analysis.digest import Digest, mostly_overloaded
from harness.analysis.evidence import Evidence
from harness.analysis.verdicts.clauses import clause_doubts
from harness.analysis.verdicts.ranked_settings import figures_of
from harness.analysis.verdicts.rules import Clause, clauses_of
from harness.store.manifest import Manifest
from harness.store.result import Result
from harness.store.summary import SweepPoint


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
    doubted: Container[tuple[str, str]] = (),
) -> list[SweepPoint]:
    """`doubted` has the target and profile of each point whose replies did not pass their check."""
    found, points = {(each.target, each.profile): each for each in results}, []
    for target in manifest.targets:
        overloaded = set()
        for profile in manifest.profiles:
            assert profile.point
            point = SweepPoint(target=target.label, profile=profile.name, point=profile.point, status="not_run")
            if result := found.get((target.label, profile.name)):
                rounds = evidence[target.label, profile.name].rounds
                _fill(point, result, rounds, clauses_of(manifest.question, profile.name))
                if (target.label, profile.name) in doubted:
                    point.status, point.meets_slo = "invalid", False if manifest.question.slos[profile.name] else None
                overloaded |= {lengths_of(profile.point)} if is_past_overload(rounds) else set()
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
    point.throughput_rps, point.error_rate, point.cost = result.throughput_rps, result.error_rate, result.cost
    point.output_tokens_per_s = result.output_tokens_per_s or None
    point.latency_ms, point.ttft_ms, point.tpot_ms = result.latency_ms, result.ttft_ms, result.tpot_ms
    if result.tpot_ms and result.tpot_ms.mean:
        point.tokens_per_s_per_user = 1000 / result.tpot_ms.mean
    elif result.output_tokens and result.latency_ms:
        point.tokens_per_s_per_user = 1000 * result.output_tokens / result.requests.ok / result.latency_ms.mean
    if clauses and point.status in ("measured", "overloaded"):
        figures = figures_of([each.metric for each in clauses], rounds, clauses)
        is_in_doubt = any(doubt for each in clauses for doubt in clause_doubts(each, clauses, rounds))
        point.meets_slo = (
            point.status == "measured"
            and not is_in_doubt
            and all((value := figures[str(each.metric)]) is not None and each.is_met_by(value) for each in clauses)
        )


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
        each.on_frontier, highest = total(each) > highest, max(highest, total(each))
    if best := max((each for each in points if each.meets_slo), key=total, default=None):
        best.is_best = True
