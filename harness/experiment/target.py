"""Target strings: a mode or a setup file, each with its `:key=value,...`, or a URL; all after an optional `LABEL=`."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from harness.errors import InputError
from harness.experiment.options import RequestOptions
from harness.experiment.processes import Cores, available_cores, divide_cores
from harness.load.plan import API_PATHS, Api
from targets.settings import Setup, parse_setup


@dataclass(frozen=True)
class ReferenceTarget:
    """The reference server, which `bench` starts afresh for each trial."""

    label: str
    setup: Setup

    @property
    def cores(self) -> Cores:
        return divide_cores(available_cores(), self.setup.computes)


@dataclass(frozen=True)
class UrlTarget:
    label: str
    base_url: str
    api: Api | None
    """That of the route, if the URL was given with one."""


Target = ReferenceTarget | UrlTarget


def parse_targets(texts: Sequence[str], request: RequestOptions) -> list[Target]:
    targets: list[Target] = []
    for text in texts:
        named = re.fullmatch(r"([\w.-]+)=(.+)", text)
        stem, spec = named.groups() if named else (text, text)
        numbered = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        label = next(label for label in numbered if all(label != target.label for target in targets))
        if "://" in spec:
            targets.append(_url_target(label, spec))
        elif re.match(r"(localhost|[\w-]+(\.[\w-]+)+|\[.*\]):\d+(/|$)", spec):
            raise InputError(f"a URL needs its scheme: write http://{spec}")
        else:
            targets.append(ReferenceTarget(label, parse_setup(spec, request.model, request.device)))
    return targets


def _url_target(label: str, text: str) -> UrlTarget:
    """The URL may be given without its `/v1`, with it, or with a route after it."""
    if re.search(r"://[^/]*@|[?#]", text):  # the URL itself is left out of this message
        raise InputError("a URL is stored with the results, so it cannot hold a password or a query: use --header")
    try:
        url = urlsplit(text)
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0 and not re.search(r"\s", text)
    except ValueError:
        usable = False
    if not usable or not text.isascii():
        raise InputError(f"{text!r} is not a usable URL: write one like http://localhost:8000")
    origin, path = f"{url.scheme}://{url.netloc}", url.path.rstrip("/")
    for api, route in API_PATHS.items():
        if path.endswith(route):
            return UrlTarget(label, origin + path.removesuffix(route), api)
    return UrlTarget(label, f"{origin}{path.removesuffix('/v1')}/v1", None)
