"""The hits of a prefix cache, beside those that the traffic allows, and where the rest were lost.

ideal       one cache that never evicts
  │ routing
reachable   such a cache on each replica, with the requests where they really went
  │ eviction, or a cache that is off
hit         what was measured
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.analysis.cache import prefill
from harness.analysis.cache.reuse import Reuse
from harness.analysis.digest import Digest
from harness.analysis.evidence import Evidence
from harness.analysis.server_metrics import MIN_REPORTED_FRACTION, metrics_statistics
from harness.store.cache import Cache, HitSource, MissCause
from harness.store.manifest import TargetInfo
from harness.traffic.outline import ALL_NEW

MIN_GAP = 0.02
"""A smaller gap can come from chat templates and the rounding to blocks, and is given no cause."""
MIN_PLACED_FRACTION = 0.6
OFF_FRACTION, ESTIMATED_OFF_FRACTION = 0.05, 0.2
"""A cache seems off if it gives less than this fraction of the reachable hits."""
MIN_OLDER_TURN_HITS = 3
OLDER_TURN_FRACTION = 0.1


class _Hits(NamedTuple):
    fraction: float
    source: HitSource


def cache_of(evidence: Evidence, target: TargetInfo) -> Cache | None:
    """It is None if no prompt could reuse another, and no hits were reported."""
    if not any(map(_has_signs_of_reuse, evidence.rounds)):
        return None
    requests = pd.concat(map(_requests, evidence.rounds), ignore_index=True)
    measured = requests[requests.is_measured]
    if measured.empty:
        return None
    reported = _reported_hits(measured, evidence, target)
    hits = reported
    ideal_fraction = _fraction(measured, "ideal_tokens")
    price_ms = _ms_per_token(requests, hits)
    if not hits and ideal_fraction and price_ms:
        estimate = prefill.estimated_hit_fraction(measured, price_ms)
        hits = None if estimate is None else _Hits(estimate, "timing")
    if not (hits or ideal_fraction):
        return None
    cache = Cache(
        hit_fraction=hits.fraction if hits else None,
        source=hits.source if hits else None,
        ideal_fraction=ideal_fraction,
        prefill_ms_per_token=price_ms,
    )
    if not ideal_fraction:
        return cache
    cache.reachable_fraction = _reachable_fraction(measured, ideal_fraction, reported.fraction if reported else 0)
    if hits:
        gap = max(0, ideal_fraction - hits.fraction)
        cache.cause = _cause(cache, requests, evidence) if gap >= MIN_GAP else None
        if price_ms:
            lost_ms = price_ms * gap * measured.prompt_tokens.mean()
            cache.lost_ttft_ms = float(min(lost_ms, measured.first_token_ms.mean()))
    return cache


def may_reuse_prefixes(trial: Digest) -> bool:
    """Whether the traffic has sessions, or prompts that may start alike."""
    records = trial.records.reindex(columns=["outline", "turn"])
    return bool(records.turn.notna().any() or records.outline.dropna().ne(ALL_NEW).any())


def _has_signs_of_reuse(trial: Digest) -> bool:
    if may_reuse_prefixes(trial) or trial.requests.cached_tokens.notna().any():
        return True
    return bool(trial.info.scrapes and "prefix_cache_hit_fraction" in trial.info.scrapes.table.fields)


def _requests(trial: Digest) -> pd.DataFrame:
    """The successes of every phase. A cache that never evicts has at least the hits that were reported."""
    requests = trial.requests
    reuse = Reuse(trial.requests)
    replicas = trial.placement.names if trial.placement and reuse.is_possible else None
    cached_tokens = requests.cached_tokens.astype(float)
    ideal_tokens = reuse.tokens()
    reachable_tokens = ideal_tokens if replicas is None else reuse.tokens(replicas)
    older_tokens = reuse.older_turn_tokens()
    table = pd.DataFrame(
        {
            "is_measured": requests.phase == "measured",
            "is_placed": False if replicas is None else reuse.is_placed(replicas),
            "prompt_tokens": reuse.prompt_tokens,
            "cached_tokens": cached_tokens,
            "ideal_tokens": np.maximum(ideal_tokens, cached_tokens.fillna(0)),
            "reachable_tokens": np.maximum(reachable_tokens, cached_tokens.fillna(0)),
            "older_turn_tokens": older_tokens.where(older_tokens > 0),
            "block_tokens": reuse.block_tokens,
            "first_token_ms": requests.ttft_ms - requests.retrying_ms - requests.send_lag_ms,
            "tpot_ms": requests.tpot_ms,
            "found_no_queue": prefill.found_no_queue(requests, replicas),
        }
    )
    table.loc[requests.is_buffered, "first_token_ms"] = np.nan
    return table[requests.ok]


def _fraction(requests: pd.DataFrame, column: str) -> float | None:
    known = requests[[column, "prompt_tokens"]].dropna()
    if len(known) < MIN_REPORTED_FRACTION * len(requests) or not known.prompt_tokens.sum():
        return None
    return float(known[column].sum() / known.prompt_tokens.sum())


def _reachable_fraction(measured: pd.DataFrame, ideal_fraction: float, hit_fraction: float) -> float | None:
    """The requests whose replicas are known stand for the rest."""
    placed = measured[measured.is_placed]
    if placed.ideal_tokens.sum() < MIN_PLACED_FRACTION * measured.ideal_tokens.sum():
        return None
    fraction = ideal_fraction * float(placed.reachable_tokens.sum() / placed.ideal_tokens.sum())
    return min(max(fraction, hit_fraction), ideal_fraction)


def _reported_hits(measured: pd.DataFrame, evidence: Evidence, target: TargetInfo) -> _Hits | None:
    """SGLang leaves the count out of a reply that had no hit, so one reply with a count shows that all are counted."""
    counts = measured.cached_tokens.dropna()
    omits_zeros = len(counts) > 0 and bool(counts.gt(0).all())
    fraction = _fraction(measured.fillna({"cached_tokens": 0}) if omits_zeros else measured, "cached_tokens")
    if fraction is not None:
        return _Hits(fraction, "replies")
    statistics = metrics_statistics(evidence.rounds)
    if statistics and statistics.prefix_cache_hit_fraction is not None:
        return _Hits(statistics.prefix_cache_hit_fraction, "metrics")
    caches = [value for key, value in target.settings.items() if key.rpartition(".")[2] == "prefix_caching"]
    return _Hits(0, "settings") if target.modes and not any(caches) else None


def _ms_per_token(requests: pd.DataFrame, hits: _Hits | None) -> float | None:
    """Without a count in each reply, the computed tokens are known only where nothing could be reused."""
    if hits and hits.source in ("replies", "settings"):
        return prefill.ms_per_token(requests, requests.prompt_tokens - requests.cached_tokens.fillna(0))
    price_ms = prefill.ms_per_token(requests, requests.prompt_tokens.where(requests.ideal_tokens == 0))
    if price_ms or not hits:
        return price_ms
    return prefill.ms_per_token(requests, requests.prompt_tokens * (1 - hits.fraction))


def _cause(cache: Cache, requests: pd.DataFrame, evidence: Evidence) -> MissCause | None:
    """The cause of most of the gap. A cache that is off comes first, since no routing would help it."""
    hit = cache.hit_fraction or 0
    ideal = cache.ideal_fraction or 0
    reachable = ideal if cache.reachable_fraction is None else cache.reachable_fraction
    if reachable >= MIN_GAP and _seems_off(cache, reachable, requests):
        return "off"
    if cache.reachable_fraction is not None:
        return "routing" if ideal - reachable >= reachable - hit else "eviction"
    if _hits_older_turns(requests):
        return "routing"
    may_be_a_fleet = any(each.info.router or each.placement or _scraped_replicas(each) > 1 for each in evidence.rounds)
    return None if may_be_a_fleet else "eviction"


def _seems_off(cache: Cache, reachable: float, requests: pd.DataFrame) -> bool:
    """A cache that is merely small still hits now and then, as in the warm-up."""
    least = ESTIMATED_OFF_FRACTION if cache.source == "timing" else OFF_FRACTION
    reusing = requests[requests.reachable_tokens > 2 * requests.cached_tokens.min()]
    has_hit = (reusing.cached_tokens > reusing.reachable_tokens / 2).any()
    return (cache.hit_fraction or 0) < least * reachable and not has_hit


def _hits_older_turns(requests: pd.DataFrame) -> bool:
    """A hit that ends just where an older turn did came from a replica that missed the turn between.

    Eviction cuts a history anywhere.
    """
    missed = requests[requests.older_turn_tokens.notna() & (requests.cached_tokens.fillna(0) < requests.ideal_tokens)]
    count = ((missed.cached_tokens - missed.older_turn_tokens).abs() <= missed.block_tokens).sum()
    return bool(count >= max(MIN_OLDER_TURN_HITS, OLDER_TURN_FRACTION * len(missed)))


def _scraped_replicas(trial: Digest) -> int:
    return len(trial.info.scrapes.sources) if trial.info.scrapes else 0
