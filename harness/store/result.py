"""The shape of one of the `results` in `summary.json`. What is unknown or does not apply is None, never 0."""

from typing import Any, Literal

from msgspec import Struct

from harness.store.cache import Cache
from harness.store.replies import Replies


class Problem(Struct, frozen=True):
    code: str
    message: str
    invalidates: bool = False


class Counts(Struct, omit_defaults=True):
    scheduled: int
    ok: int
    failed: int
    throttled: int = 0
    """Those of the failed that a tenant with `throttled = true` was meant to have refused."""

    @property
    def faults(self) -> int:
        return self.failed - self.throttled


class Distribution(Struct):
    mean: float
    p50: float | None
    p90: float | None
    p95: float | None
    p99: float | None
    p999: float | None
    max: float
    samples: int


class BatchStatistics(Struct, kw_only=True):
    source: Literal["batch_log", "metrics", "replies", "timing"] = "batch_log"
    """With `timing`, the figures are estimates from the times of replies."""
    server: str | None = None
    """The kind of server whose metrics these are."""
    mean_size: float | None = None
    median_size: float | None = None
    size_counts: dict[int, int] | None = None
    single_fraction: float | None = None
    triggers: dict[str, int] | None = None
    full_fraction: float | None = None
    preferred_fraction: float | None = None
    padding_ratio: float | None = None
    token_efficiency: float | None = None
    queue_depth_mean: float | None = None
    queue_depth_p99: float | None = None
    queue_depth_max: float | None = None
    """The queue depth is the number of requests that an arriving one finds waiting, or else the server's gauge."""
    queue_ms: float | None = None
    compute_ms: float | None = None
    """`queue_ms` and `compute_ms` are means per request."""
    kv_used_fraction: float | None = None
    kv_used_max_fraction: float | None = None
    prefix_cache_hit_fraction: float | None = None
    acceptance_length: float | None = None
    """Under speculative decoding, the mean tokens that a sequence gets from a step that verifies a draft."""
    busy_fraction: float | None = None
    joined_fraction: float | None = None
    preemptions: int | None = None
    graph_padding_ratio: float | None = None
    device_time_fraction: float | None = None
    """The fraction of batch time measured on the device's own clock. The rest was spent on the host."""


class Split(Struct):
    """The parts of a latency in milliseconds, which add up to the whole."""

    send_lag: float
    transport: float
    fill_wait: float
    busy_wait: float
    compute: float
    padding: float
    paused: float
    retrying: float = 0
    """The time in earlier attempts, and in the pauses after them. The other parts are the last attempt's."""


class PartialSplit(Struct):
    """The same parts as `Split`, for an estimate or a difference. An unknown part is None, and counts in `compute`."""

    send_lag: float
    transport: float | None
    fill_wait: float
    busy_wait: float
    compute: float
    padding: float | None
    paused: float
    retrying: float = 0


class Phases(Struct):
    """A streamed request's latency by phase, in ms. `prefill_stall` is the delay from other requests' prefills."""

    queue: float
    prefill: float
    decode: float
    prefill_stall: float
    retrying: float = 0


class TimingEstimate(Struct, kw_only=True):
    """What the times of replies show about a server's batches. If they show none, only `reason` is set."""

    reason: str | None = None
    mean_size: float | None = None
    max_size: int | None = None
    """The limit on the batch size, if requests waited for it."""
    step_ms: dict[int, float] | None = None
    """The median length of a step of each size. For streams, steps with a prefill are left out."""
    tail_phases_ms: Phases | None = None


class ReportedSplit(Struct):
    """A latency split by the times in its reply, in ms. `other` is the remainder, including any part that is None."""

    queue: float | None
    compute: float | None
    other: float
    retrying: float = 0


class Retries(Struct, kw_only=True):
    """The users who were due inside the window, under `--retries` or `--give-up-after`. Each is one request."""

    attempts_per_request: float
    retried: int
    saved: int
    """The users who tried again, and those of them who then succeeded."""
    gave_up: int
    """The users who hung up on their last attempt."""
    earlier_errors: dict[str, int]
    """The attempts that were tried again, by the cause of their failure."""
    mean_retrying_ms: float | None
    """The part of the successes' mean latency that went on earlier attempts and backoff."""


class Delay(Struct, kw_only=True):
    """How much of the time of one tenant's slowest 5% went on the work of `tenant`, which may be its own."""

    metric: Literal["ttft", "tpot", "latency"]
    slowest_ms: float
    """The mean of the metric over those requests. One that failed counts for as long as it waited."""
    tenant: str
    prefill_fraction: float
    decode_fraction: float
    queued_fraction: float
    """The part of those two for which the requests were left out of whole steps. The rest is in longer steps."""
    source: Literal["batch_log", "timing"]

    @property
    def fraction(self) -> float:
        return self.prefill_fraction + self.decode_fraction


class Miss(Struct):
    """A clause of the SLO that a tenant's own figure is beyond. It is no verdict, as it allows for no noise."""

    rule: str
    metric: str


class Group(Struct):
    by: Literal["model", "length", "phase", "turn", "tenant"]
    name: str
    requests: Counts
    latency_ms: Distribution | None
    ttft_ms: Distribution | None = None
    prompt_tokens: float | None = None
    cached_fraction: float | None = None
    """The mean prompt length and the share of it that came from the prefix cache, if the replies tell them."""
    tpot_ms: Distribution | None = None
    offered_rps: float | None = None
    """This field and those below are only a tenant's. They mean what they do in a `Result`."""
    throughput_rps: float | None = None
    goodput_rps: float | None = None
    output_tokens_per_s: float | None = None
    errors: dict[str, int] | None = None
    retries: Retries | None = None
    tail_ms: Split | None = None
    estimated_tail_ms: PartialSplit | None = None
    missed: list[Miss] | None = None
    """It is None if no clause covers the tenant."""
    slowed_by: list[Delay] | None = None


ReplicaSource = Literal["header", "batch_log", "address", "timing", "metrics"]
SlownessMetric = Literal["tpot", "ttft", "latency", "step"]


class Absence(Struct, kw_only=True):
    """A time in which a replica served nothing, while the others went on. Times count from the window's start."""

    round: int
    from_s: float | None
    """It is None if the replica had not been seen before in that round."""
    until_s: float | None
    """It is None if the replica did not come back."""
    failed: int
    """The requests that failed on it, at its going or while it was away."""


class Slowness(Struct):
    """A replica's time for the same work at the same load, as a multiple of the others', with its 95% interval."""

    metric: SlownessMetric
    ratio: float
    low: float
    high: float


class Replica(Struct, kw_only=True):
    name: str
    pool: int = 0
    """Replicas with different numbers served different models, tenants or classes of length, and are not compared."""
    example_request: str | None = None
    """If only a number names it, the id of a request that it served, to look up in the router's log."""
    requests: Counts | None = None
    share: float | None = None
    """Its fraction of the requests whose replica is known."""
    tail_share: float | None = None
    """Its fraction of the slowest 5% of those."""
    errors: dict[str, int] = {}
    latency_ms: Distribution | None = None
    ttft_ms: Distribution | None = None
    tpot_ms: Distribution | None = None
    mean_size: float | None = None
    is_size_estimated: bool = False
    mean_step_ms: float | None = None
    """It is given only where metrics are all that is known."""
    step_ms: dict[int, float] | None = None
    """The median length of a step of each size, without the steps that had a prefill."""
    tail_ms: Split | None = None
    estimated_tail_ms: PartialSplit | None = None
    """These two split the slowest 5% of its own requests."""
    slowness: Slowness | None = None
    absences: list[Absence] = []


class Fleet(Struct, kw_only=True):
    """How the `replicas` of a result are known."""

    source: ReplicaSource
    """With `timing`, they are estimated. With `metrics`, no single request is placed."""
    placed_fraction: float
    """The fraction of the measured requests whose replica is known."""
    router: str | None = None


class Conversations(Struct):
    started: int
    failed: int
    """The conversations that a failed turn ended."""


class Cost(Struct):
    """In the currency of `--cost-per-hour`, at the measured throughput."""

    per_million_output_tokens: float | None
    per_thousand_requests: float


class Recovery(Struct, kw_only=True):
    """The recovery from one spike. It covers the requests due from that spike's start until the target recovered."""

    round: int
    start_s: float
    worst_latency_ms: float | None
    failed: int
    recovery_s: float | None
    """The time from the spike's end to recovery, or None if the target had not recovered after `watched_s`."""
    watched_s: float


class TimeWindow(Struct, kw_only=True):
    """One of the equally long parts of a long trial's window. It covers the requests that were due in it."""

    round: int
    start_s: float
    end_s: float
    requests: Counts
    latency_ms: Distribution | None
    ttft_ms: Distribution | None
    kv_used_fraction: float | None
    server_memory_bytes: float | None
    missed: list[str]
    """The clauses of the SLO that its own figures miss."""


class Drift(Struct):
    """A figure that kept rising over a long trial: its level in the first quarter, and in the last."""

    metric: str
    round: int
    first: float
    last: float


class Result(Struct, kw_only=True):
    """One target on one profile, merged over rounds."""

    target: str
    profile: str
    model: str
    device: str | None
    attention: str | None = None
    server: str | None = None
    """The kind of external server, such as vLLM, if it was recognised."""
    loop: Literal["open", "closed"]
    rate_rps: float | None
    concurrency: int | None
    duration_s: float
    inputs_per_request: int
    rounds: int
    partial: bool
    """Whether any of the rounds was cut short."""
    valid: bool
    problems: list[Problem]
    overloaded: bool
    requests: Counts
    errors: dict[str, int]
    error_samples: dict[str, str]
    throttled: dict[str, int] = {}
    """Those of the `errors` that were meant, as their tenants have `throttled = true`. `error_rate` leaves them out."""
    error_rate: float | None
    offered_rps: float
    throughput_rps: float
    inputs_per_s: float
    audio_s_per_s: float | None = None
    """The seconds of audio that were transcribed in each second."""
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
    typical_ms: Split | None
    """The mean split of the middle half of the successes, by latency."""
    tail_ms: Split | None
    reported_tail_ms: ReportedSplit | None
    estimated_typical_ms: PartialSplit | None = None
    estimated_tail_ms: PartialSplit | None = None
    timing: TimingEstimate | None = None
    """These three come from the times of replies, and are None if the server has a batch log."""
    groups: list[Group]
    spikes: list[Recovery]
    windows: list[TimeWindow] = []
    drift: list[Drift] = []
    cache: Cache | None = None
    replies: Replies | None = None
    conversations: Conversations | None = None
    retries: Retries | None = None
    fleet: Fleet | None = None
    replicas: list[Replica] = []
    cost: Cost | None = None
    point: dict[str, Any] | None = None
    """In a sweep, the values of the swept settings."""

    @property
    def tenants(self) -> list[Group]:
        return [each for each in self.groups if each.by == "tenant"]
