"""What the times to the first token show of a prefix cache: the price of a computed token, and the hits.

The tables have a row for each request, as `harness.analysis.cache` makes them.
"""

import math

import numpy as np
import pandas as pd

MIN_REQUESTS = 5
STEPS_BESIDE_PREFILL = 1.5
"""A request waits half a step on average to join a batch, and its own step would have run without its prompt."""
UNHINDERED_QUANTILE = 0.4
"""Other requests can only lengthen a prefill, so its price is read from below the median."""
MIN_UNQUEUED_FRACTION = 0.5
"""If this many requests found no queue, they stand for the rest, whose times are far noisier."""
MAX_STANDARD_ERROR = 0.05


def found_no_queue(requests: pd.DataFrame, replicas: "pd.Series[str] | None") -> "pd.Series[bool]":
    """Whether each request was sent while no other on its replica waited for a first token."""
    ordered = requests.sort_values("sent_s")
    names = pd.Series("", ordered.index) if replicas is None else replicas.fillna("")
    waited_until_s = ordered.first_output_s.fillna(ordered.ended_s).groupby(names).cummax().groupby(names).shift()
    return ~(waited_until_s > ordered.sent_s)


def ms_per_token(requests: pd.DataFrame, computed_tokens: "pd.Series[float]") -> float | None:
    """It comes from requests that found no queue, without the shortest, whose times say least."""
    step_ms = np.nan_to_num(requests.tpot_ms.quantile(0.1))
    prefill_ms = requests.first_token_ms - STEPS_BESIDE_PREFILL * step_ms
    is_usable = requests.found_no_queue & (computed_tokens >= max(1, computed_tokens.median() / 2))
    prices_ms = (prefill_ms / computed_tokens)[is_usable].dropna()
    if len(prices_ms) < MIN_REQUESTS:
        return None
    price_ms = float(prices_ms.quantile(UNHINDERED_QUANTILE))
    return price_ms if price_ms > 0 else None


def estimated_hit_fraction(measured: pd.DataFrame, price_ms: float) -> float | None:
    """Requests that could reuse nothing met the same queue as the rest, so the rest's extra time was spent computing.

    Return None if the waits vary too much for that, which only the former show.
    """
    timed = measured[measured.first_token_ms.notna()]
    if timed.found_no_queue.mean() >= MIN_UNQUEUED_FRACTION:
        timed = timed[timed.found_no_queue]
    beyond_prompt_tokens = timed.first_token_ms / price_ms - timed.prompt_tokens
    cold = beyond_prompt_tokens[timed.ideal_tokens == 0]
    warm = beyond_prompt_tokens[timed.ideal_tokens > 0]
    if min(len(cold), len(warm)) < MIN_REQUESTS:
        return None
    ideal_fraction = measured.ideal_tokens.sum() / measured.prompt_tokens.sum()
    per_token = ideal_fraction * len(warm) / timed.ideal_tokens.sum()
    standard_error = per_token * cold.std() * math.sqrt(1 / len(cold) + 1 / len(warm))
    if standard_error > MAX_STANDARD_ERROR:
        return None
    return float(np.clip(per_token * (cold.mean() - warm.mean()), 0, ideal_fraction))
