"""Recorded sessions under a load: when their turns are expected, and how a hold joins them in their steady state.

A session may last for hours, so a hold cannot wait for the load to build up. It starts as if sessions had been arriving
for ever:

    warm-up                                   window
    | primers, oldest first | settling        |
                            ^ each session that is under way goes on from here, partway through a pause

A primer is the latest prompt of a session, with a reply of one token. Together they leave a prefix cache as the
earlier traffic would have. Sessions that have paused for longer than the primers reach back start cold.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.traffic.rows import MAX_TOKENS
from harness.traffic.schedule import SCHEDULE_ROW, Counts, LengthOverrides, tokens_at
from harness.traffic.session_table import SessionTable
from harness.traffic.spread import Spread, TimeSpread, mean_of
from harness.traffic.timing import Joining, Timing

Times = NDArray[np.float64]
LOOKBACK_S = 3600
"""No primer stands for a turn that is older than this."""
LONGEST_PRIMING_S, PRIMING_SHARE = 120, 0.9
"""Primers take at most this long, and this share of a warm-up."""
MAX_UNDER_WAY = 5_000_000
MAX_ITEM = 2**31 - 1
QUANTILES = np.linspace(0.0025, 0.9975, 200)


class _UnderWay(NamedTuple):
    """Sessions at one moment."""

    latest: Counts
    """The number of the last turn that each has begun."""
    age_s: Times
    wait_s: Times
    """The time until its next turn."""
    turns_left: Counts


@dataclass(frozen=True)
class SessionLoad:
    table: SessionTable
    overrides: LengthOverrides
    most_turns: int | Spread | None
    think_s: float | TimeSpread | None
    """It replaces the recorded pauses."""
    joining: Joining

    @cached_property
    def session(self) -> Counts:
        """This and the columns below have a value for each turn of the table."""
        return np.repeat(np.arange(len(self.table.sizes)), self.table.sizes)

    @cached_property
    def position(self) -> Counts:
        return np.arange(len(self.session)) - self.table.offsets[self.session]

    @cached_property
    def chance(self) -> Times:
        """How likely it is that a session is played as far as this turn."""
        if not self.most_turns:
            return np.ones(len(self.session))
        return 1 - np.searchsorted(tokens_at(QUANTILES, self.most_turns), self.position, "right") / len(QUANTILES)

    @cached_property
    def context_tokens(self) -> Counts:
        return _scaled(self.table.context_tokens, self._prompt_scale)

    @cached_property
    def new_tokens(self) -> Counts:
        """What a cache without limits would leave to prefill."""
        return _scaled(self.table.context_tokens - self.table.cached_tokens, self._prompt_scale)

    @cached_property
    def output_tokens(self) -> Counts:
        given = self.overrides.output_tokens
        if given:
            return tokens_at(np.random.default_rng(0).random(len(self.session)), given)
        return _scaled(self.table.output_tokens, self.overrides.scale)

    @cached_property
    def due_s(self) -> Times:
        """When the turn is expected, from the start of its session. It never falls within one."""
        table, latency_s = self.table, self.joining.latency_s
        pause_s = table.pause_s * (table.sessions.pause_scale or 1)
        if self.think_s is not None:
            pause_s = np.full(len(pause_s), mean_of(self.think_s))
        sums_s = (pause_s + latency_s).cumsum()
        due_s: Times = sums_s - sums_s[table.offsets[self.session]]
        for session, waits in table.branches.items():
            first = table.offsets[session]
            own_s = [0.0]
            for position, after in enumerate(waits[1:], 1):
                own_s.append(max((own_s[each] + latency_s for each in after), default=0) + pause_s[first + position])
            due_s[first : first + len(waits)] = np.maximum.accumulate(own_s)
        return due_s

    @cached_property
    def gap_s(self) -> Times:
        """The time until the next turn of the session. After its last, its prompt still stays in a cache for a time."""
        gap_s = np.diff(self.due_s, append=0)
        gap_s[self.table.offsets[1:] - 1] = LOOKBACK_S
        return gap_s

    @property
    def mean_turns(self) -> float:
        return float(self.chance.sum() / len(self.table.sizes))

    @property
    def mean_life_s(self) -> float:
        is_later = self.position > 0
        waits_s = np.roll(self.gap_s, 1)[is_later] @ self.chance[is_later]
        return float(waits_s / len(self.table.sizes) + self.joining.latency_s)

    @property
    def longest_tokens(self) -> int:
        """The largest prompt and output together."""
        return int((self.context_tokens + self.output_tokens)[self.chance > 0].max())

    def sample(self, count: int) -> Counts:
        """The numbers of turns, as often as the traffic has them."""
        return np.random.default_rng(0).choice(len(self.chance), count, p=self.chance / self.chance.sum())

    def held_tokens(self, rate_rps: float, age_s: float) -> float:
        """The size of the latest prompts of all sessions that have had a turn within this time."""
        token_seconds = (self.chance * self.context_tokens) @ self.gap_s.clip(max=age_s)
        return float(rate_rps * token_seconds / len(self.table.sizes))

    def prefilled_tokens(self, rate_rps: float) -> Counts:
        """What each turn prefills, if the cache drops the least recently used prompts (Che's approximation)."""
        room_tokens = self.joining.cache_tokens or LONGEST_PRIMING_S * self.joining.prefill_tokens_per_s
        kept_s = 0.0
        dropped_s = float(LOOKBACK_S)
        for _ in range(12):
            middle_s = (kept_s + dropped_s) / 2
            if self.held_tokens(rate_rps, middle_s) <= room_tokens:
                kept_s = middle_s
            else:
                dropped_s = middle_s
        return np.where(np.roll(self.gap_s, 1) > kept_s, self.context_tokens, self.new_tokens)

    def priming_s(self, rate_rps: float | None, concurrency: int | None) -> float:
        """The users of a closed loop prime the cache with their first turns, in the first half of the warm-up."""
        tokens = 2.0 * (concurrency or 0) * float(np.average(self.context_tokens, weights=self.chance))
        if rate_rps:
            tokens = min(self.held_tokens(rate_rps, self._longest_return_s), self.joining.cache_tokens or math.inf)
        return float(min(LONGEST_PRIMING_S, math.ceil(tokens / self.joining.prefill_tokens_per_s)))

    def started(self, arrivals: NDArray[np.void], rng: np.random.Generator, joiners: int = 0) -> NDArray[np.void]:
        """Turn rows whose items count sessions into rows that play them. The first `joiners` start at a random turn."""
        rows = arrivals.copy()
        sessions = rows["item"] % len(self.table.sizes)
        turns = self._turns(sessions, rng.random(len(rows)))
        skipped = np.zeros(len(rows), np.int64)
        skipped[:joiners] = rng.random(len(skipped[:joiners])) * turns[:joiners]
        self._fill(rows, self.table.offsets[sessions] + skipped, turns - skipped, _repeats(sessions))
        return rows

    def joined(
        self, arrivals: NDArray[np.void], classes: Counts, rate_rps: float, timing: Timing, rng: np.random.Generator
    ) -> NDArray[np.void]:
        """Add the sessions that are under way, and their primers. `classes` has the class of each session."""
        under_way_rng, arrivals_rng = rng.spawn(2)
        priming_s = min(self.priming_s(rate_rps, None), PRIMING_SHARE * timing.warmup_s)
        start_s = priming_s - timing.warmup_s
        new = self.started(arrivals[arrivals["due_s"] >= start_s], arrivals_rng)
        old = self._under_way(rate_rps, under_way_rng)
        returns = (old.turns_left > 0) & (start_s + old.wait_s < timing.duration_s + timing.cooldown_s)
        primed = self._primed(old, returns, priming_s)
        used = np.union1d(primed, np.flatnonzero(returns))
        # A primer has the pass of the session that it stands for, and so its text.
        passes = np.zeros(len(returns), np.int64)
        passes[used] = _repeats(np.r_[self._sessions_of(new), self.session[old.latest[used]]])[len(new) :]

        primers = np.zeros(len(primed), SCHEDULE_ROW)
        self._fill(primers, old.latest[primed], np.ones(len(primed), np.int64), passes[primed])
        primers["output_tokens"] = 1
        tokens_to_come = primers["prompt_tokens"][::-1].cumsum(dtype=np.int64)[::-1]
        primers["due_s"] = start_s - tokens_to_come / self.joining.prefill_tokens_per_s
        resumed = np.zeros(returns.sum(), SCHEDULE_ROW)
        self._fill(resumed, old.latest[returns] + 1, old.turns_left[returns], passes[returns])
        resumed["due_s"] = start_s + old.wait_s[returns]

        rows = np.concatenate([primers, resumed, new])
        rows["length_class"] = classes[self._sessions_of(rows)]
        return rows[np.argsort(rows["due_s"], kind="stable")]

    def expected_turns(self, schedule: NDArray[np.void]) -> tuple[Counts, Times]:
        """The number of every turn of a schedule, and when it is expected."""
        counts = schedule["turns"].astype(np.int64)
        firsts = np.repeat(schedule["item"] % len(self.session), counts)
        numbers = firsts + np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return numbers, schedule["due_s"].repeat(counts) + self.due_s[numbers] - self.due_s[firsts]

    @cached_property
    def _longest_return_s(self) -> float:
        """An older prompt than this is never asked for again, so it needs no primer."""
        is_followed = np.roll((self.position > 0) & (self.chance > 0), -1)
        return float(min(LOOKBACK_S, self.gap_s[is_followed].max(initial=0)))

    @cached_property
    def _stays_s(self) -> Times:
        """How long each turn is its session's latest. After a last turn, it counts as far as primers reach."""
        stays_s = np.where(np.roll(self.chance, -1) > 0, self.gap_s, self._longest_return_s)
        stays_s[self.table.offsets[1:] - 1] = self._longest_return_s
        return np.where(self.chance > 0, stays_s, 0)

    def _under_way(self, rate_rps: float, rng: np.random.Generator) -> _UnderWay:
        """By Little's law, the sessions at each turn are a Poisson count, in proportion to how long they stay there."""
        sums_s = self._stays_s.cumsum()
        count = rng.poisson(min(rate_rps * sums_s[-1] / len(self.table.sizes), MAX_UNDER_WAY))
        turn_draws, age_draws, length_draws = rng.random((3, count))
        latest = np.searchsorted(sums_s, turn_draws * sums_s[-1], "right")
        turns_left = self._turns(self.session[latest], length_draws) - self.position[latest] - 1
        age_s = age_draws * self._stays_s[latest]
        columns = latest, age_s, self._stays_s[latest] - age_s, turns_left
        return _UnderWay(*(each[turns_left >= 0] for each in columns))

    def count_under_way(self, rate_rps: float) -> float:
        return float(rate_rps * self._stays_s.sum() / len(self.table.sizes))

    def _primed(self, old: _UnderWay, returns: NDArray[np.bool_], priming_s: float) -> Counts:
        """The newest that there is time for, oldest first. One that does not return only pushes out older ones."""
        newest = np.argsort(old.age_s)
        fits = self.context_tokens[old.latest[newest]].cumsum() <= priming_s * self.joining.prefill_tokens_per_s
        primed = newest[fits][::-1]
        return primed[returns[primed].cumsum() > 0]

    def _turns(self, sessions: Counts, draws: Times) -> Counts:
        sizes = self.table.sizes[sessions]
        return np.minimum(sizes, tokens_at(draws, self.most_turns)) if self.most_turns else sizes

    def _sessions_of(self, rows: NDArray[np.void]) -> Counts:
        return np.asarray(self.session[rows["item"] % len(self.session)], np.int64)

    def _fill(self, rows: NDArray[np.void], numbers: Counts, turns: Counts, passes: Counts) -> None:
        total = len(self.session)
        rows["item"] = passes % (MAX_ITEM // total) * total + numbers
        rows["turns"] = turns
        rows["prompt_tokens"] = self.context_tokens[numbers]
        rows["output_tokens"] = self.output_tokens[numbers]

    @property
    def _prompt_scale(self) -> float:
        return 1 if self.table.has_texts else self.overrides.scale


def _scaled(tokens: Counts, scale: float) -> Counts:
    return np.asarray(np.rint(tokens * scale).clip(1, MAX_TOKENS), np.int64)


def _repeats(sessions: Counts) -> Counts:
    """How often each has come before."""
    return np.asarray(pd.Series(sessions).groupby(sessions).cumcount(), np.int64)
