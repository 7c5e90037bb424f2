"""What the user asked for. None leaves the choice to `planning`."""

from typing import Any

from msgspec import Struct

from harness.load.plan import Api
from harness.traffic.schedule import LengthOverrides


class RequestOptions(Struct, frozen=True, kw_only=True):
    model: str | None = None
    device: str | None = None
    api: Api | None = None
    stream: bool = True
    ignore_eos: bool = False
    headers: dict[str, str] = {}
    extra_body: dict[str, Any] = {}


class Options(Struct, frozen=True, kw_only=True):
    profiles: list[str]
    rate_rps: float | None = None
    load: float | None = None
    concurrency: int | None = None
    duration_s: float | None = None
    warmup_s: float | None = None
    cooldown_s: float | None = None
    timeout_s: float
    rounds: int
    seed: int = 0
    max_requests: int | None = None
    lengths: LengthOverrides = LengthOverrides()
    request: RequestOptions = RequestOptions()
