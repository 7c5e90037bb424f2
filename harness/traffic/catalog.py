"""Find what `--profile` names: a built-in profile, a TOML file or a trace."""

import re
import tomllib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import msgspec

from harness.errors import InputError, unknown
from harness.traffic.profile import LengthClass, Profile, Spikes, Uniform
from harness.traffic.trace import Trace, read_trace

MAX_PROFILE_BYTES = 2**20
ALL = ("steady", "spiky", "mixed-length")


def load_profiles(names: Sequence[str]) -> dict[str, Profile | Trace]:
    """Keyed by the name that reports use: a file goes by its stem."""
    profiles: dict[str, Profile | Trace] = {}
    for name in dict.fromkeys(each for given in names for each in (ALL if given == "all" else [given])):
        stem = Path(name).stem
        if stem in profiles:
            raise InputError(f"two profiles would both be called {stem!r}: rename {name}")
        profiles[stem] = _load(name)
    return profiles


def _load(name: str) -> Profile | Trace:
    built_in = {
        file.name.removesuffix(".toml"): file for file in files("profiles").iterdir() if file.name.endswith(".toml")
    }
    if name in built_in:
        return _parse_profile(name, built_in[name].read_text(encoding="utf-8"))
    path = Path(name)
    try:
        if not path.suffix and not path.is_file():
            raise unknown("profile", name, [*built_in, "all"])
        if path.suffix.lower() != ".toml":
            return read_trace(path)
        if path.stat().st_size > MAX_PROFILE_BYTES:
            raise InputError(f"{path} is over the limit of 1 MiB for a profile: give recorded traffic as a CSV trace")
        return _parse_profile(name, path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path given to --profile") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def _parse_profile(name: str, text: str) -> Profile:
    try:
        return msgspec.convert(tomllib.loads(text), Profile)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        if key := re.search(r"unknown field `(.*?)`", str(error)):
            known = {field for kind in (Profile, LengthClass, Spikes, Uniform) for field in kind.__struct_fields__}
            raise InputError(f"{name}: {unknown('key', key[1], known - {key[1]})}") from None
        raise InputError(f"{name} is not a valid profile: {error}") from None
