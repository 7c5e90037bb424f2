"""How long a trial and its run still take. It is given the time, and reads no clock."""

import math
from collections.abc import Sequence

from harness.studies.study import PlannedTrial
from harness.traffic.slices import Slicing
from harness.traffic.workload import Workload

USUAL_OVERHEAD_S = 1.0
LAST_OF_SLOWEST = 0.6
"""The requests in flight at a given moment have all ended after about this fraction of the longest latency."""


class TimeLeft:
    """A time is given only where the schedule fixes it. A search or a set of bursts has none beforehand."""

    def __init__(self) -> None:
        self._coming: dict[str, list[Workload]] = {}
        """The holds that are known to come, by profile."""
        self._limit_s: float | None = None
        self._trial: PlannedTrial | None = None
        self._targets = 1
        self._is_expected = False
        self._began_s = 0.0
        self._loaded_s: float | None = None
        """When the load of an unbroken trial started, which is after its server did."""
        self._slowest_s = 0.0
        self._overhead_s = USUAL_OVERHEAD_S
        """What the latest hold took beyond its schedule and its last replies."""

    def expect(self, workloads: Sequence[Workload]) -> None:
        for name in {each.name for each in workloads}:
            self._coming[name] = [each for each in workloads if each.name == name]

    def limit(self, load_left_s: float) -> None:
        self._limit_s = load_left_s

    def begin(self, trial: PlannedTrial, targets: int, now_s: float) -> None:
        """With several targets, they take turns in it."""
        self._trial, self._targets = trial, targets
        self._began_s, self._loaded_s = now_s, None
        coming = self._coming.get(trial.workload.name, [])
        self._is_expected = bool(coming) and not trial.turns and trial.role in ("measured", "saturating")
        if self._is_expected:
            rounds = trial.looks.rounds[-1] if trial.looks else 1
            del coming[:rounds]

    def load_starts(self, now_s: float) -> None:
        self._loaded_s = now_s

    def saw_latency(self, slowest_s: float) -> None:
        """Until a trial has a reply, the one before stands in for it."""
        self._slowest_s = slowest_s or self._slowest_s

    def end(self, now_s: float) -> None:
        if self._limit_s is not None:
            self._limit_s -= self._under_load_s(now_s)
        whole_s = self._whole_s()
        if whole_s and self._loaded_s is not None:
            self._overhead_s = max(0, now_s - self._began_s - whole_s)

    def done_fraction(self, now_s: float) -> float | None:
        whole_s = self._whole_s()
        return min(1, self._under_load_s(now_s) / whole_s) if whole_s else None

    def in_words(self, now_s: float) -> str:
        assert self._trial
        whole_s, spent_s = self._whole_s(), self._under_load_s(now_s)
        left_s = whole_s - spent_s if whole_s else 0
        if not whole_s:
            text = f"{_clock(now_s - self._began_s)} so far"
        elif left_s < 0:
            text = "finishing this trial"
        else:
            may_end_sooner = self._trial.looks or self._trial.role == "probe"
            text = f"{'up to ' if may_end_sooner else ''}{_clock(left_s)} left of this trial"
        if self._limit_s is not None:
            return f"{text}, at most {_clock(max(left_s, self._limit_s - spent_s))} of load in all"
        coming = self._coming.get(self._trial.workload.name)
        if whole_s and self._is_expected and coming:
            later_s = sum(self._hold_s(each) + self._overhead_s for each in coming)
            return f"{text}, up to about {_clock(max(0, left_s) + later_s)} of {self._trial.workload.name}"
        return text

    def _under_load_s(self, now_s: float) -> float:
        assert self._trial
        if self._trial.turns:
            return now_s - self._began_s
        return 0 if self._loaded_s is None else now_s - self._loaded_s

    def _whole_s(self) -> float | None:
        assert self._trial
        turns, workload = self._trial.turns, self._trial.workload
        if turns:
            return self._targets * turns.expected_s if isinstance(turns, Slicing) else None
        if workload.requests and (workload.concurrency or workload.has_sessions):
            return None
        return self._hold_s(workload)

    def _hold_s(self, workload: Workload) -> float:
        """The load goes on until the measured requests end. A drain then waits for those that came meanwhile."""
        assert self._trial
        wait_s = LAST_OF_SLOWEST * self._slowest_s
        cooldown_s = min(workload.timing.cooldown_s, wait_s)
        if self._trial.drains:
            return workload.timing.load_s + cooldown_s + wait_s
        return workload.timing.load_s + (0 if workload.fills_queue else wait_s)


def _clock(time_s: float) -> str:
    """Rounded up, so that "at most" stays true."""
    minutes, seconds = divmod(max(1, math.ceil(time_s)), 60)
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
