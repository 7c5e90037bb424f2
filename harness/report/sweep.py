"""What a report says about a sweep: its one table, its best points, and the caveats of its points."""

from collections.abc import Iterable, Sequence

from harness.analysis.verdicts.sweep_points import lengths_of
from harness.report import checks, content
from harness.report.text import FEW, MISSING, Row, Table, money, number, percent, percentile_cells, setting_text
from harness.store.summary import Summary, SweepPoint

AXES = {"prompt_tokens": "prompt\ntokens", "output_tokens": "reply\ntokens", "concurrency": "users", "rate": "rate"}
STATUSES = {"skipped": "skipped: past overload", "not_run": "not run", "partial": "cut short"}
TERMS = {
    "tok/s per user": "how fast one user's tokens arrive: 1 / the mean TPOT or, without streaming, tokens over latency",
    **{name: content.TERMS[name] for name in ("TTFT", "TPOT")},
    "frontier": "no other point of the same lengths is faster both in total and for each user",
    FEW: content.TERMS[FEW],
}
MAX_NAMED = 3


def table(points: Sequence[SweepPoint]) -> Table:
    whole = Table.of(_row(each, points) for each in points)
    if len({each.target for each in points}) > 1:
        return whole
    return Table(whole.headers[1:], [row[1:] for row in whole.rows])


def _row(point: SweepPoint, points: Sequence[SweepPoint]) -> Row:
    axes = AXES | {"rate": "conversations\na second"} if _counts_conversations(points) else AXES
    return {
        "target": point.target,
        **{header: setting_text(point.point.get(key, MISSING)) for key, header in axes.items()},
        "served\nreq/s": number(point.throughput_rps),
        "output\ntok/s": number(point.output_tokens_per_s),
        "tok/s\nper user": number(point.tokens_per_s_per_user),
        **_time_cells(point, points),
        "failed": percent(point.error_rate) if any(each.error_rate for each in points) else MISSING,
        "cost per\n1M tok": money(point.cost.per_million_output_tokens if point.cost else None),
        "cost per\n1k req": money(point.cost.per_thousand_requests if point.cost else None),
        "note": _note(point),
    }


def _time_cells(point: SweepPoint, points: Sequence[SweepPoint]) -> Row:
    """The figures that an SLO names take the place of the usual tails. The mean TPOT is that of each user's speed."""
    named = {metric: point.slo_figures.get(metric) for each in points for metric in each.slo_figures}
    tail = [] if named else ["p95"]
    is_streamed = any(each.tpot_ms for each in points)
    return {
        **percentile_cells("TPOT", point.tpot_ms, "mean"),
        **percentile_cells("TTFT", point.ttft_ms, "p50", *tail),
        **percentile_cells("latency", point.latency_ms, "p50", *([] if is_streamed else tail)),
        **checks.clause_cells(named),
    }


def _counts_conversations(points: Sequence[SweepPoint]) -> bool:
    return any(each.counts_conversations and "rate" in each.point for each in points)


def by_lengths(points: Iterable[SweepPoint]) -> dict[tuple[str, ...], list[SweepPoint]]:
    """The points of each combination of lengths, which is named like ("128 prompt", "16 output")."""
    groups: dict[tuple[str, ...], list[SweepPoint]] = {}
    for each in points:
        lengths = zip(lengths_of(each.point), ("prompt", "output"), strict=True)
        groups.setdefault(tuple(f"{count} {side}" for count, side in lengths if count), []).append(each)
    return groups


def total_speed(point: SweepPoint) -> float:
    return point.output_tokens_per_s or point.throughput_rps or 0


def setting(summary: Summary) -> str:
    targets = dict.fromkeys(f"{each.target}: {content.model_on_device(each)}" for each in summary.results)
    return "; ".join(targets) or "The sweep"


def answers(points: Sequence[SweepPoint]) -> list[str]:
    """For each combination of lengths, the best point under the SLO or, without one, the highest throughput."""
    sentences = []
    has_slo = any(each.meets_slo is not None for each in points)
    for sizes, own in by_lengths(points).items():
        if chosen := [each for each in own if (each.is_best if has_slo else each.on_frontier)]:
            best = max(chosen, key=total_speed)
            lead = "Best under the SLO" if has_slo else "Highest throughput"
            sentences.append(f"{lead}: {best.target} at {best.profile}, with {_speed(best)}.")
        elif has_slo:
            subject = f"No point with {' and '.join(sizes)} tokens" if sizes else "No point"
            sentences.append(f"{subject} met the SLO.")
    if any(each.is_best for each in points):
        sentences.append("That rests on the measured figures, with no interval.")
    if _counts_conversations(points):
        sentences.append("The rate counts conversations, and what was served counts their turns.")
    if skipped := sum(each.status == "skipped" for each in points):
        sentences.append(f"Skipped {skipped} of {len(points)} points, as a lower pace had overloaded their target.")
    if any(each.status in ("not_run", "partial") for each in points):
        sentences.append("To measure the rest, repeat the command with this results folder as --out.")
    return sentences


def notes(summary: Summary) -> list[str]:
    """Each kind of problem or error once for each target, with the points that had it."""
    found: dict[tuple[str, str], tuple[str, list[str]]] = {}
    for result in summary.results:
        texts = {
            each.code: f"INVALID: {each.message}" if each.invalidates else each.message for each in result.problems
        }
        faults = [cause for cause, count in result.errors.items() if count > result.throttled.get(cause, 0)]
        texts |= {cause: f"failed with {cause}: {result.error_samples[cause]}" for cause in faults}
        for code, text in texts.items():
            found.setdefault((result.target, code), (text, []))[1].append(result.profile)
    for point in summary.sweep:
        if point.doubt and not point.missed:
            found.setdefault((point.target, "doubt"), (f"unproven, as {point.doubt}", []))[1].append(point.profile)
    return [f"{target} at {first}: {text}{_also_at(others)}" for (target, _), (text, (first, *others)) in found.items()]


def _also_at(names: Sequence[str]) -> str:
    if len(names) > MAX_NAMED:
        return f" (also at {len(names)} more points)"
    return f" (also at {'; '.join(names)})" if names else ""


def _speed(point: SweepPoint) -> str:
    if not (point.output_tokens_per_s and point.tokens_per_s_per_user):
        return f"{number(point.throughput_rps)} requests a second"
    return f"{number(point.output_tokens_per_s)} tokens a second, and {number(point.tokens_per_s_per_user)} per user"


def _note(point: SweepPoint) -> str:
    if point.status != "measured":
        return STATUSES.get(point.status, point.status)
    if point.missed:
        return f"misses {', '.join(each.rule for each in point.missed)}"
    if point.doubt:
        return "unproven"
    if point.is_best:
        return "best"
    return "frontier" if point.on_frontier else MISSING
