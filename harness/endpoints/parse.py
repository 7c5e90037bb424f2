"""Parse target strings.

A target is a URL, or a mode or TOML file with optional `:key=value,...` settings. It may start with `LABEL=`.
"""

import itertools
import re
from collections.abc import Container, Sequence
from typing import Any

from msgspec import Struct

from harness.apis.secrets import is_credential, without_query_secrets, without_secrets
from harness.endpoints.command import CommandTarget
from harness.endpoints.reference import ReferenceTarget
from harness.endpoints.spec import Spec
from harness.endpoints.target import Target
from harness.endpoints.target_file import read_target_file
from harness.errors import InputError
from harness.settings import Plan
from targets.settings import parse_keys, parse_setup, path_from, read_toml


class _AnyFile(Struct):
    """A TOML file with `models` is a setup of the reference server. Any other is a target file."""

    models: Any = None


def parse_targets(texts: Sequence[str], plan: Plan) -> list[Target]:
    targets: list[Target] = []
    own_specs = []
    for text in texts:
        stem, text = split_label(text)
        own = _external_spec(text)
        shown = without_secrets(stem or text, own.secrets() if own else ())
        label = unused_name(shown, [each.label for each in targets])
        if own:
            spec = own.with_defaults(plan)
            spec.check()
            own_specs.append(own)
            targets.append(CommandTarget(label, spec) if spec.start else Target(label, spec))
        else:
            if plan.samples:
                raise InputError(f"--samples is for tensors and transcriptions, and {label} takes text: see --prompts")
            spec = Spec(url="http://127.0.0.1").with_request_defaults(plan)
            targets.append(ReferenceTarget(label, spec, parse_setup(text, plan.model, plan.device)))
    _check_shared_flags(own_specs, plan)
    return targets


def split_label(text: str) -> tuple[str | None, str]:
    named = re.fullmatch(r"([\w.-]+)=(.+)", text)
    return (named[1], named[2]) if named else (None, text)


def unused_name(stem: str, taken: Container[str]) -> str:
    numbered = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in numbered if name not in taken)


def _external_spec(text: str) -> Spec | None:
    name, _, keys = text.partition(":")
    if name.lower().endswith(".toml"):
        path = path_from(name)
        return None if read_toml(path, _AnyFile).models else read_target_file(path, parse_keys(keys))
    if re.match(r"(localhost|[\w-]+(\.[\w-]+)+|\[.*\]):\d+(/|$)", text):
        raise InputError(f"a URL needs its scheme: write {without_query_secrets('http://' + text)}")
    return Spec(url=text) if "://" in text else None


def _host_of(url: str) -> str:
    return re.sub(r"(:(\d+|\{\w+\}))?([/?].*)?$", "", url.partition("://")[2].lower())


def _check_shared_flags(own_specs: Sequence[Spec], plan: Plan) -> None:
    """Refuse a key or a metrics URL in a flag if it would apply to several servers."""
    hosts = set()
    for own in own_specs:
        spec = own.with_defaults(plan)
        if spec.api_key_env != own.api_key_env or any(map(is_credential, spec.headers.keys() - own.headers.keys())):
            hosts.add(", ".join(sorted({_host_of(each.url) for each in own.at_each_url})))
    if len(hosts) > 1:
        cause = f"a key in a flag would go to both {' and '.join(sorted(hosts)[:2])}"
        raise InputError(f"{cause}: give each its own target file, with url and api_key_env")
    if any("://" in url for url in plan.metrics_urls) and sum(not own.metrics_urls for own in own_specs) != 1:
        raise InputError(
            "--metrics-url describes one URL or target file: with several, set metrics_url in target files"
        )
