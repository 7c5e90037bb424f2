"""How well a target batched during the measured windows."""

from collections import Counter

import numpy as np
import pandas as pd

from harness.analysis.evidence import Evidence
from harness.analysis.join import busy_fractions
from harness.store.histogram import exact_percentile
from harness.store.result import BatchStatistics

MAX_TRIGGERS = 20


def batch_statistics(evidence: Evidence) -> BatchStatistics | None:
    if not (logged := [trial for trial in evidence.rounds if trial.batches is not None]):
        return None
    splits = evidence.joined
    joined_fraction = evidence.joined_fraction
    if (batches := evidence.batches) is None:
        return BatchStatistics(joined_fraction=joined_fraction)
    sizes = batches.members
    decoding = batches[["generated_tokens", "idle_slots", "recomputed_tokens"]].dropna()
    decode_positions = (decoding.generated_tokens + decoding.idle_slots + decoding.recomputed_tokens).sum()
    padded_tokens = (batches.computed_tokens - batches.useful_tokens).dropna()
    depths = np.sort(evidence.queue_depths.depth)
    graph_padding = batches.graph_padding_tokens.dropna()
    device_ms = batches.device_ms.dropna()
    busy = [busy_fractions(trial) for trial in logged]
    has_every_preemption = batches.preemptions.notna().any() and not any(trial.info.telemetry_gaps for trial in logged)
    return BatchStatistics(
        mean_size=float(sizes.mean()),
        median_size=float(sizes.median()),
        size_counts=dict(sorted(Counter(sizes.tolist()).items())),
        single_fraction=_mean(sizes == 1),
        triggers={str(name): count for name, count in batches.trigger.value_counts().head(MAX_TRIGGERS).items()}
        or None,
        full_fraction=_mean((batches.slots >= batches.max_size)[batches.max_size.notna()]),
        preferred_fraction=_mean(batches.preferred.dropna()),
        padding_ratio=_ratio(padded_tokens.sum(), batches.computed_tokens[padded_tokens.index].sum()),
        token_efficiency=_ratio(decoding.generated_tokens.sum(), decode_positions),
        queue_depth_p99=exact_percentile(depths, 99),
        queue_depth_mean=_mean(evidence.queue_depths.depth),
        queue_depth_max=float(depths[-1]) if len(depths) else None,
        queue_ms=_mean(splits.fill_wait + splits.busy_wait),
        compute_ms=_mean(splits.compute + splits.padding),
        kv_used_fraction=_mean(kv_used := batches.kv_used_fraction.dropna()),
        kv_used_max_fraction=float(kv_used.max()) if len(kv_used) else None,
        busy_fraction=float(np.concatenate(busy).mean()) if all(busy) else None,
        joined_fraction=joined_fraction,
        preemptions=int(batches.preemptions.sum()) if has_every_preemption else None,
        graph_padding_ratio=(
            _ratio(graph_padding.sum(), graph_padding.sum() + batches.computed_tokens.sum())
            if len(graph_padding)
            else None
        ),
        device_time_fraction=_ratio(device_ms.sum() / 1000, (batches.end_s - batches.start_s)[device_ms.index].sum()),
    )


def _mean(values: "pd.Series[bool] | pd.Series[float]") -> float | None:
    return _ratio(values.sum(), len(values))


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
