"""What the user asked for. None leaves the choice to `planning`."""

from typing import Any

from msgspec import Struct

from harness.load.plan import Workers
from harness.load.route import Api
from harness.traffic.catalog import SourceOptions
from harness.traffic.schedule import LengthOverrides


class RequestOptions(Struct, frozen=True, kw_only=True):
    model: str | None = None
    device: str | None = None
    api: Api | None = None
    stream: bool = True
    ignore_eos: bool = False
    inputs_per_request: int = 1
    headers: dict[str, str] = {}
    extra_body: dict[str, Any] = {}
    api_key_env: str | None = None
    ca_file: str | None = None
    insecure: bool = False
    metrics_urls: list[str] = []
    metrics_table: str | None = None


class Options(Struct, frozen=True, kw_only=True):
    profiles: list[str]
    rate_rps: float | None = None
    load: float | None = None
    concurrency: int | None = None
    duration_s: float | None = None
    warmup_s: float | None = None
    cooldown_s: float | None = None
    requests: int | None = None
    loop: bool = False
    timeout_s: float = 120
    rounds: int = 1
    seed: int = 0
    max_requests: int | None = None
    lengths: LengthOverrides = LengthOverrides()
    sources: SourceOptions = SourceOptions()
    tokenizer: str | None = None
    request: RequestOptions = RequestOptions()
    workers: Workers = Workers()
