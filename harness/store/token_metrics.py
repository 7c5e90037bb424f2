"""Each request's count of tokens and TPOT, from the bounds in its record.

The bounds of one request may be wide. A trial's figures are given if all its bounds together leave them little room,
and are otherwise withheld whole, since the requests with close bounds need not be typical.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.store.histogram import rank

MAX_ERROR = 0.04
"""How far a figure may lie from either of its bounds. The promised accuracy is 5%."""
MIN_STREAM_CHUNKS, MAX_BUFFERED_FRACTION = 4, 0.25
BOUNDS = ["least_tokens", "most_tokens", "tpot_low_ms", "tpot_high_ms"]


class TokenMetrics(NamedTuple):
    tokens: "pd.Series[float]"
    tpot_ms: "pd.Series[float]"
    is_buffered: "pd.Series[bool]"
    """Whether a reply had several chunks, and all came at once."""
    withheld: frozenset[str]
    """The metrics that apply to the trial, but that its replies do not show closely enough."""


def token_metrics(records: pd.DataFrame, decode_ms: "pd.Series[float]") -> TokenMetrics:
    """`decode_ms` is each request's time from its first output to its last, summed over its choices."""
    bounds = records.reindex(columns=BOUNDS).astype(float)
    lacks_bounds = bounds.least_tokens.isna()
    if lacks_bounds.any():
        bounds[lacks_bounds] = _bounds_from_counts(records, decode_ms)[lacks_bounds]
    is_judged = records.error.isna() & (records.phase == "measured")
    judged = bounds[is_judged]
    withheld = set()
    if not _are_close(judged.least_tokens.sum(), judged.most_tokens.sum()):
        withheld.add("output_tokens_per_s")
    if not _pin_the_distribution(judged.tpot_low_ms.dropna(), judged.tpot_high_ms.dropna()):
        withheld.add("tpot")
    is_buffered = bounds.tpot_low_ms.isna() & (records.chunks > records.choices.fillna(1))
    if is_buffered[is_judged & (records.chunks >= MIN_STREAM_CHUNKS)].mean() > MAX_BUFFERED_FRACTION:
        withheld |= {"tpot", "itl"}
    tokens = (bounds.least_tokens + bounds.most_tokens) // 2
    tpot_ms = (bounds.tpot_low_ms + bounds.tpot_high_ms) / 2
    unknown = pd.Series(np.nan, records.index)
    return TokenMetrics(
        unknown if "output_tokens_per_s" in withheld else tokens,
        unknown if "tpot" in withheld else tpot_ms,
        is_buffered,
        frozenset(withheld),
    )


def _bounds_from_counts(records: pd.DataFrame, decode_ms: "pd.Series[float]") -> pd.DataFrame:
    """For records that have no bounds: whole replies, the simulator's, and those that release 1.0 stored."""
    tokens = records.output_tokens.fillna(records.chunks.where(records.first_output_s.notna())).astype(float)
    choices = records.choices.fillna(1)
    first_tokens = records.first_output_tokens.where(choices == 1)
    timed_tokens = tokens - first_tokens.fillna(records.hidden_tokens.fillna(0) + choices)
    gaps = records.chunks - choices
    # One token more than there are chunks is normal, as the token that ends a reply has no text.
    is_bundled = first_tokens.isna() & (timed_tokens > (1 + MAX_ERROR) * gaps + choices)
    has_tpot = (gaps > 0) & (timed_tokens > 0) & (decode_ms > 0)
    low_ms = (decode_ms / timed_tokens).where(has_tpot)
    high_ms = low_ms.mask(is_bundled & has_tpot, decode_ms / gaps)
    return pd.DataFrame(dict(zip(BOUNDS, (tokens, tokens, low_ms, high_ms), strict=True)), dtype=float)


def _pin_the_distribution(lows: "pd.Series[float]", highs: "pd.Series[float]") -> bool:
    if lows.equals(highs):
        return True
    sorted_lows, sorted_highs = np.sort(lows), np.sort(highs)
    ranks = filter(None, (rank(percent, len(lows)) for percent in (50, 90, 95, 99)))
    percentiles_are_close = all(_are_close(sorted_lows[each - 1], sorted_highs[each - 1]) for each in ranks)
    return percentiles_are_close and _are_close(lows.mean(), highs.mean())


def _are_close(low: float, high: float) -> bool:
    return bool(high - low <= MAX_ERROR * (high + low))
