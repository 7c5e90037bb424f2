"""Find and read what `--profile` names: a built-in profile, a TOML file or a trace."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from harness.errors import InputError, unknown
from harness.traffic.arrivals import BURSTINESS, Gaps
from harness.traffic.profile import Profile, ProfileSettings
from harness.traffic.prompt_file import read_prompt_file
from harness.traffic.tokenizer import Tokenizer
from harness.traffic.trace import COLUMNS, Trace, read_trace
from targets.settings import read_toml

ALL = ("steady", "spiky", "mixed-length")
BUILT_IN_FOLDER = Path(__file__).parents[2] / "profiles"
"""This is a path and not an import, because a `profiles` module in the user's own program would shadow the import."""


class SourceOptions(Struct, frozen=True, kw_only=True):
    """The flags that change how profiles and traces are read."""

    arrivals: Gaps | None = None
    burstiness: float | None = None
    prompts: str | None = None
    trace_columns: dict[str, str] = {}
    trace_unit: str | None = None

    def __post_init__(self) -> None:
        if self.arrivals and (self.arrivals == "gamma") != (self.burstiness is not None):
            raise InputError("--arrivals gamma needs --burstiness, such as 0.25, and the other arrivals take none")
        if self.burstiness is not None and not BURSTINESS[0] <= self.burstiness <= BURSTINESS[1]:
            raise InputError(
                f"--burstiness must be from {BURSTINESS[0]} to {BURSTINESS[1]}: 1 is Poisson, less is burstier"
            )
        for role in self.trace_columns.keys() - COLUMNS.keys():
            raise unknown("role in --trace-columns", role, COLUMNS)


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
        if (stem := Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem) in sources:
            raise InputError(f"two profiles would both be called {stem!r}: rename {name}")
        is_profile = path.suffix.lower() == ".toml"
        sources[stem] = _load_profile(path, options, tokenizer) if is_profile else _load_trace(path, options)
    return sources


def _load_profile(path: Path, options: SourceOptions, tokenizer: Tokenizer | None) -> Profile:
    settings = read_toml(path, ProfileSettings)
    if options.arrivals or options.burstiness:
        settings = replace(settings, arrivals=options.arrivals, burstiness=options.burstiness)
    if options.prompts:
        changes = {"prompts": options.prompts, "prompt_tokens": None, "shared_prefix": None}
        settings = replace(settings, lengths=[replace(each, **changes) for each in settings.lengths])
    counters = (tokenizer.count_prompts, tokenizer.count) if tokenizer else (None, None)
    files = {
        name: read_prompt_file(Path(name) if options.prompts else path.parent / name, *counters)
        for name in {each.prompts for each in settings.lengths}
        if name
    }
    for each in settings.lengths:
        if each.prompts and not each.output_tokens and np.isnan(files[each.prompts].output_tokens).any():
            raise InputError(f"{path}: {each.prompts} does not give every output's length, so set output_tokens")
    return Profile(settings, files)


def _load_trace(path: Path, options: SourceOptions) -> Trace:
    try:
        if not path.suffix and not path.is_file():
            raise unknown("profile", str(path), [*built_in_profiles(), "all"])
        if options.arrivals or options.burstiness or options.prompts:
            raise InputError(
                f"the trace {path} has its own times and lengths: leave out --arrivals, --burstiness and --prompts"
            )
        return read_trace(path, options.trace_columns, options.trace_unit)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path given to --profile") from None
