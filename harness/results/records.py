"""The facts that a run stores. Everything in a report is derived from these and the batch log."""

from typing import Any, Literal

from msgspec import Struct

from harness.traffic.profile import Spikes
from harness.traffic.schedule import Timing

FORMAT = 1
CANCELLED = "cancelled"
GENERATOR_LIMIT = "generator_limit"


class RequestRecord(Struct, kw_only=True, gc=False):
    """Times are seconds from the start of the measured window."""

    id: str
    phase: str
    length_class: str
    model: str
    due_s: float
    sent_s: float
    first_output_s: float | None
    """None without streaming."""
    last_output_s: float | None
    ended_s: float
    read_lag_ms: float
    itl_ms: list[float]
    chunks: int
    requested_prompt_tokens: int
    requested_output_tokens: int | None
    prompt_tokens: int | None
    output_tokens: int | None
    """As the server counted them."""
    error: str | None
    error_message: str | None


class Gap(Struct, frozen=True):
    """A stretch of the server's clock in which records of the batch log were lost. None is an open end."""

    after_s: float | None
    before_s: float | None


class TrialInfo(Struct, kw_only=True):
    target: str
    profile: str
    kind: Literal["round", "probe"]
    round: int
    started_at: float | None
    """The start of the window, in Unix time."""
    model: str
    device: str | None
    timing: Timing
    rate_rps: float | None
    concurrency: int | None
    spikes: Spikes | None
    expected_requests: int | None
    """As the generator counted them; None if it never finished."""
    generator_cpu_fraction: float | None
    target_exit_code: int | None
    """Set if a server that `bench` started died during the trial."""
    telemetry_gaps: list[Gap]


class TargetInfo(Struct, kw_only=True):
    label: str
    settings: dict[str, Any]


class ProfileInfo(Struct, kw_only=True):
    name: str
    settings: dict[str, Any]


class Manifest(Struct, kw_only=True):
    format: int = FORMAT
    command: str
    created: str
    targets: list[TargetInfo]
    profiles: list[ProfileInfo]
    settings: dict[str, Any]
    versions: dict[str, str]
    machine: dict[str, Any]
