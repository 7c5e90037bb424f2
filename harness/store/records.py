"""The facts that a trial stores. Everything in a report is derived from these and the batch log."""

from typing import Literal

from msgspec import Struct

from harness.servers.metrics_table import MetricsTable
from harness.traffic.patience import Patience
from harness.traffic.timing import Burst, RecordedSessions, Spikes, Stage, Timing

CANCELLED, GAVE_UP = "cancelled", "gave_up"
HANG_UPS = (GAVE_UP, "timeout", "only_heartbeats", "endless_stream")
"""The errors with which a client leaves a request that the server has not finished."""
RETRIED = "retried"
"""The phase of an attempt that failed and was tried again. The record of the last attempt stands for the user."""
GENERATOR_LIMIT = "generator_limit"
LATE_READ_MS = 4.5

Role = Literal["probe", "search", "measured", "sliced", "saturating", "bursts", "recovery", "checked", "alone"]
"""Why a trial ran.

A `probe` looks for a target's peak throughput. A `search` trial tries one rate, for a capacity search or a
calibration. A `measured` trial is a hold of the user's traffic, and in `sliced` trials the targets take turns at it.
A gate compares throughput in `saturating` trials. `bursts` measure the cost curve, or size the run if their round is 0.
A `recovery` trial is a spike and then one rate, and shows whether goodput returns. Checked requests are sent
under load in a `checked` trial, and one at a time in an `alone` trial.
"""
CHECKING: tuple[Role, ...] = ("checked", "alone")
Loop = Literal["start", "end"]
"""A reply repeats a few characters from its start, or it ends by repeating some."""


class Fingerprint(Struct, frozen=True, gc=False):
    checksum: int
    loop: Loop | None


class EarlyReply(Struct, frozen=True):
    """The reply to one of the requests that are sent alone before any load."""

    length_class: str
    output_tokens: int
    """How many it asked for."""
    fingerprint: Fingerprint


class RequestRecord(Struct, kw_only=True, gc=False):
    """The record of one request. Times are in seconds from the start of the measured window."""

    id: str
    phase: str
    length_class: str
    model: str
    due_s: float
    sent_s: float
    first_output_s: float | None
    """This is None if the reply was not streamed."""
    last_output_s: float | None
    """When the last token came, whether or not it had a text."""
    ended_s: float
    first_read_lag_ms: float
    last_read_lag_ms: float
    """Upper bounds on the delay that the generator added to the first and last output, after the send began."""
    itl_ms: list[float]
    late_gaps: int
    """The number of gaps in `itl_ms` that may be off by more than `LATE_READ_MS`."""
    chunks: int
    requested_prompt_tokens: int | None
    requested_output_tokens: int | None
    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None = None
    server_queue_ms: float | None = None
    server_compute_ms: float | None = None
    """The five fields from `prompt_tokens` to here are as the server reported them, unless its reply disproves them."""
    least_tokens: int | None = None
    most_tokens: int | None = None
    tpot_low_ms: float | None = None
    tpot_high_ms: float | None = None
    """These four bound a stream's output tokens and its TPOT, by all that the stream shows."""
    is_length_forced: bool | None = None
    """Whether the server was asked to generate every requested token."""
    hit_quota: bool | None = None
    """Whether it failed by a limit that the service set for this client."""
    choices: int | None = None
    """The choices that had output. `itl_ms` has the gaps within each of them."""
    hidden_tokens: int | None = None
    """The reasoning tokens among `output_tokens` that the reply did not show."""
    first_output_tokens: int | None = None
    """The server's running count of tokens at the first output, if it gave one."""
    was_resent: bool | None = None
    """Whether it was sent again, because a kept-alive connection closed before any reply."""
    turn: int | None = None
    """Its number within its conversation, from 1. A later turn's id is the first one's, followed by `_` and this."""
    continues: int | None = None
    """The number of the turn whose messages and answer it carries."""
    had_reasoning: bool | None = None
    """For a turn, whether its reply had reasoning, which no later turn carries."""
    outline: str | None = None
    """What its prompt may share with others, as `harness.traffic.outline` describes. None if that is not known."""
    tenant: str | None = None
    attempt: int | None = None
    """Under `--retries`, its number from 1. A later attempt's id is the first one's, followed by `~` and this."""
    retrying_s: float | None = None
    """For a user's last attempt, the time from `due_s`, which is the first attempt's, until its own due time."""
    replica: str | None = None
    """The replica that a header of the reply named."""
    address: str | None = None
    """Where it was sent, if the target has several addresses."""
    checksum: int | None = None
    loop: str | None = None
    """These two are the `Fingerprint` of the reply's text."""
    check_number: int | None = None
    """Set for a checked request. It stays the same when that is sent again alone."""
    check_words: str | None = None
    """The list that a checked request asked for."""
    reply: str | None = None
    """Its text, or its numbers as JSON. It is stored only for a checked request, or under `--keep-replies`."""
    error: str | None
    error_message: str | None


class Gap(Struct, frozen=True):
    """An interval on the server's clock in which batch log records were lost. None means that end is unbounded."""

    after_s: float | None
    before_s: float | None
    replica: str | None = None
    """If set, only this replica's log has the gap."""


class MetricSample(Struct, gc=False):
    scrape: int
    unix_s: float
    source: int
    name: str
    labels: str
    """The labels, encoded as a JSON object."""
    value: float


class Scrapes(Struct, frozen=True):
    table: MetricsTable
    tried: int
    failed: int
    sources: list[str] = []
    """If each replica was scraped, their names, in the order of `MetricSample.source`."""


class WorkerInfo(Struct, frozen=True, kw_only=True):
    name: str
    clock_error_ms: float | None
    """How far the worker's requests may still be shifted in time after correcting for its clock offset."""
    requests: int | None
    """The number of requests that the worker counted, or None if the worker was lost."""
    records: int
    """The number of records that the master received from the worker."""
    exits_when_done: bool = False


class Window(Struct, frozen=True):
    """A span of the trial's time, such as the measured part of one slice."""

    start_s: float
    end_s: float
    burst: Burst | None = None


RECORD_TIMES = ("due_s", "sent_s", "first_output_s", "last_output_s", "ended_s")
"""The fields of a `RequestRecord` that count from the start of the window."""


class TenantInfo(Struct, frozen=True, kw_only=True):
    name: str
    rate_rps: float | None
    is_throttled: bool = False
    """Whether it is meant to get 429s."""


class TrialInfo(Struct, kw_only=True):
    target: str
    profile: str
    role: Role
    round: int
    """The round and the seed together determine the schedule."""
    rounds: int = 1
    """A hold that went on unbroken after a look at its figures counts as several rounds, of equal length."""
    partial: bool = False
    """True until the load has ended, so it stays true if `bench` was stopped. A partial trial is never judged."""
    seed: int = 0
    timeout_s: float = 120
    started_unix_s: float | None = None
    """The start of the measured window, in Unix time."""
    model: str
    device: str | None
    api: str | None = None
    server: str | None = None
    """The kind of external server, if its metrics or its list of models showed that."""
    router: str | None = None
    """The kind of router in front of it, if its replies showed that."""
    uses_telemetry: bool = True
    """False under `--no-telemetry`. The times that the server put in its replies are then stored, but not used."""
    model_kind: str | None = None
    kv_tokens: int | None = None
    burst_streams: int | None = None
    """The most streams that the target ran at once in the bursts that sized this hold."""
    attention: str | None = None
    """The attention backend of the reference server's torch decoder."""
    attention_failure: str | None = None
    """How the paged attention backend failed its self-check at start-up, if it did."""
    timing: Timing
    slices: list[Window] = []
    """Empty for a trial whose load ran unbroken."""
    start: int | None = None
    """Which start of the target's server this was, from 1. It is 0 for a server that was already running."""
    is_stored: bool = False
    """Whether it was copied from an earlier run, as a side of a gate."""
    first_repeat: int | None = None
    """If prompts were sent word for word, the number of the first request that the server had been sent before."""
    load_s: float | None = None
    """The time under load, from the start of the warm-up to the last reply."""
    rate_rps: float | None
    concurrency: int | None
    spikes: Spikes | None
    stages: list[Stage] = []
    gap_cv: float | None = None
    """For arrivals that were drawn at a steady rate, the coefficient of variation of their gaps. Poisson has 1."""
    tenants: list[TenantInfo] = []
    raised_tenant: str | None = None
    """If set, `rate_rps` is only this tenant's."""
    patience: Patience = Patience()
    recorded_sessions: RecordedSessions | None = None
    inputs_per_request: int = 1
    audio_s: float | None = None
    """The length of the recording in each request, for transcriptions."""
    tokens_per_word: float = 1
    added_tokens: float | None = None
    """These two sized the prompts, if a server was asked how it counts their tokens."""
    scheduled_requests: int | None = None
    """The number of requests due inside the window, or None if that depends on the replies."""
    workers: list[WorkerInfo] = []
    expected_requests: int | None = None
    """The number of requests that the generator counted, or None if it never finished."""
    generator_cpu_fraction: float | None = None
    stolen_cpu_fraction: float = 0
    """CPU steal as a fraction of the CPU time demanded, which is counted as at least one second."""
    target_exit_code: int | None = None
    """This is set if a server that `bench` started exited during the trial."""
    target_went_silent: bool = False
    aborted_by: str | None = None
    """Under `--abort-early`, the clause that the trial could no longer meet. The trial then stays partial."""
    server_memory: list[tuple[float, float]] = []
    """In a long trial, times in the window and the server's resident memory in bytes, if that can be seen."""
    sends_traceparent: bool = False
    """If so, `harness.apis.trace_context.trace_id` gives the trace of each record."""
    proxy_bypassed: bool = False
    beside_another_run: bool = False
    began_busy: bool = False
    """Whether some of its load began although the server was not seen to have finished with earlier load."""
    has_other_clients: bool = False
    """Whether the server's gauges showed requests that were not ours, while we sent none."""
    early_replies: list[EarlyReply] = []
    telemetry_gaps: list[Gap] = []
    scrapes: Scrapes | None = None

    @property
    def measured_s(self) -> float:
        return sum(each.end_s - each.start_s for each in self.slices) or self.timing.duration_s

    @property
    def fills_queue(self) -> bool:
        """Whether the trial kept the target's queue full, and so measured throughput and not latency."""
        return self.role in ("probe", "saturating")

    @property
    def gives_results(self) -> bool:
        """Whether the trial's absolute figures can be reported, which needs unbroken load at the user's pace."""
        return self.role in ("measured", "search")


def first_attempt_id(request_id: str) -> str:
    return request_id.partition("~")[0]


def attempt_id(request_id: str, number: int) -> str:
    """The id of this attempt at a request, from that of any other. They are numbered from 1."""
    first_id = first_attempt_id(request_id)
    return first_id if number == 1 else f"{first_id}~{number}"
