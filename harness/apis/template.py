"""Any other HTTP endpoint, from a target file's method, path and JSON body."""

from typing import Any

import msgspec

from harness.apis.base import Headers, Inputs, Meaning, Protocol, Reported, Tokens
from harness.apis.endpoint import Endpoint
from harness.apis.placeholders import fill, names_in
from harness.apis.route import Route


class Templated(Protocol):
    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        super().__init__(endpoint, route, inputs)
        assert route.template
        self._template = route.template
        self._stream = endpoint.stream
        self.method = route.template.method
        self.generates = "max_tokens" in names_in(route.template.body)

    def body(self, inputs: Inputs) -> bytes:
        if self._template.body is None:
            return b""
        texts = inputs.texts
        values = {"prompt": texts[0], "prompts": texts, "messages": inputs.prompts[0], "max_tokens": inputs.max_tokens}
        values |= {"model": self._route.model, "request_id": inputs.request_id, "stream": self._stream}
        body = fill(self._template.body, values)
        return msgspec.json.encode(body | self._extra_body if isinstance(body, dict) else body)

    def meaning(self, data: bytes, headers: Headers) -> Meaning:
        template = self._template
        if not (template.output or template.output_tokens):
            return any_reply(data, headers)
        reply = msgspec.json.decode(data)
        tokens = msgspec.convert(_at(reply, template.output_tokens), Tokens | None) if template.output_tokens else None
        return Meaning(
            has_output=_at(reply, template.output) not in (None, "", [], {}),
            reported=None if tokens is None else Reported(output_tokens=tokens),
            error=_at(reply, "error"),
        )


def any_reply(data: bytes, headers: Headers) -> Meaning:
    """Anything is output, but for nothing, an error object, and what claims to be JSON and is not."""
    try:
        return Meaning(has_output=True, error=_at(msgspec.json.decode(data), "error"))
    except (msgspec.DecodeError, UnicodeDecodeError):
        if data and headers.get(b"content-type", b"").startswith(b"application/json"):
            raise
        return Meaning(has_output=bool(data))


def _at(value: Any, path: str) -> Any:
    """A path is keys and list indices, joined by dots."""
    for step in filter(None, path.split(".")):
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value
