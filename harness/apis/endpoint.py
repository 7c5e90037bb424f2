"""Where and how to send, and how the secrets in that reach a load process: by its environment alone."""

import json
import re
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.apis.placeholders import texts_in
from harness.errors import InputError

EXTRA_BODY_VARIABLE = "BATCHLENS_EXTRA_BODY"
OWN_HEADERS = ("content-length", "transfer-encoding", "x-request-id")
HIDDEN = "[hidden]"
MAX_MESSAGE_CHARACTERS = 300


class SecretNames(Struct, frozen=True):
    headers: tuple[str, ...] = ()
    extra_body: bool = False


class Endpoint(Struct, frozen=True, kw_only=True):
    """Any header value, and any text in the extra body, may be a secret."""

    origin: str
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
        return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)

    @property
    def keys(self) -> list[str]:
        """The values that are surely secret."""
        return [value for name, value in self.headers.items() if is_credential(name)]

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cadata=self.ca_pem)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # on from Python 3.13, and many private authorities fail it
        if self.insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    def redact(self, text: str) -> str:
        """Remove secrets, which a server may echo, from a message that will be stored or shown."""
        for secret in _spellings(list(texts_in([self.headers, self.extra_body])), shortest=4):
            text = text.replace(secret, HIDDEN)
        return text

    def excerpt(self, message: str) -> str:
        """Cut only once it is redacted, or half a secret could be left."""
        return self.redact(message)[:MAX_MESSAGE_CHARACTERS]

    def without_keys(self, data: bytes) -> bytes:
        """For what will be parsed. A short key, or another header's value, might be part of a name there."""
        for secret in _spellings(self.keys, shortest=12):
            data = data.replace(secret.encode(), HIDDEN.encode())
        return data

    def secrets_as_environment(self) -> dict[str, str]:
        headers = {header_variable(name): value for name, value in self.headers.items()}
        return headers | {EXTRA_BODY_VARIABLE: msgspec.json.encode(self.extra_body).decode()}

    def without_secrets(self) -> tuple["Endpoint", SecretNames]:
        secret_names = SecretNames(tuple(self.headers), extra_body=any(texts_in(self.extra_body)))
        return replace(self, headers={}, extra_body={} if secret_names.extra_body else self.extra_body), secret_names

    def with_secrets(self, secret_names: SecretNames, environment: Mapping[str, str]) -> "Endpoint":
        for name in secret_names.headers:
            if header_variable(name) not in environment:
                raise InputError(f"set {header_variable(name)} to the value of the {name} header")
        headers = {name: check_header(name, environment[header_variable(name)]) for name in secret_names.headers}
        if not secret_names.extra_body:
            return replace(self, headers=headers)
        try:
            extra_body = msgspec.json.decode(environment.get(EXTRA_BODY_VARIABLE, ""), type=dict[str, Any])
        except msgspec.DecodeError:
            raise InputError(f"set {EXTRA_BODY_VARIABLE} to the extra body's JSON, whose text may be secret") from None
        return replace(self, headers=headers, extra_body=extra_body)


def is_credential(name: str) -> bool:
    """Of a header or an environment variable."""
    return bool(re.search(r"(?i)auth|key|token(?!s|izer)|secret|passw|cookie|credential", name))


def check_header(name: str, value: str) -> str:
    """Returns the value, trimmed. Messages leave it out, since it may be a key."""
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


def _spellings(values: list[str], shortest: int) -> list[str]:
    """Each value, with and without its scheme, as plain text, in JSON and in a URL; the longest first."""
    plain = {secret for value in values for secret in (value, value.rpartition(" ")[2]) if len(secret) >= shortest}
    in_json = {json.dumps(secret)[1:-1] for secret in plain}
    as_string = (
        plain | in_json | {each.replace("/", r"\/") for each in in_json} | {quote(each, safe="") for each in plain}
    )
    return sorted(as_string, key=len, reverse=True)
