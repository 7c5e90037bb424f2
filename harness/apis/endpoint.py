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
from harness.apis.redaction import HIDDEN, Redactor, encodings, is_credential, query_secrets
from harness.errors import InputError

EXTRA_BODY_VARIABLE, QUERY_VARIABLE = "BATCHLENS_EXTRA_BODY", "BATCHLENS_QUERY"
OWN_HEADERS = ("content-length", "transfer-encoding", "x-request-id")
MAX_MESSAGE_CHARACTERS, MAX_SEARCHED_CHARACTERS = 300, 20_000


class SecretNames(Struct, frozen=True):
    """Which secrets were removed from an endpoint, and must be restored from the environment."""

    headers: tuple[str, ...] = ()
    extra_body: bool = False
    query: bool = False


class Endpoint(Struct, frozen=True, kw_only=True, dict=True):
    """Any value in a header or in the query, and any text in the extra body, may be a secret."""

    origin: str
    query: str = ""
    stream: bool = True
    ignore_eos: bool = False
    max_tokens_field: str = "max_tokens"
    headers: dict[str, str] = {}
    extra_body: dict[str, Any] = {}
    ca_pem: str | None = None
    insecure: bool = False

    @property
    def address(self) -> tuple[str, int]:
        url = urlsplit(self.origin)
        return url.hostname or "", url.port or (443 if self.uses_tls else 80)

    @property
    def uses_tls(self) -> bool:
        return self.origin.startswith(("https:", "grpcs:"))

    @property
    def is_loopback(self) -> bool:
        return self.address[0] in ("localhost", "::1") or self.address[0].startswith("127.")

    @property
    def is_grpc(self) -> bool:
        return self.origin.startswith("grpc")

    @property
    def keys(self) -> list[str]:
        """The values of the headers and of the query that hold credentials."""
        return [value for name, value in self.headers.items() if is_credential(name)] + query_secrets(self.query)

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
        if for_http2:
            context.set_alpn_protocols(["h2"])
        if self.insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    @cached_property
    def redact(self) -> Redactor:
        """Removes secrets, which a server may echo, from a message that will be stored or shown."""
        in_body = [text for name, value in self.extra_body.items() if is_credential(name) for text in texts_in(value)]
        return Redactor(texts_in([self.headers, self.extra_body]), self.keys + in_body)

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
        }

    def without_secrets(self) -> tuple["Endpoint", SecretNames]:
        secret_names = SecretNames(tuple(self.headers), any(texts_in(self.extra_body)), bool(query_secrets(self.query)))
        extra_body, query = {} if secret_names.extra_body else self.extra_body, "" if secret_names.query else self.query
        return replace(self, headers={}, extra_body=extra_body, query=query), secret_names

    def with_secrets(self, secret_names: SecretNames, environment: Mapping[str, str]) -> "Endpoint":
        for name in secret_names.headers:
            if header_variable(name) not in environment:
                raise InputError(f"set {header_variable(name)} to the value of the {name} header")
        headers = {name: check_header(name, environment[header_variable(name)]) for name in secret_names.headers}
        if (
            not (query := environment.get(QUERY_VARIABLE, "") if secret_names.query else self.query)
            and secret_names.query
        ):
            raise InputError(f"set {QUERY_VARIABLE} to the query of the target's URL, which may hold a key")
        if not secret_names.extra_body:
            return replace(self, headers=headers, query=query)
        try:
            extra_body = msgspec.json.decode(environment.get(EXTRA_BODY_VARIABLE, ""), type=dict[str, Any])
        except msgspec.DecodeError:
            raise InputError(f"set {EXTRA_BODY_VARIABLE} to the extra body's JSON, whose text may be secret") from None
        return replace(self, headers=headers, extra_body=extra_body, query=query)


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
