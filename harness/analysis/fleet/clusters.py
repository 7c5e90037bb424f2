"""Finds the replicas behind streams from timing alone.

    replica 1   ====chain=====     =======chain========
    replica 2     ===============chain===============
    replica 3   =========chain==========   ====chain====

The replicas are as many as the chains that run at once. A chain belongs to a replica for certain if all the others
were busy beside it. Once two have been idle together, nothing says which is which.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.analysis.fleet.chains import TOKENS_TO_LINK, Chain, Chains
from harness.stats.intervals import Sample
from harness.store.records import CANCELLED, HANG_UPS
from harness.store.trial import Trial

MAX_CHAINS_AT_ONCE = 64
MIN_STREAMS = 20
STREAMS_AT_ONCE = 2000
SEEN_FRACTION = 0.02
"""A number of chains counts as seen if so many ran at once for this share of the time."""
USUAL_FRACTION = 0.15
"""The highest number that was seen must have run for this share of the time."""
NEGLIGIBLE_FRACTION = 0.03

Numbers = dict[Chain, int]
Neighbours = dict[Chain, list[Chain]]
"""For each chain, those that were on other replicas."""


class Clusters(NamedTuple):
    """Each series is indexed by record row, and has only the streams that it applies to."""

    replicas: "pd.Series[int]"
    """The replicas are numbered from 0. It covers one stretch of the trial, in which no chain was in doubt."""
    lanes: "pd.Series[int]"
    """The same, but a chain in doubt is put on some replica that was free. That is enough to count batches."""


def find_clusters(trial: Trial) -> Clusters | None:
    """Return None unless the timing shows how many replicas there are. There may be just one."""
    records = trial.records
    firsts_s = records.first_output_s[records.chunks > TOKENS_TO_LINK].dropna().sort_values()
    if len(firsts_s) < MIN_STREAMS or (records.choices > 1).any():
        return None
    chains = _chains(trial, firsts_s)
    if not chains:
        return None
    count, held_fraction = _most_at_once(chains)
    if held_fraction < USUAL_FRACTION:
        return None
    if count == 1:
        single = _by_row(dict.fromkeys(chains, 0))
        return Clusters(single, single)
    neighbours = _neighbours(chains, count)
    stretches = list(_certain_stretches(chains, count, neighbours, firsts_s))
    numbers, replicas = max(stretches, key=lambda each: (any(chain.has_broken for chain in each[0]), len(each[1])))
    if len(replicas) < MIN_STREAMS or replicas.nunique() != count:
        return None
    return Clusters(replicas, _by_row(_lanes(numbers, neighbours)))


def _chains(trial: Trial, firsts_s: "pd.Series[float]") -> list[Chain] | None:
    chains = Chains()
    has_failed = (trial.records.error.notna() & ~trial.records.error.isin([CANCELLED, *HANG_UPS])).to_numpy()
    for start in range(0, len(firsts_s), STREAMS_AT_ONCE):
        piece_s = firsts_s.iloc[start : start + STREAMS_AT_ONCE]
        gaps_ms = dict(trial.gaps_of(piece_s.index))
        for row, first_s in zip(piece_s.index.tolist(), piece_s.tolist(), strict=True):
            chains.add(row, first_s + np.append(0, gaps_ms[row].cumsum()) / 1000, has_failed[row])
            if len(chains.running) > MAX_CHAINS_AT_ONCE:
                return None
        if not chains.are_telling:
            return None
        if _most_at_once(chains.all)[0] == 1:  # One server's long trial is not read to its end.
            break
    return chains.all


def _running(chains: Sequence[Chain]) -> tuple[Sample, Sample]:
    """The times at which the number of running chains changes, and that number until the next of them."""
    times_s = np.array([*(each.start_s for each in chains), *(each.end_s for each in chains)])
    order = np.argsort(times_s, kind="stable")
    return times_s[order], np.repeat([1.0, -1.0], len(chains))[order].cumsum()[:-1]


def _most_at_once(chains: Sequence[Chain]) -> tuple[int, float]:
    """Also return the share of the time for which so many ran."""
    times_s, counts = _running(chains)
    spans_s = np.diff(times_s)
    for count in range(int(counts.max()), 1, -1):
        held_fraction = spans_s[counts >= count].sum() / spans_s[counts > 0].sum()
        if held_fraction >= SEEN_FRACTION:
            return count, float(held_fraction)
    return 1, 1


def _neighbours(chains: Sequence[Chain], count: int) -> Neighbours:
    """A replica whose streams broke off is taken to be down, until all replicas run again."""
    times_s, counts = _running(chains)
    all_run_s = np.append(times_s[:-1][counts >= count], math.inf)
    neighbours = {chain: list(chain.apart_from) for chain in chains}
    for broken in (each for each in chains if each.has_broken):
        back_s = all_run_s[np.searchsorted(all_run_s, broken.end_s, "right")]
        for chain in chains:
            if broken.end_s < chain.start_s < back_s:
                neighbours[chain].append(broken)
    for chain, earlier in [(chain, list(own)) for chain, own in neighbours.items()]:
        for each in earlier:
            neighbours[each].append(chain)
    return neighbours


def _certain_stretches(
    chains: Sequence[Chain], count: int, neighbours: Neighbours, firsts_s: "pd.Series[float]"
) -> Iterator[tuple[Numbers, "pd.Series[int]"]]:
    """Start from each moment at which all were busy, and yield the chains and the streams that this places.

    The streams end where some are in doubt, or the replicas that are still known would seem to have larger shares.
    """
    times_s, counts = _running(chains)
    chained_s = firsts_s[[row for chain in chains for row in chain.rows]]
    covered_s = -math.inf
    for at_s in ((times_s[1:] + times_s[:-1]) / 2)[counts == count]:
        if at_s < covered_s:
            continue
        numbers = _by_elimination([each for each in chains if each.start_s <= at_s <= each.end_s], neighbours)
        replicas = _by_row(numbers)
        doubtful_s = chained_s.drop(replicas.index)
        if len(doubtful_s) <= NEGLIGIBLE_FRACTION * len(chained_s):
            yield numbers, replicas
            return
        from_s = max(doubtful_s[doubtful_s < at_s], default=-math.inf)
        covered_s = min(doubtful_s[doubtful_s >= at_s], default=math.inf)
        within = replicas[chained_s[replicas.index].between(from_s, covered_s)]
        yield {chain: number for chain, number in numbers.items() if from_s < chain.end_s}, within


def _by_elimination(first: Sequence[Chain], neighbours: Neighbours) -> Numbers:
    numbers = {chain: number for number, chain in enumerate(first)}
    waiting = [each for chain in first for each in neighbours[chain]]
    while waiting:
        chain = waiting.pop()
        free = set(range(len(first))).difference(numbers.get(each) for each in neighbours[chain])
        if chain not in numbers and len(free) == 1:
            numbers[chain] = free.pop()
            waiting += neighbours[chain]
    return numbers


def _lanes(certain: Numbers, neighbours: Neighbours) -> Numbers:
    lanes = dict(certain)
    for chain in (each for each in neighbours if each not in certain):
        taken = {lanes.get(each) for each in neighbours[chain]}
        lanes[chain] = next(lane for lane in itertools.count() if lane not in taken)
    return lanes


def _by_row(numbers: Numbers) -> "pd.Series[int]":
    by_row = {row: number for chain, number in numbers.items() for row in chain.rows}
    return pd.Series(by_row).astype(int).sort_index()
