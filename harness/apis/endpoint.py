"""Where and how requests are sent. Secrets reach the generator only through its environment variables."""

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
    """Which secrets were removed from an endpoint, and must be restored from the environment."""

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
        """The values of the headers that hold credentials."""
        return [value for name, value in self.headers.items() if is_credential(name)]

    @property
    def key_advice(self) -> str:
        """What to tell the user when the server rejects a request as unauthorized."""
        if self.keys:
            return "it does not accept the key that it was sent"
        return "put its key in an environment variable, and name that with --api-key-env"

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cadata=self.ca_pem)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # on from Python 3.13, and many private authorities fail it
        if self.insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    def redact(self, text: str) -> str:
        """Remove secrets, which a server may echo, from a message that will be stored or shown."""
        for secret in _encodings(list(texts_in([self.headers, self.extra_body])), shortest=4):
            text = text.replace(secret, HIDDEN)
        return text

    def excerpt(self, message: str) -> str:
        """Redact a message and then shorten it. The other order could leave half of a secret."""
        return self.redact(message)[:MAX_MESSAGE_CHARACTERS]

    def without_keys(self, data: bytes) -> bytes:
        """Remove only long credentials, from data that will be parsed. A short value might be part of a name."""
        for secret in _encodings(self.keys, shortest=12):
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
    """Whether a header or environment variable with this name is likely to hold a secret."""
    return bool(re.search(r"(?i)auth|key|token(?!s|izer)|secret|passw|cookie|credential", name))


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


def _encodings(values: list[str], shortest: int) -> list[str]:
    """Every form in which a server may echo the values, longest first.

    Each may come with or without its scheme, such as Bearer, and as plain text, escaped for JSON or quoted for a URL.
    """
    plain = {secret for value in values for secret in (value, value.rpartition(" ")[2]) if len(secret) >= shortest}
    in_json = {json.dumps(secret)[1:-1] for secret in plain}
    encoded = (
        plain | in_json | {each.replace("/", r"\/") for each in in_json} | {quote(each, safe="") for each in plain}
    )
    return sorted(encoded, key=len, reverse=True)
