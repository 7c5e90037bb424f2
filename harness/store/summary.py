"""The shape of `summary.json`. What is unknown or does not apply is None, never 0."""

from typing import Any, Literal

from msgspec import Struct

from harness.store.manifest import FORMAT, Prediction, StepCost, StoppedBy
from harness.store.result import Cost, Counts, Distribution, Group, Miss, PartialSplit, Result

Verdict = Literal["pass", "fail", "inconclusive", "invalid"]

# The `rule` of each health check. Programs match on these values.
STAYS_UP, NOT_OVERLOADED, FINISHES, SEARCH_RUNS = "no_crash", "no_overload", "run_finished", "capacity"
NOT_DEGENERATE, WRONG_RATE = "no_degenerate_replies", "wrong_rate"
# The values of `Capacity.limited_by` and `CurvePoint.missed` that are not a clause's text.
GENERATOR, SATURATION, MAX_RATE, BUDGET = "generator", "saturation", "--max-rate", "--budget"
CRASH, NO_REQUESTS, UNFINISHED, QUOTA = "crash", "no_requests", "unfinished", "quota"


def in_words(stored: str) -> str:
    """How reports word one of those stored values. Any other text, such as a clause, stays as it is."""
    return {
        STAYS_UP: "must not crash",
        NOT_OVERLOADED: "must not be overloaded",
        NOT_DEGENERATE: "replies must not degenerate",
        FINISHES: "the run must finish",
        UNFINISHED: "an unfinished search",
        QUOTA: "a quota",
        GENERATOR: "the load generator",
        CRASH: "a crash",
        NO_REQUESTS: "a --duration that is too short",
    }.get(stored, stored)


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
    is_shared: bool = False
    """Whether the only reason is that the targets of the first group could not be told apart."""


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
    point: str | None = None
    """For a tolerance on `cost`, the name of the point of the curve that decided it. The figures are that point's."""
    rounds: int | None = None
    verdict: Verdict
    reason: str | None = None
    can_pass: bool = True
    """It is False if no amount of further measurement would let it pass."""
    needed_rounds: int | None = None
    needed_requests: int | None = None


class CostPoint(Struct, kw_only=True):
    """The time that one target needs for one fixed piece of work."""

    name: str
    phase: Literal["prefill", "decode", "call"]
    """The time is that to the first token, that to give every request one more token, or that to answer them all."""
    requests: int
    prompt_tokens: int
    bursts: int
    time_ms: float
    ratio: float | None = None
    """The ratio of `time_ms` to the first target's. It is None for the first target itself."""
    low: float | None = None
    high: float | None = None
    outcome: Literal["better", "worse", "unclear"] = "unclear"


class Curve(Struct, kw_only=True):
    """One target's cost curve, measured with bursts at the lengths of one profile."""

    target: str
    profile: str
    replica: str | None = None
    """If set, the curve is that of one replica, from its parts of the target's bursts."""
    is_mixed: bool = False
    """Whether the bursts spread over several replicas. It then has points, but no time of a prefill or a step."""
    streams: bool
    """Whether its replies came token by token. If not, `step_ms` holds the times of whole calls."""
    prefill_ms_per_token: float | None
    step_ms: dict[int, float] | None
    """The time of one step, by batch size."""
    max_batch: int | None
    """The most requests that it runs at once, or None if no burst reached that limit."""
    largest_burst: int
    failed_requests: int
    points: list[CostPoint]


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
    replica: str | None = None
    """The replica that it names first."""
    tenant: str | None = None
    """The tenant that its advice would help."""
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
    """Why the rate was missed, with the same values as `Capacity.limited_by`, or None if it was not."""
    unproven: str | None = None
    """The rule that a confirmation could show neither to hold nor to fail."""
    tenants: list[Group] = []
    """Each tenant's counts and times at this rate."""
    figures: dict[str, float | None] = {}
    """The value of each metric that the SLO names. It is None if it has no sample, or falls on a failed request."""


class ConversationLoad(Struct, kw_only=True):
    """What a rate of conversations amounts to."""

    requests_per_s: float
    users: float
    """The mean number of conversations that are under way."""


class SpikeTrial(Struct, kw_only=True):
    """A spike, and then a steady rate."""

    rate_rps: float
    spike_rps: float
    spike_s: float
    outcome: Literal["recovered", "not_recovered", "not_overloaded", "invalid", "crash"]
    recovery_s: float | None = None
    """The time from the spike's end until goodput was back."""
    watched_s: float
    was_retried: bool
    """Whether any attempt failed and was tried again."""


class SpikeRecovery(Struct, kw_only=True):
    """What is behind `Capacity.recovers_at_rps`."""

    at_least_rps: float | None = None
    """The highest rate at which goodput came back, even if the search did not reach its end."""
    fails_at_rps: float | None = None
    """The lowest rate at which it did not."""
    reason: str | None = None
    """Why `recovers_at_rps` is None."""
    replicas: int | None = None
    """How many it takes to keep each one's share of the launch rate within `recovers_at_rps`."""
    trials: list[SpikeTrial] = []


class ReplicaLoss(Struct, kw_only=True):
    """What a fleet would hold with one replica fewer. Nothing was shut down to measure it."""

    target: str
    profile: str
    fleet_size: int
    held_rps: float
    """The rate that the whole fleet was shown to hold."""
    basis: Literal["model", "live"]
    """The queue model without the fastest replica, or the rate that gives each survivor the load that it held."""
    max_rps: float
    """The highest rate to count on."""
    estimated_rps: float | None = None
    """The best estimate of the true limit, which is higher."""
    rate_rps: float | None = None
    """The launch rate, or an SLO run's own."""
    survives: bool | None = None
    """Whether it would hold `rate_rps`. It is None above `max_rps`, unless that is also above `estimated_rps`."""
    knows_batch_limit: bool | None = None
    """For the model, whether a replica's batch limit was seen. If not, it has none."""


class Capacity(Struct, kw_only=True):
    target: str
    profile: str
    max_rps: float | None
    at_least_rps: float | None
    """A lower bound on the capacity, set if the search ended before it reached the target's own limit."""
    predicted_rps: float | None = None
    """What a model of the target predicted before the search. It decides nothing."""
    estimated_rps: float | None = None
    """The best estimate of the true limit, which is above the confirmed `max_rps`."""
    upper_rps: float | None = None
    """An upper bound. The true limit lies between `max_rps` and this."""
    recovers_at_rps: float | None = None
    """With `--retries`, the highest rate from which goodput came back after a spike."""
    recovery: SpikeRecovery | None = None
    tenant: str | None = None
    """If set, the rates are this tenant's, while the others kept their own."""
    limited_by: str
    verdict: Verdict | None
    launch_rate_rps: float | None
    headroom: float | None
    fleet_size: int | None = None
    """How many replicas the rates are for. It is None behind a router if nothing told their number."""
    replicas: int | None
    """How many the launch rate takes."""
    replicas_basis: Literal["measured", "even_split"] | None = None
    """Whether a fleet of that size held the launch rate, or the count is scaled from one of another size."""
    replicas_with_spare: int | None = None
    one_lost: ReplicaLoss | None = None
    conversations: ConversationLoad | None = None
    """It is set if the rates count conversations, and describes the rate that was confirmed."""
    mean_prompt_tokens: float | None = None
    mean_output_tokens: float | None = None
    """These two describe the requests at the reported rate. Each is None if it is unknown, or the API has none."""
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
    unconfirmed: list[Prediction] = []
    """For a URL, the best other settings in simulation. None of them ran live."""


class SweepPoint(Struct, kw_only=True):
    """One target at one point of a sweep. Its figures are those of its result, if it has one."""

    target: str
    profile: str
    point: dict[str, Any]
    status: Literal["measured", "overloaded", "invalid", "partial", "skipped", "not_run"]
    on_frontier: bool = False
    meets_slo: bool | None = None
    slo_figures: dict[str, float | None] = {}
    """The figure of each metric that the SLO names. A failed request counts as slower than any other."""
    missed: list[Miss] = []
    """The clauses whose figures break their limits. With none, `meets_slo` may still be False: see `doubt`."""
    doubt: str | None = None
    """Why its figures cannot pass a clause, whatever they are."""
    is_best: bool = False
    counts_conversations: bool = False
    """Whether its rate is that of conversations, each of several requests."""
    throughput_rps: float | None = None
    output_tokens_per_s: float | None = None
    tokens_per_s_per_user: float | None = None
    error_rate: float | None = None
    cost: Cost | None = None
    latency_ms: Distribution | None = None
    ttft_ms: Distribution | None = None
    tpot_ms: Distribution | None = None


class TimeUse(Struct, kw_only=True):
    """How the targets shared the machine's time."""

    kind: Literal["interleaved", "blocked", "fresh"]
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
    earlier_verdict: Verdict | None = None
    """The verdict that an earlier release gave these trials, if today's rules give another."""
    partial: bool = False
    """Whether the run ended before all that was planned had been measured."""
    results: list[Result]
    comparisons: list[Comparison] = []
    rankings: list[Ranking] = []
    checks: list[Check] = []
    curves: list[Curve] = []
    not_gated: list[str] = []
    """Each default tolerance that could not apply, and why."""
    findings: list[Finding] = []
    capacity: list[Capacity] = []
    one_lost: list[ReplicaLoss] = []
    """For each fleet that passed an SLO at a given rate."""
    tuning: Tuning | None = None
    design: TimeUse | None = None
    probes: list[Probe] = []
    sweep: list[SweepPoint] = []
