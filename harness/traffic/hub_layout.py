"""Which files of a Hugging Face data set make up one config and split, by its card or else by their names."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from fsspec.utils import glob_translate
from msgspec import Struct

from harness.errors import InputError
from harness.traffic.files.table import TABLE_SUFFIXES
from harness.traffic.files.text import format_suffix

SUFFIXES = (*sorted(TABLE_SUFFIXES, key=lambda suffix: suffix != ".parquet"), ".txt")
"""A data set may hold the same rows in several formats. Only the first of these that it has is read."""
METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json", "state.json")
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
SHARD = re.compile(r"data/(\w+)-[0-9]{5}-of-[0-9]{5}")
MOST_LISTED = 12

ItemT = TypeVar("ItemT")


class SplitFiles(Struct):
    split: str
    path: str | list[str]


class Config(Struct):
    """One of the `configs` in a card."""

    config_name: str | int | float
    data_files: str | list[str | SplitFiles] = []
    data_dir: str = ""
    default: bool = False


class Part(NamedTuple):
    config: str | None
    split: str | None
    files: list[str]


def part_named(files: Sequence[str], configs: Sequence[Config], config: str | None, split: str | None) -> Part:
    """Without configs in the card, a config is a folder."""
    chosen = _config_named(configs, config) if configs else Config(config or "", data_dir=config or "")
    splits = _splits_of(chosen, files)
    if not splits:
        raise _nothing_to_read(f"its config {chosen.config_name}" if chosen.config_name else "it", files)
    if split is None:
        split = "train" if "train" in splits else next(iter(splits))
    if split not in splits:
        raise InputError(f"it has no split {split!r}, only {_listed(list(splits))}")
    return Part(str(chosen.config_name) or None, split, splits[split])


def part_at(files: Sequence[str], path: str) -> Part:
    """`path` names a file, a folder or a pattern."""
    found = _readable(_matching(files, [path, f"{path}/**"]))
    if not found:
        raise _nothing_to_read(path, files)
    return Part(None, None, found)


def _config_named(configs: Sequence[Config], name: str | None) -> Config:
    by_name = {str(each.config_name): each for each in configs}
    if name is None:
        defaults = [each for each in configs if each.default or each.config_name == "default" or len(configs) == 1]
        if not defaults:
            raise InputError(
                f"it has the configs {_listed(list(by_name))}: add one, as in :config={next(iter(by_name))}"
            )
        return defaults[0]
    if name not in by_name:
        raise InputError(f"it has no config {name!r}, only {_listed(list(by_name))}")
    return by_name[name]


def _splits_of(config: Config, files: Sequence[str]) -> Mapping[str, list[str]]:
    folder = PurePosixPath(config.data_dir)
    if not config.data_files:
        return _splits_by_name(_readable(_matching(files, [str(folder / "**")])), folder)
    patterns: dict[str, list[str]] = defaultdict(list)
    for entry in _as_list(config.data_files):
        given = entry if isinstance(entry, SplitFiles) else SplitFiles("train", entry)
        patterns[given.split] += [str(folder / path) for path in _as_list(given.path)]
    splits = {split: _readable(_matching(files, own)) for split, own in patterns.items()}
    return {split: found for split, found in splits.items() if found}


def _splits_by_name(files: list[str], folder: PurePosixPath) -> Mapping[str, list[str]]:
    """If no file's name gives a split, all of them are for training."""
    splits = defaultdict(list)
    for file in files:
        split = _split_in(str(PurePosixPath(file).relative_to(folder)))
        if split:
            splits[split].append(file)
    if files and not splits:
        return {"train": files}
    return splits


def _split_in(path: str) -> str | None:
    shard = SHARD.match(path)
    if shard:
        return shard[1]
    words = set(re.split(r"[-._ /0-9]+", path))
    return next((split for split, names in SPLIT_WORDS.items() if words.intersection(names)), None)


def _matching(files: Sequence[str], patterns: Sequence[str]) -> list[str]:
    expressions = [re.compile(glob_translate(pattern)) for pattern in patterns]
    return [file for file in files if file in patterns or any(each.match(file) for each in expressions)]


def _readable(files: Sequence[str]) -> list[str]:
    by_suffix = defaultdict(list)
    for file in sorted(files):
        path = Path(file)
        is_hidden = any(part.startswith(".") for part in path.parts)
        if path.name not in METADATA and not is_hidden:
            by_suffix[format_suffix(path)].append(file)
    return next((by_suffix[suffix] for suffix in SUFFIXES if suffix in by_suffix), [])


def _nothing_to_read(what: str, files: Sequence[str]) -> InputError:
    return InputError(f"{what} has no file of Parquet, JSON, CSV or text. The data set holds {_listed(files)}")


def _as_list(given: str | list[ItemT]) -> Sequence[str | ItemT]:
    return [given] if isinstance(given, str) else given


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:MOST_LISTED])
    return f"{shown} and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else shown
