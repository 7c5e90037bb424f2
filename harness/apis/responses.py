"""OpenAI's Responses API."""

from typing import Any

import msgspec
from msgspec import Struct

from harness.apis.base import BLANK, Headers, Inputs, ParsedReply, Reported, Tokens, with_fields
from harness.apis.openai import OpenAi

ENDS = {f"response.{status}": status for status in ("completed", "incomplete", "failed", "cancelled")}
ENDS["response.done"] = "completed"
"""The events that end a stream, and the status that each stands for."""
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
    refusal: str | None = None


class _Item(Struct, gc=False):
    type: str | None = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None

    @property
    def is_visible(self) -> bool:
        if self.type not in ("message", "reasoning"):
            return True
        return any(part.text or part.refusal for part in [*(self.content or ()), *(self.summary or ())])


class _Incomplete(Struct, gc=False):
    reason: str | None = None


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    error: Any = None
    incomplete_details: _Incomplete | None = None


class _Request(Struct, gc=False):
    store: Any = None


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
        """OpenAI keeps each request, unless it is told not to."""
        items = [{"type": "message", "role": each.role, "content": each.content} for each in inputs.prompts[0]]
        return {"input": items, "store": False}

    def logged_body(self, body: bytes, sets_model: bool, max_tokens: int | None) -> bytes:
        if msgspec.json.decode(body, type=_Request).store is None:
            body = with_fields(body, {"store": False})
        return super().logged_body(body, sets_model, max_tokens)

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        event = _decode(data)
        if event.type == TEXT_DELTA:
            return ParsedReply(True, str(event.delta)) if event.delta else BLANK
        if event.type.endswith(".delta") and event.delta:
            return ParsedReply(True, aside=str(event.delta), has_reasoning="reasoning" in event.type)
        if event.type == "error" or event.error:
            return ParsedReply(error=event.error or msgspec.json.decode(data))
        if event.type in ENDS:
            response = msgspec.json.decode(event.response, type=_Response)
            return _ending(response, response.status or ENDS[event.type], [])
        return ParsedReply() if event.type else _ending(event, event.status, event.output or [])


def _ending(response: _Response, status: str | None, output: list[_Item]) -> ParsedReply:
    """`output` is what no earlier event has carried."""
    if response.error or status == "failed":
        return ParsedReply(error=response.error or "the response failed")
    if status in ("queued", "in_progress"):
        return ParsedReply(error=f"the response is only {status}: leave out `background`")
    shown = [item.type for item in output if item.is_visible]
    usage = response.usage or _Usage()
    reported = Reported(
        usage.input_tokens, usage.output_tokens, (usage.input_tokens_details or _Details()).cached_tokens
    )
    reported.reasoning_tokens = (usage.output_tokens_details or _Details()).reasoning_tokens
    messages = [item for item in output if item.type == "message"]
    details = response.incomplete_details or _Incomplete()
    return ParsedReply(
        has_output=bool(shown),
        text="".join(part.text or "" for item in messages for part in item.content or ()),
        finish_reason=details.reason or status,
        reported=reported,
        has_reasoning="reasoning" in shown,
    )
