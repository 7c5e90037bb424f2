"""Fits the queue model to a target's bursts, which predicts its latencies before any traffic is sent."""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np

from harness.analysis.bursts import BurstTimes
from harness.analysis.queue_model import QueueModel
from harness.traffic.timing import Burst

CONTEXT_SHOWS_FROM = 1.1
"""A batch multiplies any error in the cost of context, so it counts only if a long prompt slows a step this much."""


def model_of(bursts: Sequence[BurstTimes], singles: Sequence[Burst], limit: int | None) -> QueueModel | None:
    """There is none for whole replies, or if the bursts had only one size. `singles` are the shapes of one request."""
    stepped = [each for each in bursts if each.step_ms > 0]
    if len({each.streams for each in stepped}) < 2:
        return None
    by_single = ([each for each in stepped if each.burst == single] for single in singles)
    alone = [own for own in by_single if own]
    if not alone:
        return None
    step_s, stream_s, context_token_s = _step_costs_s(stepped, alone)
    prefill_s, prompt_token_s = _prefill_costs_s(alone)
    return QueueModel(
        step_s=max(1e-9, step_s),
        stream_s=stream_s,
        prompt_token_s=prompt_token_s,
        slots=limit or math.inf,
        prefill_s=prefill_s,
        context_token_s=context_token_s,
    )


def _step_costs_s(bursts: Sequence[BurstTimes], alone: Sequence[Sequence[BurstTimes]]) -> list[float]:
    """For a step, a stream and a token of context. The fit is to the relative error of each shape's median."""
    from scipy.optimize import nnls

    shapes = sorted({(each.burst, each.streams) for each in bursts})
    steps_s = np.array([_step_s([each for each in bursts if (each.burst, each.streams) == shape]) for shape in shapes])
    terms = np.array([[1, count, count * (each.prompt_tokens + each.output_tokens / 2)] for each, count in shapes])
    if _step_s(alone[-1]) < CONTEXT_SHOWS_FROM * _step_s(alone[0]):
        terms[:, -1] = 0
    return list(map(float, nnls(terms / steps_s[:, None], np.ones(len(shapes)))[0]))


def _prefill_costs_s(alone: Sequence[Sequence[BurstTimes]]) -> list[float]:
    """For a prefill of any length, and for each of its tokens. One length shows only the second."""
    from scipy.optimize import nnls

    terms = np.array([[len(alone) > 1, own[0].burst.prompt_tokens] for own in alone], float)
    prefills_s = np.array([median(each.first_ms for each in own) / 1000 - _step_s(own) for own in alone])
    return list(map(float, nnls(terms, prefills_s)[0]))


def _step_s(alike: Sequence[BurstTimes]) -> float:
    return median(each.step_ms for each in alike) / 1000
