"""Sweep: measure every combination of a pace and the lengths, and find the points that are worth running at."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from msgspec.structs import replace

from harness.analysis.digest import Digest
from harness.analysis.summary import describe, gather_evidence
from harness.analysis.verdicts.sweep_points import is_past_overload, lengths_of, pace_of, sweep_points
from harness.errors import InputError
from harness.settings import Plan, flag_name
from harness.studies.budget import Pacing
from harness.studies.planner import Planner
from harness.studies.study import Judgement, Observer, Script, Study
from harness.traffic.workload import Workload

MAX_POINTS = 256
DEFAULT_CONCURRENCY = [1, 2, 4, 8, 16, 32]
WORDS = {"concurrency": "concurrency", "rate": "rate", "prompt_tokens": "prompt", "output_tokens": "output"}
WINDOW_LATENCIES, WARMUP_LATENCIES, LONGEST_WINDOW_S = 6, 1.5, 120

Point = dict[str, Any]


class Sweep(Study):
    can_resume = True

    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        plan = plan if plan.replay else plan.with_defaults(Plan.of(profile="steady"))
        if plan.budget_s:
            raise InputError("a sweep measures every point: set its time with --duration, and leave out --budget")
        if not {"rate", "concurrency"} & plan.axes.keys():
            plan = dataclasses.replace(plan, axes={"concurrency": DEFAULT_CONCURRENCY, **plan.axes})
        points = {_name(each): each for each in _points(plan.axes)}
        plans = {name: Plan.of(**each) for name, each in points.items()}
        planner = Planner(targets, plan, observer, Pacing(1, False, None, 1), points=plans)
        for name, workload in planner.known_workloads.items():
            assert workload
            planner.record(workload)
            planner.manifest.profiles[-1].point = points[name]
        return cls(planner.manifest, _script(planner, points), planner.requirements)

    def judge(self, digests: Sequence[Digest]) -> Judgement:
        summary = describe(self.manifest, digests, evidence := gather_evidence(self.manifest, digests))
        summary.sweep = sweep_points(summary.results, self.manifest, evidence)
        judged = [each.meets_slo for each in summary.sweep if each.meets_slo is not None]
        summary.verdict = "fail" if judged and not any(judged) and not summary.partial else None
        return Judgement(summary, evidence)


def _points(axes: Mapping[str, Sequence[Any]]) -> list[Point]:
    """The pace varies fastest, and rises, so that an overload is met before the points that lie past it."""
    values = {key: list(dict.fromkeys(Plan.of(**{key: each}).value_of(key) for each in axes[key])) for key in axes}
    if (count := math.prod(map(len, values.values()))) > MAX_POINTS:
        flags = " or ".join(map(flag_name, values))
        raise InputError(f"the sweep has {count:,} points, over the limit of {MAX_POINTS}: shorten {flags}")
    keys = sorted(values, key=lambda key: (key in ("rate", "concurrency"), key == "output_tokens"))
    values[keys[-1]].sort()
    points = (dict(zip(keys, each, strict=True)) for each in itertools.product(*(values[key] for key in keys)))
    return [{key: point[key] for key in WORDS if key in point} for point in points]


def _name(point: Point) -> str:
    return ", ".join(f"{WORDS[key]} {str(value).removesuffix('.0')}" for key, value in point.items())


def _script(planner: Planner, points: Mapping[str, Point]) -> Script[None]:
    planner.announce()
    numbers = range(1, planner.plan.rounds + 1)
    # Targets that cannot be up together each run the whole sweep, so that each is started once.
    for targets in [[each] for each in planner.targets] if planner.runs_in_blocks else [planner.targets]:
        for _, names in itertools.groupby(points, lambda name: lengths_of(points[name])):
            left, previous, latency_s = list(targets), None, 0.0
            for name in names:
                workload = planner.known_workloads[name]
                assert workload
                if previous and not planner.plan.given & {"duration", "warmup", "requests"}:
                    workload = _long_enough(workload, latency_s * min(2, pace_of(points[name]) / pace_of(previous)))
                planner.observer.say(f"{name} (point {[*points].index(name) + 1} of {len(points)})")
                digests = yield from planner.rounds([workload], numbers, left)
                stopped = {each.label for each in left if is_past_overload(_of(digests, each.label))}
                if not (left := [each for each in left if each.label not in stopped]):
                    break
                previous = points[name]
                latency_s = max(_of(digests, each.label)[-1].succeeded.latency_ms.mean() for each in left) / 1000
    planner.stop("rounds")


def _of(digests: Sequence[Digest], label: str) -> list[Digest]:
    return [each for each in digests if each.info.target == label]


def _long_enough(workload: Workload, latency_s: float) -> Workload:
    """Throughput reads low in a window that opens before the first replies, so slow replies get a longer one."""
    timing = workload.timing
    if not timing.warmup_s or workload.arrivals.cycle_s or not latency_s > 0:
        return workload
    latency_s = min(latency_s, LONGEST_WINDOW_S / WINDOW_LATENCIES)
    warmup_s = max(timing.warmup_s, math.floor(WARMUP_LATENCIES * latency_s))
    duration_s = max(timing.duration_s, math.floor(WINDOW_LATENCIES * latency_s))
    return dataclasses.replace(workload, timing=replace(timing, warmup_s=warmup_s, duration_s=duration_s))
