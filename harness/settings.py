"""Every setting, declared once as a field of `Plan`.

A declaration gives a command-line flag, a key of a `--config` file and a keyword of the Python API. This module
imports nothing heavy, so that `bench --help` is quick.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, fields, replace
from os import PathLike, fspath
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from harness import values
from harness.apis import APIS, ApiName
from harness.errors import InputError, unknown
from harness.traffic.patience import MAX_RETRIES

TRAFFIC, TIMING, LENGTHS, REQUESTS = "Traffic", "Timing (10, 10s, 500ms or 2m)", "Lengths", "Requests"
VERDICTS, TRACES, EXTERNAL, WORKERS, TUNING = "Verdicts", "Traces", "External servers", "Workers", "Settings to try"
CONTENT, CLIENTS, MONITORING = "Sessions and media", "Impatient clients", "Monitoring"
TIMEOUT_FACTOR, LONGEST_DEFAULT_TIMEOUT_S = 3, 86_400
PACE_KEYS = frozenset({"rate", "load", "concurrency"})
LINKED_KEYS = (PACE_KEYS, frozenset({"arrivals", "burstiness"}))
"""Giving any key of a group overrides the defaults of the whole group."""

MAX_WINDOWS = 1500

_Time = str | float
_Strings = list[str] | str
_Counts = str | int


class Setting(NamedTuple):
    key: str
    type: Any
    """The type that users give. On the command line, a setting has the first type of its union."""
    panel: str
    help: str
    parse: Callable[[str, Any], object] | None = None
    """Turns the flag's name and the given value into the field's value."""
    is_path: bool = False
    """Whether a config file gives it relative to itself."""
    is_secret: bool = False
    is_workload: bool = False
    """Whether it is stored as part of the workload, which a gate repeats from a stored baseline."""


def _setting(key: str, kind: Any, panel: str, text: str, default: object = None, **traits: Any) -> Any:
    return field(default_factory=lambda: default, metadata={"setting": Setting(key, kind, panel, text, **traits)})


def _whole_number(lowest: int, highest: int | None = None) -> Any:
    return Annotated[int, Meta(ge=lowest, le=highest)]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What the user asked for, parsed and checked. A field that is None is left for the study to choose."""

    # fmt: off
    slos: tuple[str, ...] = _setting(
        "slo", _Strings, VERDICTS, "A clause like 'ttft.p99<500ms', 'error_rate<1%' or 'throughput>100'. Repeatable.",
        (), parse=values.strings)
    tolerances: tuple[str, ...] = _setting(
        "tolerance", _Strings, VERDICTS,
        "The largest change that passes, like cost=5% or latency.p99=25%. Repeatable. Replaces the default checks.",
        (), parse=values.strings)
    budget_s: float | None = _setting(
        "budget", _Time, VERDICTS,
        "The most time to spend under load. The run ends sooner once it knows. Default: stated as it starts.",
        parse=values.seconds)
    slo_window_s: float | None = _setting(
        "slo_window", _Time, VERDICTS, "Also require the SLO in each part of --duration that is this long, like 1m.",
        parse=values.seconds)
    abort_early: bool = _setting(
        "abort_early", bool, VERDICTS, "Stop a long run as soon as it can no longer meet the SLO.", False)
    verify: bool | None = _setting(
        "verify", bool, VERDICTS,
        "Check that load does not change the replies. A gate does by default, if that takes little time.")
    max_distance: float | None = _setting(
        "verify_limit", float, VERDICTS,
        "The cosine distance by which load may move an embedding, scores or a tensor. Default: 0.005.",
        parse=values.positive)
    keep_replies: int = _setting(
        "keep_replies", _whole_number(0, 10_000), VERDICTS,
        "Store a sample of this many of each target's replies, in replies.jsonl. Default: none.", 0)
    fresh: bool = _setting(
        "fresh", bool, VERDICTS, "Start a new server for every trial, one at a time, and do not interleave.", False)
    on_inconclusive: Literal["pass", "fail"] | None = _setting(
        "on_inconclusive", Literal["pass", "fail"], VERDICTS, "Exit with 0 or 1 in place of 3.")
    max_rate_rps: float | None = _setting(
        "max_rate", float, VERDICTS, "The highest mean rate to try, in requests a second.", parse=values.positive)
    launch_rate_rps: float | None = _setting(
        "launch_rate", float, VERDICTS, "The rate that you expect, to compute headroom and replicas.",
        parse=values.positive)

    cost_per_hour: float | None = _setting(
        "cost_per_hour", float, VERDICTS, "What a target costs an hour, to report the cost of tokens and requests.",
        parse=values.positive)

    vary: tuple[str, ...] = _setting(
        "vary", _Strings, TUNING, "A key and its values, like max_wait_ms=0,2,5. Repeatable.", (), parse=values.strings)
    calibration: str | None = _setting(
        "calibration", str, TUNING, "A results folder to take step costs from, in place of a live run.", is_path=True)

    profiles: tuple[str, ...] = _setting(
        "profile", _Strings, TRAFFIC,
        "A name from `bench profiles`, all, a .toml file or a trace. Repeatable. Default: mixed-length.",
        ("mixed-length",), parse=values.strings, is_path=True)
    rate_rps: float | None = _setting(
        "rate", float, TRAFFIC, "Mean requests a second, in an open loop. For capacity, the first rate to try.",
        parse=values.positive)
    tenant: str | None = _setting(
        "tenant", str, TRAFFIC, "The tenant that --rate or a search is for. The others keep their own rates.",
        is_workload=True)
    load: float | None = _setting(
        "load", float, TRAFFIC,
        "The rate as a fraction of the first target's peak throughput. Default for modes: 0.8, or 0.2 in a gate.",
        parse=values.positive)
    concurrency: int | None = _setting(
        "concurrency", _whole_number(1, 50_000), TRAFFIC, "Run a closed loop, with this many requests in flight.")
    arrivals: Literal["poisson", "even", "gamma"] | None = _setting(
        "arrivals", Literal["poisson", "even", "gamma"], TRAFFIC,
        "The distribution of the gaps between requests. Default: the profile's.")
    burstiness: float | None = _setting(
        "burstiness", float, TRAFFIC, "The shape of gamma-distributed gaps: 1 is Poisson, and less is burstier.")
    requests: int | None = _setting(
        "requests", _whole_number(1, 10**12), TRAFFIC,
        "End each trial after this many requests. There is then no warm-up or cool-down unless you give one.",
        is_workload=True)
    rounds: int = _setting(
        "rounds", _whole_number(1, 1000), TRAFFIC,
        "The most rounds to play. Default: until the answer is known, within --budget.", 1)
    seed: int = _setting(
        "seed", _whole_number(0, 2**63 - 1), TRAFFIC, "Fixes due times, lengths and the order of targets. Default: 0.",
        0)
    max_requests: int | None = _setting(
        "max_requests", _whole_number(1), TRAFFIC, "Refuse to start if the run could send more requests than this.")

    duration_s: float | None = _setting(
        "duration", _Time, TIMING, "The measured window. Default: 5 to 30 s, depending on the rate.",
        parse=values.seconds)
    warmup_s: float | None = _setting(
        "warmup", _Time, TIMING, "Load before the window. Default: a tenth of the window, and at least 1 s.",
        parse=values.seconds_or_zero)
    cooldown_s: float | None = _setting(
        "cooldown", _Time, TIMING, "The longest that load continues after the window. Default: 10 s.",
        parse=values.seconds_or_zero)
    timeout_s: float = _setting(
        "timeout", _Time, TIMING,
        "The time limit of a request, and of the wait for a ready URL. Default: 2m, or more for long replies.",
        120.0, parse=values.seconds)

    prompt_tokens: int | str | None = _setting(
        "prompt_tokens", _Counts, LENGTHS,
        "The prompts' length: 128, a uniform range like 64-256, or a log-normal median and sigma like 128~0.5.",
        parse=values.counts, is_workload=True)
    output_tokens: int | str | None = _setting(
        "output_tokens", _Counts, LENGTHS, "The outputs' length, in the same forms.", parse=values.counts,
        is_workload=True)
    length_scale: float = _setting(
        "length_scale", float, LENGTHS, "Multiply the profile's or trace's lengths.", 1, parse=values.positive,
        is_workload=True)
    prompts: str | None = _setting(
        "prompts", str, LENGTHS, "A file of prompts (JSON Lines, CSV, Parquet, text or ShareGPT), or hf://OWNER/NAME.",
        is_path=True)
    samples: str | None = _setting(
        "samples", str, LENGTHS, "Real inputs: .npz, .npy or JSON for tensors, or .wav for transcriptions.",
        is_path=True)
    tokenizer: str | None = _setting(
        "tokenizer", str, LENGTHS, "A Hugging Face name or tokenizer.json, for exact lengths.", is_path=True)

    turns: int | str | None = _setting(
        "turns", _Counts, CONTENT, "Send conversations of this many turns, or a range like 2-8. --rate counts them.",
        parse=values.counts, is_workload=True)
    think_s: float | str | None = _setting(
        "think", _Time, CONTENT, "The pause between a reply and the next turn, or a range like 1-5s. Default: 0.",
        parse=values.times, is_workload=True)
    session_header: str | None = _setting(
        "session_header", str, CONTENT, "A header in which to send each conversation's id, for sticky routing.",
        parse=values.header_name, is_workload=True)
    images: int | None = _setting(
        "images", _whole_number(1, 64), CONTENT, "Put this many new images in each chat request.", is_workload=True)
    image_size: str | None = _setting(
        "image_size", str, CONTENT, "Their width and height in pixels. Default: 512x512.", parse=values.image_size,
        is_workload=True)
    audio_s: float | None = _setting(
        "audio", _Time, CONTENT, "Put this much new audio in each chat or transcription request.", parse=values.seconds,
        is_workload=True)

    give_up_after: float | str | None = _setting(
        "give_up_after", _Time, CLIENTS,
        "Hang up if the reply takes this long, like 30s, or its first token, like ttft=5s, or ttft=5s,latency=30s.",
        parse=values.limits, is_workload=True)
    retries: int | None = _setting(
        "retries", _whole_number(0, MAX_RETRIES), CLIENTS,
        "Try a failed request again up to this many times, with the backoff of OpenAI's client, whose default is 2.",
        parse=lambda _, count: count or None, is_workload=True)

    replay: str | None = _setting(
        "replay", str, TRACES, "A log of request bodies to send whole, at their own times if they have them.",
        is_path=True)
    speed: float | None = _setting(
        "speed", float, TRACES, "Play a trace, a log or the pauses of sessions this many times faster.",
        parse=values.positive)
    loop: bool = _setting(
        "loop", bool, TRACES, "Repeat the trace until --duration or --requests.", False, is_workload=True)
    columns: Mapping[str, str] = _setting(
        "columns", str, TRACES,
        "The columns of a trace, a prompt file or a log, like time=ts,prompt=in,output=out or prompt=article.", {},
        parse=values.key_values)
    trace_unit: str | None = _setting(
        "trace_unit", Literal["s", "ms", "us", "ns"], TRACES, "The unit of a numeric time column.")

    model: str | None = _setting(
        "model", str, REQUESTS, "The model to request. Default: tiny-decoder, or the one that a URL lists.")
    device: str | None = _setting(
        "device", str, REQUESTS, "The reference server's device: cpu (the default), auto, cuda, cuda:N or mps.")
    api: ApiName | None = _setting(
        "api", ApiName, REQUESTS, f"{', '.join(APIS)}. Default: the one that the URL names, else chat.",
        is_workload=True)
    stream: bool = _setting(
        "stream", bool, REQUESTS, "Stream the replies. On by default. Without it there is no TTFT.", True,
        is_workload=True)
    extra_body: Mapping[str, Any] = _setting(
        "extra_body", str | dict[str, Any], REQUESTS,
        "A JSON object to merge into each request. A null removes a field.", {},
        parse=values.json_object, is_secret=True)
    ignore_eos: bool = _setting(
        "ignore_eos", bool, REQUESTS, "Ask the server to generate past an end-of-sequence token.", False,
        is_workload=True)
    inputs_per_request: int = _setting(
        "inputs_per_request", _whole_number(1, 2048), REQUESTS,
        "The prompts, documents or tensor rows in each request. Completions are then not streamed.", 1,
        is_workload=True)

    headers: Mapping[str, str] = _setting(
        "header", _Strings, EXTERNAL, "A header or gRPC metadata, as 'Name: value'. Never stored. Repeatable.", {},
        parse=values.headers, is_secret=True)
    api_key_env: str | None = _setting(
        "api_key_env", str, EXTERNAL, "The environment variable that holds a bearer key.", is_secret=True)
    ca_file: str | None = _setting(
        "ca_file", str, EXTERNAL, "The certificate authority to trust, in PEM.", is_path=True)
    insecure: bool = _setting("insecure", bool, EXTERNAL, "Do not verify HTTPS certificates.", False)
    client_cert: str | None = _setting(
        "client_cert", str, EXTERNAL, "A client certificate in PEM, with its key unless --client-key has that.",
        is_path=True)
    client_key: str | None = _setting("client_key", str, EXTERNAL, "The key of --client-cert, in PEM.", is_path=True)
    proxy: str | None = _setting(
        "proxy", str, EXTERNAL, "An HTTP proxy to go through, like http://proxy:3128. The environment's is never used.",
        is_secret=True)
    replica_header: str | None = _setting(
        "replica_header", str, EXTERNAL, "The reply header that names the replica, if it is not a usual one.",
        parse=values.header_name)
    metrics_urls: tuple[str, ...] = _setting(
        "metrics_url", _Strings, EXTERNAL, "The server's Prometheus metrics, if not at /metrics. Repeat for replicas.",
        (), parse=values.strings)
    metrics_table: str | None = _setting(
        "metrics_table", str, EXTERNAL, "A TOML file that says how to read the server's metrics.", is_path=True)
    batch_logs: tuple[str, ...] = _setting(
        "batch_log", _Strings, EXTERNAL,
        "The file or URL of the server's batch log, if it is not at /telemetry. Repeat for replicas.", (),
        parse=values.strings, is_path=True)
    triton_trace: str | None = _setting(
        "triton_trace", str, EXTERNAL, "The file name to which Triton writes its request traces.", is_path=True)
    telemetry: bool = _setting(
        "telemetry", bool, EXTERNAL,
        "Use the server's batch log and metrics. On by default. Without them, batches are estimated from timing.", True)

    export_url: str | None = _setting(
        "export", str, MONITORING,
        "Send live figures and the result to this OTLP/HTTP URL, or to a Pushgateway's /metrics/job/NAME.",
        parse=values.http_url, is_secret=True)
    traceparent: bool | None = _setting(
        "traceparent", bool, MONITORING, "Send a W3C traceparent with each request, to find it in the server's traces.",
        parse=lambda _, is_on: is_on or None, is_workload=True)

    workers: int | None = _setting(
        "workers", _whole_number(0, 256), WORKERS,
        "Load-generating processes on this machine. Default: as many as the rate needs, or 0 with remote workers.")
    remote_workers: int = _setting(
        "remote_workers", _whole_number(0, 1000), WORKERS, "How many workers will join with `bench worker`.", 0)
    master: tuple[str, int] = _setting(
        "master", str, WORKERS, "HOST[:PORT] on which to wait for remote workers. Default: 127.0.0.1:5557.",
        ("127.0.0.1", values.MASTER_PORT), parse=values.host_and_port)
    join_timeout_s: float = _setting(
        "join_timeout", _Time, WORKERS, "How long each trial waits for remote workers. Default: 1m.", 60.0,
        parse=values.seconds)
    # fmt: on

    given: frozenset[str] = frozenset()
    """The keys of the settings that were given, as opposed to left at their defaults."""

    axes: Mapping[str, list[Any]] = field(default_factory=dict)
    """The settings that were given as lists, for a sweep, each with its values as the user wrote them."""

    wrong_rate: str | None = None
    """The clause or tolerance on wrong replies, once it has been taken out of `slos` and `tolerances`."""

    judges_default_lengths: bool = False
    """Whether an SLO or a capacity would be judged on lengths that the user did not choose."""

    @classmethod
    def of(cls, **settings: object) -> "Plan":
        """Parse settings as users write them, such as `duration="10s"`."""
        parsed, given = {}, {key: value for key, value in checked(settings).items() if value != []}
        for key, value in given.items():
            parse = SETTINGS[key].parse
            parsed[FIELD_NAMES[key]] = parse(flag_name(key), value) if parse else value
        return cls(**parsed, given=frozenset(given))  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        if len(PACE_KEYS & {*self.given, *self.axes}) > 1:
            raise InputError("--rate, --load and --concurrency each set the pace: give only one")
        if self.tenant and (self.load or self.concurrency or "concurrency" in self.axes):
            raise InputError("--tenant says whose rate is set, so leave out --load and --concurrency")
        if self.image_size and not self.images:
            raise InputError("--image-size needs --images, the number of images in each request")
        if self.slo_window_s and not (self.slos and 1 <= (self.duration_s or 0) / self.slo_window_s <= MAX_WINDOWS):
            raise InputError(f"--slo-window needs --slo, and a --duration of 1 to {MAX_WINDOWS:,} such windows")
        if "master" in self.given and not self.remote_workers:
            raise InputError("--master is where other machines join: give their number with --remote-workers")

    def with_defaults(self, defaults: "Plan") -> "Plan":
        """Take from `defaults` each setting that was given there and not here."""
        keys = defaults.given - overridden_by(self.given)
        return replace(self, **{FIELD_NAMES[key]: defaults.value_of(key) for key in keys}, given=self.given | keys)

    def timeout_for(self, longest_s: float) -> float:
        """The time limit of requests that may take this long on a healthy target. The user's own stays as it is."""
        if "timeout" in self.given:
            return self.timeout_s
        return max(self.timeout_s, min(round(TIMEOUT_FACTOR * longest_s), LONGEST_DEFAULT_TIMEOUT_S))

    def value_of(self, key: str) -> Any:
        return getattr(self, FIELD_NAMES[key])

    @property
    def local_workers(self) -> int:
        return int(not self.remote_workers) if self.workers is None else self.workers


SETTINGS: dict[str, Setting] = {
    each.metadata["setting"].key: each.metadata["setting"] for each in fields(Plan) if each.metadata
}
FIELD_NAMES: dict[str, str] = {each.metadata["setting"].key: each.name for each in fields(Plan) if each.metadata}
WORKLOAD_KEYS = [key for key, setting in SETTINGS.items() if setting.is_workload]


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def overridden_by(keys: frozenset[str]) -> frozenset[str]:
    """The keys whose defaults no longer apply once these keys are given."""
    return keys.union(*(group for group in LINKED_KEYS if group & keys))


def checked(given: Mapping[str, object], lists: Container[str] = ()) -> dict[str, Any]:
    """Check each setting's name and type, and drop those that are None.

    The keys in `lists` take several values, in a list or joined by commas, and always come back as lists.
    """
    settings = {}
    for key, value in given.items():
        if key not in SETTINGS:
            raise unknown("setting", key, SETTINGS)
        if value is not None:
            try:
                kind, plain = SETTINGS[key].type, _without_path_objects(value)
                settings[key] = _as_list(plain, kind) if key in lists else msgspec.convert(plain, kind)
            except msgspec.ValidationError as error:
                raise InputError(f"{flag_name(key)} is not valid: {str(error).replace('`', '').lower()}") from None
    return settings


def _as_list(given: object, kind: Any) -> list[Any]:
    items = given if isinstance(given, list) else [given]
    parts = [part for each in items for part in (map(str.strip, each.split(",")) if isinstance(each, str) else [each])]
    return [msgspec.convert(each, kind, strict=False) for each in parts]


def _without_path_objects(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_without_path_objects, value))
    return fspath(value) if isinstance(value, PathLike) else value
