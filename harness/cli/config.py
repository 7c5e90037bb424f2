"""A `--config` file: targets and settings. Paths in the file are relative to the file."""

import re
from pathlib import Path
from typing import Any

import msgspec

from harness.cli.commands import Command
from harness.errors import InputError, unknown
from harness.settings import SETTINGS, checked
from harness.traffic.catalog import built_in_profiles
from harness.values import strings
from targets.settings import MODES, path_from, read_toml


def read_config(path: Path, command: Command) -> tuple[list[str], dict[str, Any]]:
    """The settings of other commands are left out, so that one file can serve them all."""
    written = read_toml(path, dict[str, Any])
    keys = {key.replace("-", "_").lower(): value for key, value in written.items()}
    try:
        if len(keys) < len(written):
            raise InputError("a key is set twice, in two spellings: keep one")
        for key in keys.keys() - {"targets", *SETTINGS}:
            raise unknown("key", key, ["targets", *SETTINGS])
        targets = strings("targets", msgspec.convert(keys.pop("targets", []), list[str] | str))
        given = checked(keys, command.lists)
    except msgspec.ValidationError:
        raise InputError(f'{path}: targets must be a list of strings, like ["none", "dynamic"]') from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    settings: dict[str, Any] = {key: value for key, value in given.items() if key in command.settings}
    for key, value in settings.items():
        if SETTINGS[key].is_path and isinstance(value, str):
            settings[key] = _resolve(path, value)
        elif SETTINGS[key].is_path:
            settings[key] = [_resolve(path, each) for each in value]
    return [_resolve_target(path, text) for text in targets], settings


def _resolve_target(config: Path, text: str) -> str:
    found = re.fullmatch(r"(?s)([\w.-]+=)?([^:]*)(.*)", text)
    assert found
    label, name, keys = found.groups(default="")
    return text if keys.startswith("://") else label + _resolve(config, name) + keys


def _resolve(config: Path, name: str) -> str:
    """Make a path relative to the config file. The name of a mode, built-in profile or hub model is left as it is."""
    path = config.parent / path_from(name)
    if name in MODES or name in built_in_profiles() or "://" in name or config.parent == Path():
        return name
    is_file = path.suffix[1:].isalpha() or (path / "manifest.json").is_file()
    return str(path) if is_file or ("/" in name and path.exists()) else name
