"""Where and how to send, and how the secrets in that reach a load process: by its environment alone."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.errors import InputError

HEADER_VALUE = r"[\t -~]*"
EXTRA_BODY_VARIABLE = "BATCHLENS_EXTRA_BODY"


class Withheld(Struct, frozen=True):
    headers: tuple[str, ...] = ()
    extra_body: bool = False


class Endpoint(Struct, frozen=True, kw_only=True):
    """Any header value, and any text in the extra body, may be a secret."""

    base_url: str
    """Up to and including `/v1`."""
    stream: bool = True
    ignore_eos: bool = False
    headers: dict[str, str] = {}
    extra_body: dict[str, Any] = {}

    def redact(self, text: str) -> str:
        """Remove secrets, which a server may echo, from text that will be stored or shown."""
        for value in _texts([self.headers, self.extra_body]):
            for secret in (value, value.rpartition(" ")[2]):
                if len(secret) >= 4:
                    text = text.replace(secret, "[hidden]")
        return text

    def secrets_as_environment(self) -> dict[str, str]:
        headers = {header_variable(name): value for name, value in self.headers.items()}
        return headers | {EXTRA_BODY_VARIABLE: msgspec.json.encode(self.extra_body).decode()}

    def withhold(self) -> tuple["Endpoint", Withheld]:
        withheld = Withheld(tuple(self.headers), extra_body=any(_texts(self.extra_body)))
        return replace(self, headers={}, extra_body={} if withheld.extra_body else self.extra_body), withheld

    def restore(self, withheld: Withheld, environment: Mapping[str, str]) -> "Endpoint":
        headers = {name: environment.get(header_variable(name)) for name in withheld.headers}
        for name, value in headers.items():
            if value is None or not re.fullmatch(HEADER_VALUE, value.strip()):
                raise InputError(f"set {header_variable(name)} to the value of the {name} header, on one line")
        restored = replace(self, headers={name: str(value).strip() for name, value in headers.items()})
        if not withheld.extra_body:
            return restored
        try:
            extra_body = msgspec.json.decode(environment.get(EXTRA_BODY_VARIABLE, ""), type=dict[str, Any])
        except msgspec.DecodeError:
            raise InputError(
                f"set {EXTRA_BODY_VARIABLE} to the JSON of --extra-body, whose text may be secret"
            ) from None
        return replace(restored, extra_body=extra_body)


def header_variable(name: str) -> str:
    return "BATCHLENS_HEADER_" + re.sub(r"\W", "_", name).upper()


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def headers_in(environment: Mapping[str, str]) -> dict[str, str]:
    prefix = header_variable("")
    names = tuple(name.removeprefix(prefix).replace("_", "-") for name in environment if name.startswith(prefix))
    return Endpoint(base_url="").restore(Withheld(names), environment).headers
