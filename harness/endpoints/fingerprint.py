"""Identifies the settings that shape a target's requests and server, without storing a value that may be a secret."""

import hashlib
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from harness.apis.placeholders import as_string
from harness.apis.secrets import is_credential, without_secrets
from harness.endpoints.samples import sample_file_hash
from harness.endpoints.spec import Spec


def request_fingerprint(spec: Spec) -> dict[str, bool | str]:
    """Map each setting's dotted path to its value if that is true or false, and otherwise to a hash of it.

    A credential is only noted as present, so that a new key does not make a new workload.
    """
    shaping: dict[str, Any] = {"extra_body": spec.extra_body, "request": spec.request, "inputs": spec.inputs}
    shaping["samples"] = spec.samples and sample_file_hash(Path(spec.samples))
    secrets = spec.secrets()
    hashed: dict[str, bool | str] = {}
    for name, setting in shaping.items():
        if not setting:
            continue
        for path, value in _leaves(name, msgspec.to_builtins(setting)):
            if isinstance(value, bool):
                hashed[path] = value
            else:
                hashed[path] = _hash(path, "" if value in secrets else value)
    plain = {"stream": spec.stream is not False, "ignore_eos": bool(spec.ignore_eos)}
    return {**plain, "max_tokens_field": spec.max_tokens_field, **hashed}


def start_fingerprint(label: str, spec: Spec) -> str:
    """One hash of all that says which server is started. Credentials are left out, so a new key is no new server."""
    assert spec.start
    secrets = spec.secrets()
    texts = [as_string(each) for each in spec.start.command]
    texts += [f"--{name}={as_string(value)}" for name, value in sorted(spec.start.environment.items())]
    texts += [f"{name} {text}" for name, text in sorted(spec.start.files.items())]
    if replicas := spec.replicas:
        texts += [as_string(each) for each in (replicas.count, replicas.listed_as, *replicas.command)]
        texts += [f"--{name}={as_string(value)}" for name, value in sorted(replicas.environment.items())]
    words = [word for text in texts for word in re.split(r"[=\s]+", without_secrets(text, secrets))]
    public = ["..." if _is_key(name, word) else word for name, word in pairwise(["", *words])]
    return _hash(f"start of {label}", [public, spec.start.pin, without_secrets(spec.model or "", secrets)])


def _is_key(name: str, word: str) -> bool:
    """However short it is. A number is a key after `--api-key`, and a quantity after `--token-budget`."""
    is_name = name.startswith("-") or name.isupper() or name == "Bearer"
    if not is_name or word.startswith("--"):
        return False
    last_part = re.split(r"[-_]", name)[-1]
    return is_credential(last_part if word.isdigit() else name)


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
