"""Reads TOML files into msgspec structs."""

import re
import tomllib
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import inspect

from targets.keys import InputError, unknown

MAX_BYTES = 2**20
MAX_DEPTH = 32
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MAX_DEPTH}}}", re.MULTILINE)
"""The parser's time and memory grow with the square of a dotted key's parts, so these are found before it runs."""

T = TypeVar("T")


def read_toml(path: Path, kind: type[T]) -> T:
    try:
        written = _parse(path)
        return msgspec.convert(_normalise_spelling(written, inspect.type_info(kind), path), kind)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except msgspec.ValidationError as error:
        if key := re.search(r"unknown field `(.*?)`", str(error)):
            structs = msgspec.json.schema(kind)["$defs"].values()
            known = {field for struct in structs for field in struct["properties"]}
            if key[1] not in known:  # A known key is only in the wrong table, and msgspec's error says where.
                raise InputError(f"{path}: {unknown('key', key[1], known)}") from None
        raise InputError(f"{path} is not valid: {error}") from None


def _parse(path: Path) -> dict[str, object]:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text.encode()) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of 1 MiB for a TOML file")
    too_deep = InputError(f"{path} is nested over the limit of {MAX_DEPTH} levels")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        written = tomllib.loads(text)
    except ValueError as error:  # An integer of thousands of digits gives a plain one.
        raise InputError(f"{path} is not valid: {error}") from None
    except RecursionError:
        raise too_deep from None
    if _is_deeper_than(written, MAX_DEPTH):
        raise too_deep
    return written


def _is_deeper_than(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper_than(each, levels - 1) for each in inner)


def _normalise_spelling(value: object, kind: inspect.Type, path: Path) -> object:
    """Normalise the keys and literal values that the schema defines, so that they can be written in any letter case.

    Free-form data from the user, such as a request body, is left unchanged.
    """
    match kind, value:
        case inspect.UnionType(types=kinds), _:
            for each in kinds:
                value = _normalise_spelling(value, each, path)
        case inspect.StructType(fields=fields), dict(items):
            field_types = {field.encode_name: field.type for field in fields}
            normalised = {re.sub(r"[ -]", "_", key.strip().lower()): each for key, each in items.items()}
            if len(normalised) < len(items):
                raise InputError(f"{path}: a key is set twice, in two spellings: keep one")
            return {
                key: _normalise_spelling(each, field_types.get(key, inspect.AnyType()), path)
                for key, each in normalised.items()
            }
        case inspect.DictType(value_type=inner), dict(items):
            return {key: _normalise_spelling(each, inner, path) for key, each in items.items()}
        case inspect.ListType(item_type=inner), list(entries):
            return [_normalise_spelling(each, inner, path) for each in entries]
        case inspect.LiteralType(values=words), str(text):
            return next((word for word in words if str(word).lower() == text.strip().lower()), text)
    return value
