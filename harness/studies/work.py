"""The kinds of work that a round is made of: the bursts of a cost curve, and a workload in holds or slices."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from harness.analysis.digest import Digest, mostly_overloaded
from harness.analysis.overload import leaves_backlog
from harness.analysis.queue_fit import LONG_LATENCY_S
from harness.endpoints.target import Target
from harness.plan.design import Sized
from harness.plan.inputs import TRIAL_TIME_PER_WINDOW
from harness.plan.shapes import Shapes
from harness.store.records import Role
from harness.studies.experiment import Experiment
from harness.studies.looks import with_looks
from harness.studies.slicing import longer_if_unsettled, sliced
from harness.studies.study import PlannedTrial
from harness.traffic.slices import Bursts

MAX_ROUND_GROWTH = 2
"""A round may take this many times its share of the time, if that lets it be played in slices."""


class Planned(NamedTuple):
    trials: list[PlannedTrial]
    """There are none if the budget has no room for them. A first round always has."""
    time_s: float = 0


class Work(ABC):
    weight = 1.0
    """Its share of a round's time, relative to other work."""

    def __init__(self, experiment: Experiment, sized: Sized) -> None:
        self.name, self.workload = sized.workload.name, sized.workload
        self.played: list[Digest] = []
        self._experiment, self._sized = experiment, sized
        self._planned_s = 0.0
        self._time_ratio = 1.0
        """How much longer than planned the last round took."""

    @property
    def rounds_played(self) -> int:
        latest = max((each.info.round for each in self.played), default=0)
        return latest + sum(each.info.rounds - 1 for each in self.played)

    @property
    @abstractmethod
    def least_s(self) -> float:
        """The time that its next round needs at least, over all targets."""

    @abstractmethod
    def plan(self, number: int, targets: Sequence[Target], time_s: float, left_s: float) -> Planned:
        """Plan a round of about `time_s`, and no more than `left_s`."""

    def note(self, digests: Sequence[Digest]) -> None:
        self.played += digests
        if digests and self._planned_s:
            self._time_ratio = sum(each.info.load_s or 0 for each in digests) / self._planned_s

    def _planned(self, trials: list[PlannedTrial], each_s: float, left_s: float) -> Planned:
        self._planned_s = len(trials) * each_s
        needed_s = self._planned_s * self._time_ratio
        return Planned(trials, needed_s) if needed_s <= left_s or not self.played else Planned([])

    def _at_most(self, time_s: float, targets: Sequence[Target]) -> float:
        """One target's part of the time. The user's --duration limits every trial."""
        return min(time_s / len(targets), self._experiment.inputs.plan.duration_s or math.inf) / self._time_ratio


class BurstWork(Work):
    def __init__(self, experiment: Experiment, sized: Sized, weight: float, least_sets: int) -> None:
        super().__init__(experiment, sized)
        self.weight, self._least_sets = weight, least_sets
        self.workload = experiment.inputs.profiles[self.name].for_bursts()
        self._length_class = Shapes.of(self.workload).length_class

    @property
    def least_s(self) -> float:
        return len(self._experiment.targets) * self._least_sets * self._sized.bursts_s * self._time_ratio

    def plan(self, number: int, targets: Sequence[Target], time_s: float, left_s: float) -> Planned:
        curve, set_s = self._experiment.design.curves[self.name], self._sized.bursts_s
        fitting = self._at_most(min(time_s, left_s), targets) / set_s
        sets = max(self._least_sets, math.floor(min(fitting, self._sized.most_sets(self._experiment.design.round_s))))
        # A server tidies up after a large burst, which would slow a small one that came straight after it.
        up_and_down = [each for count in range(sets) for each in sorted(curve.bursts, reverse=count % 2 == 1)]
        trials = []
        for target in (each for each in targets if not each.awaits_full_batches):
            largest = curve.largest_burst.get(target.label, math.inf)
            bursts = Bursts(up_and_down, self._length_class, largest, max(left_s, self.least_s))
            trials.append(PlannedTrial(f"bursts {number}", target, self.workload, "bursts", number, bursts))
        return self._planned(trials, sets * set_s, left_s)


class TrafficWork(Work):
    """The first round is a hold, which shows how long the queues take to settle. Later ones may be sliced."""

    def __init__(
        self,
        experiment: Experiment,
        sized: Sized,
        probes: Sequence[Digest] = (),
        is_answered: Callable[[Digest], bool] | None = None,
    ) -> None:
        """A saturating workload can be sliced at once, by what its `probes` showed.

        With `is_answered`, the rounds follow one another unbroken until it is true of the hold so far.
        """
        super().__init__(experiment, sized)
        self._is_answered = is_answered
        self.weight = 0.6 if self.workload.fills_queue else 1
        self._holds = {each.info.target: each for each in probes}

    @property
    def least_s(self) -> float:
        is_sliced = self._holds and self._experiment.design.may_slice and self._sized.latency_s < LONG_LATENCY_S
        return 0 if is_sliced else len(self._experiment.targets) * self._hold_s

    @property
    def _hold_s(self) -> float:
        return self.workload.timing.load_s + self._sized.latency_s

    def _seems_overloaded(self, target: Target) -> bool:
        """Slices drain the queue, so only another hold can confirm an overload, or clear the target of it."""
        own = [each for each in self.played if each.info.target == target.label]
        holds = [each for each in own if each.info.role == "measured" and each.info.rate_rps and each.is_valid]
        return bool(holds) and (mostly_overloaded(holds) or leaves_backlog(holds))

    def plan(self, number: int, targets: Sequence[Target], time_s: float, left_s: float) -> Planned:
        design = self._experiment.design
        if self._is_answered and self.rounds_played >= design.looks[-1]:
            return Planned([])
        title = f"{'peak' if self.workload.fills_queue else 'round'} {number}"
        holds = [self._holds[each.label] for each in targets if each.label in self._holds]
        # Slices are sent by one process, which may not keep up where a hold needed several.
        may_slice = design.may_slice and len(holds) == len(targets) and not any(each.info.workers for each in holds)
        if may_slice and not any(map(self._seems_overloaded, targets)):
            longest_s = min(MAX_ROUND_GROWTH * design.round_s, left_s) / len(targets) / self._time_ratio
            if choice := sliced(self.workload, holds, min(self._at_most(time_s, targets), longest_s), longest_s):
                workload, slicing = choice
                role: Role = "saturating" if workload.fills_queue else "sliced"
                trials = [PlannedTrial(title, each, workload, role, number, slicing) for each in targets]
                return self._planned(trials, slicing.expected_s, left_s)
        plan = self._experiment.inputs.plan
        if holds and design.may_slice and not plan.duration_s:
            self.workload = longer_if_unsettled(self.workload, holds, left_s / len(targets) / TRIAL_TIME_PER_WINDOW)
        role = "saturating" if self.workload.fills_queue else "measured"
        # What a server still does after the last round falls into the next target's warm-up.
        has_long_warmup = LONG_LATENCY_S <= self._sized.latency_s <= self.workload.timing.warmup_s
        drains = number < design.looks[-1] or not has_long_warmup
        seed = self._sized.seed_of(number)
        trials = [PlannedTrial(title, each, self.workload, role, number, drains=drains, seed=seed) for each in targets]
        self._experiment.observer.expect([self.workload] * len(targets) * (design.looks[-1] - number + 1))
        planned = self._planned(trials, self._hold_s, left_s)
        if not (self._is_answered and planned.trials):
            return planned
        unbroken = with_looks(
            planned.trials[0],
            design,
            rounds_played=self.rounds_played,
            left_s=left_s / len(self._experiment.inputs.profiles),
            latency_s=self._sized.latency_s,
            is_answered=self._is_answered,
        )
        return planned._replace(trials=[unbroken])

    def note(self, digests: Sequence[Digest]) -> None:
        self._planned_s *= max((each.info.rounds for each in digests), default=1)
        super().note(digests)
        self._holds |= {each.info.target: each for each in digests if each.is_valid and not each.info.slices}
