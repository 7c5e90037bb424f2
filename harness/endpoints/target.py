"""Target strings: a mode or a TOML file, each with its `:key=value,...`, or a URL; all after an optional `LABEL=`."""

import itertools
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from harness.apis.endpoint import is_credential
from harness.endpoints.spec import Spec, read_target_file
from harness.errors import InputError
from harness.options import RequestOptions
from harness.processes import Cores, available_cores, divide_cores
from targets.settings import Setup, parse_keys, parse_setup, path_from, read_toml


@dataclass(frozen=True)
class ReferenceTarget:
    """The reference server, which `bench` starts afresh for each trial."""

    label: str
    spec: Spec
    """Its URL is known only once it is up."""
    setup: Setup

    @property
    def cores(self) -> Cores:
        return divide_cores(available_cores(), self.setup.computes)


@dataclass(frozen=True)
class ExternalTarget:
    """Any other server: running already, or started for each trial by its `spec`."""

    label: str
    spec: Spec

    @property
    def cores(self) -> Cores:
        return divide_cores(available_cores(), engine_computes=False) if self.spec.start else Cores()


Target = ReferenceTarget | ExternalTarget


class _AnyFile(Struct):
    models: Any = None


def is_running_already(target: Target) -> bool:
    return isinstance(target, ExternalTarget) and not target.spec.start


def split_label(text: str) -> tuple[str | None, str]:
    named = re.fullmatch(r"([\w.-]+)=(.+)", text)
    return (named[1], named[2]) if named else (None, text)


def unused_name(stem: str, taken: Container[str]) -> str:
    numbered = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in numbered if name not in taken)


def parse_targets(texts: Sequence[str], flags: RequestOptions) -> list[Target]:
    targets: list[Target] = []
    own_specs = []
    for text in texts:
        stem, text = split_label(text)
        label = unused_name(stem or text, [target.label for target in targets])
        if own := _external_spec(text):
            (spec := own.under(flags)).check()
            own_specs.append(own)
            targets.append(ExternalTarget(label, spec))
        else:
            sent = {name: getattr(flags, name) for name in ("api", "stream", "ignore_eos", "extra_body")}
            spec = Spec(url="http://127.0.0.1", **sent)
            targets.append(ReferenceTarget(label, spec, parse_setup(text, flags.model, flags.device)))
    _check_shared_flags(own_specs, flags)
    return targets


def _external_spec(text: str) -> Spec | None:
    name, _, keys = text.partition(":")
    if name.lower().endswith(".toml"):
        path = path_from(name)
        return None if read_toml(path, _AnyFile).models else read_target_file(path, parse_keys(keys))
    if re.match(r"(localhost|[\w-]+(\.[\w-]+)+|\[.*\]):\d+(/|$)", text):
        raise InputError(f"a URL needs its scheme: write http://{text}")
    return Spec(url=text) if "://" in text else None


def _check_shared_flags(own_specs: Sequence[Spec], flags: RequestOptions) -> None:
    """A flag applies to every target that has no setting of its own, which is wrong for a key or a metrics URL."""
    hosts = set()
    for own in own_specs:
        spec = own.under(flags)
        if spec.api_key_env != own.api_key_env or any(map(is_credential, spec.headers.keys() - own.headers.keys())):
            hosts.add(re.sub(r"(:(\d+|\{\w+\}))?(/.*)?$", "", own.url.partition("://")[2].lower()))
    if len(hosts) > 1:
        cause = f"a key in a flag would go to both {' and '.join(sorted(hosts)[:2])}"
        raise InputError(f"{cause}: give each its own target file, with url and api_key_env")
    if any("://" in url for url in flags.metrics_urls) and sum(not own.metrics_urls for own in own_specs) != 1:
        raise InputError(
            "--metrics-url describes one URL or target file: with several, set metrics_url in target files"
        )
