"""The flags that commands share, and the `Options` that they give."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from typer import Option

from harness.cli import values
from harness.errors import InputError
from harness.load.route import Api
from harness.traffic.rows import MAX_TOKENS
from targets.settings import parse_keys

if TYPE_CHECKING:
    from harness.experiment.options import Options

PACE, TIME, SIZE, SEND = "Traffic", "Timing (10, 10s, 500ms or 2m)", "Lengths", "Requests"
TRACE, EXTERNAL, SPREAD = "Traces", "External servers", "Workers"


def _flag(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **limits)


def options_from(
    default_rounds: int,
    *,
    profile: Annotated[
        list[str] | None,
        _flag(
            PACE,
            "A name from `bench profiles`, all, a .toml file or a trace. Repeatable. Default: mixed-length.",
            "--profile",
            "-p",
        ),
    ] = None,
    rate: Annotated[float | None, _flag(PACE, "Mean requests a second, in an open loop.")] = None,
    load: Annotated[
        float | None, _flag(PACE, "The rate as a fraction of the first target's probed peak. For modes: 0.8.")
    ] = None,
    concurrency: Annotated[
        int | None, _flag(PACE, "A closed loop, with this many requests in flight.", min=1, max=50_000)
    ] = None,
    arrivals: Annotated[
        Literal["poisson", "even", "gamma"] | None, _flag(PACE, "The gaps between requests. Default: the profile's.")
    ] = None,
    burstiness: Annotated[
        float | None, _flag(PACE, "Gamma gaps of this shape: 1 is Poisson, less is burstier.")
    ] = None,
    requests: Annotated[
        int | None,
        _flag(PACE, "End each trial by count. There is then no warm-up or cool-down unless given.", min=1, max=10**12),
    ] = None,
    rounds: Annotated[
        int | None, _flag(PACE, "Trials for each target. Default: 3 for compare, 1 for run.", min=1, max=1000)
    ] = None,
    seed: Annotated[int, _flag(PACE, "Fixes due times, lengths and the order of targets.", min=0, max=2**63 - 1)] = 0,
    max_requests: Annotated[int | None, _flag(PACE, "Refuse a plan that could send more.", min=1)] = None,
    duration: Annotated[str | None, _flag(TIME, "The measured window. Default: 5 to 30 s, by the rate.")] = None,
    warmup: Annotated[str | None, _flag(TIME, "Load before it. Default: a tenth of it, at least 1 s.")] = None,
    cooldown: Annotated[str | None, _flag(TIME, "The most load after it. Default: 10 s.")] = None,
    timeout: Annotated[str, _flag(TIME, "For a whole request.")] = "2m",
    prompt_tokens: Annotated[int | None, _flag(SIZE, "For every prompt.", min=1, max=MAX_TOKENS)] = None,
    output_tokens: Annotated[int | None, _flag(SIZE, "For every output.", min=1, max=MAX_TOKENS)] = None,
    length_scale: Annotated[float, _flag(SIZE, "Multiply the profile's or trace's lengths.")] = 1,
    prompts: Annotated[str | None, _flag(SIZE, "A file of prompts: JSON Lines, CSV, text or ShareGPT.")] = None,
    tokenizer: Annotated[str | None, _flag(SIZE, "A Hugging Face name or tokenizer.json, for exact lengths.")] = None,
    loop: Annotated[bool, _flag(TRACE, "Repeat it until --duration or --requests.", "--loop")] = False,
    trace_columns: Annotated[
        str, _flag(TRACE, "Other names, like time=ts,prompt=in,output=out.", show_default=False)
    ] = "",
    trace_unit: Annotated[Literal["s", "ms", "us", "ns"] | None, _flag(TRACE, "Of a numeric time column.")] = None,
    model: Annotated[str | None, _flag(SEND, "Default: tiny-decoder, or the one that a URL lists.")] = None,
    device: Annotated[str | None, _flag(SEND, "For modes: cpu (the default), auto, cuda, cuda:N or mps.")] = None,
    api: Annotated[
        Api | None,
        _flag(SEND, f"{', '.join(get_args(Api))}. Default: by the URL, else chat.", metavar="API"),
    ] = None,
    stream: Annotated[bool, _flag(SEND, "Without streaming there is no TTFT.")] = True,
    header: Annotated[list[str] | None, _flag(EXTERNAL, "'Name: value'. Never stored. Repeatable.")] = None,
    extra_body: Annotated[str, _flag(SEND, "A JSON object to merge into each request.", show_default=False)] = "{}",
    ignore_eos: Annotated[bool, _flag(SEND, "Ask for every token of each output.", "--ignore-eos")] = False,
    inputs_per_request: Annotated[
        int, _flag(SEND, "Client-side batches, for embeddings or completions. Never streamed.", min=1, max=2048)
    ] = 1,
    api_key_env: Annotated[str | None, _flag(EXTERNAL, "The environment variable that holds a bearer key.")] = None,
    ca_file: Annotated[str | None, _flag(EXTERNAL, "The certificate authority to trust, in PEM.")] = None,
    insecure: Annotated[bool, _flag(EXTERNAL, "Do not verify HTTPS certificates.", "--insecure")] = False,
    metrics_url: Annotated[
        list[str] | None, _flag(EXTERNAL, "Its Prometheus metrics, if not at /metrics. Repeat it for replicas.")
    ] = None,
    metrics_table: Annotated[str | None, _flag(EXTERNAL, "A TOML file that says how to read them.")] = None,
    workers: Annotated[
        int | None, _flag(SPREAD, "Load processes on this machine. Default: 1, or 0 with remote ones.", min=0, max=256)
    ] = None,
    remote_workers: Annotated[int, _flag(SPREAD, "How many will join with `bench worker`.", min=0, max=1000)] = 0,
    master: Annotated[
        str | None, _flag(SPREAD, "HOST[:PORT] on which to wait for them. Default: 127.0.0.1:5557.")
    ] = None,
    join_timeout: Annotated[str, _flag(SPREAD, "How long each trial waits for them.")] = "1m",
) -> "Options":
    from harness.experiment.options import Options, RequestOptions
    from harness.load.plan import Address, Workers
    from harness.traffic.catalog import SourceOptions
    from harness.traffic.schedule import LengthOverrides

    if sum(pace is not None for pace in (rate, load, concurrency)) > 1:
        raise InputError("--rate, --load and --concurrency each set the pace: give only one")
    values.positive("--length-scale", length_scale)
    if master and not remote_workers:
        raise InputError("--master is where other machines join: give their number with --remote-workers")
    address = Address(*values.host_and_port("--master", master or "127.0.0.1")) if remote_workers else Workers().master
    return Options(
        profiles=profile or ["mixed-length"],
        rate_rps=values.positive("--rate", rate),
        load=values.positive("--load", load),
        concurrency=concurrency,
        duration_s=None if duration is None else values.seconds("--duration", duration),
        warmup_s=None if warmup is None else values.seconds("--warmup", warmup, zero_allowed=True),
        cooldown_s=None if cooldown is None else values.seconds("--cooldown", cooldown, zero_allowed=True),
        requests=requests,
        loop=loop,
        timeout_s=values.seconds("--timeout", timeout),
        rounds=rounds or default_rounds,
        seed=seed,
        max_requests=max_requests,
        lengths=LengthOverrides(prompt_tokens, output_tokens, length_scale),
        sources=SourceOptions(
            arrivals=arrivals,
            burstiness=burstiness,
            prompts=prompts,
            trace_columns=parse_keys(trace_columns),
            trace_unit=trace_unit,
        ),
        tokenizer=tokenizer,
        workers=Workers(
            local=int(not remote_workers) if workers is None else workers,
            remote=remote_workers,
            master=address,
            join_timeout_s=values.seconds("--join-timeout", join_timeout),
        ),
        request=RequestOptions(
            model=model,
            device=device,
            api=api,
            stream=stream,
            ignore_eos=ignore_eos,
            inputs_per_request=inputs_per_request,
            api_key_env=api_key_env,
            ca_file=ca_file,
            insecure=insecure,
            metrics_urls=metrics_url or [],
            metrics_table=metrics_table,
            headers=values.headers(header or []),
            extra_body=values.json_object("--extra-body", extra_body),
        ),
    )


def with_shared_flags(*only: str) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Show typer the keyword arguments of `options_from`, or those named, in place of a command's `**flags`."""

    def decorate(command: Callable[..., int]) -> Callable[..., int]:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
        offered = inspect.signature(options_from).parameters.values()
        shared = [each for each in offered if each.kind is each.KEYWORD_ONLY and (not only or each.name in only)]
        command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in [*own, *shared]}
        return command

    return decorate
