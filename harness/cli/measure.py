"""The flags that `compare` and `run` share, and the way from them to an exit code."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from harness.cli import values
from harness.cli.report import JsonFlag, show
from harness.errors import InputError

PACE, TIME, SIZE, SEND = "Traffic", "Timing (10, 10s, 500ms or 2m)", "Lengths", "Requests"
MAX_TOKENS = 1_000_000


def _flag(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **limits)


def measure(
    command: str,
    targets: list[str],
    default_rounds: int,
    *,
    profile: Annotated[
        list[str] | None,
        _flag(
            PACE,
            "steady, spiky, mixed-length (the default), all, a .toml file or a CSV trace. Repeatable.",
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
    model: Annotated[str | None, _flag(SEND, "Default: tiny-decoder, or the one that a URL lists.")] = None,
    device: Annotated[str | None, _flag(SEND, "For modes: cpu (the default), auto, cuda, cuda:N or mps.")] = None,
    api: Annotated[
        Literal["chat", "completions", "embeddings"] | None,
        _flag(SEND, "Default: chat, or embeddings for the reference server's encoders."),
    ] = None,
    stream: Annotated[bool, _flag(SEND, "Without streaming there is no TTFT.")] = True,
    header: Annotated[list[str] | None, _flag(SEND, "'Name: value', for URLs. Never stored. Repeatable.")] = None,
    extra_body: Annotated[str, _flag(SEND, "A JSON object to merge into each request.", show_default=False)] = "{}",
    ignore_eos: Annotated[bool, _flag(SEND, "Ask for every token of each output.", "--ignore-eos")] = False,
    out: Annotated[Path | None, Option(help="A new or empty folder. Default: reports/<time>-<command>.")] = None,
    as_json: JsonFlag = False,
) -> int:
    from harness.experiment.experiment import Experiment
    from harness.experiment.options import Options, RequestOptions
    from harness.report.progress import TerminalProgress
    from harness.results.folder import ResultsFolder
    from harness.traffic.schedule import LengthOverrides

    if sum(pace is not None for pace in (rate, load, concurrency)) > 1:
        raise InputError("--rate, --load and --concurrency each set the pace: give only one")
    values.positive("--length-scale", length_scale)
    options = Options(
        profiles=profile or ["mixed-length"],
        rate_rps=values.positive("--rate", rate),
        load=values.positive("--load", load),
        concurrency=concurrency,
        duration_s=None if duration is None else values.seconds("--duration", duration),
        warmup_s=None if warmup is None else values.seconds("--warmup", warmup, zero_allowed=True),
        cooldown_s=None if cooldown is None else values.seconds("--cooldown", cooldown, zero_allowed=True),
        timeout_s=values.seconds("--timeout", timeout),
        rounds=rounds or default_rounds,
        seed=seed,
        max_requests=max_requests,
        lengths=LengthOverrides(prompt_tokens, output_tokens, length_scale),
        request=RequestOptions(
            model=model,
            device=device,
            api=api,
            stream=stream,
            ignore_eos=ignore_eos,
            headers=values.headers(header or []),
            extra_body=values.json_object("--extra-body", extra_body),
        ),
    )
    progress = TerminalProgress()
    experiment = Experiment(command, targets, options, progress)
    results = ResultsFolder.create(out, command)
    try:
        experiment.run(results)
    except BaseException:
        if results.finished_trials():
            progress.say(f"Stopped early. Finished trials are kept: bench report {results.path}")
        raise
    finally:
        progress.close()
    return show(results.path, as_json)


def with_shared_flags(command: Callable[..., int]) -> Callable[..., int]:
    """Show typer the keyword arguments of `measure` in place of the command's `**flags`."""
    own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
    shared = [each for each in inspect.signature(measure).parameters.values() if each.kind is each.KEYWORD_ONLY]
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in [*own, *shared]}
    return command
