"""Trend: stored runs in the order in which they ran, grouped by workload, and the lasting changes in each group."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from harness.analysis.difference import changed_settings
from harness.analysis.evidence import Evidence
from harness.analysis.metric import Metric
from harness.endpoints.parse import unused_name
from harness.stats.change_points import MIN_RUNS, Shift, find_shifts
from harness.stats.intervals import Risks, finite, sectioned
from harness.store.history import Change, History, Level, Point, Run, Series, Skipped
from harness.store.records import Manifest, TargetInfo
from harness.store.result import PartialSplit, Result, Split
from harness.studies.study import Judgement

RISK, BLOCKS = 0.02, 5
"""The chance of a false alarm in a whole history, and the parts of a run that give its interval."""
TIMES = [Metric(name, percent, counts_failures=False) for name, percent in
         (("latency", 50), ("latency", 95), ("ttft", 50), ("ttft", 95), ("tpot", 50))]  # fmt: skip
LEAST_CHANGE = {"latency.p95": 0.1, "ttft.p95": 0.1, "success_rate": 0.01}
USUAL_LEAST_CHANGE = 0.05
NEARBY_RUNS = 5
NOT_THE_WORKLOAD = {"description", "warmup_s", "duration_s", "cooldown_s", "requests", "timeout_s"}


class Reading(NamedTuple):
    """What a trend keeps of one run."""

    run: Run
    started: tuple[str, float]
    points: list[tuple[str, str, Point]]
    """Each point follows the name of its workload, and a key that only like workloads share."""
    skipped: list[Skipped]


def read_run(folder: str, manifest: Manifest, judgement: Judgement) -> Reading:
    summary, evidence = judgement
    machine = f"{manifest.machine.get('processor')}, {manifest.machine.get('cores')} cores"
    run = Run(
        folder=folder,
        created=manifest.created,
        command=manifest.command,
        targets=[each.label for each in manifest.targets],
        verdict=summary.verdict,
        commit=manifest.commit,
        ci_job=manifest.ci_job,
        machine=machine,
    )
    starts_s = [trial.info.started_unix_s or 0 for each in evidence.values() for trial in each.rounds]
    reading = Reading(run, (manifest.created, max(starts_s, default=0)), [], [])
    targets = {each.label: each for each in manifest.targets if not each.origin}  # A stored side is an earlier run.
    capacities = {(each.target, each.profile): each for each in summary.capacity}
    for result in (each for each in summary.results if each.target in targets and not summary.tuning):
        if not result.valid or result.partial:
            cause = "was stopped early" if result.partial else "is invalid"
            reading.skipped.append(Skipped(folder, f"{result.target} on {result.profile} {cause}"))
            continue
        if found := capacities.get((result.target, result.profile)):
            metrics = {"capacity": Level(found.max_rps, found.max_rps, found.upper_rps)} if found.max_rps else {}
        else:
            metrics = dict(_levels(result, evidence[result.target, result.profile]))
        point = Point(
            folder=folder,
            target=result.target,
            settings=targets[result.target].settings,
            metrics=metrics,
            typical_ms=_parts_ms(result.typical_ms or result.estimated_typical_ms),
            tail_ms=_parts_ms(result.tail_ms or result.estimated_tail_ms),
        )
        reading.points.append((*_workload(result, manifest), point))
    return reading


def history_of(readings: Sequence[Reading], skipped: Sequence[Skipped], judges: bool) -> History:
    readings = sorted(readings, key=lambda each: each.started)
    runs, series = {each.run.folder: each.run for each in readings}, _group(readings)
    tests = [(each, name) for each in series for name in each.metric_names if len(_having(each, name)) >= MIN_RUNS]
    changes = [change for each, name in tests for change in _changes(each, name, RISK / len(tests), runs)]
    changes.sort(key=lambda each: list(runs).index(each.folder))
    history = History(
        changes=changes,
        runs=list(runs.values()),
        series=series,
        skipped=[*skipped, *(each for reading in readings for each in reading.skipped)],
    )
    if judges:
        fails = any(each.is_worse and each.persists and not each.machine_changed for each in changes)
        history.verdict = "fail" if fails else "pass" if tests else "inconclusive"
    return history


def _levels(result: Result, evidence: Evidence) -> Iterator[tuple[str, Level]]:
    blocks = math.ceil(BLOCKS / len(evidence.rounds))
    for metric in [*TIMES, *[Metric("throughput")] * (result.loop == "closed")]:
        parts = [metric.sample(trial, block, blocks) for trial in evidence.rounds for block in range(blocks)]
        if (whole := metric.of(np.concatenate(parts))) > 0:
            each = np.array([value for part in parts if (value := metric.of(part)) > 0])
            interval = sectioned(math.log(whole), np.log(each), Risks(0.025, 0.025)).exp()
            yield str(metric), Level(whole, finite(interval.low) or None, finite(interval.high))
    if result.peak_rps:
        yield "peak_throughput", Level(result.peak_rps)
    yield "success_rate", Level(1 - (result.error_rate or 0))


def _parts_ms(split: Split | PartialSplit | None) -> dict[str, float]:
    return {part: value for part, value in msgspec.structs.asdict(split).items() if value is not None} if split else {}


def _workload(result: Result, manifest: Manifest) -> tuple[str, str]:
    """A rate that was found by a probe or a search differs from run to run, so what the user asked for counts."""
    [profile] = (each for each in manifest.profiles if each.name == result.profile)
    settings = {key: value for key, value in profile.settings.items() if key not in NOT_THE_WORKLOAD}
    pace = f"{result.concurrency} in flight" if result.concurrency else f"{result.rate_rps or 0:g}/s"
    if manifest.question.finds_rate:
        slos = manifest.question.slos.get(result.profile, [])
        pace = settings["rate"] = f"capacity under {', '.join(slos) or 'no SLO'}"
    elif result.peak_rps and result.rate_rps and not manifest.settings.get("rate_rps"):
        pace = settings["rate"] = (
            f"{load:g} of its peak" if (load := manifest.settings.get("load")) else "its default load"
        )
    key = msgspec.json.encode([result.model, _without_blanks(settings)], order="sorted").decode()
    return f"{result.profile} ({pace})", key


def _without_blanks(value: Any) -> Any:
    """A later release stores more settings, which are blank unless they are used."""
    if isinstance(value, dict):
        return {key: _without_blanks(each) for key, each in value.items() if each}
    return list(map(_without_blanks, value)) if isinstance(value, list) else value


def _group(readings: Sequence[Reading]) -> list[Series]:
    """A target goes on from one with the same label, or else from the only one that its workload has lost for good.

    A label often holds the settings or the port, and so changes with them.
    """
    last_seen = {(key, point.target): n for n, each in enumerate(readings) for _, key, point in each.points}
    groups: list[tuple[str, str, list[Point]]] = []
    for number, reading in enumerate(readings):
        for name, key, point in reading.points:
            alike = [points for _, other, points in groups if other == key]
            same = [points for points in alike if points[-1].target == point.target]
            ended = [points for points in alike if last_seen[key, points[-1].target] < number]
            if same or len(ended) == 1:
                (same or ended)[0].append(point)
            else:
                groups.append((name, key, [point]))
    series: list[Series] = []
    for name, _, points in groups:
        name = unused_name(f"{points[-1].target} on {name}", [each.name for each in series])
        series.append(Series(name=name, points=points))
    return series


def _having(series: Series, metric: str) -> list[Point]:
    return [each for each in series.points if metric in each.metrics]


def _changes(series: Series, metric: str, risk: float, runs: Mapping[str, Run]) -> Iterator[Change]:
    points = _having(series, metric)
    values = [each.metrics[metric].value for each in points]
    for shift in find_shifts(values, LEAST_CHANGE.get(metric, USUAL_LEAST_CHANGE), risk):
        last, first, is_time = points[shift.first - 1], points[shift.first], "." in metric
        part, part_ms = _moved_part(points, shift, metric) if is_time else (None, None)
        yield Change(
            series=series.name,
            metric=metric,
            kind=shift.kind,
            folder=first.folder,
            ratio=shift.after / shift.before,
            before=shift.before,
            after=shift.after,
            is_worse=(shift.after > shift.before) == is_time,
            persists=shift.persists,
            part=part,
            part_ms=part_ms,
            changed_settings=changed_settings(
                *(TargetInfo(label="", settings=each.settings) for each in (last, first))
            ),
            machine_changed=shift.kind == "step" and runs[last.folder].machine != runs[first.folder].machine,
        )


def _moved_part(points: Sequence[Point], shift: Shift, metric: str) -> tuple[str | None, float | None]:
    later = points[shift.first :][:NEARBY_RUNS] if shift.kind == "step" else points[-NEARBY_RUNS:]
    before, after = (
        [split for each in side if (split := each.typical_ms if metric.endswith("p50") else each.tail_ms)]
        for side in (points[: shift.first][-NEARBY_RUNS:], later)
    )
    if not (before and after):
        return None, None
    moves_ms = {
        part: float(
            np.median([each.get(part, 0) for each in after]) - np.median([each.get(part, 0) for each in before])
        )
        for part in after[0]
    }
    part = max(moves_ms, key=lambda each: moves_ms[each] * (shift.after - shift.before))
    return part, moves_ms[part]
