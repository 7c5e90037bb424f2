"""A workload: a profile or trace with its pace and timing settled. With a seed, it gives a schedule."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.traffic.profile import Profile, Spikes
from harness.traffic.schedule import LengthOverrides, Timing, as_schedule, stratified
from harness.traffic.trace import Trace

CLOSED_LOOP_LENGTHS = 2**16


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    source: Profile | Trace
    overrides: LengthOverrides
    timing: Timing
    rate_rps: float | None = None
    concurrency: int | None = None
    """Exactly one of this and `rate_rps` is set."""
    is_probe: bool = False

    @property
    def spikes(self) -> Spikes | None:
        return self.source.spikes if isinstance(self.source, Profile) and self.rate_rps else None

    def schedule(self, seed: int, round_number: int) -> NDArray[np.void]:
        """A closed loop has no due times: its users take the lengths in order, and start over at the end."""
        arrivals_rng, lengths_rng = np.random.default_rng([seed, round_number]).spawn(2)
        if self.rate_rps is None:
            due_s = np.full(CLOSED_LOOP_LENGTHS, np.nan)
            lengths = self.source.draw_lengths(len(due_s), lengths_rng)
            if self.is_probe:
                lengths = stratified(lengths, lengths_rng)
        elif isinstance(self.source, Trace):
            due_s = self.source.due_times_s(self.rate_rps, self.timing.duration_s)
            lengths = self.source.lengths.take(np.arange(len(due_s)))
        else:
            due_s = self.source.due_times_s(self.rate_rps, self.timing, arrivals_rng)
            lengths = self.source.draw_lengths(len(due_s), lengths_rng)
        return as_schedule(due_s, self.overrides.apply(lengths))
