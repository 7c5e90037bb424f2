"""Any other HTTP endpoint, from a target file's method, path and JSON body."""

from typing import Any
from urllib.parse import quote

import msgspec

from harness.apis.base import Api, CheckMethod, Headers, Inputs, ParsedReply, Reported, Server, Tokens
from harness.apis.endpoint import Endpoint
from harness.apis.numbers import Rows, rows_in
from harness.apis.placeholders import as_string, fill, names_in
from harness.apis.route import Location, Route, Template
from harness.errors import InputError

TEMPLATE_VALUES = ("prompt", "prompts", "messages", "max_tokens", "model", "request_id", "stream")
"""The placeholders that a body may use."""


class Templated(Api):
    converses = True

    @classmethod
    def locate(cls, origin: str, path: str, requested: type[Api] | None) -> Location | None:
        """Any path may be a template's, so this API is never inferred from a URL."""
        return Location(origin, path) if requested is cls else None

    @classmethod
    def needs_model_name(cls, template: Template | None) -> bool:
        return template is None or "model" in names_in([template.path, template.body])

    @classmethod
    def check_several_inputs(cls, name: str, label: str, template: Template | None) -> None:
        if template and "prompts" not in names_in(template.body):
            raise InputError(f'the body of {label} has one input: with --inputs-per-request, use "{{prompts}}" in it')

    @classmethod
    def request_path(cls, server: Server, model: str) -> str:
        assert server.template
        path: str = fill(server.template.path, {"model": quote(model, safe="")})
        return server.location.root.rstrip("/") + path if path else server.location.root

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
        return msgspec.json.encode(self._with_extra_body(body) if isinstance(body, dict) else body)

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        template = self._template
        if not (template.output or template.output_tokens):
            return any_reply(data, headers)
        reply = msgspec.json.decode(data)
        tokens = msgspec.convert(_at(reply, template.output_tokens), Tokens | None) if template.output_tokens else None
        output = _at(reply, template.output)
        has_output = output not in (None, "", [], {})
        return ParsedReply(
            has_output=has_output,
            text=as_string(output) if has_output and template.output else "",
            is_blank=output == "",
            reported=None if tokens is None else Reported(output_tokens=tokens),
            error=_at(reply, "error"),
        )

    @property
    def check_method(self) -> CheckMethod | None:
        """Only the template can tell the output from a time that it took, and ask for the likeliest tokens."""
        if not self._template.output:
            return None
        if not self.generates:
            return super().check_method
        return "copy" if _is_greedy([self._template.body, self._extra_body]) else None

    def numbers(self, data: bytes, headers: Headers) -> Rows:
        return rows_in(_at(msgspec.json.decode(data), self._template.output), self.inputs)


def any_reply(data: bytes, headers: Headers) -> ParsedReply:
    """Count any reply as output, unless it is empty, holds an error object, or claims to be JSON and is not."""
    try:
        return ParsedReply(has_output=True, error=_at(msgspec.json.decode(data), "error"))
    except (msgspec.DecodeError, UnicodeDecodeError):
        if data and headers.get(b"content-type", b"").startswith(b"application/json"):
            raise
        return ParsedReply(has_output=bool(data))


def _is_greedy(value: Any) -> bool:
    if isinstance(value, dict):
        return value.get("temperature") == 0 or value.get("do_sample") is False or _is_greedy(list(value.values()))
    return isinstance(value, list) and any(map(_is_greedy, value))


def _at(value: Any, path: str) -> Any:
    """Follow a path of keys and list indices, joined by dots."""
    for step in filter(None, path.split(".")):
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value
