"""Reads a target file, applies the keys from the command line, and fills in its settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from harness.apis.placeholders import names_in
from harness.apis.secrets import without_secret_values
from harness.apis.template import TEMPLATE_VALUES
from harness.endpoints.spec import FILE_KEYS, PORTS, REPLICA_LIST, REPLICA_NUMBER, REPLICA_PORT, SCRATCH, Spec, resolved
from harness.errors import InputError, unknown
from targets.settings import read_toml

OVERRIDABLE_KEYS = (
    "url",
    "api",
    "model",
    "stream",
    "ignore_eos",
    "api_key_env",
    "metrics_url",
    "batch_log",
    "triton_trace",
    "samples",
)


def read_target_file(path: Path, keys: Mapping[str, str]) -> Spec:
    """`keys` come from the command line, and override the file's settings."""
    spec = read_toml(path, Spec)
    if "url" in keys:
        spec = replace(spec, urls=[])
    of_replicas = (REPLICA_LIST, REPLICA_NUMBER, REPLICA_PORT) if spec.replicas else ()
    if reserved := spec.settings.keys() & {*PORTS, "folder", *TEMPLATE_VALUES, *of_replicas} - {"model"}:
        raise InputError(f"{path}: bench fills in {{{min(reserved)}}} itself, so give that setting another name")
    for key, text in keys.items():
        if key not in (*spec.settings, *OVERRIDABLE_KEYS):
            raise unknown(f"key for {path}:", key, {*spec.settings, *OVERRIDABLE_KEYS})
        try:
            if key in spec.settings:
                kind = _kind_of(spec.settings[key])
                spec = replace(spec, settings=spec.settings | {key: msgspec.convert(text, kind, strict=False)})
            else:
                spec = msgspec.convert(msgspec.to_builtins(spec) | {key: text}, Spec, strict=False)
        except msgspec.ValidationError as error:
            shown = without_secret_values({key: text})[key]
            raise InputError(f"{key}={shown} is not valid for {path}: {str(error).split(', got')[0].lower()}") from None
    if bool(spec.url) == bool(spec.urls):
        raise InputError(f"{path}: give either `url` or, for several replicas with no router, a list of `urls`")
    urls = [spec.url] if spec.url else spec.urls
    spec = replace(spec, url=urls[0], urls=urls if len(urls) > 1 else [])
    if spec.request and isinstance(spec.request.body, str):
        try:
            spec = replace(spec, request=replace(spec.request, body=msgspec.json.decode(spec.request.body)))
        except msgspec.DecodeError as error:
            raise InputError(f'{path}: the body is not JSON: {error}; quote placeholders, as in "{{prompt}}"') from None
    _check_placeholders(path, spec)
    values = {name: resolved(each) for name, each in spec.settings.items()}
    spec = spec.filled({**values, "folder": str(path.parent.absolute())})
    files = {key: getattr(spec, key) for key in FILE_KEYS if key not in keys}
    names = {key: name for key, name in files.items() if name and "://" not in name}
    if "batch_log" not in keys:
        spec = replace(spec, batch_log=[each if "://" in each else str(path.parent / each) for each in spec.batch_logs])
    return replace(spec, **{key: str(path.parent / name) for key, name in names.items()})


def _kind_of(default: object) -> Any:
    """The type that a setting with this default takes on the command line."""
    if isinstance(default, bool):
        return bool
    return int | float if isinstance(default, int | float) else str


def _check_placeholders(path: Path, spec: Spec) -> None:
    known = {*spec.settings, "folder", *(PORTS if spec.start else ())}
    body, request_path = (spec.request.body, spec.request.path) if spec.request else (None, "")
    elsewhere = [spec.url, spec.urls, spec.model, spec.simulate_as, spec.metrics_url, spec.batch_log, spec.triton_trace]
    start, replicas = msgspec.to_builtins(spec.start), msgspec.to_builtins(spec.replicas)
    allowed = [
        (elsewhere, known),
        (start, {*known, SCRATCH, *([REPLICA_LIST] if replicas else [])}),
        (replicas, {*known, SCRATCH, REPLICA_NUMBER, REPLICA_PORT}),
        (body, {*known, *TEMPLATE_VALUES}),
        (request_path, {*known, "model"}),
    ]
    for value, names in allowed:
        for name in names_in(value) - names:
            raise InputError(f"{path}: {unknown('placeholder', name, names)}")
    if spec.replicas and REPLICA_PORT not in names_in([spec.replicas.command, spec.replicas.environment]):
        raise InputError(f"{path}: each replica needs a port of its own: write {{{REPLICA_PORT}}} in its command")
    if replicas and start and REPLICA_LIST not in names_in(start):
        raise InputError(f"{path}: the router is not told of its replicas: write {{{REPLICA_LIST}}} in [start]")
    for name in spec.settings.keys() - names_in(msgspec.to_builtins(spec)):
        raise InputError(
            f"{path}: nothing uses the setting {name}, so it would change nothing: write {{{name}}} where it goes"
        )
