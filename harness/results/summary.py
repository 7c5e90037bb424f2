"""The shape of `summary.json`. What is unknown or does not apply is None, never 0."""

from typing import Any, Literal

from msgspec import Struct

from harness.results.records import FORMAT


class Problem(Struct, frozen=True):
    code: str
    message: str
    invalidates: bool = False


class Counts(Struct):
    scheduled: int
    ok: int
    failed: int


class Distribution(Struct):
    mean: float
    p50: float | None
    p90: float | None
    p95: float | None
    p99: float | None
    p999: float | None
    max: float


class BatchStatistics(Struct, kw_only=True):
    source: Literal["batch_log", "metrics", "replies"] = "batch_log"
    server: str | None = None
    """Whose metrics they were."""
    mean_size: float | None = None
    median_size: float | None = None
    size_counts: dict[int, int] | None = None
    full_fraction: float | None = None
    preferred_fraction: float | None = None
    padding_ratio: float | None = None
    token_efficiency: float | None = None
    queue_depth_mean: float | None = None
    queue_depth_p99: float | None = None
    queue_depth_max: float | None = None
    queue_ms: float | None = None
    compute_ms: float | None = None
    """Both are means for a request."""
    kv_used_fraction: float | None = None
    kv_used_max_fraction: float | None = None
    prefix_cache_hit_fraction: float | None = None
    busy_fraction: float | None = None
    joined_fraction: float | None = None
    preemptions: int | None = None


class Split(Struct):
    """The parts of a latency, in milliseconds. They add up to it."""

    send_lag: float
    transport: float
    fill_wait: float
    busy_wait: float
    compute: float
    padding: float
    paused: float


class ReportedSplit(Struct):
    """A latency by the times in its reply, in milliseconds. `other` is the rest, with any part that is None."""

    queue: float | None
    compute: float | None
    other: float


class Group(Struct):
    by: Literal["model", "length", "phase"]
    name: str
    requests: Counts
    latency_ms: Distribution | None


class Result(Struct, kw_only=True):
    """One target on one profile, merged over rounds."""

    target: str
    profile: str
    model: str
    device: str | None
    loop: Literal["open", "closed"]
    rate_rps: float | None
    concurrency: int | None
    duration_s: float
    inputs_per_request: int
    rounds: int
    valid: bool
    problems: list[Problem]
    overloaded: bool
    requests: Counts
    errors: dict[str, int]
    error_samples: dict[str, str]
    error_rate: float | None
    offered_rps: float
    throughput_rps: float
    inputs_per_s: float
    peak_rps: float | None
    goodput_rps: float | None = None
    output_tokens: int | None
    output_tokens_per_s: float | None
    latency_ms: Distribution | None
    ttft_ms: Distribution | None
    tpot_ms: Distribution | None
    itl_ms: Distribution | None
    send_lag_ms: Distribution | None
    batches: BatchStatistics | None
    tail_ms: Split | None
    reported_tail_ms: ReportedSplit | None
    groups: list[Group]


class Comparison(Struct, kw_only=True):
    baseline: str
    candidate: str
    profile: str
    metric: str
    ratio: float | None
    low: float | None = None
    high: float | None = None
    outcome: Literal["better", "worse", "unclear"] = "unclear"


class Summary(Struct, kw_only=True):
    format: int = FORMAT
    verdict: str | None = None
    results: list[Result]
    comparisons: list[Comparison]
    checks: list[Any] = []
    findings: list[Any] = []
    capacity: list[Any] = []
    tuning: None = None
