"""Chooses the shapes of bursts, from the traffic's lengths and from how long smaller bursts took."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from harness.analysis.bursts import BurstTimes, on_the_slowest, replicas_in
from harness.analysis.curve_fit import model_of
from harness.analysis.curves import batch_limit
from harness.analysis.queue_fleet import FleetModel
from harness.analysis.queue_model import QueueModel
from harness.analysis.queue_routing import Routing, Rule
from harness.traffic.rows import Bodies
from harness.traffic.schedule import Lengths
from harness.traffic.timing import Burst
from harness.traffic.workload import Workload

SAMPLED_ROWS = 4096
OUTPUT_TOKENS = 16
MAX_OUTPUT_TOKENS = 64
SHORT_PROMPT_FRACTION = 1 / 8
MIN_PROMPT_TOKENS = 8
QUICK_GROWTH = 4
SLOW_GROWTH = 2
SLOW_BURST_S = 1.5
MIN_TIMED_PREFILL_S = 0.1
MIN_SPEEDUP = 1.4
MOSTLY_DECODING = 2
"""A whole reply is mostly decoding if it takes this multiple of the time of a short one."""
WORTHWHILE_GAIN = 1.15
"""Whole replies go on to a larger burst only if the last one raised the throughput by this factor."""


@dataclass(frozen=True)
class Shapes:
    """No burst has a longer prompt or output than the traffic does, so none is refused for its lengths."""

    length_class: int
    mean_prompt_tokens: int
    long_prompt_tokens: int
    mean_output_tokens: int
    long_output_tokens: int
    longest_prompt_tokens: int
    longest_output_tokens: int

    @classmethod
    def of(cls, workload: Workload) -> "Shapes":
        """The bursts go to the model that gets the most requests."""
        rng = np.random.default_rng(0)
        rows = _sampled_rows(workload, rng)
        commonest = int(np.bincount(rows.length_class).argmax())
        is_alike = np.array([each.model == workload.classes[commonest].model for each in workload.classes])
        rows = rows.take(np.flatnonzero(is_alike[rows.length_class]))
        prompts = rows.prompt_tokens.clip(1)
        outputs = rows.output_tokens.clip(1)
        if isinstance(workload.classes[commonest].prompts, Bodies):  # A body that sets no limit is listed with 1.
            outputs = np.where(outputs > 1, outputs, MAX_OUTPUT_TOKENS)
        long_prompt = int(np.quantile(prompts, 0.95, method="lower"))
        long_output = int(np.quantile(outputs, 0.95, method="lower"))
        mean_prompt = min(round(prompts.mean()), long_prompt)
        mean_output = round(outputs.mean())
        loads = filter(None, (each.session_load for each in [workload, *workload.tenants]))
        longest_prompt = max([int(prompts.max()), *(int(each.context_tokens.max()) for each in loads)])
        return cls(
            length_class=commonest,
            mean_prompt_tokens=mean_prompt,
            long_prompt_tokens=long_prompt,
            mean_output_tokens=mean_output,
            long_output_tokens=long_output,
            longest_prompt_tokens=longest_prompt,
            longest_output_tokens=int(outputs.max()),
        )

    @property
    def singles(self) -> list[Burst]:
        """Two lengths of prompt give the slope of the prefill. The last of them is the long one."""
        lengths = [round(SHORT_PROMPT_FRACTION * self.long_prompt_tokens), self.long_prompt_tokens]
        usable = lengths if lengths[0] >= MIN_PROMPT_TOKENS else lengths[1:]
        return [Burst(1, each, min(OUTPUT_TOKENS, self.long_output_tokens)) for each in usable]

    @property
    def typical(self) -> Burst:
        return Burst(1, self.mean_prompt_tokens, self.mean_output_tokens)

    def burst(self, requests: int, speed: "Speed", prefill_s: float) -> Burst:
        """Its prompts are cut to about `prefill_s` in all. More streams need longer replies, to overlap."""
        affordable = round(1000 * prefill_s / speed.prefill_ms_per_token / requests) if speed.streams else math.inf
        prompt_tokens = int(min(self.mean_prompt_tokens, max(MIN_PROMPT_TOKENS, affordable)))
        output_tokens = min(OUTPUT_TOKENS + requests // 2, MAX_OUTPUT_TOKENS) if speed.streams else OUTPUT_TOKENS
        return Burst(requests, prompt_tokens, min(output_tokens, self.long_output_tokens))


def _sampled_rows(workload: Workload, rng: np.random.Generator) -> Lengths:
    """A row of recorded sessions stands for any of their turns, and its prompt for the part that no cache has."""
    rows = workload.overridden(workload.source.draw_lengths(SAMPLED_ROWS, 1, rng), rng)
    loads = [each.session_load for each in workload.tenants or [workload] for _ in each.source.classes]
    for length_class, load in enumerate(loads):
        if load:
            is_own = rows.length_class == length_class
            turns = load.sample(int(is_own.sum()))
            rows.prompt_tokens[is_own] = load.new_tokens[turns]
            rows.output_tokens[is_own] = load.output_tokens[turns]
    return rows


@dataclass(frozen=True)
class Speed:
    """A rough picture of one target from a few bursts. It sizes the run, and decides nothing.

    Its rates and counts are those of the whole target. Each replica of a fleet is taken to get an even share, and to be
    as slow as the slowest, since that one then sets the peak and the tail.
    """

    shapes: Shapes
    bursts: Sequence[BurstTimes]
    """Those that were answered in full."""
    kv_tokens: int | None = None

    @property
    def is_known(self) -> bool:
        """Whether the single requests that every estimate starts from were answered."""
        answered = {each.burst for each in self.bursts}
        return self.shapes.singles[-1] in answered and (self.streams or self.shapes.typical in answered)

    @cached_property
    def replicas(self) -> int:
        """How many the replies named. It is 1 if they named none."""
        return len(replicas_in(self.bursts)) or 1

    @property
    def streams(self) -> bool:
        return any(each.step_ms > 0 for each in self.bursts if each.burst.requests == 1)

    @property
    def prefill_ms_per_token(self) -> float:
        """On one replica."""
        long = self.shapes.singles[-1]
        return min(each.first_ms for each in self._parts if each.burst == long) / long.prompt_tokens

    @property
    def largest(self) -> int:
        """The most requests worth sending at once. Streams beyond the limit would only wait."""
        return self.limit if self.streams and self.limit else max(each.burst.requests for each in self.bursts)

    @property
    def limit(self) -> int | None:
        return batch_limit(self.bursts, self.streams)

    def time_s(self, requests: int) -> float:
        """About how long a burst of this many takes."""
        alike = [each for each in self.bursts if each.burst.requests > 1 or each.burst == self.shapes.singles[-1]]
        return self._at(requests, [(each.burst.requests, each.whole_ms / 1000) for each in alike])

    def next_size(self, most: float, longest_s: float) -> int | None:
        """The size of the next burst in the search for the batch limit, or None if that has ended."""
        sizes = sorted({each.burst.requests for each in self.bursts})
        times_s = [self.time_s(each) for each in sizes[-2:]]
        if self.largest < sizes[-1] or times_s[-1] > longest_s:
            return None
        if not self.streams and self.limit:
            return None
        if not self.streams and len(sizes) > 1 and sizes[-1] / times_s[1] < WORTHWHILE_GAIN * sizes[-2] / times_s[0]:
            return None
        size = math.floor(min(most, sizes[-1] * (SLOW_GROWTH if times_s[-1] > SLOW_BURST_S else QUICK_GROWTH)))
        return size if size > WORTHWHILE_GAIN * sizes[-1] else None

    def latency_s(self, in_flight: float, rate_rps: float = 0) -> float:
        """The mean latency with this many in flight. Beyond the sizes that were tried, it is too low."""
        if not self.streams:
            return self._whole_latency_s(round(in_flight))
        left_to_decode = max(0.2, 1 - rate_rps * self._prefill_s / self._prefills_at_once)
        return self._prefill_s + self._output_tokens * self._step_s(in_flight / self.replicas) / left_to_decode

    def _whole_latency_s(self, in_flight: int) -> float:
        """Bursts have short replies. If real ones are mostly decoding, only a burst's decoding grows with them."""
        shapes = self.shapes
        single = self.shapes.singles[-1]
        typical_s = min(each.whole_ms for each in self.bursts if each.burst == shapes.typical) / 1000
        single_s = self.time_s(1)
        burst_s = self.time_s(in_flight)
        more_tokens = self._output_tokens - single.output_tokens
        if typical_s < MOSTLY_DECODING * single_s or more_tokens <= 0:
            return typical_s * max(1, burst_s / single_s)
        step_s = (typical_s - single_s) / more_tokens
        prefill_s = max(0, single_s - single.output_tokens * step_s) * shapes.mean_prompt_tokens / single.prompt_tokens
        sent = min(in_flight, max(each.burst.requests for each in self.bursts))
        step_in_burst_s = (burst_s - sent * prefill_s / self.replicas) / single.output_tokens
        return max(typical_s, burst_s + more_tokens * max(step_s, step_in_burst_s))

    def longest_s(self, latency_s: float) -> float:
        """About how long the traffic's longest request takes, under a load that has this mean latency."""
        shapes = self.shapes
        output_growth = shapes.longest_output_tokens / self._output_tokens
        prompt_growth = shapes.longest_prompt_tokens / shapes.mean_prompt_tokens
        if not self.streams:
            return latency_s * max(output_growth, prompt_growth)
        return latency_s * output_growth + self._prefill_s * prompt_growth

    def most_s(self, burst: Burst) -> float:
        """The longest that a reply of this burst should take, going by the shorter ones so far. It is 0 without any."""
        return min(
            (each.whole_ms / 1000 * burst.output_tokens / each.burst.output_tokens for each in self.bursts), default=0
        )

    def open_loop_latency_s(self, rate_rps: float) -> float:
        """The mean latency at this rate. A request finds the mean number in flight, and adds one to its replica's."""
        latency_s = self.latency_s(1)
        for _ in range(20):
            latency_s = self.latency_s(rate_rps * latency_s + self.replicas, rate_rps)
        return latency_s

    def in_flight(self, rate_rps: float) -> float:
        """The mean number of requests in flight at this rate, by Little's law."""
        return rate_rps * self.open_loop_latency_s(rate_rps)

    @property
    def peak_rps(self) -> float:
        if not self.streams:
            return self.largest / self.latency_s(self.largest)
        streams = max(1, self.largest / self.replicas)
        decode_s = self._output_tokens * self._step_s(streams) / streams / self.replicas
        return 1 / (self._prefill_s / self._prefills_at_once + decode_s)

    @property
    def model(self) -> QueueModel | None:
        """Of one replica. There is none if the bursts mixed replicas that no reply named."""
        if self._prefills_at_once > self.replicas:
            return None
        return model_of(self._parts, self.shapes.singles, self.limit and self.limit // self.replicas)

    @property
    def fleet(self) -> FleetModel | None:
        """The model of the whole target. A router that split the largest burst evenly is taken to go round in turn."""
        if not (model := self.model):
            return None
        largest = max(self.bursts, key=lambda each: each.burst.requests)
        sizes = [each.burst.requests for each in largest.parts.values()] or [0]
        rule: Rule = "repeating" if max(sizes) - min(sizes) <= 1 else "random"
        routing = Routing(rule, np.arange(self.replicas), is_sticky=self.replicas == 1)
        return FleetModel([model] * self.replicas, routing)

    @property
    def generated_fraction(self) -> float:
        """How much of the output that a request allows the target generates."""
        return self._output_tokens / self.shapes.mean_output_tokens

    @cached_property
    def _parts(self) -> list[BurstTimes]:
        return on_the_slowest(self.bursts)

    @property
    def _output_tokens(self) -> float:
        """A model may end its replies long before the limit that the requests set."""
        given = [each.output_tokens for each in self.bursts if each.burst == self.shapes.typical]
        return max((each for each in given if each > 0), default=self.shapes.mean_output_tokens)

    @property
    def _prefill_s(self) -> float:
        """The time that a mean prompt adds to the step that gives its first token."""
        shapes = self.shapes
        long_prompt_tokens = self.shapes.singles[-1].prompt_tokens
        added_s = max(0, self.prefill_ms_per_token * long_prompt_tokens / 1000 - self._step_s(1))
        return added_s * shapes.mean_prompt_tokens / long_prompt_tokens

    @cached_property
    def _prefills_at_once(self) -> float:
        """Replicas that no reply names still show: a burst's prompts are done sooner than one after another."""
        if self.replicas > 1:
            return self.replicas
        token_s = self._prefill_s / self.shapes.mean_prompt_tokens
        in_turn_s = [token_s * each.burst.requests * each.burst.prompt_tokens for each in self.bursts]
        speedups = [
            1000 * time_s / each.prefilled_ms
            for each, time_s in zip(self.bursts, in_turn_s, strict=True)
            if time_s >= MIN_TIMED_PREFILL_S and each.prefilled_ms > 0
        ]
        return max((each for each in speedups if each >= MIN_SPEEDUP), default=1)

    def _step_s(self, streams: float) -> float:
        return self._at(streams, [(each.streams, each.step_ms / 1000) for each in self._parts if each.step_ms > 0])

    @staticmethod
    def _at(size: float, times_s: Sequence[tuple[int, float]]) -> float:
        """Interpolate between the quickest time of each size, since a server's first requests are slow."""
        quickest_s = dict(sorted(times_s, reverse=True))
        sizes = sorted(quickest_s)
        return float(np.interp(size, sizes, [quickest_s[each] for each in sizes]))


def usual_most(mean_in_flight: float, deviations: float = 2) -> int:
    """In an open loop, the number in flight is within two standard deviations of its mean nearly all the time."""
    return math.ceil(mean_in_flight + deviations * math.sqrt(mean_in_flight))
