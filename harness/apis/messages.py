"""Anthropic's Messages API."""

from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import Struct

from harness.apis.base import BLANK, Headers, Inputs, ParsedReply, Reported, Tokens
from harness.apis.openai import OpenAi

SYSTEM_ROLES = ("system", "developer")


class _Details(Struct, gc=False):
    thinking_tokens: Tokens | None = None


class _Usage(Struct, gc=False):
    input_tokens: Tokens | None = None
    """It leaves out the tokens that were read from the cache or written to it."""
    cache_read_input_tokens: Tokens | None = None
    cache_creation_input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    output_tokens_details: _Details | None = None


class _Content(Struct, gc=False):
    """A block of a whole message, or the delta of an event."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Start(Struct, gc=False):
    usage: _Usage | None = None


class _Event(Struct, gc=False):
    """An event of a stream, or a whole message."""

    type: str | None = None
    delta: _Content | None = None
    message: _Start | None = None
    content: list[_Content] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Messages(OpenAi):
    route = "/messages"
    url_pattern = f"(?P<version>/v1)?{route}"
    generates = has_chat_template = converses = True
    takes_several_inputs = reports_usage_on_request = False
    length_fields = ("max_tokens",)
    headers = MappingProxyType({"anthropic-version": "2026-10-21"})

    def prompt_fields(self, inputs: Inputs) -> dict[str, object]:
        [prompt] = inputs.prompts
        system = "\n\n".join(each.content for each in prompt if each.role in SYSTEM_ROLES)
        messages = {"messages": [each for each in prompt if each.role not in SYSTEM_ROLES]}
        return {**messages, "system": system} if system else {**messages}

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        event = _decode(data)
        delta = event.delta or _Content()
        if delta.text:
            return ParsedReply(True, delta.text)
        if delta.partial_json:
            return ParsedReply(True, aside=delta.partial_json)
        if delta.text == "":
            return BLANK
        if event.error:
            return ParsedReply(error=event.error)
        if event.message and event.message.usage:  # Its count of output tokens is only a placeholder.
            return ParsedReply(reported=_prompt_counts(event.message.usage))
        reported = None
        if event.usage:
            reported = _prompt_counts(event.usage)
            reported.output_tokens = event.usage.output_tokens
            reported.reasoning_tokens = (event.usage.output_tokens_details or _Details()).thinking_tokens
        blocks = event.content or [delta]
        text = "".join(each.text or "" for each in blocks)
        thinking = "".join(each.thinking or "" for each in blocks)
        is_last = event.type == "message_stop"
        return ParsedReply(
            has_output=bool(text or thinking) or any(each.type == "tool_use" for each in blocks),
            text=text,
            aside=thinking,
            finish_reason=delta.stop_reason or event.stop_reason or ("stop" if is_last else None),
            reported=reported,
            has_reasoning=bool(thinking),
        )


def _prompt_counts(usage: _Usage) -> Reported:
    """A gateway that does not know the counts yet sends zeros."""
    tokens = sum(filter(None, [usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens]))
    return Reported(prompt_tokens=tokens, cached_tokens=usage.cache_read_input_tokens) if tokens else Reported()
