"""How to reach a target. `Spec` is the format of a target file, and a bare URL is a `Spec` with only its `url`."""

import os
import re
import ssl
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from harness.apis import ApiName, api_class, check_url, locate
from harness.apis.endpoint import Endpoint, OwnFields, check_header
from harness.apis.placeholders import as_string, fill, texts_in
from harness.apis.proxy import Proxy
from harness.apis.route import InputChoice, Location, Scalar, Template
from harness.apis.secrets import SHORTEST_KEY, is_credential, query_secrets, secrets_in
from harness.endpoints.client import ControlClient
from harness.errors import InputError
from harness.settings import WORKLOAD_KEYS, Plan
from harness.traffic.tenant import FromEnvironment, Tenant

PORTS = ("port", "port2", "port3")
FILE_KEYS = ("ca_file", "client_cert", "client_key", "metrics_table", "triton_trace", "samples")
_ACCESS_KEYS = ("model", "insecure", "proxy", "replica_header", "session_header")
SCRATCH, REPLICA_LIST, REPLICA_NUMBER, REPLICA_PORT = "scratch", "replica_list", "replica", "replica_port"
"""The placeholders for a temporary folder, for all the replicas in the router's start, and for one in its own."""
MAX_REPLICAS = 64


class Start(Struct, frozen=True, forbid_unknown_fields=True):
    command: Annotated[list[Scalar], Meta(min_length=1)]
    environment: dict[str, Scalar] = {}
    ready: str = "/health"
    ready_timeout_s: Annotated[float, Meta(gt=0, le=86_400)] = 900
    stop_timeout_s: Annotated[float, Meta(ge=0, le=600)] = 4
    coexist: bool = False
    pin: bool = False
    pause: str | list[Scalar] | None = None
    resume: str | list[Scalar] | None = None
    """These two are each a route to POST to, or a command to run."""
    files: dict[Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z")], str] = {}
    """Texts to write into the scratch folder first, by their names."""

    def __post_init__(self) -> None:
        if bool(self.pause) != bool(self.resume):
            raise ValueError("give both pause and resume, or neither")
        if any(isinstance(each, str) and not each.startswith("/") for each in (self.pause, self.resume)):
            raise ValueError('pause and resume are each a route, like "/sleep", or a command, as a list of strings')

    def secrets(self) -> list[str]:
        """The credentials among the variables and the arguments of its commands."""
        found = list(secrets_in(self.environment))
        for command in (self.command, self.pause, self.resume, list(self.files.values())):
            if isinstance(command, list):
                found += _secrets_in_command(command)
        return found


class Replicas(Struct, frozen=True, forbid_unknown_fields=True):
    """The servers that are started before the router in `[start]`."""

    count: int | str
    """It is a text only until a setting has been filled in."""
    command: Annotated[list[Scalar], Meta(min_length=1)]
    environment: dict[str, Scalar] = {}
    ready: Annotated[str, Meta(pattern="^/")] = "/health"
    listed_as: Scalar = f"http://127.0.0.1:{{{REPLICA_PORT}}}"
    batch_log: str | None = None

    def secrets(self) -> list[str]:
        return [*secrets_in(self.environment), *_secrets_in_command(self.command)]


def _secrets_in_command(command: Sequence[Scalar]) -> list[str]:
    arguments = list(map(as_string, command))
    words = [word for argument in arguments for word in re.split(r"[=\s]+", argument)]
    flagged = [value for flag, value in pairwise(words) if _names_a_key(flag) and _may_be_key(value)]
    return [*secrets_in(arguments), *flagged]


def _names_a_key(word: str) -> bool:
    return (word.startswith("-") or word.isupper() or word == "Bearer") and is_credential(word)


def _may_be_key(word: str) -> bool:
    return len(word) >= 8 and not word.startswith("--")


class Spec(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    url: str = ""
    urls: list[str] = []
    """Once a file has been read, these are none or several, and `url` is the first."""
    api: ApiName | None = None
    model: str | None = None
    stream: bool | None = None
    ignore_eos: bool | None = None
    max_tokens_field: str = "max_tokens"
    api_key_env: str | None = None
    headers: dict[str, str | FromEnvironment] = {}
    extra_body: dict[str, Any] = {}
    ca_file: str | None = None
    insecure: bool | None = None
    client_cert: str | None = None
    client_key: str | None = None
    proxy: str | None = None
    replica_header: str | None = None
    session_header: str | None = None
    metrics_url: str | list[str] = []
    metrics_table: str | None = None
    batch_log: str | list[str] = []
    triton_trace: str | None = None
    request: Template | None = None
    inputs: dict[str, InputChoice] = {}
    samples: str | None = None
    start: Start | None = None
    replicas: Replicas | None = None
    simulate_as: str | None = None
    settings: dict[str, Scalar | FromEnvironment] = {}

    @property
    def location(self) -> Location:
        return locate(self.url.partition("?")[0], "template" if self.request else self.api, self.model)

    @property
    def metrics_urls(self) -> list[str]:
        return [self.metrics_url] if isinstance(self.metrics_url, str) else self.metrics_url

    @property
    def batch_logs(self) -> list[str]:
        return [self.batch_log] if isinstance(self.batch_log, str) else self.batch_log

    @property
    def at_each_url(self) -> list["Spec"]:
        return [replace(self, url=each, urls=[]) for each in self.urls] or [self]

    def endpoint(self, tenants: Iterable[Tenant] = ()) -> Endpoint:
        return Endpoint(
            origin=self.location.origin,
            origins=[each.location.origin for each in self.at_each_url] if self.urls else [],
            query=self.url.partition("?")[2],
            stream=self.stream is not False,
            ignore_eos=bool(self.ignore_eos),
            max_tokens_field=self.max_tokens_field,
            replica_header=self.replica_header and self.replica_header.lower(),
            headers=_headers(self),
            extra_body=self.extra_body,
            ca_pem=_certificates(self.ca_file) if self.ca_file else None,
            insecure=bool(self.insecure),
            client_cert=self.client_cert and str(Path(self.client_cert).absolute()),
            client_key=self.client_key and str(Path(self.client_key).absolute()),
            proxy=self.proxy,
            other_secrets=self.secrets(),
            tenants={each.name: OwnFields(_headers(each), each.extra_body) for each in tenants},
        )

    def secrets(self) -> list[str]:
        """Every secret that is known to be in this target, wherever the user put it."""
        sent = [resolved(each) for each in self.headers.values()] + query_secrets(self.url.partition("?")[2])
        found = list(secrets_in([self.extra_body, self._in_requests(), self.proxy, self.metrics_urls]))
        for name, setting in self.settings.items():
            value = resolved(setting)
            is_in_header = isinstance(value, str) and len(value) >= SHORTEST_KEY and any(value in each for each in sent)
            if isinstance(setting, FromEnvironment) or is_in_header:
                found.append(str(value))
            found += secrets_in(value, name)
        for started in filter(None, [self.start, self.replicas]):
            found += started.secrets()
        return list(dict.fromkeys(found))

    def has_secret_in_requests(self) -> bool:
        """Whether a secret is in what the routes of a trial hold, and not in the headers, query or extra body."""
        texts = list(texts_in(self._in_requests()))
        return any(secret in text for secret in self.secrets() if len(secret) >= SHORTEST_KEY for text in texts)

    def _in_requests(self) -> list[Any]:
        path = self.url.partition("?")[0].partition("://")[2].partition("/")[2]
        template = [f"http://target{self.request.path}", self.request.body] if self.request else []
        return [path, *template, {name: each.value for name, each in self.inputs.items()}]

    def client(self, endpoint: Endpoint | None = None) -> ControlClient:
        endpoint = endpoint or self.endpoint()
        if not endpoint.is_grpc:
            return ControlClient(endpoint)
        from harness.endpoints.grpc_client import GrpcControlClient

        return GrpcControlClient(endpoint, api_class(self.location.api))

    def filled(self, values: Mapping[str, object]) -> "Spec":
        plain = fill(msgspec.to_builtins(self), values) | {"settings": msgspec.to_builtins(self.settings)}
        plain["headers"] = {
            name: each if isinstance(each, dict) else as_string(each) for name, each in plain["headers"].items()
        }
        try:
            return msgspec.convert(plain, Spec)
        except msgspec.ValidationError as error:
            raise InputError(f"a setting does not fit where the target file uses it: {error}") from None

    def without_ports(self) -> "Spec":
        """Fill the port placeholders with a dummy value, for checks that run before a session has chosen ports."""
        return self.filled(dict.fromkeys(PORTS, 1)) if self.start else self

    def with_request_defaults(self, plan: Plan) -> "Spec":
        """Fill in the settings that shape a request's body from the plan. The target's own settings win."""
        return replace(
            self._filled_from(plan, set(WORKLOAD_KEYS).intersection(self.__struct_fields__)),
            extra_body={**plan.extra_body, **self.extra_body},
        )

    def with_defaults(self, plan: Plan) -> "Spec":
        """Fill in those, and also the settings for reaching an external server."""
        own_headers = {name.lower() for name in self.headers}
        has_own_key = self.api_key_env or "authorization" in own_headers
        shared_headers = {name: value for name, value in plan.headers.items() if name.lower() not in own_headers}
        return replace(
            self.with_request_defaults(plan)._filled_from(plan, (*_ACCESS_KEYS, *FILE_KEYS)),
            api_key_env=self.api_key_env if has_own_key else plan.api_key_env,
            headers=shared_headers | self.headers,
            metrics_url=self.metrics_urls or list(plan.metrics_urls),
            batch_log=self.batch_logs or list(plan.batch_logs),
        )

    def _filled_from(self, plan: Plan, keys: Iterable[str]) -> "Spec":
        return replace(self, **{key: plan.value_of(key) for key in keys if getattr(self, key) is None})

    def check(self) -> None:
        ready = self.without_ports()
        endpoint = ready.endpoint()
        if not re.fullmatch(r'[!"$-~]*', endpoint.query):
            raise InputError("a URL's query must be ASCII with no space or #: write other characters as %XX")
        urls = list(ready.metrics_urls)
        if ready.start:
            urls.append(ready.start.ready)
        for url in urls:
            check_url("http://target" + url if url.startswith("/") else url)
        for place in ready.batch_logs:
            if "://" in place:
                check_url(place)
        self._check_fleet()
        if endpoint.is_grpc and "?" in ready.url:
            raise InputError("a gRPC call has no query: send a key or other metadata with --header")
        if ready.client_key and not ready.client_cert:
            raise InputError("--client-key is the key of a certificate: give that with --client-cert")
        if ready.client_cert:
            endpoint.tls_context()
        if ready.proxy:
            Proxy.at(ready.proxy)
        if self.api == "template" and not self.request:
            raise InputError("the api `template` needs a target file with a [request] table")

    def _check_fleet(self) -> None:
        for name in filter(None, [self.replica_header, self.session_header]):
            check_header(name, "")
        if len(set(self.urls)) < len(self.urls):
            raise InputError("urls has the same address twice: list each replica once")
        if len({re.sub(r"://[^/?]*", "", each, count=1).rstrip("/") for each in self.urls}) > 1:
            raise InputError("the urls of one target may differ only in their host and port")
        if self.urls and self.triton_trace:
            raise InputError("triton_trace is the trace of one server, and this target has several urls")
        if not self.replicas:
            return
        if not self.start:
            raise InputError("[replicas] need a router: give its command in [start]")
        if type(self.replicas.count) is not int or not 1 <= self.replicas.count <= MAX_REPLICAS:
            raise InputError(f"the count of replicas must be a whole number from 1 to {MAX_REPLICAS}")


def _headers(given: Spec | Tenant) -> dict[str, str]:
    headers = {name: resolved(each) for name, each in given.headers.items()}
    if given.api_key_env:
        headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        headers["Authorization"] = f"Bearer {_variable(given.api_key_env)}"
    return {name: check_header(name, value) for name, value in headers.items()}


def resolved(given: Any) -> Any:
    """A header's or a setting's value, which may come from the environment."""
    return _variable(given.env) if isinstance(given, FromEnvironment) else given


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) and name not in os.environ:  # the user may have given the key itself
        raise InputError(
            "give the name of the environment variable that holds the key, such as MY_KEY, and not the key"
        )
    value = os.environ.get(name, "").strip()
    if not value:
        raise InputError(f"the environment variable {name} is empty or not set: set it to the key")
    return value


def _certificates(ca_file: str) -> str:
    """Read only the certificates. The file may also hold a private key, which must not be sent to workers."""
    try:
        text = Path(ca_file).read_text(errors="replace")
        pem = "\n".join(re.findall(r"(?s)-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", text))
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read a PEM certificate from {ca_file}: {error}") from None
    return pem
