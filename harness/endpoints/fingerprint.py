"""Identifies the settings that shape a target's requests, without storing a value that may be a secret."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from harness.apis.secrets import is_credential
from harness.endpoints.samples import sample_file_hash
from harness.endpoints.spec import Spec


def request_fingerprint(spec: Spec) -> dict[str, bool | str]:
    """Map each setting's dotted path to its value if that is true or false, and otherwise to a hash of it.

    A credential is only noted as present, so that a new key does not make a new workload.
    """
    shaping: dict[str, Any] = {"extra_body": spec.extra_body, "request": spec.request, "inputs": spec.inputs}
    shaping["samples"] = spec.samples and sample_file_hash(Path(spec.samples))
    secrets = spec.secrets()
    hashed = {
        path: value if isinstance(value, bool) else _hash(path, "" if value in secrets else value)
        for name, setting in shaping.items()
        if setting
        for path, value in _leaves(name, msgspec.to_builtins(setting))
    }
    plain = {"stream": spec.stream is not False, "ignore_eos": bool(spec.ignore_eos)}
    return {**plain, "max_tokens_field": spec.max_tokens_field, **hashed}


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from _leaves(f"{path}.{key}", "" if is_credential(key) and isinstance(each, str) else each)
    else:
        yield path, value


def _hash(path: str, value: Any) -> str:
    """The hash is slow and short, so that it is of little use for guessing the value."""
    data = msgspec.json.encode(value, order="sorted")
    return "#" + hashlib.pbkdf2_hmac("sha256", data, path.encode(), 2000, dklen=4).hex()
