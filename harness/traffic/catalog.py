"""Find and read what `--profile` names: a built-in profile, a TOML file or a trace."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from harness.errors import InputError, unknown
from harness.traffic.arrivals import BURSTINESS, Gaps
from harness.traffic.profile import Profile, ProfileSettings, RowProfile
from harness.traffic.prompt_file import read_prompt_file
from harness.traffic.replay import read_log
from harness.traffic.rows import RequestClass
from harness.traffic.schedule import Lengths
from harness.traffic.table import MissingColumn
from harness.traffic.tokenizer import Tokenizer
from harness.traffic.trace import COLUMNS, Trace, read_lengths, read_trace
from targets.settings import read_toml

ALL = ("steady", "spiky", "mixed-length")
BUILT_IN_FOLDER = Path(__file__).parents[2] / "profiles"
"""This is a path and not an import, because a `profiles` module in the user's own program would shadow the import."""


class SourceOptions(Struct, frozen=True, kw_only=True):
    """The flags that change how profiles and traces are read."""

    arrivals: Gaps | None = None
    burstiness: float | None = None
    prompts: str | None = None
    columns: dict[str, str] = {}
    trace_unit: str | None = None
    speed: float | None = None
    is_paced: bool = False
    """Whether the user gave a pace, which a file without times needs."""
    has_turns: bool = False

    def __post_init__(self) -> None:
        if self.arrivals and (self.arrivals == "gamma") != (self.burstiness is not None):
            raise InputError("--arrivals gamma needs --burstiness, such as 0.25, and the other arrivals take none")
        if self.burstiness is not None and not BURSTINESS[0] <= self.burstiness <= BURSTINESS[1]:
            raise InputError(
                f"--burstiness must be from {BURSTINESS[0]} to {BURSTINESS[1]}: 1 is Poisson, less is burstier"
            )
        for role in self.columns.keys() - {*COLUMNS, "body"}:
            raise unknown("role in --columns", role, [*COLUMNS, "body"])


def built_in_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILT_IN_FOLDER.glob("*.toml"))}


def expanded(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(each for given in names for each in (ALL if given == "all" else [given])))


def load_profiles(
    names: Sequence[str], options: SourceOptions | None = None, tokenizer: Tokenizer | None = None
) -> dict[str, Profile | Trace]:
    """Load the profiles and traces, keyed by the name that reports use. A file is named after its stem."""
    options = options or SourceOptions()
    sources: dict[str, Profile | Trace] = {}
    for name in expanded(names):
        path = built_in_profiles().get(name, Path(name))
        if (stem := name_of(path)) in sources:
            raise InputError(f"two profiles would both be called {stem!r}: rename {name}")
        is_profile = path.suffix.lower() == ".toml"
        sources[stem] = _load_profile(path, options, tokenizer) if is_profile else _load_trace(path, options)
    return sources


def load_replay(path: Path, options: SourceOptions, sets_model: bool, sets_output_tokens: bool) -> Profile | Trace:
    log = read_log(path, options.columns, options.trace_unit, sets_model, sets_output_tokens)
    if log.times_s is None or not log.times_s.any() or options.arrivals or options.burstiness:
        if not options.is_paced:
            raise InputError(f"{path} has no times to replay: give --rate or --concurrency, or --columns time=KEY")
        return _in_order(log.rows, log.classes, options, "logged requests", [])
    order = np.argsort(log.times_s, kind="stable")
    return _sped_up(
        Trace(log.times_s[order], log.rows.take(order), log.classes, ["its bodies are sent whole"]), options
    )


def name_of(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def _in_order(
    rows: Lengths, classes: list[RequestClass], options: SourceOptions, what: str, remarks: list[str]
) -> Profile:
    description = f"{len(rows.item):,} {what}, sent in order"
    settings = ProfileSettings(
        lengths=[], description=description, arrivals=options.arrivals, burstiness=options.burstiness
    )
    return RowProfile(settings, rows=rows, row_classes=classes, remarks=remarks)


def _sped_up(trace: Trace, options: SourceOptions) -> Trace:
    if not options.speed:
        return trace
    notes = [*trace.notes, f"played {options.speed:g} times as fast"]
    return dataclasses.replace(trace, times_s=trace.times_s / options.speed, notes=notes)


def _load_profile(path: Path, options: SourceOptions, tokenizer: Tokenizer | None) -> Profile:
    if options.speed:
        raise InputError(f"--speed is for a trace or --replay, and {path.stem} is a profile: give it a --rate")
    settings = read_toml(path, ProfileSettings)
    if options.arrivals or options.burstiness:
        settings = replace(settings, arrivals=options.arrivals, burstiness=options.burstiness)
    if options.prompts:
        changes = {"prompts": options.prompts, "prompt_tokens": None, "shared_prefix": None}
        settings = replace(settings, lengths=[replace(each, **changes) for each in settings.lengths])
    count_prompts, count = (tokenizer.count_prompts, tokenizer.count) if tokenizer else (None, None)
    has_turns = options.has_turns or bool(settings.turns)
    files = {
        name: read_prompt_file(Path(name) if options.prompts else path.parent / name, count_prompts, count, has_turns)
        for name in {each.prompts for each in settings.lengths}
        if name
    }
    for each in settings.lengths:
        if each.prompts and not each.output_tokens and np.isnan(files[each.prompts].output_tokens).any():
            raise InputError(f"{path}: {each.prompts} does not give every output's length, so set output_tokens")
    return Profile(settings, files)


def _load_trace(path: Path, options: SourceOptions) -> Profile | Trace:
    try:
        if not path.suffix and not path.is_file():
            raise unknown("profile", str(path), [*built_in_profiles(), "all"])
        source = _trace_or_lengths(path, options)
    except MissingColumn as error:
        advice = "Map them with --columns time=NAME,prompt=NAME,output=NAME, or give a file with no times a --rate"
        raise InputError(f"{error}. {advice}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path given to --profile") from None
    if options.prompts or (isinstance(source, Trace) and (options.arrivals or options.burstiness)):
        cause = f"the trace {path} has its own times and lengths"
        raise InputError(f"{cause}: leave out --arrivals, --burstiness and --prompts")
    return source


def _trace_or_lengths(path: Path, options: SourceOptions) -> Profile | Trace:
    try:
        return _sped_up(read_trace(path, options.columns, options.trace_unit), options)
    except MissingColumn:
        if not options.is_paced:
            raise
    rows, classes, unread = read_lengths(path, options.columns)
    remark = f"{path} is read as having no times. If one of {', '.join(unread)} is a time, use --columns time=NAME."
    return _in_order(rows, classes, options, "pairs of lengths", [remark] * bool(unread))
