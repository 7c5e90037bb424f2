"""Fits a hold to requests that take seconds: how long it warms up and measures, and which schedule it plays."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from harness.analysis.queue_fit import MIN_CONVERSATIONS
from harness.analysis.queue_model import MODELLED_TIMES, TimesMs, Traffic
from harness.analysis.verdicts.clauses import min_requests
from harness.analysis.verdicts.rules import Clause
from harness.plan.session_holds import SEED_SPACING, SEEDS, SessionModel, typical_sessions_seed
from harness.plan.shapes import Speed
from harness.plan.workloads import long_enough
from harness.settings import Plan
from harness.stats.intervals import figure_of
from harness.traffic.spread import mean_of
from harness.traffic.timing import Joining, Timing
from harness.traffic.workload import Workload

WARMUP_LATENCIES = 2
WINDOW_LATENCIES = 8
SEARCH_LATENCIES = 4
LONGEST_WINDOW_FOR_A_TAIL_S = 300
SPARE_FOR_A_TIME, SPARE_FOR_ERRORS = 2.5, 1.15
"""The requests to plan for a clause, as a multiple of the fewest that could pass it."""
CONVERSATIONS_TO_FIT = 2 * MIN_CONVERSATIONS
PLAYED_SEEDS = 24
"""Of all the `SEEDS`, this many with the most typical lengths are played on the model."""
TYPICAL_PERCENTS = (50, 95, 99)
SAMPLED_CONVERSATIONS = 2000
REQUESTS_WITHOUT_LUCK = 10_000
PRIMING_LOAD = 0.9
"""Primers come at this share of the speed at which the target prefills, so that they leave no queue."""
BISECTIONS = 9
RATE_RANGE = 32


@dataclass(frozen=True)
class LongHolds:
    """The holds of one target on one profile."""

    speed: Speed
    plan: Plan
    clauses: Sequence[Clause]

    def latency_s(self, workload: Workload) -> float:
        """No user stays for longer than their patience lasts."""
        latency_s = self._patient_latency_s(workload)
        return min(latency_s, workload.patience.longest_s(latency_s))

    def _patient_latency_s(self, workload: Workload) -> float:
        if workload.rate_rps:
            sessions = self._session_model(workload)
            if sessions:
                return sessions.latency_s()
        if not workload.concurrency:
            return self.speed.open_loop_latency_s(workload.requests_per_s)
        # The users of a closed loop that are beyond the batch limit wait for a place.
        queued_s = workload.concurrency / self.speed.peak_rps if self.speed.limit else 0
        return max(queued_s, self.speed.latency_s(workload.concurrency, workload.requests_per_s))

    def timeout_s(self, workload: Workload) -> float:
        return max(workload.timeout_s, self.plan.timeout_for(self.speed.longest_s(self.latency_s(workload))))

    def joined(self, workload: Workload) -> Workload:
        """Tell recorded sessions what to expect of the target. The warm-up that was planned without that is dropped."""
        if not workload.has_recorded_sessions or not workload.timing.warmup_s:
            return workload
        joined = self._joined(workload, self.latency_s(workload))
        warmup_s = math.ceil(WARMUP_LATENCIES * joined.joining.latency_s + joined.life_s(joined.joining.latency_s))
        return replace(joined, timing=structs.replace(joined.timing, warmup_s=warmup_s))

    def _joined(self, workload: Workload, latency_s: float) -> Workload:
        """A fleet prefills on all of its replicas at once, and is taken to make use of all of their caches."""
        speed = self.speed
        tokens_per_s = PRIMING_LOAD * speed.replicas * 1000 / speed.prefill_ms_per_token if speed.streams else None
        kv_tokens = speed.kv_tokens and speed.kv_tokens * speed.replicas
        joining = Joining(latency_s, tokens_per_s or Joining().prefill_tokens_per_s, kv_tokens)
        return replace(workload, joining=joining)

    def _session_model(self, workload: Workload) -> SessionModel | None:
        if not workload.session_load:
            return None
        model = self.speed.fleet
        return SessionModel(self._joined(workload, self.speed.latency_s(1)), model) if model else None

    def peak_rps(self, workload: Workload) -> float:
        """The arrivals a second at which the target would never be idle."""
        if sessions := self._session_model(workload):
            return sessions.peak_rps()
        return self.speed.peak_rps / workload.mean_turns

    def fitted(self, workload: Workload, is_search: bool = False) -> Workload:
        """A step of a search has no interval, so it can be shorter. The user's own timing stays as it is."""
        workload = self.joined(replace(workload, timeout_s=self.timeout_s(workload)))
        latency_s = self.latency_s(workload)
        warmup_s = math.ceil(WARMUP_LATENCIES * latency_s + workload.life_s(latency_s))
        if self.plan.duration_s:
            return long_enough(workload, warmup_s, 0)
        longest_s = min(LONGEST_WINDOW_FOR_A_TAIL_S, (self.plan.budget_s or math.inf) / 2 - warmup_s)
        requests_per_s = workload.requests_per_s or (workload.concurrency or 1) / latency_s
        least_s = (SEARCH_LATENCIES if is_search else WINDOW_LATENCIES) * latency_s
        wanted_s = 0 if is_search else self._wanted_requests / requests_per_s
        if self.clauses and workload.rate_rps and not workload.has_recorded_sessions:
            wanted_s = max(wanted_s, CONVERSATIONS_TO_FIT / workload.arrivals_per_s)
        return long_enough(workload, warmup_s, math.ceil(max(least_s, min(wanted_s, longest_s))))

    @property
    def _wanted_requests(self) -> float:
        counted = [each for each in self.clauses if not each.metric.higher_is_better and each.metric.name != "itl"]
        spares = [SPARE_FOR_ERRORS if each.metric.name == "error_rate" else SPARE_FOR_A_TIME for each in counted]
        return max((spare * min_requests(each) for spare, each in zip(spares, counted, strict=True)), default=0)

    def typical_seed(self, workload: Workload, round_number: int) -> int:
        """Of several seeds, the one whose schedule the model finds most like the traffic's long run.

        A hold of minutes has only a few independent busy periods, so its tail would otherwise be largely luck.
        """
        if workload.has_recorded_sessions:
            return typical_sessions_seed(workload, round_number, self.plan.seed)
        model = self.speed.fleet
        gap_cv = workload.gap_cv
        if not model or gap_cv is None or not workload.rate_rps:
            return self.plan.seed
        if workload.requests_per_s * workload.timing.duration_s > REQUESTS_WITHOUT_LUCK:
            return self.plan.seed
        sample = self._sample(workload)
        arrivals_per_s = workload.arrivals_per_s
        if arrivals_per_s >= model.peak_rps(sample):
            return self.plan.seed
        long_run = model.long_run(sample, arrivals_per_s, gap_cv, self.plan.seed + round_number + SEED_SPACING // 2)
        wanted = _outline(long_run.times_ms, workload.requests_per_s)
        wanted_lengths = _lengths_outline(sample)

        def distance_of_lengths(seed: int) -> float:
            schedule = workload.schedule(seed, round_number)
            begun = schedule[schedule["due_s"] < workload.timing.duration_s]
            if not len(begun):
                return math.inf
            return float(np.linalg.norm(_lengths_outline(self._traffic(workload, begun)) - wanted_lengths))

        def distance(seed: int) -> float:
            times_ms = model.play(self._traffic(workload, workload.schedule(seed, round_number)))
            is_measured = (times_ms["due"] >= 0) & (times_ms["due"] < 1000 * workload.timing.duration_s)
            measured_ms = {name: each[is_measured] for name, each in times_ms.items()}
            found = _outline(measured_ms, is_measured.sum() / workload.timing.duration_s)
            return float(np.nan_to_num(np.linalg.norm(found - wanted), nan=math.inf))

        seeds = [self.plan.seed + each * SEED_SPACING for each in range(SEEDS)]
        return min(heapq.nsmallest(PLAYED_SEEDS, seeds, key=distance_of_lengths), key=distance)

    def predicted_rps(self, workload: Workload) -> float | None:
        """The highest rate at which the model of the cost curve meets the SLO."""
        model = self.speed.fleet
        gap_cv = workload.gap_cv
        clauses = [each for each in self.clauses if each.metric.name in MODELLED_TIMES and not each.metric.group]

        def are_met(times_ms: TimesMs) -> bool:
            return all(each.is_met_by(_figure(times_ms[each.metric.name], each.metric.percent)) for each in clauses)

        if model and clauses and workload.session_load:
            sessions = SessionModel(self._joined(workload, self.speed.latency_s(1)), model)
            return highest_rps(lambda rate_rps: are_met(sessions.times_ms(rate_rps)), sessions.peak_rps())
        if not model or gap_cv is None or not clauses or workload.raised_tenant:
            return None
        sample = self._sample(workload)
        peak_rps = model.peak_rps(sample)
        return highest_rps(lambda rate_rps: are_met(model.long_run(sample, rate_rps, gap_cv).times_ms), peak_rps)

    def _sample(self, workload: Workload) -> Traffic:
        many = replace(workload, timing=Timing(0, SAMPLED_CONVERSATIONS / workload.arrivals_per_s, 0))
        return self._traffic(workload, many.schedule(self.plan.seed, 0))

    def _traffic(self, workload: Workload, schedule: np.ndarray) -> Traffic:
        """A later turn carries all the earlier ones. Nothing is known of a prefix cache yet, so none is assumed."""
        rows = np.repeat(np.arange(len(schedule)), schedule["turns"])
        earlier = np.arange(len(rows)) - np.searchsorted(rows, rows)
        output_tokens = np.ceil(self.speed.generated_fraction * schedule["output_tokens"][rows])
        prompt_tokens = schedule["prompt_tokens"][rows] * (earlier + 1.0) + output_tokens * earlier
        think_s = np.where(earlier, mean_of(workload.think_s or 0), np.nan)
        return Traffic(schedule["due_s"][rows], think_s, prompt_tokens, output_tokens, rows)


def highest_rps(is_met: Callable[[float], bool], peak_rps: float) -> float | None:
    """Bisect below the peak. Return None if no rate near it is met."""
    if math.isinf(peak_rps):
        return None
    low_rps = lowest_rps = peak_rps / RATE_RANGE
    high_rps = peak_rps
    for _ in range(BISECTIONS):
        middle_rps = math.sqrt(low_rps * high_rps)
        if is_met(middle_rps):
            low_rps = middle_rps
        else:
            high_rps = middle_rps
    return low_rps if low_rps > lowest_rps else None


def _outline(times_ms: TimesMs, rate_rps: float) -> np.ndarray:
    """The logarithms of the figures that make a schedule typical. TTFT has far more luck, so it counts for less."""
    weights = {"tpot": 1, "latency": 1, "ttft": 0.3}
    figures = [(weights[name], _figure(times_ms[name], each)) for name in MODELLED_TIMES for each in TYPICAL_PERCENTS]
    return np.array([weight * math.log(value or math.nan) for weight, value in [*figures, (1, rate_rps)]])


def _lengths_outline(traffic: Traffic) -> np.ndarray:
    lengths = traffic.prompt_tokens, traffic.output_tokens
    return np.log1p([figure_of(each, percent) for each in lengths for percent in (None, 95)])


def _figure(times_ms: np.ndarray, percent: float | None) -> float:
    return figure_of(times_ms[~np.isnan(times_ms)], percent)
