"""The batch log: what a server offers at `/telemetry`. The format is in docs/formats.md.

Times are seconds on any one monotonic clock of the server's. Fields that a server cannot fill stay `None`.
"""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

RecordT = TypeVar("RecordT")


class Batch(Struct, tag="batch", kw_only=True):
    """One step on the device. Batches of one worker never overlap, and are logged in order."""

    start_s: float
    end_s: float
    requests: list[str]
    worker: int = 0
    model: str | None = None
    trigger: str | None = None
    max_size: int | None = None
    preferred: bool | None = None
    idle_slots: int | None = None
    computed_tokens: int | None = None
    useful_tokens: int | None = None
    prompt_tokens: int | None = None
    context_tokens: int | None = None
    attention_pairs: int | None = None
    generated_tokens: int | None = None
    recomputed_tokens: int | None = None
    queue_depth: int | None = None
    kv_used_fraction: float | None = None
    preemptions: int | None = None
    device_ms: float | None = None
    graph_padding_tokens: int | None = None


class Visit(Struct, tag="visit", kw_only=True):
    """One request's stay in the server, logged when it ends."""

    id: str
    arrived_s: float
    last_output_s: float | None
    """The end of the batch that made the last output; `None` if there was none."""
    worker: int = 0
    model: str | None = None
    outcome: str = "ok"


class GpuSample(Struct, tag="gpu", kw_only=True):
    at_s: float
    device: str
    busy_fraction: float
    memory_used_bytes: int


Record = Batch | Visit | GpuSample


class Page(Struct, Generic[RecordT], kw_only=True):
    """The records numbered from `next_cursor - len(records)` up to `next_cursor`."""

    format: Literal[1]
    records: list[RecordT]
    next_cursor: int
    end_cursor: int
    """The number that the next new record will get."""
    missed: int = 0
    """Records after the cursor asked for that were already dropped."""
    device: str | None = None
