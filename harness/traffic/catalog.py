"""Find what `--profile` names: a built-in profile, a TOML file or a trace."""

from collections.abc import Sequence
from pathlib import Path

import profiles
from harness.errors import InputError, unknown
from harness.traffic.profile import Profile
from harness.traffic.trace import Trace, read_trace
from targets.settings import read_toml

ALL = ("steady", "spiky", "mixed-length")


def load_profiles(names: Sequence[str]) -> dict[str, Profile | Trace]:
    """Keyed by the name that reports use: a file goes by its stem."""
    sources: dict[str, Profile | Trace] = {}
    for name in dict.fromkeys(each for given in names for each in (ALL if given == "all" else [given])):
        stem = Path(name).stem
        if stem in sources:
            raise InputError(f"two profiles would both be called {stem!r}: rename {name}")
        sources[stem] = _load(name)
    return sources


def _load(name: str) -> Profile | Trace:
    built_in = {path.stem: path for path in Path(profiles.__file__).parent.glob("*.toml")}
    path = built_in.get(name, Path(name))
    if path.suffix.lower() == ".toml":
        return read_toml(path, Profile)
    try:
        if not path.suffix and not path.is_file():
            raise unknown("profile", name, [*built_in, "all"])
        return read_trace(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path given to --profile") from None
