"""A workload: a profile or trace with its pace and timing settled. With a seed, it gives a schedule."""

import math
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from harness.traffic.arrivals import Arrivals
from harness.traffic.profile import Profile
from harness.traffic.rows import Bodies, Media, Prefixes, PromptSource, RequestClass, Texts
from harness.traffic.schedule import STRATA, LengthOverrides, Lengths, as_schedule, stratified, tokens_at
from harness.traffic.spread import MAX_TURNS, Spread, TimeSpread, mean_of
from harness.traffic.timing import Timing
from harness.traffic.trace import Trace

CLOSED_LOOP_INPUTS = 2**16
LONG_CONVERSATION = 0.9
"""A long conversation has at least as many turns as this fraction of all."""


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
    turns: int | Spread | None = None
    """If set, each row of the schedule starts a conversation. `rate_rps` and `concurrency` then count those."""
    think_s: float | TimeSpread = 0
    media: Media | None = None
    timeout_s: float

    @property
    def requests_per_s(self) -> float:
        """It counts every turn of a conversation, and is 0 in a closed loop."""
        return (self.rate_rps or 0) * mean_of(self.turns or 1)

    @property
    def is_endless(self) -> bool:
        """A trace, a counted trial and stages each have a length of their own."""
        return not (self.requests or self.arrivals.stages or (self.rate_rps and isinstance(self.source, Trace)))

    def life_s(self, latency_s: float) -> float:
        """The time from the start of a long conversation until its last turn is due."""
        turns = tokens_at(np.array([LONG_CONVERSATION]), self.turns or 1).clip(max=MAX_TURNS)
        return float(turns[0] - 1) * (latency_s + mean_of(self.think_s))

    @property
    def gap_cv(self) -> float | None:
        """The coefficient of variation of the gaps between arrivals, if they are drawn at a steady rate."""
        arrivals = self.arrivals
        if not (isinstance(self.source, Profile) and self.rate_rps) or arrivals.cycle_s:
            return None
        return 0 if arrivals.arrivals == "even" else float((arrivals.burstiness or 1) ** -0.5)

    @property
    def arrivals(self) -> Arrivals:
        """The arrival settings. A trace or a closed loop has no spikes or stages."""
        return self.source.settings if isinstance(self.source, Profile) and self.rate_rps else Arrivals()

    @property
    def classes(self) -> list[RequestClass]:
        """The request classes, with shared prefixes and recorded answers scaled like all other lengths."""
        return [each._replace(prompts=self._scaled(each.prompts)) for each in self.source.classes]

    def _scaled(self, prompts: PromptSource | None) -> PromptSource | None:
        if isinstance(prompts, Prefixes):
            return replace(prompts, block_tokens=max(1, prompts.block_tokens * self.overrides.scale))
        if isinstance(prompts, Texts):
            return replace(prompts, answer_scale=self.overrides.scale)
        return prompts

    def schedule(self, seed: int, round_number: int) -> NDArray[np.void]:
        """Build a round's schedule.

        A closed loop has no due times: its users take the rows in order, and then repeat. It has at least one request
        per user, rounded up to whole strata.
        """
        arrivals_rng, lengths_rng, overrides_rng, turns_rng = np.random.default_rng([seed, round_number]).spawn(4)
        inputs = self.inputs_per_request
        if self.rate_rps is None:
            wanted = max(CLOSED_LOOP_INPUTS // inputs, self.concurrency or 0, self.requests or 0)
            due_s = np.full(math.ceil(wanted / STRATA) * STRATA, np.nan)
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
        schedule = as_schedule(due_s.repeat(inputs), self.overridden(lengths, overrides_rng))
        return self._with_turns(schedule, self.turns, turns_rng) if self.turns else schedule

    def _with_turns(
        self, schedule: NDArray[np.void], turns: int | Spread, rng: np.random.Generator
    ) -> NDArray[np.void]:
        """A recorded conversation ends with its last question. An open loop of `requests` is cut to that many turns."""
        counts = tokens_at(rng.random(len(schedule)), turns).clip(max=MAX_TURNS)
        if isinstance(self.source, Profile):
            counts = np.minimum(counts, self.source.most_turns(schedule))
        if self.rate_rps and self.requests:
            counts = np.diff(counts.cumsum().clip(max=self.requests), prepend=0)
        schedule["turns"] = counts
        return schedule[counts > 0]

    def overridden(self, lengths: Lengths, rng: np.random.Generator) -> Lengths:
        written = np.array([isinstance(each.prompts, Texts | Bodies) for each in self.source.classes])
        return self.overrides.apply(lengths, written[lengths.length_class], self.inputs_per_request, rng)
