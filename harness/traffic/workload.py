"""A workload: a profile or trace with its pace and timing settled. With a seed, it gives a schedule."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from harness.traffic.arrivals import Arrivals
from harness.traffic.profile import Profile
from harness.traffic.rows import Prefixes, RequestClass, Texts
from harness.traffic.schedule import LengthOverrides, Lengths, as_schedule, stratified
from harness.traffic.timing import Timing
from harness.traffic.trace import Trace

CLOSED_LOOP_INPUTS = 2**16


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    source: Profile | Trace
    overrides: LengthOverrides
    timing: Timing
    rate_rps: float | None = None
    concurrency: int | None = None
    """Exactly one of this and `rate_rps` is set."""
    requests: int | None = None
    """The number of measured requests, unless the window ends first."""
    inputs_per_request: int = 1
    fills_queue: bool = False

    @property
    def arrivals(self) -> Arrivals:
        """The arrival settings. A trace or a closed loop has no spikes or stages."""
        return self.source.settings if isinstance(self.source, Profile) and self.rate_rps else Arrivals()

    @property
    def classes(self) -> list[RequestClass]:
        """The request classes, with shared prefixes scaled by the same factor as the prompts."""
        return [
            each._replace(prompts=replace(prefixes, block_tokens=max(1, prefixes.block_tokens * self.overrides.scale)))
            if isinstance(prefixes := each.prompts, Prefixes)
            else each
            for each in self.source.classes
        ]

    def schedule(self, seed: int, round_number: int) -> NDArray[np.void]:
        """Build a round's schedule.

        A closed loop has no due times: its users take the rows in order, and then repeat.
        """
        arrivals_rng, lengths_rng = np.random.default_rng([seed, round_number]).spawn(2)
        inputs = self.inputs_per_request
        if self.rate_rps is None:
            due_s = np.full(self.closed_loop_requests, np.nan)
            lengths = self.source.draw_lengths(len(due_s), inputs, lengths_rng)
            if self.fills_queue:
                lengths = stratified(lengths, inputs, lengths_rng)
        elif isinstance(self.source, Trace):
            within = self.source.rows_within(self.timing.duration_s, self.rate_rps)
            rows = np.arange(min(within, self.requests or within))
            due_s, lengths = self.source.due_times_s(rows, self.rate_rps), self.source.lengths_of(rows.repeat(inputs))
        else:
            due_s = self.source.settings.due_times_s(self.rate_rps, self.timing, arrivals_rng, self.requests)
            lengths = self.source.draw_lengths(len(due_s), inputs, lengths_rng)
        return as_schedule(due_s.repeat(inputs), self.overridden(lengths))

    @property
    def closed_loop_requests(self) -> int:
        """The length of a closed loop's schedule: at least one request per user, rounded up to whole strata."""
        wanted = max(CLOSED_LOOP_INPUTS // self.inputs_per_request, self.concurrency or 0, self.requests or 0)
        return -(-wanted // 64) * 64

    def overridden(self, lengths: Lengths) -> Lengths:
        written = np.array([isinstance(each.prompts, Texts) for each in self.source.classes])
        return self.overrides.apply(lengths, written[lengths.length_class])
