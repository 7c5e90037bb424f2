"""Checks a paged backend against the plain backend on a few steps, before the server accepts requests.

These steps are also the warm-up: they compile every kernel and replay every CUDA graph once.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import torch
from torch import Tensor

from targets.models.backends.base import Backend
from targets.scheduling.work import Job, Row

TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
"""The largest relative error in a row of logits that rounding can explain. docs/devices.md lists measured errors."""
JOBS = 2


class Mismatch(Exception):
    """The paged backend's output is wrong by more than rounding can explain."""


def blocks_needed(job_tokens: int, block_size: int) -> int:
    return JOBS * -(-job_tokens // block_size)


def check_steps(
    job_tokens: int, vocabulary_size: int, blocks: int, block_size: int, shapes: Sequence[tuple[int, int]]
) -> Iterator[list[Row]]:
    """Yield steps that prefill two prompts in uneven chunks, and then one step for each (rows, tokens) shape.

    The two prompts' blocks are interleaved at the end of the KV cache, where an index type that is too narrow would
    overflow.
    """
    generator = random.Random(0)
    jobs = []
    for key in range(JOBS):
        prompt = generator.choices(range(vocabulary_size), k=job_tokens)
        table = list(range(blocks - 1 - key, blocks - 1 - blocks_needed(job_tokens, block_size), -JOBS))
        jobs.append(Job(key, request_id="", arrived_s=0, tokens=prompt, max_tokens=1, block_table=table))
    first, second = jobs
    half, last = job_tokens // 2, job_tokens - 1
    yield [Row(first, 0, half, last - 1), Row(second, 0, last - 1, last - 1)]
    yield [Row(second, last - 1, 1, 1), Row(first, half, last - half, last - half)]
    yield [Row(first, last, 1, 1), Row(None, 0, 0, 1), Row(second, last, 1, 1)]
    yield [Row(first, 1, 1, 1)]  # One wrong key can be told from rounding only in a context this short.
    for rows, tokens in shapes:
        # Each row recomputes tokens that are already cached, so many rows can share the two jobs.
        step = [Row(job, generator.randrange(job_tokens), 1, 1) for job in islice(cycle(jobs), rows - 1)]
        width = tokens - len(step)
        real_tokens = min(width, job_tokens)
        yield [*step, Row(first, job_tokens - real_tokens, real_tokens, width)]


def compare(paged: Backend, plain: Backend, steps: Sequence[Sequence[Row]]) -> float:
    """Return the largest relative error in the paged backend's logits. Raises `Mismatch` if it is over the
    tolerance."""
    # The paged backend runs all of its steps first, so that it reads only cache entries that it wrote itself.
    found = [_checked_logits(paged, rows) for rows in steps]
    largest = 0.0
    for rows, logits in zip(steps, found, strict=True):
        real = [index for index, row in enumerate(rows) if row.job]
        error = relative_error(logits[real], plain.prepare(rows).logits().cpu()[real])
        tolerance = TOLERANCES[logits.dtype]
        if not error <= tolerance:  # A NaN fails too.
            shape = f"{len(rows)} rows and {sum(row.width for row in rows)} tokens"
            raise Mismatch(f"in a step of {shape} its logits were off by {error:.2g}, and {tolerance:g} is allowed")
        largest = max(largest, error)
    return largest


def _checked_logits(backend: Backend, rows: Sequence[Row]) -> Tensor:
    logits = backend.prepare(rows).logits()
    if logits.isfinite().all() and not torch.equal(backend.sample(logits), logits.argmax(-1)):
        raise Mismatch("it sampled a token other than the one with the highest logit")
    return logits.to("cpu", copy=True)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the largest error of any row, relative to the spread of that row's logits.

    Each row's mean is subtracted first, because shifting all logits does not change the next token.
    """
    found, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (found, expected))
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
