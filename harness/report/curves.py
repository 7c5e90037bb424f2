"""What a report says about cost curves: their tables, each one in a sentence, and where one moved from another."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from harness.report.checks import figure, interval
from harness.report.text import MISSING, Exhibit, Table, number
from harness.store.summary import CostPoint, Curve, Summary
from harness.values import in_series

SAME_WITHIN = 0.05
"""Two ratios that are this close are described as one, and an unclear ratio this close to 1 as unchanged."""
SLOW_FROM = 1.15
MOST_SIZES_OF_REPLICAS = 8
"""A router may give its replicas batches of any size, so only the commonest get a column."""


def stand_alone(summary: Summary) -> bool:
    """Whether the curves are all that was measured and nothing was judged, as after `bench probe`."""
    return bool(summary.curves) and not (summary.results or summary.checks)


def on_profile(summary: Summary, profile: str) -> list[Curve]:
    """The first is the baseline of the others' ratios. Those of single replicas follow those of all the targets."""
    return [each for each in summary.curves if each.profile == profile]


def replicas_of(whole: Curve, summary: Summary) -> list[Curve]:
    return [each for each in on_profile(summary, whole.profile) if each.target == whole.target and each.replica]


def exhibit(curves: Sequence[Curve]) -> Exhibit:
    """The curves of one profile."""
    servers, fleets = [each for each in curves if not each.is_mixed], [each for each in curves if each.is_mixed]
    tables = [table for table in (_curves_table(servers), _fleets_table(fleets), _points_table(curves)) if table.rows]
    notes = [
        f"{each.replica or each.target}: {each.failed_requests:,} requests failed"
        for each in curves
        if each.failed_requests
    ]
    return Exhibit(f"Cost curve on {curves[0].profile}", tables, notes)


def _curves_table(curves: Sequence[Curve]) -> Table:
    of_targets = {(not each.streams, size) for each in curves if not each.replica for size in each.step_ms or {}}
    of_replicas = Counter((not each.streams, size) for each in curves if each.replica for size in each.step_ms or {})
    columns = sorted(of_targets | {column for column, _ in of_replicas.most_common(MOST_SIZES_OF_REPLICAS)})
    heading = "replica" if all(each.replica for each in curves) else "target"
    rows = []
    for each in curves:
        name = each.target
        if each.replica:
            is_only_target = all(other.target == each.target for other in curves)
            name = each.replica if is_only_target else f"{each.target}: {each.replica}"
        prefill = f"{each.prefill_ms_per_token:.3g}" if each.prefill_ms_per_token else MISSING
        row = {heading: name, "prefill ms\nper token": prefill}
        times_ms = {(not each.streams, size): time_ms for size, time_ms in (each.step_ms or {}).items()}
        for is_call, size in columns:
            row[f"{'call' if is_call else 'step'} ms\nat {size}"] = number(times_ms.get((is_call, size)))
        at_least = f"{_seen_at_once(each)} or more" if _seen_at_once(each) > 1 else MISSING
        rows.append(row | {"batch\nlimit": str(each.max_batch or at_least) if each.points else "not measured"})
    return Table.of(rows)


def _fleets_table(curves: Sequence[Curve]) -> Table:
    columns = sorted({(not each.streams, size) for each in curves for size in _spread_ms(each)})
    rows = []
    for each in curves:
        row = {"all replicas\ntogether": each.target}
        times_ms = {(not each.streams, size): time_ms for size, time_ms in _spread_ms(each).items()}
        for is_call, size in columns:
            row[f"{'burst' if is_call else 'token'} ms\nat {size}"] = number(times_ms.get((is_call, size)))
        rows.append(row | {"most\nat once": str(each.max_batch or MISSING)})
    return Table.of(rows)


def _spread_ms(curve: Curve) -> dict[int, float]:
    """By the requests in flight on the whole target, the time to give each a token, or else its whole reply."""
    phase = "decode" if curve.streams else "call"
    return {each.requests: each.time_ms for each in curve.points if each.phase == phase}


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


def description(curve: Curve, replicas: Sequence[Curve] = ()) -> str:
    subject = f"{curve.target} on {curve.profile}"
    if not curve.points:
        return f"{subject}: no burst gave a time."
    facts = []
    if curve.is_mixed:
        facts.append(f"bursts spread over {len(replicas) or 'several'} replicas")
    if curve.prefill_ms_per_token:
        facts.append(f"prefill takes {curve.prefill_ms_per_token:.3g} ms a token")
    if curve.step_ms:
        sizes = min(curve.step_ms), max(curve.step_ms)
        times = in_series(f"{number(curve.step_ms[size])} ms for {size}" for size in sizes)
        facts.append(f"a {'step' if curve.streams else 'call'} takes {times}")
    if curve.is_mixed and (spread_ms := _spread_ms(curve)):
        times = in_series(f"{number(spread_ms[size])} ms with {size}" for size in (min(spread_ms), max(spread_ms)))
        facts.append(f"a {'token' if curve.streams else 'burst'} takes {times} in flight")
    if curve.max_batch:
        facts.append(f"it runs at most {curve.max_batch} at once")
    elif not curve.is_mixed:
        facts.append(f"it runs at least {_seen_at_once(curve)} at once")
    return f"{subject}: {'; '.join(facts)}."


def replica_sentences(whole: Curve, replicas: Sequence[Curve]) -> Iterator[str]:
    """Each replica is compared with the others at the largest batch size that it shares with any."""
    if whole.is_mixed and not replicas:
        cause = f"The streams of {whole.target} were out of step with one another, so no batch was timed"
        yield f"{cause}: behind a router, give --replica-header for the curve of each replica."
    for curve in replicas:
        own_ms = curve.step_ms or {}
        others = [each.step_ms for each in replicas if each is not curve and each.step_ms]
        shared_sizes = [size for size in own_ms if any(size in each for each in others)]
        if not shared_sizes:
            continue
        size = max(shared_sizes)
        usual_ms = median(each[size] for each in others if size in each)
        if own_ms[size] > SLOW_FROM * usual_ms:
            times = f"{number(own_ms[size])} ms, against {number(usual_ms)} ms on the others"
            yield f"Replica {curve.replica} is slow: a {'step' if curve.streams else 'call'} of {size} takes {times}."


def change_sentences(summary: Summary, profile: str, target: str) -> list[str]:
    """Where the target's curve moved from the baseline's. There is no sentence if the two were not compared."""
    curves = on_profile(summary, profile)
    candidate = next((each for each in curves[1:] if each.target == target and not each.replica), None)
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
