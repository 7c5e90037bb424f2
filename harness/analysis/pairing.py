"""The trials of two targets on one profile, cut into pairs, and the ratios between them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.analysis.curves import Piece, point_of
from harness.analysis.digest import Digest, usable
from harness.analysis.metric import Metric
from harness.stats.intervals import Interval, Risks, figure_of
from harness.stats.pairs import NO_UNIT, Spread, Unit, effective_count, pooled_figure, pooled_ratio, typical_value
from harness.stats.spending import risk_at_look
from harness.store.histogram import rank
from harness.store.manifest import Manifest
from harness.store.records import Role

MIN_UNITS = 5
PROCESS_SD = 0.02
"""The assumed standard deviation of a process's speed. Memory layout and the like last as long as the process does."""
DRIFT_SD = 0.1
"""The assumed standard deviation of the machine's speed between trials."""
DRIFT_SD_WITH_BURSTS = 0.04
"""The same, as the assumption from which bursts begin to measure it."""
QUEUE_GAIN = 1.5
"""A queue magnifies a change of speed by about this much."""
BETWEEN_PROCESSES = Spread(math.sqrt(2) * PROCESS_SD, math.inf)
BETWEEN_RUNS = Spread(math.sqrt(2) * DRIFT_SD, math.inf)
"""These two are the assumed spreads of a log ratio, to which both sides add."""
COMPARISON_RISK = 0.025
FALSE_PASS_RISK = 0.025
FALSE_FAIL_RISK = 0.05


class Ratio(NamedTuple):
    baseline: float
    candidate: float
    log: Interval
    """The interval of the logarithm of the candidate's figure divided by the baseline's."""
    margin: float
    """The part of the interval's half-width that more pairs would not remove."""
    units: int
    samples: int
    """The values behind the figure, on the side that has fewer."""
    risks: Risks


class Sides(NamedTuple):
    baseline: list[Digest]
    candidate: list[Digest]


@dataclass(frozen=True)
class Pairing:
    manifest: Manifest
    trials: Sides
    """All the finished trials of the two targets on the profile."""

    def with_roles(self, *roles: Role) -> Sides:
        """The trials of round 0 only sized the run."""
        return Sides(*([each for each in side if each.info.role in roles and each.info.round] for side in self.trials))

    def valid(self, *roles: Role) -> Sides:
        return Sides(*([each for each in side if each.is_valid] for side in self.with_roles(*roles)))

    @cached_property
    def traffic(self) -> Sides:
        """The very trials that each target's result describes."""
        holds = self.with_roles("measured", "search")
        slices = self.valid("sliced")
        return Sides(usable(holds.baseline) + slices.baseline, usable(holds.candidate) + slices.candidate)

    def risks(self, trials: Sides, higher_is_better: bool = False) -> Risks:
        """A gate fails on any one check, so its checks share that risk. A pass needs them all, and shares none."""
        design = self.manifest.design
        checks = sum(map(len, design.tolerances.values())) + sum(len(each.bursts) for each in design.curves.values())
        if design.tolerances:
            overall = FALSE_FAIL_RISK / checks, FALSE_PASS_RISK
        else:
            overall = COMPARISON_RISK, COMPARISON_RISK
        rounds = max((each.info.round for side in trials for each in side if not each.info.is_stored), default=1)
        low, high = (risk_at_look(each, design.looks, rounds, self.manifest.reached_limit) for each in overall)
        return Risks(high, low) if higher_is_better else Risks(low, high)

    def ratio(self, metric: Metric, trials: Sides) -> Ratio | None:
        """It is None if a side has too few samples for the metric."""
        holds = [[each for each in side if not each.info.slices] for side in trials]
        fewest = min(map(len, holds))
        blocks = math.ceil(MIN_UNITS / fewest) if fewest and not holds[0][0].info.fills_queue else 1
        keyed = [_units(metric, side, blocks) for side in trials]
        samples = min(sum(len(each.sample) for each in side.values()) for side in keyed)
        if not samples or (metric.percent and not rank(metric.percent, samples)):
            return None
        keys = sorted(keyed[0] | keyed[1])
        baseline, candidate = ([side.get(key, NO_UNIT) for key in keys] for side in keyed)
        estimate = pooled_ratio(baseline, candidate, metric.percent)
        margin = math.hypot(self._process_margin(trials), self._drift_margin(trials, blocks > 1))
        risks = self.risks(trials, metric.higher_is_better)
        figures = pooled_figure(baseline, metric.percent), pooled_figure(candidate, metric.percent)
        return Ratio(*figures, estimate.interval(risks, margin), margin, estimate.freedom + 1, samples, risks)

    def cost_ratio(self, piece: Piece) -> Ratio | None:
        """The candidate's figure is the baseline's times the ratio, since pairs show it better than it does alone."""
        trials = self.valid("bursts")
        before = piece.times_ms(trials.baseline)
        after = piece.times_ms(trials.candidate)
        ratios = {key: math.log(after[key] / before[key]) for key in before if key in after}
        point = point_of(piece, trials.baseline)
        if not (ratios and point):
            return None
        estimate = typical_value(np.array(list(ratios.values())))
        starts = [{each.info.round: each.info.start for each in side} for side in trials]
        by_processes = defaultdict(list)
        for (number, _), ratio in ratios.items():
            by_processes[starts[0][number], starts[1][number]].append(ratio)
        timed_rounds = {number for number, _ in ratios}
        timed = Sides(*([each for each in side if each.info.round in timed_rounds] for side in trials))
        margin = self._process_margin(timed, list(by_processes.values()))
        margin = math.hypot(margin, self._drift_margin(timed, self.manifest.design.order != "together"))
        risks = self.risks(timed)
        figures = point.time_ms, point.time_ms * math.exp(estimate.value)
        return Ratio(*figures, estimate.interval(risks, margin), margin, len(ratios), len(ratios), risks)

    def _process_margin(self, trials: Sides, groups: Sequence[Sequence[float]] = ()) -> float:
        """`groups` are the log ratios from each pair of processes, which test the assumed spread."""
        processes = 2 / sum(1 / _processes_behind(side) for side in trials)
        spread = BETWEEN_PROCESSES
        if groups and self.manifest.design.restart_rounds:
            estimates = [typical_value(np.array(each)) for each in groups]
            sampling_variance = float(np.mean([each.low_error**2 for each in estimates]))
            spread = Spread(spread.sd).updated(np.array([each.value for each in estimates]), sampling_variance)
        return spread.margin(processes)

    def _drift_margin(self, trials: Sides, units_share_a_trial: bool) -> float:
        """The machine's speed differs between trials that do not take turns, and between runs."""
        if any(each.origin for each in self.manifest.targets):
            return BETWEEN_RUNS.margin(1)
        shared = set.intersection(*({each.info.round for each in side} for side in trials))
        are_bursts = trials.baseline[0].info.role == "bursts"
        shares = []
        for side in trials:
            for trial in side:
                info = trial.info
                is_sliced = bool(info.slices) and not are_bursts
                is_exposed = (info.round not in shared) if is_sliced else units_share_a_trial
                if is_exposed:
                    shares.append(info.measured_s / sum(each.info.measured_s for each in side))
        if not shares:
            return 0
        drift = self._drift if are_bursts else self._drift_under_traffic
        return Spread(drift.sd, math.inf).margin(1 / sum(each**2 for each in shares))

    @cached_property
    def _drift(self) -> Spread:
        """How far the speed of one and the same target wandered while it was sent bursts."""
        spread = Spread(DRIFT_SD_WITH_BURSTS)
        for side in self.valid("bursts"):
            spread = spread.updated(_slowness_over_time(side))
        return spread

    @cached_property
    def _drift_under_traffic(self) -> Spread:
        spread = Spread(QUEUE_GAIN * self._drift.sd if all(self.valid("bursts")) else DRIFT_SD)
        medians = [
            {each.info.round: figure_of(each.succeeded.latency_ms.to_numpy(), 50) for each in side}
            for side in self.valid("measured")
        ]
        ratios = np.log([medians[1][number] / medians[0][number] for number in medians[0] if number in medians[1]])
        return spread.updated(ratios[np.isfinite(ratios)] / math.sqrt(2))


def _units(metric: Metric, trials: Sequence[Digest], blocks: int) -> dict[tuple[int, bool, int], Unit]:
    """Units with the same key had the same requests, if the runs had the same seed."""
    return {
        (trial.info.round, bool(trial.info.slices), number): unit
        for trial in trials
        for number, unit in enumerate(metric.units(trial, blocks))
        if unit.size
    }


def _processes_behind(trials: Sequence[Digest]) -> float:
    """The earliest folders do not say which start a trial had, since each had its own."""
    starts = Counter(-each.info.round if each.info.start is None else each.info.start for each in trials)
    return effective_count(list(starts.values()))


def _slowness_over_time(trials: Sequence[Digest]) -> np.ndarray:
    """The log of the bursts' times over their usual ones, in each of a few stretches of each trial."""
    by_burst = defaultdict(list)
    answered = [[each for each in trial.bursts if each.whole_ms > 0] for trial in trials]
    for own in answered:
        for each in own:
            by_burst[each.burst].append(each.whole_ms)
    usual_ms = {burst: np.median(times_ms) for burst, times_ms in by_burst.items()}
    slowness = [np.log([each.whole_ms / usual_ms[each.burst] for each in own]) for own in answered if own]
    return np.array([np.median(part) for each in slowness for part in np.array_split(each, min(3, len(each)))])
