"""The times of a trial, and how its rate moves. Time 0 is the start of the measured window. Imports no numpy."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_DURATION_S = 7 * 86_400

Phase = Literal["warmup", "measured", "cooldown"]
Positive = Annotated[float, Meta(gt=0, le=1e6)]
Rate = Annotated[float, Meta(ge=0, le=1e6)]
Span = Annotated[float, Meta(ge=0.1, le=86_400)]


class Timing(Struct, frozen=True):
    warmup_s: float
    duration_s: float
    cooldown_s: float

    @property
    def longest_s(self) -> float:
        return self.warmup_s + self.duration_s + self.cooldown_s

    @property
    def load_s(self) -> float:
        """The time of the warm-up and the window. A window that ends with its last reply is only a limit."""
        return self.warmup_s + (self.duration_s if self.duration_s < MAX_DURATION_S else 0)

    def phase(self, due_s: float) -> Phase:
        if due_s < 0:
            return "warmup"
        return "measured" if due_s < self.duration_s else "cooldown"


class Joining(Struct, frozen=True):
    """What is assumed of a target, so that a hold can join recorded sessions that are under way."""

    latency_s: float = 2
    prefill_tokens_per_s: float = 10_000
    cache_tokens: int | None = None


class RecordedSessions(Struct, frozen=True):
    """What the records of a hold cannot tell, since it sees only a part of each session."""

    joining: Joining
    mean_turns: float
    mean_life_s: float
    """These two are of the arrivals that the rate counts. The second is an estimate."""


class Burst(Struct, frozen=True, order=True):
    """A fixed piece of work, which is sent all at once to an idle server."""

    requests: int
    prompt_tokens: int
    output_tokens: int


class Spikes(Struct, frozen=True, forbid_unknown_fields=True):
    """Spikes multiply the base rate by `factor` for `length_s`, starting `start_s` into each cycle of `every_s`."""

    every_s: Span
    length_s: Positive
    factor: Positive
    start_s: Annotated[float, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if self.start_s + self.length_s > self.every_s:
            raise ValueError("start_s + length_s is above every_s")

    def contain(self, time_s: "NDArray[np.float64]") -> "NDArray[np.bool_]":
        return (time_s - self.start_s) % self.every_s < self.length_s


class Stage(Struct, frozen=True, forbid_unknown_fields=True):
    """A period at a constant rate, or a linear ramp from `rate` to `to_rate`."""

    length_s: Span
    rate: Rate
    to_rate: Rate | None = None
