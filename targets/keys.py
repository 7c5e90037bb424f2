"""Parses `key=value` settings, and checks them against the type annotations of a constructor."""

import difflib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec


class InputError(ValueError):
    """The user's input is invalid. The message is one line that names the cause and the fix."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Build the error for an unknown name. It suggests the closest known name, or else lists them all."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    fix = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    return InputError(f"unknown {kind} {name!r}: {fix}")


def path_from(text: str) -> Path:
    """Convert text to a path, and expand a leading `~`.

    The shell does not expand a `~` inside a target string or a file. A `~name` that matches no user is left as it is.
    """
    if "\0" in text:
        raise InputError(f"{text!r} is not a path")
    return Path(os.path.expanduser(text))  # noqa: PTH111


def parse_keys(text: str) -> dict[str, str]:
    keys: dict[str, str] = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise InputError(f"{item!r} is not a setting: write key=value, and join a list with +, as in 8+32")
        if key in keys:
            raise InputError(f"{key} is set twice: keep one")
        keys[key] = value
    return keys


def keys_of(constructor: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Return the constructor's parameters that can be passed by keyword. These are the keys that a user can set."""
    parameters = inspect.signature(constructor, eval_str=True).parameters.values()
    return {each.name: each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}


def arguments_for(constructor: Callable[..., object], keys: Mapping[str, object]) -> dict[str, Any]:
    """Return a value for every parameter of the constructor: the converted value from `keys`, or else the default."""
    arguments = {}
    for key, parameter in keys_of(constructor).items():
        if key in keys:
            arguments[key] = _convert(key, keys[key], _type_of(parameter))
        elif parameter.default is parameter.empty:
            raise InputError(f"{key} has no default: set it with {key}=VALUE")
        else:
            arguments[key] = parameter.default
    return arguments


def _type_of(parameter: inspect.Parameter) -> Any:
    """Return the parameter's annotation. If it has none, infer the type from its default value."""
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    if type(parameter.default) is int:
        return int | float
    return type(parameter.default) if isinstance(parameter.default, bool | float) else Any


def _convert(key: str, value: object, annotation: Any) -> object:
    is_list = isinstance(value, str) and get_origin(annotation) in (tuple, list)
    try:
        return msgspec.convert(str(value).split("+") if is_list else value, annotation, strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        if get_origin(annotation) is Literal:
            raise unknown(f"value for {key}", str(value), map(str, get_args(annotation))) from None
        expected = str(error).split(", got")[0].split(" - at")[0].replace("`", "").replace(" | null", "").lower()
        raise InputError(f"{key}={value} is not valid: {expected}") from None
