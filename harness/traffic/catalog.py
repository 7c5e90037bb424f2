"""Find and read what `--profile` names: a built-in profile, a TOML file or a trace."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from harness.errors import InputError, unknown, unreadable
from harness.traffic import prompt_file, replay, trace
from harness.traffic.arrivals import BURSTINESS, Gaps
from harness.traffic.files.columns import MissingColumn, left_out_warnings
from harness.traffic.layouts import tables
from harness.traffic.layouts.files import read_sessions
from harness.traffic.layouts.session_file import SessionFile
from harness.traffic.mix import Member, Mix, files_of
from harness.traffic.profile import Profile, ProfileSettings, RowProfile, SessionProfile
from harness.traffic.rows import MAX_CLASSES, RequestClass
from harness.traffic.schedule import ONE_LABEL, Lengths
from harness.traffic.tenant import Tenant, variable_part
from harness.traffic.tokenizer import Tokenizer
from harness.traffic.trace import FileRequests, Trace, read_lengths, read_trace
from targets.settings import read_toml

ALL = ("steady", "spiky", "mixed-length")
ROLES = list(dict.fromkeys([*tables.COLUMNS, *prompt_file.COLUMNS, *replay.ROLES]))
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
    finds_rate: bool = False
    has_turns: bool = False
    raised_tenant: str | None = None

    def __post_init__(self) -> None:
        if self.arrivals and (self.arrivals == "gamma") != (self.burstiness is not None):
            raise InputError("--arrivals gamma needs --burstiness, such as 0.25, and the other arrivals take none")
        if self.burstiness is not None and not BURSTINESS[0] <= self.burstiness <= BURSTINESS[1]:
            raise InputError(
                f"--burstiness must be from {BURSTINESS[0]} to {BURSTINESS[1]}: 1 is Poisson, less is burstier"
            )
        for role in self.columns.keys() - set(ROLES):
            raise unknown("role in --columns", role, ROLES)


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
        stem = name_of(path)
        if stem in sources:
            raise InputError(f"two profiles would both be called {stem!r}: rename {name}")
        tenants = _tenants_in(path)
        if options.raised_tenant and not tenants:
            raise InputError(f"--tenant names one of a profile's [[tenants]], and {stem} has none: leave it out")
        sources[stem] = _load_mix(path, options, tokenizer) if tenants else _load_file(path, options, tokenizer)
    tenants_in_profiles(names)
    files = [each for source in sources.values() for each in files_of(source)]
    _require_use_of_columns(options, [role for each in files for role in _roles_of(each)])
    if options.trace_unit and not any(isinstance(each, Trace) or each.sessions for each in files):
        raise InputError("--trace-unit is for the times of a trace or a log, and no file here has any: leave it out")
    return sources


def tenants_in_profiles(names: Sequence[str]) -> list[Tenant]:
    """Keys and rules go by a tenant's name, so between profiles it may differ only in its traffic."""
    by_name: dict[str, Tenant] = {}
    for name in expanded(names):
        for tenant in _tenants_in(built_in_profiles().get(name, Path(name))):
            known = by_name.setdefault(variable_part(tenant.name), tenant)
            if replace(tenant, profile=known.profile, rate=known.rate) != known:
                cause = f"the tenants {known.name} and {tenant.name} differ in more than their profile and rate"
                raise InputError(f"{cause}: give them names that differ in a letter or a digit")
    return list(by_name.values())


def _is_profile(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def _tenants_in(path: Path) -> list[Tenant]:
    return read_toml(path, ProfileSettings).tenants if _is_profile(path) else []


def _load_file(path: Path, options: SourceOptions, tokenizer: Tokenizer | None) -> Profile | Trace:
    return _load_profile(path, options, tokenizer) if _is_profile(path) else _load_trace(path, options)


def _load_mix(path: Path, options: SourceOptions, tokenizer: Tokenizer | None) -> Mix:
    settings = read_toml(path, ProfileSettings)
    if settings != ProfileSettings(tenants=settings.tenants, description=settings.description):
        raise InputError(f"{path} has [[tenants]], and beside them only a description: move the rest to their profiles")
    if options.speed:
        raise InputError(f"--speed is for a trace or --replay, and {path.stem} has tenants: give it a --rate")
    names = [each.name for each in settings.tenants]
    if len(set(names)) < len(names):
        raise InputError(f"{path} has two tenants of one name: rename one")
    if options.raised_tenant and options.raised_tenant not in names:
        raise unknown("tenant", options.raised_tenant, names)
    members = [_load_member(each, path, options, tokenizer) for each in settings.tenants]
    mix = Mix.of(members, settings.description, options.raised_tenant)
    if len(mix.classes) > MAX_CLASSES:
        raise InputError(f"the tenants of {path} have {len(mix.classes)} classes, over the limit of {MAX_CLASSES}")
    return mix


def _load_member(tenant: Tenant, mix_path: Path, options: SourceOptions, tokenizer: Tokenizer | None) -> Member:
    path = built_in_profiles().get(tenant.profile, mix_path.parent / tenant.profile)
    if not path.exists():
        cause = f"the profile {tenant.profile!r} of the tenant {tenant.name} is not built in, and there is no {path}"
        raise InputError(f"{mix_path}: {cause}. The built-in ones are {', '.join(built_in_profiles())}")
    if _tenants_in(path):
        raise InputError(f"{mix_path}: the profile of {tenant.name} has tenants of its own: list them here")
    source = _load_file(path, replace(options, is_paced=True), tokenizer)
    rate_rps = tenant.rate or source.own_rps
    if not rate_rps:
        raise InputError(f"{mix_path}: the tenant {tenant.name} needs a rate, since its profile has none")
    return Member(tenant, source, rate_rps)


def _roles_of(source: Profile | Trace) -> Iterable[str]:
    if source.sessions:
        return tables.COLUMNS
    if isinstance(source, Trace | RowProfile):
        return trace.COLUMNS
    return prompt_file.COLUMNS if any(file.has_columns for file in source.prompt_files.values()) else ()


def _require_use_of_columns(options: SourceOptions, roles: Sequence[str]) -> None:
    """`roles` are those of the files that were read. Each reader checks that its file has the columns for its own."""
    for role, name in options.columns.items():
        if role not in roles:
            cause = f"the roles here are {', '.join(dict.fromkeys(roles))}" if roles else "no file here has columns"
            raise InputError(f"nothing uses --columns {role}={name}, as {cause}: leave it out")


def load_replay(path: Path, options: SourceOptions, sets_model: bool, sets_output_tokens: bool) -> Profile | Trace:
    _require_use_of_columns(options, replay.ROLES)
    try:
        log, times_s = replay.read_log(path, options.columns, options.trace_unit, sets_model, sets_output_tokens)
    except OSError as error:
        raise unreadable(path, error) from None
    advice = "If one is a time, use --columns time=KEY." if times_s is None else ""
    warnings = left_out_warnings(path, log.left_out, advice)
    if times_s is None or not times_s.any() or options.arrivals or options.burstiness:
        if not options.is_paced:
            raise InputError(f"{path} has no times to replay: give --rate or --concurrency, or --columns time=KEY")
        return _in_order(log, options, "logged requests", warnings)
    order = np.argsort(times_s, kind="stable")
    notes = ["its bodies are sent whole"]
    logged = Trace(times_s[order], log.lengths.take(order), notes, own_classes=log.classes, warnings=warnings)
    return _sped_up(logged.with_ties_settled(), options)


def name_of(path: Path) -> str:
    if path.is_dir():
        return path.resolve().name
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def _in_order(file: FileRequests, options: SourceOptions, what: str, warnings: list[str]) -> Profile:
    description = f"{len(file.lengths.item):,} {what}, sent in order"
    settings = ProfileSettings(
        lengths=[], description=description, arrivals=options.arrivals, burstiness=options.burstiness
    )
    return RowProfile(
        settings, rows=file.lengths, own_classes=file.classes, warnings=warnings, labels_lengths=file.labels_lengths
    )


def _sped_up(source: Trace, options: SourceOptions) -> Trace:
    return source.sped_up(options.speed) if options.speed else source


def _load_profile(path: Path, options: SourceOptions, tokenizer: Tokenizer | None) -> Profile:
    if options.speed:
        raise InputError(f"--speed is for a trace or --replay, and {path.stem} is a profile: give it a --rate")
    settings = read_toml(path, ProfileSettings)
    if not settings.lengths:
        raise InputError(f"{path} is not valid: it needs [[lengths]] or [[tenants]]")
    if options.arrivals or options.burstiness:
        settings = replace(settings, arrivals=options.arrivals, burstiness=options.burstiness)
    if options.prompts:
        changes = {"prompts": options.prompts, "prompt_tokens": None, "shared_prefix": None}
        settings = replace(settings, lengths=[replace(each, **changes) for each in settings.lengths])
    has_turns = options.has_turns or bool(settings.turns)
    folder = Path() if options.prompts else path.parent
    names = {each.prompts for each in settings.lengths if each.prompts}
    files = {name: prompt_file.read_prompts(name, folder, options.columns, tokenizer, has_turns) for name in names}
    for each in settings.lengths:
        if each.prompts and not each.output_tokens and np.isnan(files[each.prompts].output_tokens).any():
            raise InputError(f"{path}: {each.prompts} does not give every output's length, so set output_tokens")
    classes = [each.request_class(number, files) for number, each in enumerate(settings.lengths, 1)]
    advice = "To use a column, see --columns. To send whole bodies, use --replay."
    warnings = [text for name, file in files.items() for text in left_out_warnings(name, file.left_out, advice)]
    for name, file in files.items():
        if file.is_cut:
            warnings.append(f"only the first {len(file.turns):,} prompts of {name} are used")
    return Profile(settings, files, own_classes=classes, warnings=warnings)


def _load_trace(path: Path, options: SourceOptions) -> Profile | Trace:
    try:
        if not path.suffix and not path.exists():
            raise unknown("profile", str(path), [*built_in_profiles(), "all"])
        file = read_sessions(path, options.columns, options.trace_unit)
        source = _session_source(path, file, options) if file else _trace_or_lengths(path, options)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path given to --profile") from None
    if options.prompts or (isinstance(source, Trace) and (options.arrivals or options.burstiness)):
        cause = f"the trace {path} has its own times and lengths"
        raise InputError(f"{cause}: leave out --arrivals, --burstiness and --prompts")
    return source


def _session_source(path: Path, file: SessionFile, options: SourceOptions) -> Profile | Trace:
    """A search needs a steady load, so it draws the arrivals even of sessions that have their own."""
    table, starts_s = file.table, file.starts_s
    numbers, names = pd.factorize(np.array(file.labels or [ONE_LABEL] * len(table.sizes), object), sort=True)
    models = [name or None if file.labels_are_models else None for name in names]
    classes = [
        RequestClass(name or "unnamed", model, table.sessions) for name, model in zip(names, models, strict=True)
    ]
    firsts = table.offsets[:-1]
    rows = Lengths(table.context_tokens[firsts], table.output_tokens[firsts], numbers, np.arange(len(firsts)))
    warnings = left_out_warnings(path, file.left_out)
    is_drawn = options.finds_rate or options.arrivals or options.burstiness
    if starts_s is not None and starts_s.any() and not is_drawn:
        logged = Trace(starts_s, rows, file.notes, own_classes=classes, warnings=warnings, sessions=table)
        return _sped_up(logged.with_ties_settled(), options)
    notes = [table.description, *file.notes]
    if starts_s is not None:
        notes.append("they arrive at drawn times, and not at their own")
    if options.speed:
        table = table.sped_up(options.speed)
        notes.append(f"pauses played {options.speed:g} times as fast")
    settings = ProfileSettings(description="; ".join(notes), arrivals=options.arrivals, burstiness=options.burstiness)
    return SessionProfile(settings, rows=rows, own_classes=classes, warnings=warnings, sessions=table)


def _trace_or_lengths(path: Path, options: SourceOptions) -> Profile | Trace:
    try:
        return _sped_up(read_trace(path, options.columns, options.trace_unit), options)
    except MissingColumn as error:
        if error.role != "time" or "time" in options.columns:
            raise
        if not options.is_paced:
            raise InputError(f"{error}, or give a file with no times a --rate") from None
    file = read_lengths(path, options.columns)
    advice = "The file is read as having no times. If one of these is a time, use --columns time=NAME."
    return _in_order(file, options, "pairs of lengths", left_out_warnings(path, file.left_out, advice))
