"""OpenAI's Responses API."""

from typing import Any

import msgspec
from msgspec import Struct

from harness.apis.base import OUTPUT, Headers, Inputs, ParsedReply, Reported, Tokens
from harness.apis.openai import OpenAi

ENDS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled", "response.done")
TEXT_DELTA = "response.output_text.delta"


class _Details(Struct, gc=False):
    cached_tokens: Tokens | None = None
    reasoning_tokens: Tokens | None = None


class _Usage(Struct, gc=False):
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Part(Struct, gc=False):
    text: str | None = None


class _Item(Struct, gc=False):
    type: str | None = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None


class _Incomplete(Struct, gc=False):
    reason: str | None = None


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    error: Any = None
    incomplete_details: _Incomplete | None = None


class _Event(_Response, gc=False):
    """An event of a stream or, if it has no type, a whole response."""

    type: str = ""
    delta: Any = None
    response: msgspec.Raw = msgspec.Raw(b"{}")
    """Only the last event's is parsed."""


_decode = msgspec.json.Decoder(_Event).decode


class Responses(OpenAi):
    route = "/responses"
    url_pattern = f"(?P<version>/v1)?{route}"
    generates = has_chat_template = converses = True
    takes_several_inputs = reports_usage_on_request = False
    length_fields = ("max_output_tokens",)

    def prompt_fields(self, inputs: Inputs) -> dict[str, object]:
        return {
            "input": [{"type": "message", "role": each.role, "content": each.content} for each in inputs.prompts[0]]
        }

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        event = _decode(data)
        if event.type.endswith(".delta") and event.delta:
            return ParsedReply(has_output=True, has_reasoning=True) if "reasoning" in event.type else OUTPUT
        if event.type == "error" or event.error:
            return ParsedReply(error=event.error or msgspec.json.decode(data))
        if event.type in ENDS:
            response = msgspec.json.decode(event.response, type=_Response)
            return _ending(response, response.status or event.type.removeprefix("response."), [])
        return ParsedReply() if event.type else _ending(event, event.status, event.output or [])

    def text_in(self, data: bytes) -> str:
        event = _decode(data)
        if event.type:
            return str(event.delta) if event.type == TEXT_DELTA else ""
        messages = [item for item in event.output or () if item.type == "message"]
        return "".join(part.text or "" for item in messages for part in item.content or ())


def _ending(response: _Response, status: str | None, output: list[_Item]) -> ParsedReply:
    """`output` is what no earlier event has carried."""
    if response.error or status == "failed":
        return ParsedReply(error=response.error or "the response failed")
    if status == "cancelled":
        return ParsedReply(error="the server cancelled the response", error_cause="cancelled_by_server")
    if status in ("queued", "in_progress"):
        return ParsedReply(error=f"the response is only {status}: leave out `background`")
    if response.incomplete_details and response.incomplete_details.reason == "content_filter":
        return ParsedReply(error="the server's content filter cut the response short", error_cause="content_filter")
    shown = [item.type for item in output if item.type != "reasoning" or item.content or item.summary]
    usage = response.usage or _Usage()
    reported = Reported(
        usage.input_tokens, usage.output_tokens, (usage.input_tokens_details or _Details()).cached_tokens
    )
    reported.reasoning_tokens = (usage.output_tokens_details or _Details()).reasoning_tokens
    return ParsedReply(bool(shown), finished=bool(status), reported=reported, has_reasoning="reasoning" in shown)
