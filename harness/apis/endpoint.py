"""Where and how requests are sent. Secrets reach the generator only through its environment variables."""

import re
import ssl
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.apis.placeholders import texts_in
from harness.apis.proxy import Proxy
from harness.apis.redaction import Redactor, encodings
from harness.apis.route import is_loopback
from harness.apis.secrets import HIDDEN, is_credential, query_secrets, secrets_in
from harness.errors import InputError

EXTRA_BODY_VARIABLE, QUERY_VARIABLE = "BATCHLENS_EXTRA_BODY", "BATCHLENS_QUERY"
PROXY_VARIABLE, OTHER_SECRETS_VARIABLE = "BATCHLENS_PROXY", "BATCHLENS_OTHER_SECRETS"
OWN_HEADERS = ("content-length", "transfer-encoding", "x-request-id")
MAX_MESSAGE_CHARACTERS, MAX_SEARCHED_CHARACTERS = 300, 20_000


class SecretNames(Struct, frozen=True):
    """Which secrets were removed from an endpoint, and must be restored from the environment."""

    headers: tuple[str, ...] = ()
    extra_body: bool = False
    query: bool = False
    proxy: bool = False


class Endpoint(Struct, frozen=True, kw_only=True, dict=True):
    """Any value in a header or in the query, and any text in the extra body, may be a secret."""

    origin: str
    query: str = ""
    stream: bool = True
    ignore_eos: bool = False
    max_tokens_field: str = "max_tokens"
    counts_as: str | None = None
    """The kind of server, if it can be asked for its count of tokens in every chunk."""
    shows_first_token: bool = False
    """Whether a reply of one token had a text, which shows that replies do not open with tokens that get no chunk."""
    headers: dict[str, str] = {}
    extra_body: dict[str, Any] = {}
    ca_pem: str | None = None
    insecure: bool = False
    client_cert: str | None = None
    client_key: str | None = None
    """These two are paths, so that a private key stays in its file."""
    proxy: str | None = None
    other_secrets: list[str] = []
    """The secrets that the target has elsewhere, such as in its settings. A server may echo those too."""

    @property
    def address(self) -> tuple[str, int]:
        url = urlsplit(self.origin)
        return url.hostname or "", url.port or (443 if self.uses_tls else 80)

    @property
    def uses_tls(self) -> bool:
        return self.origin.startswith(("https:", "grpcs:"))

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.address[0])

    @property
    def first_hop(self) -> tuple[str, int]:
        """The address to connect to."""
        return Proxy.at(self.proxy).address if self.proxy else self.address

    @property
    def tunnel_request(self) -> bytes:
        """What asks the proxy for a tunnel to the server, if one is needed."""
        return Proxy.at(self.proxy).tunnel_request(*self.address) if self.proxy and not self.is_forwarded else b""

    @property
    def is_forwarded(self) -> bool:
        """Whether a proxy reads each request, and passes it on."""
        return bool(self.proxy) and not (self.uses_tls or self.is_grpc)

    @cached_property
    def forces_length(self) -> bool:
        return bool(self.extra_body.get("ignore_eos", self.ignore_eos))

    @property
    def is_grpc(self) -> bool:
        return self.origin.startswith("grpc")

    @property
    def keys(self) -> list[str]:
        """The values of the headers and of the query that hold credentials."""
        return [value for name, value in self.headers.items() if is_credential(name)] + query_secrets(self.query)

    @property
    def secrets(self) -> list[str]:
        proxy_login = list(Proxy.at(self.proxy).headers.values()) if self.proxy else []
        return [*self.keys, *secrets_in(self.extra_body), *proxy_login, *self.other_secrets]

    def with_query(self, path: str) -> str:
        return f"{path}{'&' if '?' in path else '?'}{self.query}" if self.query else path

    @property
    def key_advice(self) -> str:
        """What to tell the user when the server rejects a request as unauthorized."""
        if self.keys:
            return "it does not accept the key that it was sent"
        return "put its key in an environment variable, and name that with --api-key-env"

    def tls_context(self, for_http2: bool = False) -> ssl.SSLContext:
        context = ssl.create_default_context(cadata=self.ca_pem)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # on from Python 3.13, and many private authorities fail it
        if self.client_cert:
            _load_client_certificate(context, self.client_cert, self.client_key)
        if for_http2:
            context.set_alpn_protocols(["h2"])
        if self.insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    @cached_property
    def redact(self) -> Redactor:
        """Removes secrets, which a server may echo, from a message that will be stored or shown."""
        return Redactor(texts_in([self.headers, self.extra_body]), self.secrets)

    def excerpt(self, message: str) -> str:
        """Redact a message and then shorten it. The other order could leave half of a secret."""
        return self.redact(message[:MAX_SEARCHED_CHARACTERS])[:MAX_MESSAGE_CHARACTERS]

    def without_keys(self, data: bytes) -> bytes:
        """Remove only long credentials, from data that will be parsed. A short value might be part of a name."""
        for secret in encodings(self.keys, shortest=12):
            data = data.replace(secret.encode(), HIDDEN.encode())
        return data

    def secrets_as_environment(self) -> dict[str, str]:
        headers = {header_variable(name): value for name, value in self.headers.items()}
        return headers | {
            EXTRA_BODY_VARIABLE: msgspec.json.encode(self.extra_body).decode(),
            QUERY_VARIABLE: self.query,
            PROXY_VARIABLE: self.proxy or "",
            OTHER_SECRETS_VARIABLE: "\n".join(self.other_secrets),
        }

    def without_secrets(self) -> tuple["Endpoint", SecretNames]:
        names = SecretNames(
            headers=tuple(self.headers),
            extra_body=any(texts_in(self.extra_body)),
            query=bool(query_secrets(self.query)),
            proxy=bool(self.proxy and Proxy.at(self.proxy).headers),
        )
        endpoint = replace(
            self,
            headers={},
            extra_body={} if names.extra_body else self.extra_body,
            query="" if names.query else self.query,
            proxy=None if names.proxy else self.proxy,
            other_secrets=[],
        )
        return endpoint, names

    def with_secrets(self, secret_names: SecretNames, environment: Mapping[str, str]) -> "Endpoint":
        def read(variable: str, what: str) -> str:
            if variable not in environment:
                raise InputError(f"set {variable} to {what}")
            return environment[variable]

        headers = {
            name: check_header(name, read(header_variable(name), f"the value of the {name} header"))
            for name in secret_names.headers
        }
        other_secrets = environment.get(OTHER_SECRETS_VARIABLE, "").splitlines()
        endpoint = replace(self, headers=headers, other_secrets=other_secrets)
        if secret_names.query:
            endpoint = replace(
                endpoint, query=read(QUERY_VARIABLE, "the query of the target's URL, which may hold a key")
            )
        if secret_names.proxy:
            endpoint = replace(endpoint, proxy=read(PROXY_VARIABLE, "the proxy's URL, with its password"))
        if secret_names.extra_body:
            try:
                extra_body = msgspec.json.decode(environment.get(EXTRA_BODY_VARIABLE, ""), type=dict[str, Any])
            except msgspec.DecodeError:
                raise InputError(
                    f"set {EXTRA_BODY_VARIABLE} to the extra body's JSON, whose text may be secret"
                ) from None
            endpoint = replace(endpoint, extra_body=extra_body)
        if endpoint.uses_tls:
            endpoint.tls_context()  # This machine must have the client certificate too.
        return endpoint


def _load_client_certificate(context: ssl.SSLContext, cert_path: str, key_path: str | None) -> None:
    try:
        context.load_cert_chain(cert_path, key_path, password="")  # Without a password, OpenSSL would ask for one.
    except OSError as error:
        cause = f"cannot load a client certificate and its key from {' and '.join(filter(None, [cert_path, key_path]))}"
        raise InputError(f"{cause} ({error.strerror}): both must be in PEM, and the key not encrypted") from None


def check_header(name: str, value: str) -> str:
    """Return the trimmed value. Error messages leave it out, since it may be a key."""
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not re.fullmatch(r"[\t -~]*", value.strip()):
        raise InputError("a header must be 'Name: value', on one line and in ASCII")
    if name.lower() in OWN_HEADERS:
        raise InputError(f"bench sets the header {name} for each request: leave it out")
    return value.strip()


def header_variable(name: str) -> str:
    return "BATCHLENS_HEADER_" + re.sub(r"\W", "_", name).upper()


def headers_in(environment: Mapping[str, str]) -> dict[str, str]:
    prefix = header_variable("")
    named = {
        name.removeprefix(prefix).replace("_", "-"): value
        for name, value in environment.items()
        if name.startswith(prefix)
    }
    return {name: check_header(name, value) for name, value in named.items()}
