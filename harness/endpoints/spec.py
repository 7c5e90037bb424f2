"""How to reach a target. `Spec` is the format of a target file, and a bare URL is a `Spec` with only its `url`."""

import os
import re
import ssl
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from harness.apis import ApiName, api_class, check_url, locate
from harness.apis.endpoint import Endpoint, check_header
from harness.apis.placeholders import as_string, fill, names_in
from harness.apis.route import InputChoice, Location, Scalar, Template
from harness.apis.template import TEMPLATE_VALUES
from harness.endpoints.client import ControlClient
from harness.errors import InputError, unknown
from harness.settings import WORKLOAD_KEYS, Plan
from targets.settings import read_toml

PORTS = ("port", "port2", "port3")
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
FILE_KEYS = ("ca_file", "metrics_table", "batch_log", "triton_trace", "samples")


class FromEnvironment(Struct, frozen=True, forbid_unknown_fields=True):
    env: str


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

    def __post_init__(self) -> None:
        if bool(self.pause) != bool(self.resume):
            raise ValueError("give both pause and resume, or neither")
        if any(isinstance(each, str) and not each.startswith("/") for each in (self.pause, self.resume)):
            raise ValueError('pause and resume are each a route, like "/sleep", or a command, as a list of strings')


class Spec(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    url: str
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
    metrics_url: str | list[str] = []
    metrics_table: str | None = None
    batch_log: str | None = None
    triton_trace: str | None = None
    request: Template | None = None
    inputs: dict[str, InputChoice] = {}
    samples: str | None = None
    start: Start | None = None
    simulate_as: str | None = None
    settings: dict[str, Scalar] = {}

    @property
    def location(self) -> Location:
        return locate(self.url.partition("?")[0], "template" if self.request else self.api, self.model)

    @property
    def metrics_urls(self) -> list[str]:
        return [self.metrics_url] if isinstance(self.metrics_url, str) else self.metrics_url

    def endpoint(self) -> Endpoint:
        headers = {
            name: _variable(each.env) if isinstance(each, FromEnvironment) else each
            for name, each in self.headers.items()
        }
        if self.api_key_env:
            headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
            headers["Authorization"] = f"Bearer {_variable(self.api_key_env)}"
        return Endpoint(
            origin=self.location.origin,
            query=self.url.partition("?")[2],
            stream=self.stream is not False,
            ignore_eos=bool(self.ignore_eos),
            max_tokens_field=self.max_tokens_field,
            headers={name: check_header(name, value) for name, value in headers.items()},
            extra_body=self.extra_body,
            ca_pem=_certificates(self.ca_file) if self.ca_file else None,
            insecure=bool(self.insecure),
        )

    def client(self) -> ControlClient:
        if not (endpoint := self.endpoint()).is_grpc:
            return ControlClient(endpoint)
        from harness.endpoints.grpc_client import GrpcControlClient

        return GrpcControlClient(endpoint, api_class(self.location.api))

    def filled(self, values: Mapping[str, object]) -> "Spec":
        plain = fill(msgspec.to_builtins(self), values) | {"settings": self.settings}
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
        return replace(
            self.with_request_defaults(plan)._filled_from(plan, ("model", "insecure", *FILE_KEYS)),
            api_key_env=self.api_key_env if has_own_key else plan.api_key_env,
            headers={name: value for name, value in plan.headers.items() if name.lower() not in own_headers}
            | self.headers,
            metrics_url=self.metrics_urls or list(plan.metrics_urls),
        )

    def _filled_from(self, plan: Plan, keys: Iterable[str]) -> "Spec":
        return replace(self, **{key: plan.value_of(key) for key in keys if getattr(self, key) is None})

    def check(self) -> None:
        ready = self.without_ports()
        if not re.fullmatch(r'[!"$-~]*', ready.endpoint().query):
            raise InputError("a URL's query must be ASCII with no space or #: write other characters as %XX")
        for url in [*ready.metrics_urls, *([ready.start.ready] if ready.start else [])]:
            check_url("http://target" + url if url.startswith("/") else url)
        if ready.batch_log and "://" in ready.batch_log:
            check_url(ready.batch_log)
        if ready.endpoint().is_grpc and "?" in ready.url:
            raise InputError("a gRPC call has no query: send a key or other metadata with --header")
        if self.api == "template" and not self.request:
            raise InputError("the api `template` needs a target file with a [request] table")


def read_target_file(path: Path, keys: Mapping[str, str]) -> Spec:
    """`keys` come from the command line, and override the file's settings."""
    spec = read_toml(path, Spec)
    if reserved := spec.settings.keys() & {*PORTS, "folder", *TEMPLATE_VALUES} - {"model"}:
        raise InputError(f"{path}: bench fills in {{{min(reserved)}}} itself, so give that setting another name")
    for key, text in keys.items():
        if key not in (*spec.settings, *OVERRIDABLE_KEYS):
            raise unknown(f"key for {path}:", key, {*spec.settings, *OVERRIDABLE_KEYS})
        try:
            if key in spec.settings:
                kind = int | float if type(default := spec.settings[key]) in (int, float) else type(default)
                spec = replace(spec, settings=spec.settings | {key: msgspec.convert(text, kind, strict=False)})
            else:
                spec = msgspec.convert(msgspec.to_builtins(spec) | {key: text}, Spec, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"{key}={text} is not valid for {path}: {str(error).split(', got')[0].lower()}") from None
    if spec.request and isinstance(spec.request.body, str):
        try:
            spec = replace(spec, request=replace(spec.request, body=msgspec.json.decode(spec.request.body)))
        except msgspec.DecodeError as error:
            raise InputError(f'{path}: the body is not JSON: {error}; quote placeholders, as in "{{prompt}}"') from None
    _check_placeholders(path, spec)
    spec = spec.filled({**spec.settings, "folder": str(path.parent.absolute())})
    names = {key: name for key in FILE_KEYS if key not in keys and (name := getattr(spec, key)) and "://" not in name}
    return replace(spec, **{key: str(path.parent / name) for key, name in names.items()})


def _check_placeholders(path: Path, spec: Spec) -> None:
    known = {*spec.settings, "folder", *(PORTS if spec.start else ())}
    body, request_path = (spec.request.body, spec.request.path) if spec.request else (None, "")
    elsewhere = [spec.url, spec.model, spec.simulate_as, spec.metrics_url, msgspec.to_builtins(spec.start)]
    elsewhere += [spec.batch_log, spec.triton_trace]
    for value, names in ((elsewhere, known), (body, {*known, *TEMPLATE_VALUES}), (request_path, {*known, "model"})):
        for name in names_in(value) - names:
            raise InputError(f"{path}: {unknown('placeholder', name, names)}")
    for name in spec.settings.keys() - names_in(msgspec.to_builtins(spec)):
        raise InputError(
            f"{path}: nothing uses the setting {name}, so it would change nothing: write {{{name}}} where it goes"
        )


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) and name not in os.environ:  # the user may have given the key itself
        raise InputError(
            "give the name of the environment variable that holds the key, such as MY_KEY, and not the key"
        )
    if not (value := os.environ.get(name, "").strip()):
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
