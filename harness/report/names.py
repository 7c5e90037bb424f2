"""Short names for long targets, made from what differs between them. What is stored keeps the full names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from harness.store.manifest import TargetInfo

StructT = TypeVar("StructT", bound=Struct)

LONG, LONGEST_SHORT = 32, 48
"""A label of more than `LONG` characters is shortened. If what differs is over `LONGEST_SHORT`, it gets a number."""
NAMING_FIELDS = {"target", "label", "baseline", "candidate", "winner", "best", "order", "groups", "leaders"}
"""The fields of a summary or a manifest that hold labels."""
NESTING_FIELDS = {
    *("results", "comparisons", "rankings", "margin", "checks", "curves", "findings", "capacity", "one_lost"),
    *("probes", "sweep", "tuning", "confirmed", "simulated_frontier", "unconfirmed"),
    *("targets", "simulation", "predictions"),
}
"""The fields that hold structs with such fields."""


class _Label(NamedTuple):
    head: str
    """The mode, the file, the folder or the URL."""
    keys: list[str]
    """Its settings, each as `key=value`."""


def short_names(targets: Sequence[TargetInfo], simulated: Sequence[str] = ()) -> dict[str, str]:
    """The name to show for each label that needs another. `simulated` are the labels of settings that did not run."""
    copies = _copies(targets)
    labels = dict.fromkeys([*(each.label for each in targets), *simulated])
    names = _shortened([label for label in labels if label not in copies])
    for label, (original, number) in copies.items():
        names[label] = f"{names[original]} (copy {number})"
    return {label: name for label, name in names.items() if name != label}


def full_names(targets: Sequence[TargetInfo], names: Mapping[str, str]) -> dict[str, str]:
    """The target behind each short name. A copy has no entry, as its name tells."""
    copies = _copies(targets)
    return {names[each.label]: each.label for each in targets if each.label in names and each.label not in copies}


def renamed(struct: StructT, names: Mapping[str, str]) -> StructT:
    """A copy of a summary or a manifest with the short names."""
    changes = {}
    for field in struct.__struct_fields__:
        value = getattr(struct, field)
        if field in NAMING_FIELDS or field in NESTING_FIELDS:
            changes[field] = _renamed_value(value, names)
        elif field == "reason" and value:
            changes[field] = in_text(value, names)
    return replace(struct, **changes)


def in_text(text: str, names: Mapping[str, str]) -> str:
    """Put the short names in a sentence. One label may begin another, so the longest is tried first."""
    if not names:
        return text
    labels = sorted(names, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, labels)), lambda found: names[found[0]], text)


def _renamed_value(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return names.get(value, value)
    if isinstance(value, list):
        return [_renamed_value(each, names) for each in value]
    if isinstance(value, dict):
        return {key: _renamed_value(each, names) for key, each in value.items()}
    if isinstance(value, Struct):
        return renamed(cast(Any, value), names)
    return value


def _copies(targets: Sequence[TargetInfo]) -> dict[str, tuple[str, int]]:
    """A target that is given again is stored as `LABEL-2`, which would read as a part of its last setting or port."""
    copies: dict[str, tuple[str, int]] = {}
    originals: dict[str, TargetInfo] = {}
    for target in targets:
        stem, _, number = target.label.rpartition("-")
        original = originals.get(stem)
        may_be_chosen = re.fullmatch(r"[\w.-]+", target.label)  # The user may have named two targets v and v-2.
        if original and number.isdecimal() and (original.settings == target.settings or not may_be_chosen):
            copies[target.label] = stem, int(number)
        else:
            originals[target.label] = target
    return copies


def _shortened(labels: Sequence[str]) -> dict[str, str]:
    """Targets of one mode or file are shortened together, so that their names can be compared."""
    parsed = {label: _parsed(label) for label in labels}
    heads = list(dict.fromkeys(each.head for each in parsed.values()))
    names = {label: label for label in labels}
    stems = {}
    for head in heads:
        family = {label: each.keys for label, each in parsed.items() if each.head == head}
        if max(map(len, family)) <= LONG:
            continue
        shared = set.intersection(*map(set, family.values()))
        stem = _short_head(head, heads)
        if not shared and stem == head and max(map(len, family)) <= LONGEST_SHORT:
            continue  # Next to nothing could be left out.
        for label, keys in family.items():
            differing = ",".join(key for key in keys if key not in shared)
            stems[label] = stem
            if not differing:
                names[label] = stem
            else:
                names[label] = f"{stem}:{differing}" if len(heads) > 1 else differing
    uses = Counter(names.values())
    for number, label in enumerate(labels, start=1):
        if label in stems and (uses[names[label]] > 1 or len(names[label]) > LONGEST_SHORT):
            names[label] = f"{stems[label][:LONG]} #{number}"
    return names


def _parsed(label: str) -> _Label:
    if "://" in label.partition("=")[0]:
        return _Label(label, [])
    head, _, keys = label.partition(":")
    return _Label(head, re.split(r",(?=[\w.]+=)", keys) if keys else [])


def _short_head(head: str, heads: Sequence[str]) -> str:
    """A URL's host or a file's own name, or else the parts of the path that no other has."""
    parts = _path_parts(head)
    others = [_path_parts(each) for each in heads if each != head]
    if "://" in head:
        usual = parts[0]
        alike = [each for each in others if each[0] == usual]
    else:
        usual = parts[-1]
        alike = [each for each in others if each[-1] == usual]
    if not alike:
        return usual
    own = [part for part in parts if not all(part in each for each in alike)]
    return "/".join(own) or usual


def _path_parts(head: str) -> list[str]:
    path = head.rpartition("://")[2]
    return [part for part in path.split("/") if part] or [head]
