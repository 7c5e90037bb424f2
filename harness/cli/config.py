"""A `--config` file: targets and settings. Its paths are relative to it."""

import re
from pathlib import Path
from typing import Any, cast

import msgspec

from harness.errors import InputError, unknown
from harness.settings import FLAGS, Settings, checked, listed
from harness.traffic.catalog import built_in_profiles
from targets.settings import MODES, path_from, read_toml

PATH_KEYS = ("prompts", "tokenizer", "ca_file", "metrics_table", "calibration")


def read_config(path: Path, command: str) -> tuple[list[str], Settings]:
    """The settings of other commands are left out, so that one file can serve them all."""
    written = read_toml(path, dict[str, Any])
    keys = {key.replace("-", "_").lower(): value for key, value in written.items()}
    try:
        if len(keys) < len(written):
            raise InputError("a key is set twice, in two spellings: keep one")
        for key in keys.keys() - {"targets", *FLAGS}:
            raise unknown("key", key, ["targets", *FLAGS])
        targets = listed(msgspec.convert(keys.pop("targets", []), list[str] | str))
        settings: dict[str, Any] = {
            key: value for key, value in checked(keys).items() if command in FLAGS[key].commands
        }
    except msgspec.ValidationError:
        raise InputError(f'{path}: targets must be a list of strings, like ["none", "dynamic"]') from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for key in settings.keys() & PATH_KEYS:
        settings[key] = _beside(path, settings[key])
    if "profile" in settings:
        settings["profile"] = [_beside(path, name) for name in listed(settings["profile"])]
    return [_target_beside(path, text) for text in targets], cast(Settings, settings)


def _target_beside(config: Path, text: str) -> str:
    found = re.fullmatch(r"(?s)([\w.-]+=)?([^:]*)(.*)", text)
    assert found
    return text if found[3].startswith("://") else (found[1] or "") + _beside(config, found[2]) + found[3]


def _beside(config: Path, name: str) -> str:
    """Anything but the name of a mode, a built-in profile or a model on the hub."""
    path = config.parent / path_from(name)
    if name in MODES or name in built_in_profiles() or config.parent == Path():
        return name
    is_file = path.suffix[1:].isalpha() or (path / "manifest.json").is_file()
    return str(path) if is_file or ("/" in name and path.exists()) else name
