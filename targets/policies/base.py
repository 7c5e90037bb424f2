"""What a policy sees, and what it may answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Protocol

from msgspec import Meta

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Milliseconds = Annotated[float, Meta(ge=0, le=3_600_000)]


class Request(Protocol):
    """A policy's read-only view of a request."""

    @property
    def arrived_s(self) -> float: ...

    @property
    def prompt_tokens(self) -> int: ...

    @property
    def max_tokens(self) -> int: ...

    @property
    def pending_tokens(self) -> int:
        """Tokens to compute before the next output: what is left of the prompt, or 1 while decoding."""


@dataclass(frozen=True, slots=True)
class Finished:
    """How a gang, or a step, went."""

    size: int
    steps: int
    duration_s: float


@dataclass(frozen=True, slots=True)
class QueueState:
    now_s: float
    waiting: Sequence[Request]
    """Preempted requests first, then the others by arrival."""
    running: Sequence[Request]
    """Requests that earlier steps started, in the order of their admission."""
    can_chunk: bool
    """Whether the model can take a prompt in pieces. Only decoders can."""
    finished: Finished | None = None
    """What has ended on the device since the policy was last asked."""


@dataclass(frozen=True, slots=True)
class Wait:
    """Leave the device idle until this time. The policy is asked sooner if the queue changes."""

    until_s: float


@dataclass(frozen=True, slots=True)
class Gang:
    """Run these waiting requests together, padded to one shape, until the longest ends."""

    requests: Sequence[Request]
    trigger: str


@dataclass(frozen=True, slots=True)
class Step:
    """Compute this many tokens of each request in one batch, then ask again."""

    tokens: Sequence[tuple[Request, int]]
    trigger: str = "step"


Decision = Wait | Gang | Step


class Policy(ABC):
    """A batching mode. The arguments of its constructor are the keys that a target string can set."""

    max_batch_size: int
    preferred_batch_sizes: tuple[int, ...] = ()

    @abstractmethod
    def decide(self, state: QueueState) -> Decision:
        """Called when the device is free, no gang is under way, and a request is waiting or running."""
