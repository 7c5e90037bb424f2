"""Placeholders of the form `{name}`, inside the strings of a JSON-like value."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_]\w*)\}")  # ${NAME} is a shell variable


def fill(template: Any, values: Mapping[str, object]) -> Any:
    """Replace the placeholders named in `values`. A string that is only a placeholder takes the value's type."""
    if isinstance(template, dict):
        return {key: fill(item, values) for key, item in template.items()}
    if isinstance(template, list):
        return [fill(item, values) for item in template]
    if not isinstance(template, str):
        return template
    whole = _PLACEHOLDER.fullmatch(template)
    if whole:
        return values.get(whole[1], template)
    return _PLACEHOLDER.sub(lambda found: as_string(values.get(found[1], found[0])), template)


def as_string(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def is_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(text))


def names_in(template: object) -> set[str]:
    return {name for text in texts_in(template) for name in _PLACEHOLDER.findall(text)}


def texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
