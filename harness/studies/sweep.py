"""Sweep: measure every combination of a pace and the lengths, and find the points that are worth running at."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from harness.analysis.digest import Digest, trials_of
from harness.analysis.summary import describe, gather_evidence, judge_replies
from harness.analysis.verdicts.sweep_points import is_past_overload, lengths_of, pace_of, sweep_points
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.plan.design import Sized, choose_design
from harness.plan.holds import SEARCH_LATENCIES, WARMUP_LATENCIES, LongHolds
from harness.plan.inputs import Pacing, read_inputs
from harness.plan.workloads import long_enough
from harness.settings import Plan, flag_name
from harness.studies.experiment import Experiment
from harness.studies.rounds import play_rounds
from harness.studies.sizing import OWN_TIMING, long_holds
from harness.studies.study import Judgement, Observer, Script, Study
from harness.studies.work import TrafficWork, Work
from harness.traffic.workload import Workload
from harness.values import span

MAX_POINTS = 256
DEFAULT_CONCURRENCY = [1, 2, 4, 8, 16, 32]
WORDS = {"concurrency": "concurrency", "rate": "rate", "prompt_tokens": "prompt", "output_tokens": "output"}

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
        experiment = Experiment(read_inputs(targets, plan, Pacing(1), points=plans), observer)
        for workload in filter(None, experiment.inputs.known_workloads.values()):
            experiment.record(workload)
            experiment.manifest.profiles[-1].point = points[workload.name]
        return cls(experiment.manifest, _script(experiment, points), experiment.requirements)

    def judge(self, digests: Sequence[Digest]) -> Judgement:
        evidence = gather_evidence(self.manifest, digests)
        summary = describe(self.manifest, digests, evidence)
        on_replies = judge_replies(summary, self.manifest, digests)
        summary.sweep = sweep_points(summary.results, self.manifest, evidence, on_replies)
        judged = [each.meets_slo for each in summary.sweep if each.meets_slo is not None]
        summary.verdict = "fail" if judged and not any(judged) and not summary.partial else None
        return Judgement(summary, evidence)


def _points(axes: Mapping[str, Sequence[Any]]) -> list[Point]:
    """The pace varies fastest, and rises, so that an overload is met before the points that lie past it."""
    values = {key: list(dict.fromkeys(Plan.of(**{key: each}).value_of(key) for each in axes[key])) for key in axes}
    count = math.prod(map(len, values.values()))
    if count > MAX_POINTS:
        flags = " or ".join(map(flag_name, values))
        raise InputError(f"the sweep has {count:,} points, over the limit of {MAX_POINTS}: shorten {flags}")
    keys = sorted(values, key=lambda key: (key in ("rate", "concurrency"), key == "output_tokens"))
    values[keys[-1]].sort()
    points = (dict(zip(keys, each, strict=True)) for each in itertools.product(*(values[key] for key in keys)))
    return [{key: point[key] for key in WORDS if key in point} for point in points]


def _name(point: Point) -> str:
    return ", ".join(f"{WORDS[key]} {str(value).removesuffix('.0')}" for key, value in point.items())


def _script(experiment: Experiment, points: Mapping[str, Point]) -> Script[None]:
    inputs = experiment.inputs
    sized = [Sized(each) for each in inputs.known_workloads.values() if each]
    design = replace(choose_design(inputs, experiment.targets, sized), may_slice=False)
    experiment.adopt(design, sized)
    # Targets that cannot be up together each run the whole sweep, so that each is started once.
    groups = [[each] for each in experiment.targets] if design.order == "one_at_a_time" else [experiment.targets]
    for targets in groups:
        for _, names in itertools.groupby(points, lambda name: lengths_of(points[name])):
            yield from _rising(experiment, targets, list(names), points)


def _rising(
    experiment: Experiment, targets: Sequence[Target], names: Sequence[str], points: Mapping[str, Point]
) -> Script[None]:
    """Play points of the same lengths, which share one cost curve for each target."""
    inputs = experiment.inputs
    known = [inputs.known_workloads[name] for name in names]
    workloads = [each for each in known if each]
    holds = yield from _long_holds(experiment, targets, workloads)
    seen_s = 0.0
    for previous, workload in itertools.pairwise([workloads[0], *workloads]):
        name = workload.name
        growth = min(2, pace_of(points[name]) / pace_of(points[previous.name]))
        own_holds = [holds[each.label] for each in targets if each.label in holds]
        sized = _sized(_with_room_for(growth * seen_s, workload, inputs.plan), own_holds)
        experiment.observer.say(f"{name} (point {[*points].index(name) + 1} of {len(points)})")
        work: Work = TrafficWork(experiment, sized)
        wanted = {work: targets}
        yield from play_rounds(experiment, wanted, wanted.copy)
        played = {each.label: trials_of(work.played, each.label, name) for each in targets}
        targets = [each for each in targets if not is_past_overload(played[each.label])]
        if not targets:
            return
        answered = [played[each.label][-1].succeeded for each in targets]
        seen_s = max((each.latency_ms.mean() / 1000 for each in answered if len(each)), default=0)


def _long_holds(
    experiment: Experiment, targets: Sequence[Target], workloads: Sequence[Workload]
) -> Script[dict[str, LongHolds]]:
    """Those of each target whose requests are long. The last workload is the heaviest, so it limits the bursts."""
    holds = {}
    most = workloads[-1]
    for target in targets:
        own = yield from long_holds(experiment, target, most.name, most)
        if own:
            holds[target.label] = own
    if holds:
        round_s = sum(_sized(each, list(holds.values())).workload.timing.load_s for each in workloads)
        time_s = round_s * len(targets) * experiment.design.looks[-1]
        experiment.observer.say(f"these requests are long, so the points of their lengths take about {span(time_s)}")
    return holds


def _sized(workload: Workload, holds: Sequence[LongHolds]) -> Sized:
    """All targets get the hold that the slowest needs. A point has no interval, like a step of a search."""
    if not holds:
        return Sized(workload)
    slowest = max(holds, key=lambda each: each.latency_s(workload))
    fitted = slowest.fitted(workload, is_search=True)
    return Sized(fitted, seed_of=partial(slowest.typical_seed, fitted))


def _with_room_for(latency_s: float, workload: Workload, plan: Plan) -> Workload:
    """The point before may show a latency that no cost curve told of, as when quick requests queue."""
    if not latency_s or plan.given & OWN_TIMING:
        return workload
    window_s = 0 if plan.duration_s else int(SEARCH_LATENCIES * latency_s)
    longer = long_enough(workload, int(WARMUP_LATENCIES * latency_s + workload.life_s(latency_s)), window_s)
    return dataclasses.replace(longer, timeout_s=plan.timeout_for(latency_s))
