"""The shape of `summary.json`. What is unknown or does not apply is None, never 0."""

from typing import Any, Literal

from msgspec import Struct

from harness.store.records import FORMAT, DesignKind, Prediction, StepCost, StoppedBy

Verdict = Literal["pass", "fail", "inconclusive", "invalid"]

# The `rule` of each health check. Programs match on these values, so they cannot change.
STAYS_UP, NOT_OVERLOADED, FINISHES, SEARCH_RUNS = "stays up", "keeps up", "the run finishes", "capacity"
# The values of `Capacity.limited_by` and `CurvePoint.missed` that are not a clause's text. They cannot change either.
GENERATOR, SATURATION, MAX_RATE, BUDGET = "generator", "saturation", "--max-rate", "--budget"
CRASH, NO_REQUESTS, UNFINISHED = "its dying", "too short a --duration", "an unfinished search"


def in_words(stored: str) -> str:
    """How reports word one of those stored values. Any other text, such as a clause, stays as it is."""
    return {
        STAYS_UP: "must not crash",
        NOT_OVERLOADED: "must not be overloaded",
        GENERATOR: "the load generator",
        CRASH: "a crash",
        NO_REQUESTS: "a --duration that is too short",
    }.get(stored, stored)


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


class PartialSplit(Struct):
    """The same parts as `Split`, for an estimate or a difference. An unknown part is None, and counts in `compute`."""

    send_lag: float
    transport: float | None
    fill_wait: float
    busy_wait: float
    compute: float
    padding: float | None
    paused: float


class Phases(Struct):
    """A streamed request's latency by phase, in ms. `prefill_stall` is the delay from other requests' prefills."""

    queue: float
    prefill: float
    decode: float
    prefill_stall: float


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


class Group(Struct):
    by: Literal["model", "length", "phase", "turn"]
    name: str
    requests: Counts
    latency_ms: Distribution | None
    ttft_ms: Distribution | None = None
    prompt_tokens: float | None = None
    cached_fraction: float | None = None
    """The mean prompt length and the share of it that came from the prefix cache, if the replies tell them."""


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
    conversations: Conversations | None = None
    cost: Cost | None = None
    point: dict[str, Any] | None = None
    """In a sweep, the values of the swept settings."""


class Comparison(Struct, kw_only=True):
    baseline: str
    candidate: str
    profile: str
    metric: str
    ratio: float | None
    low: float | None = None
    high: float | None = None
    outcome: Literal["better", "worse", "unclear"] = "unclear"
    split_ms: PartialSplit | None = None
    """The candidate's time minus the baseline's in each part, for the requests near the metric's percentile."""
    split_source: Literal["batch_log", "timing"] | None = None
    changed_settings: dict[str, tuple[Any, Any]] = {}
    """The baseline's and the candidate's value of each setting that differs."""


class Ranking(Struct, kw_only=True):
    profile: str
    metric: str
    order: list[str]
    winner: str | None
    groups: list[list[str]] = []
    """`order`, split so that no target is significantly worse than the first of its group."""
    leaders: dict[str, list[str]] = {}
    """For each metric, the best target and any that tie with it."""
    margin: Comparison | None
    """The comparison of the first target in `order` with the second."""
    reason: str | None
    """Why there is no winner."""


class Check(Struct, kw_only=True):
    """The verdict on an SLO clause, a gate's tolerance, or a health check, which has no `metric`."""

    target: str = ""
    profile: str = ""
    rule: str
    metric: str | None = None
    unit: str | None = None
    """The unit of the next four fields.

    A clause has ms, per_s or fraction. A tolerance has ratio, or points (as a fraction).
    """
    value: float | None = None
    low: float | None = None
    high: float | None = None
    limit: float | None = None
    baseline_value: float | None = None
    candidate_value: float | None = None
    rounds: int | None = None
    verdict: Verdict
    reason: str | None = None
    needed_rounds: int | None = None
    needed_requests: int | None = None


class PredictedEffect(Struct, kw_only=True):
    """What the simulator, calibrated from the run, predicts for a finding's advice."""

    settings: dict[str, int | float]
    metric: str
    measured_ms: float
    predicted_ms: float
    extrapolated: bool
    """Whether it needs larger batches than any that the run timed."""
    command: str
    """The command that would confirm it."""


class Finding(Struct, kw_only=True):
    code: str
    target: str
    profile: str
    message: str
    """What was observed, followed by the `advice`."""
    advice: str
    evidence: dict[str, float]
    prediction: PredictedEffect | None = None


class CurvePoint(Struct, kw_only=True):
    stage: Literal["search", "confirmation"]
    rate_rps: float
    rounds: int
    throughput_rps: float
    requests: Counts
    latency_ms: Distribution | None
    ttft_ms: Distribution | None
    tpot_ms: Distribution | None
    itl_ms: Distribution | None
    output_tokens_per_s: float | None = None
    missed: str | None
    """Why the rate was missed, with the same values as `Capacity.limited_by`, or None if it was met."""


class Capacity(Struct, kw_only=True):
    target: str
    profile: str
    max_rps: float | None
    at_least_rps: float | None
    """A lower bound on the capacity, set if the search ended before it reached the target's own limit."""
    estimated_rps: float | None = None
    """The best estimate of the true limit, which is above the confirmed `max_rps`."""
    upper_rps: float | None = None
    """An upper bound. The true limit lies between `max_rps` and this."""
    limited_by: str
    verdict: Verdict | None
    launch_rate_rps: float | None
    headroom: float | None
    replicas: int | None
    curve: list[CurvePoint] = []


class Confirmed(Struct, kw_only=True):
    """A setting that `bench tune` ran live. Each figure comes from the profile on which it is worst."""

    target: str
    predicted: dict[str, float | None]
    measured: dict[str, float | None]
    margin: float | None
    verdict: Verdict
    """Both `margin` and `verdict` come from the live trials."""
    extrapolated: bool


class Tuning(Struct, kw_only=True):
    best: str | None
    simulated: int
    simulation_s: float
    confirmed: list[Confirmed]
    """The best setting comes first or, if none met the SLO, the nearest."""
    simulated_frontier: list[Prediction]
    cost: StepCost


class SweepPoint(Struct, kw_only=True):
    """One target at one point of a sweep. Its figures are those of its result, if it has one."""

    target: str
    profile: str
    point: dict[str, Any]
    status: Literal["measured", "overloaded", "invalid", "partial", "skipped", "not_run"]
    on_frontier: bool = False
    meets_slo: bool | None = None
    is_best: bool = False
    throughput_rps: float | None = None
    output_tokens_per_s: float | None = None
    tokens_per_s_per_user: float | None = None
    error_rate: float | None = None
    cost: Cost | None = None
    latency_ms: Distribution | None = None
    ttft_ms: Distribution | None = None
    tpot_ms: Distribution | None = None


class Design(Struct, kw_only=True):
    """How the targets shared the machine's time."""

    kind: DesignKind
    slices: int
    """The most slices that any one target played."""
    starts: int
    """How many times `bench` started a server, over all targets."""
    stopped_by: StoppedBy | None
    """None if the run ended early."""
    load_s: float
    budget_s: float | None
    caveats: list[str]
    """What the confidence intervals allow for, and what they leave out."""


class Probe(Struct, kw_only=True):
    """The peak throughput of a target that has no result, because the run ended before it was measured."""

    target: str
    profile: str
    concurrency: int | None
    peak_rps: float
    partial: bool


class Summary(Struct, kw_only=True):
    format: int = FORMAT
    verdict: Verdict | None = None
    partial: bool = False
    """Whether the run ended before all that was planned had been measured."""
    results: list[Result]
    comparisons: list[Comparison] = []
    rankings: list[Ranking] = []
    checks: list[Check] = []
    not_gated: list[str] = []
    """Each default tolerance that could not apply, and why."""
    findings: list[Finding] = []
    capacity: list[Capacity] = []
    tuning: Tuning | None = None
    design: Design | None = None
    probes: list[Probe] = []
    sweep: list[SweepPoint] = []
