"""Rank settings by simulation. All get the same short schedule, and the leaders are then run again on a longer one."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from harness.analysis.digest import Digest, falls_behind
from harness.analysis.metric import TIMES
from harness.analysis.verdicts.ranked_settings import SHOWN, figures_of, margin_of, worst_figures
from harness.analysis.verdicts.rules import Clause
from harness.simulator.cost_model import cost_ms
from harness.simulator.peak import Peak, Peaks
from harness.simulator.streams import Modelled, can_model
from harness.simulator.trial import SIMULATED_ROUND, Played, Simulated
from harness.store.manifest import CostModel, Prediction
from harness.traffic.profile import Profile
from harness.traffic.schedule import STRATA
from harness.traffic.timing import Timing
from harness.traffic.workload import Workload
from targets.settings import Deployment
from targets.simulator import Shape

SCREENING_REQUESTS = 1000
LEADER_REQUESTS = 6000
LEADERS = 8
FRACTION_OF_LONG_REQUESTS = 0.2
"""The scheduler plays every step, so it gets only this fraction of those if each takes seconds."""
BISECTIONS = 6
WELL_BELOW_PEAK = 0.8
FILLING_LATENCIES = 3
"""A server that is still filling would look overloaded, so the warm-up lasts this many lone requests or more."""
CURVE_RESOLUTION = 0.03
"""A cost curve cannot tell apart settings whose figures are all this close."""


class Simulator:
    def __init__(self, cost: CostModel, clauses: Mapping[str, Sequence[Clause]], seed: int) -> None:
        """`clauses` maps each profile to its SLO clauses."""
        self._cost = cost
        self._clauses = clauses
        self._seed = seed
        self._schedules: dict[tuple[str, float | None, Timing], np.ndarray] = {}
        self._peaks = Peaks(cost, seed)

    def at_rates(self, settings: Mapping[str, Deployment], workloads: Sequence[Workload]) -> list[Prediction]:
        """Predict every setting at the workloads' rates, and return the largest SLO margin first."""
        found = _ranked([self.predict(*each, workloads, SCREENING_REQUESTS) for each in settings.items()])
        leaders = distinct(found, self._cost, LEADERS)
        closer = _ranked(
            [self.predict(each.target, settings[each.target], workloads, LEADER_REQUESTS) for each in leaders]
        )
        return closer + [each for each in found if each not in leaders]

    def for_rate(
        self,
        settings: Mapping[str, Deployment],
        workloads_at: Callable[[float], list[Workload]],
        any_workloads: Sequence[Workload],
        starting: Sequence[str] = (),
    ) -> list[Prediction]:
        """Search for the highest rate that each setting sustains, and return the highest first.

        A setting that misses a rate that others meet drops out, and keeps the last rate that it met. The leaders and
        the `starting` settings then each get a search of their own.
        """
        peaks = {
            target: min(self.peak(target, each, own) for own in any_workloads) for target, each in settings.items()
        }
        latest = {
            target: Prediction(
                target=target,
                rate_rps=None,
                figures={"peak_rps": rps},
                margin=None,
                extrapolated=False,
                peak_extrapolated=is_beyond,
            )
            for target, (rps, is_beyond) in peaks.items()
        }

        def met_rps(each: Prediction) -> float:
            return (each.rate_rps or 0) if (each.margin or 0) > 0 else 0

        def bisect(running: list[str], low_rps: float, steps: int, requests: int) -> None:
            high_rps = max(peaks[target].rps for target in running)
            if not high_rps:
                return
            for _ in range(steps):
                rate_rps = (low_rps + high_rps) / 2
                able = [target for target in running if peaks[target].rps > rate_rps]
                workloads = workloads_at(rate_rps)
                tried = [
                    replace(self.predict(each, settings[each], workloads, requests), rate_rps=rate_rps) for each in able
                ]
                latest.update({each.target: each for each in tried if met_rps(each) or not low_rps})
                met = [each.target for each in tried if met_rps(each)]
                if met:
                    low_rps = rate_rps
                    running = met
                else:
                    high_rps = rate_rps

        def ranked() -> list[Prediction]:
            return sorted(_ranked(list(latest.values())), key=lambda each: -met_rps(each))

        bisect(list(settings), 0, BISECTIONS, SCREENING_REQUESTS)
        closer = {*starting, *(each.target for each in distinct(ranked(), self._cost, LEADERS))}
        for target in closer:
            bisect([target], 0, BISECTIONS, LEADER_REQUESTS)
        return sorted(ranked(), key=lambda each: each.target not in closer)

    def predict(self, target: str, deployment: Deployment, workloads: Sequence[Workload], requests: int) -> Prediction:
        peak_rps, peak_extrapolated = min(self.peak(target, deployment, each) for each in workloads)
        each_profile = []
        margins = []
        extrapolated = False
        for workload in workloads:
            clauses = self._clauses[workload.name]
            run = self._play(deployment, workload, requests)
            trial = run.trial()
            figures = figures_of([*SHOWN, *(clause.metric for clause in clauses)], [trial], clauses)
            each_profile.append(figures)
            margin = margin_of(clauses, figures)
            is_behind = _is_behind(trial, margin, self.peak(target, deployment, workload).rps)
            margins.append(-math.inf if is_behind else margin)
            extrapolated |= run.is_extrapolated
        return Prediction(
            target=target,
            rate_rps=None,
            figures=worst_figures(each_profile) | {"peak_rps": peak_rps},
            margin=min(margins) if math.isfinite(min(margins)) else None,
            extrapolated=extrapolated,
            peak_extrapolated=peak_extrapolated,
        )

    def _play(self, deployment: Deployment, workload: Workload, requests: int) -> Played:
        """A cost curve has no term that the queue model lacks, so the slower scheduler runs only where it must."""
        if self._cost.bursts and can_model(deployment, workload):
            workload = _sized(workload, requests, self._cost)
            return Modelled(deployment, self._cost, workload, self._schedule(workload))
        if self._cost.bursts:
            requests = round(requests * FRACTION_OF_LONG_REQUESTS)
        workload = _sized(workload, requests, self._cost)
        limits_s = [each.limit / 1000 for each in self._clauses[workload.name] if each.metric.name in TIMES]
        longest_wait_s = math.inf if workload.patience else max(limits_s, default=0)
        return Simulated(deployment, self._cost, workload, self._schedule(workload), self._seed, longest_wait_s)

    def peak(self, target: str, deployment: Deployment, workload: Workload) -> Peak:
        return self._peaks.of(target, deployment, workload)

    def _schedule(self, workload: Workload) -> np.ndarray:
        key = workload.name, workload.rate_rps, workload.timing
        if key not in self._schedules:
            self._schedules[key] = workload.schedule(self._seed, SIMULATED_ROUND)
        return self._schedules[key]


def distinct(predictions: Sequence[Prediction], cost: CostModel, most: int) -> list[Prediction]:
    """Keep the first of each set of settings with the same results, as when their limits were never reached."""
    tolerance = CURVE_RESOLUTION if cost.bursts else 0

    def figures(each: Prediction) -> np.ndarray:
        return np.array([each.rate_rps, *(value for name, value in each.figures.items() if name != "peak_rps")], float)

    kept: list[Prediction] = []
    for each in predictions:
        own = figures(each)
        alike = (other for other in map(figures, kept) if len(other) == len(own))
        if len(kept) < most and not any(np.allclose(own, other, tolerance, 0, equal_nan=True) for other in alike):
            kept.append(each)
    return kept


def _is_behind(trial: Digest, margin: float, peak_rps: float) -> bool:
    """The backlog of a short run swings by chance, so it does not count if the SLO is met well below the peak."""
    rate_rps = trial.info.rate_rps or 0
    has_headroom = margin > 0 and rate_rps < WELL_BELOW_PEAK * peak_rps
    return rate_rps > peak_rps or (not has_headroom and falls_behind([trial]))


def _ranked(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Sort by SLO margin, largest first. Overloaded settings come last, in order of decreasing peak throughput."""
    return sorted(
        predictions,
        key=lambda each: (1, -(each.figures["peak_rps"] or 0)) if each.margin is None else (0, -each.margin),
    )


def _sized(workload: Workload, requests: int, cost: CostModel) -> Workload:
    """Resize the workload to about that many requests, in whole cycles. Traces and stages are left unchanged."""
    if not isinstance(workload.source, Profile) or workload.arrivals.stages or not workload.rate_rps:
        return workload
    duration_s = requests / workload.requests_per_s
    if cycle_s := workload.arrivals.cycle_s:
        duration_s = max(2, round(duration_s / cycle_s)) * cycle_s
    latency_s = _lone_latency_s(workload, cost)
    cooldown_s = max(duration_s / 10, FILLING_LATENCIES * latency_s)
    # The load is steady only once the first sessions have reached their last turn.
    warmup_s = cooldown_s + workload.life_s(latency_s)
    if workload.patience:
        cooldown_s = max(cooldown_s, workload.timing.cooldown_s)
    return dataclasses.replace(workload, requests=None, timing=Timing(warmup_s, duration_s, cooldown_s))


def _lone_latency_s(workload: Workload, cost: CostModel) -> float:
    """About how long a request takes on an idle server."""
    rng = np.random.default_rng(0)
    lengths = workload.overridden(workload.source.draw_lengths(STRATA, 1, rng), rng)
    prefill_ms = cost_ms(cost, Shape(1, round(lengths.prompt_tokens.mean()), 0, 0), 0)
    steps = float(lengths.output_tokens.mean()) if cost.kind == "decoder" else 0
    return (prefill_ms + steps * cost_ms(cost, Shape(1, 0, 0, 0), 0)) / 1000
