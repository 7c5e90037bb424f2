"""Every setting of a run, once. Each is a flag, a key of a `--config` file and a keyword of the Python API."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast, get_args

import msgspec
from msgspec import Meta

from harness.apis.route import Api
from harness.errors import InputError, unknown
from harness.traffic.rows import MAX_TOKENS

PACE, TIME, SIZE, SEND = "Traffic", "Timing (10, 10s, 500ms or 2m)", "Lengths", "Requests"
JUDGE, TRACE, EXTERNAL, SPREAD = "Verdicts", "Traces", "External servers", "Workers"
TUNE = "Settings to try"
PACE_KEYS = ("rate", "load", "concurrency")


class Flag(NamedTuple):
    """On the command line, a setting has the first type of its union."""

    panel: str
    help: str
    commands: tuple[str, ...] = ("compare", "run", "gate", "capacity", "tune")


_Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
_Time = str | float
_Several = list[str] | str
_FIXED_RATE = ("compare", "run", "gate")


class Settings(TypedDict, total=False):
    slo: Annotated[_Several, Flag(JUDGE, "Like 'ttft.p99<500ms', 'error_rate<1%' or 'throughput>100'. Repeatable.")]
    tolerance: Annotated[
        _Several,
        Flag(JUDGE, "Like 'latency.p99=25%'. Repeatable. They replace the defaults, but for error_rate=1%.", ("gate",)),
    ]
    extend: Annotated[
        bool, Flag(JUDGE, "Double the rounds, once, if inconclusive. On by default.", ("gate", "capacity", "tune"))
    ]
    on_inconclusive: Annotated[Literal["pass", "fail"], Flag(JUDGE, "Exit with 0 or 1 in place of 3.")]
    max_rate: Annotated[float, Flag(JUDGE, "Never offer more requests a second, on average.", ("capacity",))]
    launch_rate: Annotated[float, Flag(JUDGE, "The rate expected, for headroom and replicas.", ("capacity",))]
    vary: Annotated[
        _Several, Flag(TUNE, "A key and its values, like max_wait_ms=0,2,5. Repeatable.", ("compare", "tune"))
    ]
    calibration: Annotated[
        str, Flag(TUNE, "A results folder to take step costs from, in place of a live run.", ("tune",))
    ]

    profile: Annotated[
        _Several,
        Flag(PACE, "A name from `bench profiles`, all, a .toml file or a trace. Repeatable. Default: mixed-length."),
    ]
    rate: Annotated[float, Flag(PACE, "Mean requests a second, in an open loop. For capacity, the first to try.")]
    load: Annotated[
        float,
        Flag(
            PACE,
            "The rate as a fraction of the first target's probed peak. For modes: 0.8, or 0.6 in a gate.",
            (*_FIXED_RATE, "tune"),
        ),
    ]
    concurrency: Annotated[
        int, Meta(ge=1, le=50_000), Flag(PACE, "A closed loop, with this many requests in flight.", _FIXED_RATE)
    ]
    arrivals: Annotated[
        Literal["poisson", "even", "gamma"], Flag(PACE, "The gaps between requests. Default: the profile's.")
    ]
    burstiness: Annotated[float, Flag(PACE, "Gamma gaps of this shape: 1 is Poisson, less is burstier.")]
    requests: Annotated[
        int,
        Meta(ge=1, le=10**12),
        Flag(PACE, "End each trial by count. There is then no warm-up or cool-down unless given."),
    ]
    rounds: Annotated[
        int,
        Meta(ge=1, le=1000),
        Flag(PACE, "Trials for each target. Default: 5 for a verdict, else 3 to compare, else 1."),
    ]
    seed: Annotated[
        int, Meta(ge=0, le=2**63 - 1), Flag(PACE, "Fixes due times, lengths and the order of targets. Default: 0.")
    ]
    max_requests: Annotated[int, Meta(ge=1), Flag(PACE, "Refuse a plan that could send more.")]

    duration: Annotated[_Time, Flag(TIME, "The measured window. Default: 5 to 30 s, by the rate.")]
    warmup: Annotated[_Time, Flag(TIME, "Load before it. Default: a tenth of it, at least 1 s.")]
    cooldown: Annotated[_Time, Flag(TIME, "The most load after it. Default: 10 s.")]
    timeout: Annotated[_Time, Flag(TIME, "For a whole request. Default: 2m.")]

    prompt_tokens: Annotated[_Tokens, Flag(SIZE, "For every prompt.")]
    output_tokens: Annotated[_Tokens, Flag(SIZE, "For every output.")]
    length_scale: Annotated[float, Flag(SIZE, "Multiply the profile's or trace's lengths.")]
    prompts: Annotated[str, Flag(SIZE, "A file of prompts: JSON Lines, CSV, text or ShareGPT.")]
    tokenizer: Annotated[str, Flag(SIZE, "A Hugging Face name or tokenizer.json, for exact lengths.")]

    loop: Annotated[bool, Flag(TRACE, "Repeat it until --duration or --requests.")]
    trace_columns: Annotated[str, Flag(TRACE, "Other names, like time=ts,prompt=in,output=out.")]
    trace_unit: Annotated[Literal["s", "ms", "us", "ns"], Flag(TRACE, "Of a numeric time column.")]

    model: Annotated[str, Flag(SEND, "Default: tiny-decoder, or the one that a URL lists.")]
    device: Annotated[str, Flag(SEND, "For modes: cpu (the default), auto, cuda, cuda:N or mps.")]
    api: Annotated[Api, Flag(SEND, f"{', '.join(get_args(Api))}. Default: by the URL, else chat.")]
    stream: Annotated[bool, Flag(SEND, "On by default. Without it there is no TTFT.")]
    extra_body: Annotated[str | dict[str, Any], Flag(SEND, "A JSON object to merge into each request.")]
    ignore_eos: Annotated[bool, Flag(SEND, "Ask for every token of each output.")]
    inputs_per_request: Annotated[
        int, Meta(ge=1, le=2048), Flag(SEND, "Client-side batches, for embeddings or completions. Never streamed.")
    ]

    header: Annotated[_Several, Flag(EXTERNAL, "'Name: value'. Never stored. Repeatable.")]
    api_key_env: Annotated[str, Flag(EXTERNAL, "The environment variable that holds a bearer key.")]
    ca_file: Annotated[str, Flag(EXTERNAL, "The certificate authority to trust, in PEM.")]
    insecure: Annotated[bool, Flag(EXTERNAL, "Do not verify HTTPS certificates.")]
    metrics_url: Annotated[
        _Several, Flag(EXTERNAL, "Its Prometheus metrics, if not at /metrics. Repeat it for replicas.")
    ]
    metrics_table: Annotated[str, Flag(EXTERNAL, "A TOML file that says how to read them.")]

    workers: Annotated[
        int, Meta(ge=0, le=256), Flag(SPREAD, "Load processes on this machine. Default: 1, or 0 with remote ones.")
    ]
    remote_workers: Annotated[int, Meta(ge=0, le=1000), Flag(SPREAD, "How many will join with `bench worker`.")]
    master: Annotated[str, Flag(SPREAD, "HOST[:PORT] on which to wait for them. Default: 127.0.0.1:5557.")]
    join_timeout: Annotated[_Time, Flag(SPREAD, "How long each trial waits for them. Default: 1m.")]


FLAGS: dict[str, Flag] = {key: get_args(kind)[-1] for key, kind in Settings.__annotations__.items()}


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def checked(given: Mapping[str, object]) -> Settings:
    """None stands for a setting that was not given."""
    settings = {}
    for key, value in given.items():
        if key not in FLAGS:
            raise unknown("setting", key, FLAGS)
        if value is not None:
            try:
                settings[key] = msgspec.convert(_plain(value), Settings.__annotations__[key])
            except msgspec.ValidationError as error:
                raise InputError(f"{flag_name(key)} is not valid: {str(error).replace('`', '').lower()}") from None
    return cast(Settings, settings)


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return fspath(value) if isinstance(value, PathLike) else value


def overlaid(below: Settings, above: Settings) -> Settings:
    """Any pace above replaces any below, and so with the arrivals."""
    groups = [group for group in (PACE_KEYS, ("arrivals", "burstiness")) if above.keys() & set(group)]
    kept = {key: value for key, value in below.items() if not any(key in group for group in groups)}
    return cast(Settings, {**kept, **above})


def listed(value: list[str] | str | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def as_arguments(settings: Settings) -> list[str]:
    """With `...` for what may be a secret."""
    arguments = []
    for key, value in settings.items():
        if isinstance(value, bool):
            arguments.append(flag_name(key if value else f"no_{key}"))
            continue
        for each in value if isinstance(value, list) else [value]:
            is_secret = key in ("header", "extra_body", "api_key_env") or (
                key == "metrics_url" and {*"@?#"} & {*str(each)}
            )
            text = "..." if is_secret else str(each)
            arguments += [flag_name(key), text.removesuffix(".0") if isinstance(each, float) else text]
    return arguments
