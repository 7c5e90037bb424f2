"""What a report says about cost curves: their tables, each one in a sentence, and where one moved from another."""

from collections.abc import Sequence

from harness.report.checks import figure, interval
from harness.report.text import MISSING, Exhibit, Table, in_series, number
from harness.store.summary import CostPoint, Curve, Summary

SAME_WITHIN = 0.05
"""Two ratios that are this close are described as one, and an unclear ratio this close to 1 as unchanged."""


def stand_alone(summary: Summary) -> bool:
    """Whether the curves are all that was measured and nothing was judged, as after `bench probe`."""
    return bool(summary.curves) and not (summary.results or summary.checks)


def on_profile(summary: Summary, profile: str) -> list[Curve]:
    """The first is the baseline of the others' ratios."""
    return [each for each in summary.curves if each.profile == profile]


def exhibit(curves: Sequence[Curve]) -> Exhibit:
    """The curves of one profile."""
    tables = [table for table in (_curves_table(curves), _points_table(curves)) if table.rows]
    notes = [f"{each.target}: {each.failed_requests:,} requests failed" for each in curves if each.failed_requests]
    return Exhibit(f"Cost curve on {curves[0].profile}", tables, notes)


def _curves_table(curves: Sequence[Curve]) -> Table:
    columns = sorted({(not each.streams, size) for each in curves for size in each.step_ms or {}})
    rows = []
    for each in curves:
        prefill = f"{each.prefill_ms_per_token:.3g}" if each.prefill_ms_per_token else MISSING
        row = {"target": each.target, "prefill ms\nper token": prefill}
        times_ms = {(not each.streams, size): time_ms for size, time_ms in (each.step_ms or {}).items()}
        for is_call, size in columns:
            row[f"{'call' if is_call else 'step'} ms\nat {size}"] = number(times_ms.get((is_call, size)))
        at_least = f"{_seen_at_once(each)} or more" if _seen_at_once(each) > 1 else MISSING
        rows.append(row | {"batch\nlimit": str(each.max_batch or at_least) if each.points else "not measured"})
    return Table.of(rows)


def _points_table(curves: Sequence[Curve]) -> Table:
    baseline_ms = {point.name: point.time_ms for point in curves[0].points}
    rows = []
    for curve in curves:
        for point in curve.points:
            if point.ratio:
                times = number(baseline_ms.get(point.name)), number(point.time_ms)
                change = figure(point.ratio, "ratio"), interval(point)
                rows.append([f"{curve.target}: {point.name}", *times, *change, point.outcome])
    headers = [f"against\n{curves[0].target[:24]}", "baseline\nms", "target\nms", "change", "interval", "outcome"]
    return Table(headers, rows)


def description(curve: Curve) -> str:
    subject = f"{curve.target} on {curve.profile}"
    if not curve.points:
        return f"{subject}: no burst gave a time."
    facts = []
    if curve.prefill_ms_per_token:
        facts.append(f"prefill takes {curve.prefill_ms_per_token:.3g} ms a token")
    if curve.step_ms:
        sizes = min(curve.step_ms), max(curve.step_ms)
        times = in_series(f"{number(curve.step_ms[size])} ms for {size}" for size in sizes)
        facts.append(f"a {'step' if curve.streams else 'call'} takes {times}")
    limit = f"at most {curve.max_batch}" if curve.max_batch else f"at least {_seen_at_once(curve)}"
    facts.append(f"it runs {limit} at once")
    return f"{subject}: {'; '.join(facts)}."


def change_sentences(summary: Summary, profile: str, target: str) -> list[str]:
    """Where the target's curve moved from the baseline's. There is no sentence if the two were not compared."""
    curves = on_profile(summary, profile)
    candidate = next((each for each in curves[1:] if each.target == target), None)
    if not candidate:
        return []
    baseline = curves[0]
    baseline_ran = baseline.max_batch or _seen_at_once(baseline)
    points, facts = candidate.points, []
    if candidate.max_batch and candidate.max_batch < baseline_ran:
        facts.append(f"it runs at most {candidate.max_batch} requests at once, and the baseline ran {baseline_ran}")
        points = [each for each in points if each.requests <= candidate.max_batch]  # The others only repeat that.
    by_phase: dict[str, list[CostPoint]] = {}
    for point in sorted(_telling(points), key=_prominence, reverse=True):
        if point.ratio:
            by_phase.setdefault(point.phase, []).append(point)
    if by_phase:
        separator = ", " if all(map(_move_alike, by_phase.values())) else "; "
        facts.append(separator.join(map(_phase_change, by_phase.values())))
    return [f"The cost curve of {target}, against the baseline {baseline.target}: {'; '.join(facts)}."] if facts else []


def _seen_at_once(curve: Curve) -> int:
    """A server may have answered a larger burst, and yet in several batches."""
    return max(curve.step_ms or [1])


def _telling(points: Sequence[CostPoint]) -> Sequence[CostPoint]:
    """A short prompt and a whole burst take both prefill and steps, so they matter only if neither has moved."""
    prefills = [each for each in points if each.phase == "prefill"]
    if not prefills:
        return points
    others = [prefills[-1], *(each for each in points if each.phase == "decode")]
    moved = [each for each in points if each.outcome != "unclear"]
    return others if not moved or any(each in others for each in moved) else points


def _prominence(point: CostPoint) -> tuple[bool, float]:
    return point.outcome != "unclear", abs((point.ratio or 1) - 1)


def _is_unchanged(point: CostPoint) -> bool:
    return point.outcome == "unclear" and abs((point.ratio or 1) - 1) <= SAME_WITHIN


def _gap(one: CostPoint, other: CostPoint) -> float:
    return abs((one.ratio or 1) - (other.ratio or 1))


def _move_alike(points: Sequence[CostPoint]) -> bool:
    """Whether the change of the first point, which is the most prominent, can stand for them all."""
    first = points[0]
    if _is_unchanged(first):
        return True
    return all(each.outcome == first.outcome and _gap(each, first) <= SAME_WITHIN for each in points)


def _phase_change(points: Sequence[CostPoint]) -> str:
    first = points[0]
    phase = "whole bursts" if first.phase == "call" else first.phase
    if _move_alike(points):
        return f"{phase} {_change(first)}"
    other = max(points[1:], key=lambda each: _gap(each, first))
    if first.phase == "prefill":
        sizes = f"{first.prompt_tokens:,} tokens", f"{other.prompt_tokens:,}"
    else:
        sizes = "1 request" if first.requests == 1 else f"{first.requests:,} requests", f"{other.requests:,}"
    return f"{phase} {_change(first)} at {sizes[0]}, and {_change(other)} at {sizes[1]}"


def _change(point: CostPoint) -> str:
    change = (point.ratio or 1) - 1
    if point.outcome != "unclear":
        return f"{change:+.0%}" if abs(change) >= 0.01 else f"{change:+.1%}"
    return "unchanged" if _is_unchanged(point) else f"{change:+.0%} (unclear)"
