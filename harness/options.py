"""What the user asked for. None leaves the choice to `workloads`."""

from typing import Any, Literal

from msgspec import Struct

from harness import values
from harness.apis.route import Api
from harness.errors import InputError
from harness.generator.jobs import Address, Workers
from harness.settings import PACE_KEYS, Settings, listed
from harness.traffic.catalog import SourceOptions
from harness.traffic.schedule import LengthOverrides
from targets.settings import parse_keys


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
    extends: bool = False
    """Whether the rounds may be doubled."""
    wanted_requests: int = 400
    """Over all rounds, which sets the default window."""

    @property
    def looks(self) -> list[int]:
        return [self.rounds, 2 * self.rounds] if self.extends else [self.rounds]


def options_from(settings: Settings) -> Options:
    if len(settings.keys() & set(PACE_KEYS)) > 1:
        raise InputError("--rate, --load and --concurrency each set the pace: give only one")
    scale = values.positive("--length-scale", settings.get("length_scale")) or 1

    def span_s(key: Literal["duration", "warmup", "cooldown"]) -> float | None:
        return values.seconds(f"--{key}", settings[key], zero_allowed=key != "duration") if key in settings else None

    return Options(
        profiles=listed(settings.get("profile")) or ["mixed-length"],
        rate_rps=values.positive("--rate", settings.get("rate")),
        load=values.positive("--load", settings.get("load")),
        concurrency=settings.get("concurrency"),
        duration_s=span_s("duration"),
        warmup_s=span_s("warmup"),
        cooldown_s=span_s("cooldown"),
        requests=settings.get("requests"),
        loop=settings.get("loop", False),
        timeout_s=values.seconds("--timeout", settings.get("timeout", "2m")),
        rounds=settings.get("rounds", 1),
        extends=settings.get("extend", False),
        seed=settings.get("seed", 0),
        max_requests=settings.get("max_requests"),
        lengths=LengthOverrides(settings.get("prompt_tokens"), settings.get("output_tokens"), scale),
        sources=SourceOptions(
            arrivals=settings.get("arrivals"),
            burstiness=settings.get("burstiness"),
            prompts=settings.get("prompts"),
            trace_columns=parse_keys(settings.get("trace_columns", "")),
            trace_unit=settings.get("trace_unit"),
        ),
        tokenizer=settings.get("tokenizer"),
        workers=_workers(settings),
        request=RequestOptions(
            model=settings.get("model"),
            device=settings.get("device"),
            api=settings.get("api"),
            stream=settings.get("stream", True),
            ignore_eos=settings.get("ignore_eos", False),
            inputs_per_request=settings.get("inputs_per_request", 1),
            api_key_env=settings.get("api_key_env"),
            ca_file=settings.get("ca_file"),
            insecure=settings.get("insecure", False),
            metrics_urls=listed(settings.get("metrics_url")),
            metrics_table=settings.get("metrics_table"),
            headers=values.headers(listed(settings.get("header"))),
            extra_body=values.json_object("--extra-body", settings.get("extra_body", {})),
        ),
    )


def _workers(settings: Settings) -> Workers:
    remote, master = settings.get("remote_workers", 0), settings.get("master")
    if master and not remote:
        raise InputError("--master is where other machines join: give their number with --remote-workers")
    return Workers(
        local=settings.get("workers", int(not remote)),
        remote=remote,
        master=Address(*values.host_and_port("--master", master or "127.0.0.1")) if remote else Workers().master,
        join_timeout_s=values.seconds("--join-timeout", settings.get("join_timeout", "1m")),
    )
