"""A schedule: each request's due time and lengths. Time 0 is the start of the measured window."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Phase = Literal["warmup", "measured", "cooldown"]

MAX_TOKENS = 1_000_000
SCHEDULE_ROW = np.dtype([("due_s", "f8"), ("prompt_tokens", "i4"), ("output_tokens", "i4"), ("length_class", "u1")])


class Timing(Struct, frozen=True):
    warmup_s: float
    duration_s: float
    cooldown_s: float

    @property
    def longest_s(self) -> float:
        return self.warmup_s + self.duration_s + self.cooldown_s

    def phase(self, due_s: float) -> Phase:
        return "warmup" if due_s < 0 else "measured" if due_s < self.duration_s else "cooldown"


@dataclass(frozen=True)
class Lengths:
    prompt_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.int64]
    length_class: NDArray[np.int64]

    def take(self, indices: NDArray[np.int64]) -> "Lengths":
        return Lengths(self.prompt_tokens[indices], self.output_tokens[indices], self.length_class[indices])


class LengthOverrides(Struct, frozen=True):
    """A length that is given outright is not scaled."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    scale: float = 1

    def apply(self, lengths: Lengths) -> Lengths:
        def adjust(tokens: NDArray[np.int64], fixed: int | None) -> NDArray[np.int64]:
            if fixed:
                return np.full_like(tokens, fixed)
            return np.asarray(np.rint(tokens * self.scale).clip(1, MAX_TOKENS), dtype=np.int64)

        return replace(
            lengths,
            prompt_tokens=adjust(lengths.prompt_tokens, self.prompt_tokens),
            output_tokens=adjust(lengths.output_tokens, self.output_tokens),
        )


def as_schedule(due_s: NDArray[np.float64], lengths: Lengths) -> NDArray[np.void]:
    schedule = np.empty(len(due_s), SCHEDULE_ROW)
    schedule["due_s"] = due_s
    schedule["prompt_tokens"] = lengths.prompt_tokens
    schedule["output_tokens"] = lengths.output_tokens
    schedule["length_class"] = lengths.length_class
    return schedule


def stratified(lengths: Lengths, rng: np.random.Generator, strata: int = 64) -> Lengths:
    """The same lengths, reordered so that every run of `strata` requests holds the whole mix, in random order.

    A short probe's throughput then does not hang on how many long requests it happened to draw.
    """
    by_size = np.lexsort((lengths.prompt_tokens, lengths.output_tokens)).reshape(strata, -1)
    runs = rng.permuted(by_size, axis=1).T
    return lengths.take(rng.permuted(runs, axis=1).ravel())
