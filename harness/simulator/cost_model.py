"""Fit the cost of a step to the batches of live trials."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.digest import Digest
from harness.analysis.evidence import Evidence
from harness.analysis.scrapes import sources_of
from harness.analysis.server_metrics import server_statistics
from harness.errors import InputError
from harness.servers.metrics_table import SIZE_COUNT, SIZE_NS, Selector
from harness.store.manifest import TERMS, CostModel
from targets.simulator import Shape

MIN_BATCHES = 100
MAX_BATCHES = 50_000
EXPONENTS = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
MAX_ERROR_RATIO, MIN_ERROR_GAIN = 0.9, 0.001
"""An exponent below 1 is used only if it cuts the linear fit's error to this ratio, and by at least this gain."""
LEVELS = (np.arange(50) + 0.5) / 50
HELD_OUT_RUNS = 20
PAUSE_FACTOR = 5
"""A step that takes over this multiple of its predicted cost is treated as a pause of the whole machine."""
COLD_AFTER_S = 0.01
"""A step after this much idle time pays the full wake cost. After less, it pays in proportion."""
SHAPE = list(Shape._fields)
Vector = NDArray[np.float64]


def fit(trials: Sequence[Digest], needs_sizes: bool) -> CostModel:
    steps = pd.concat(
        [pd.DataFrame(columns=[*SHAPE, "rest_s", "ms"], dtype=float), *map(timed_steps, trials)], ignore_index=True
    ).astype(float)
    steps = steps[steps.ms > 0]
    if len(steps) < MIN_BATCHES or (needs_sizes and steps.sequences.nunique() < 2):
        found = f"{len(steps):,} timed batches, of {steps.sequences.nunique()} sizes"
        raise InputError(
            f"calibration has {found}, and needs {MIN_BATCHES} of 2 sizes or more: give it a longer, heavier run"
        )
    sample = steps.iloc[:: len(steps) // MAX_BATCHES + 1]
    # Hold out contiguous runs of batches, because the machine's speed is correlated between neighbours.
    is_held_out = np.arange(len(sample)) * HELD_OUT_RUNS // len(sample) % 4 == 2
    errors = {each: _mean_relative_error(sample, each, _coefficients(sample, each)) for each in EXPONENTS}
    exponent = min(errors, key=errors.__getitem__)
    if errors[exponent] > min(MAX_ERROR_RATIO * errors[1], errors[1] - MIN_ERROR_GAIN) or steps.sequences.nunique() < 3:
        exponent = 1
    unseen = _terms(sample[is_held_out], exponent) @ _coefficients(sample[~is_held_out], exponent)
    coefficients = _coefficients(sample, exponent)
    factors = np.minimum(sample.ms.to_numpy() / (_terms(sample, exponent) @ coefficients), PAUSE_FACTOR)
    noise = np.quantile(factors, LEVELS)
    info = trials[0].info
    kind: Literal["decoder", "encoder", "one-step"] = "one-step"
    if info.model_kind == "decoder":
        kind = "decoder"
    elif info.model_kind == "encoder":
        kind = "encoder"
    return CostModel(
        kind=kind,
        kv_tokens=info.kv_tokens,
        cost_ms=dict(zip(TERMS, (coefficients * factors.mean()).tolist(), strict=True)),
        exponent=exponent,
        noise=(noise / noise.mean()).round(5).tolist(),
        overhead_ms=_overhead_ms(trials),
        batches=len(steps),
        held_out_error=float(np.median(np.abs(unseen / sample.ms[is_held_out] - 1))),
        fitted_up_to={name: float(steps[name].max()) for name in SHAPE},
    )


def cost_ms(model: CostModel, shape: Shape, rest_s: float) -> float:
    step, sequence, prefill, prompt, context, attention, wake = model.cost_ms.values()
    sequences, prompt_tokens, context_tokens, pairs = shape
    prefill_ms = prefill + prompt * prompt_tokens + attention * pairs if prompt_tokens else 0
    waking_ms = wake * min(1, rest_s / COLD_AFTER_S)
    return float(step + sequence * sequences**model.exponent + prefill_ms + context * context_tokens + waking_ms)


def _terms(steps: pd.DataFrame, exponent: float) -> Vector:
    sequences, prompt_tokens, context_tokens, pairs = steps[SHAPE].to_numpy().T
    cold = np.minimum(1, steps.rest_s.to_numpy() / COLD_AFTER_S)
    return np.column_stack(
        [np.ones(len(steps)), sequences**exponent, prompt_tokens > 0, prompt_tokens, context_tokens, pairs, cold]
    )


def _coefficients(steps: pd.DataFrame, exponent: float) -> Vector:
    """Fit the coefficients by non-negative least squares on relative errors.

    Errors are relative to the observed time in the first pass, and then to the fitted time, which avoids bias.
    """
    from scipy.optimize import nnls

    terms = _terms(steps, exponent)
    times_ms = steps.ms.to_numpy()
    scale_ms = times_ms
    sizes = np.maximum(terms.mean(axis=0), 1e-12)
    # A term that is collinear with earlier ones stays 0, such as tokens when all prompts have the same length.
    ranks = [np.linalg.matrix_rank(terms[:, :count] / sizes[:count]) for count in range(1, terms.shape[1] + 1)]
    terms = terms * (np.diff(ranks, prepend=0) > 0)
    for _ in range(3):
        seen_ms = np.minimum(times_ms, PAUSE_FACTOR * scale_ms)
        coefficients: Vector = nnls(terms / sizes / scale_ms[:, None], seen_ms / scale_ms, maxiter=1000)[0] / sizes
        scale_ms = np.maximum(terms @ coefficients, 1e-6)
    return coefficients


def _mean_relative_error(steps: pd.DataFrame, exponent: float, coefficients: Vector) -> float:
    return float(np.abs(steps.ms / np.maximum(_terms(steps, exponent) @ coefficients, 1e-6) - 1).mean())


def timed_steps(trial: Digest) -> pd.DataFrame:
    """Return a row per step, with the fields of its `Shape`, the idle time `rest_s` before it, and its `ms`."""
    if (log := trial.batches) is None:
        return _by_size(trial)
    steps = (
        log[SHAPE[1:]]
        .fillna(0)
        .assign(
            sequences=trial.batch_sizes + log.idle_slots.fillna(0),
            rest_s=(log.start_s - log.end_s.shift()).fillna(COLD_AFTER_S).clip(0),
            ms=(log.end_s - log.start_s) * 1000,
        )
    )
    return steps[log.start_s >= (trial.window_start_s or 0)]


def _by_size(trial: Digest) -> pd.DataFrame:
    """Build the steps from Triton's statistics, giving each batch the mean time of its size."""
    totals: dict[str, dict[int, float]] = {SIZE_COUNT: {}, SIZE_NS: {}}
    for source in sources_of(trial):
        for name, own in totals.items():
            for column in source.columns(Selector(name)):
                size = int(source.series[column][1]["size"])
                own[size] = own.get(size, 0) + source.growth(source.spanning[:, column])
    sizes = pd.DataFrame(totals, dtype=float).dropna()
    sizes = sizes.loc[sizes.index.repeat(sizes[SIZE_COUNT].round().astype(int))]
    return pd.DataFrame(
        {
            **dict.fromkeys([*SHAPE, "rest_s"], 0),
            "sequences": sizes.index,
            "ms": (sizes[SIZE_NS] / sizes[SIZE_COUNT]).to_numpy() / 1e6,
        }
    )


def _overhead_ms(trials: Sequence[Digest]) -> list[float]:
    """Estimate the distribution of the time that a request spends outside the batcher.

    Open-loop trials are preferred, because under saturation the network and the HTTP front end have their own queues.
    """
    trials = [trial for trial in trials if trial.info.rate_rps] or trials
    joined = Evidence(trials).joined
    if len(joined):
        # If a policy never waits, the apparent fill wait is the time that an idle engine takes to wake.
        waking_ms = joined.fill_wait if joined.fill_wait.quantile(0.9) < 1 else 0
        return [
            round(each, 4)
            for each in np.quantile((joined.send_lag + joined.transport + waking_ms).clip(0), LEVELS).tolist()
        ]
    succeeded = pd.concat([trial.succeeded for trial in trials])
    reported = server_statistics(trials, succeeded)
    if not reported or reported.queue_ms is None or reported.compute_ms is None or succeeded.empty:
        raise InputError(
            "calibration cannot measure the time outside the batcher: it needs the batch log, or Triton's metrics"
        )
    return [max(0, float(succeeded.latency_ms.mean()) - reported.queue_ms - reported.compute_ms)]
