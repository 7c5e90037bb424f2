"""What passes between the scheduler and a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Struct

FinishReason = Literal["length", "stop"]


class ModelTraits(Struct, frozen=True, kw_only=True):
    """What scheduling and serving need to know of a loaded model."""

    kind: Literal["decoder", "encoder", "one-step"]
    """A decoder gives a token a step, over a KV cache. An encoder embeds a batch that is padded to one length.
    A one-step model gives all its tokens at once, and pads nothing."""
    max_context_tokens: int
    vocabulary_size: int
    device: str
    gpu_uuid: str | None = None
    kv_blocks: int = 0
    eos_tokens: frozenset[int] = frozenset()
    attention: Literal["paged", "plain"] | None = None
    """The attention backend that a torch decoder runs."""
    attention_failure: str | None = None
    """Why it runs the plain backend, if the paged one failed its self-check."""


class StepReport(NamedTuple):
    """What only the model knows of a step that it has run. Both are None except on CUDA."""

    device_ms: float | None = None
    graph_padding_tokens: int | None = None


class OutOfDeviceMemory(Exception):
    """A step needed more memory than the device has free."""


@dataclass(eq=False, slots=True)
class Job:
    """A request inside the scheduler. Policies see it as a `Request`."""

    key: int
    request_id: str
    arrived_s: float
    tokens: list[int]
    """The prompt, then what has been generated."""
    max_tokens: int
    ignore_eos: bool = False
    prompt_tokens: int = field(init=False)
    cached_tokens: int = 0
    peak_cached_tokens: int = 0
    """Stays put through a preemption: whatever is computed below this mark is recomputation."""
    block_table: list[int] = field(default_factory=list)
    ended: bool = False

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    @property
    def pending_tokens(self) -> int:
        return len(self.tokens) - self.cached_tokens


class Row(NamedTuple):
    """`tokens` of a job from position `start`, padded to `width`. An idle slot has no job."""

    job: Job | None
    start: int
    tokens: int
    width: int

    @property
    def yields(self) -> bool:
        """Whether the row reaches the job's last known token, so that the model has an output for it."""
        return self.job is not None and self.start + self.tokens == len(self.job.tokens)

    @property
    def is_prefill(self) -> bool:
        """Whether the row computes a prompt, or computes again what a preemption threw away."""
        return self.job is not None and (self.width > 1 or self.start < self.job.prompt_tokens)


class Shape(NamedTuple):
    """What a step's cost depends on. Padding and idle slots count."""

    sequences: int
    prompt_tokens: int
    context_tokens: int
    """Those that its decoding rows attend to."""
    attention_pairs: int
    """Of a prompt's token with one that it attends to."""

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Shape":
        prompt_tokens = context_tokens = pairs = 0
        for row in rows:
            if row.is_prefill:
                prompt_tokens += row.width
                pairs += row.width * (row.start + row.width)
            else:
                context_tokens += row.start
        return cls(len(rows), prompt_tokens, context_tokens, pairs)


class Output(Struct, array_like=True):
    key: int
    tokens: list[int]
    embedding: bytes = b""
    """Little-endian float32."""
    finish_reason: FinishReason | None = None


class Failure(Struct, array_like=True):
    key: int
    cause: Literal["too_long", "queue_full", "queue_timeout", "out_of_memory", "step_failed", "policy_fault"]
    message: str
