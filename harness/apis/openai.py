"""OpenAI-compatible chat, completions and embeddings."""

from typing import Any

import msgspec
from msgspec import Struct

from harness.apis.base import OUTPUT, Headers, Inputs, Meaning, Milliseconds, Protocol, Reported, Tokens
from harness.apis.endpoint import Endpoint
from harness.apis.route import Route


class OpenAi(Protocol):
    marks_its_end = True

    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        super().__init__(endpoint, route, inputs)
        self.generates = route.api != "embeddings"
        self.streamed = endpoint.stream and self.generates and inputs == 1
        self._max_tokens_field = endpoint.max_tokens_field
        self._fields: dict[str, Any] = {"model": route.model}
        if self.generates:
            self._fields["stream"] = self.streamed
            self._fields |= {"stream_options": {"include_usage": True}} if self.streamed else {}
            self._fields |= {"ignore_eos": True} if endpoint.ignore_eos else {}

    def body(self, inputs: Inputs) -> bytes:
        content: dict[str, object]
        if self._route.api == "chat":
            content = {"messages": inputs.prompts[0]}
        else:
            content = {"prompt" if self.generates else "input": inputs.texts if self.inputs > 1 else inputs.texts[0]}
        if self.generates:
            content[self._max_tokens_field] = inputs.max_tokens
        return msgspec.json.encode(self._fields | content | self._extra_body)

    def meaning(self, data: bytes, headers: Headers) -> Meaning:
        message = _decode(data)
        if message.error or message.object == "error":  # SGLang's errors can come without the wrapper
            return Meaning(error=message.error or msgspec.json.decode(data))
        has_output, finished = bool(message.data), False
        for choice in message.choices or ():
            part = choice.delta or choice.message
            has_output |= bool(choice.text or (part and (part.content or any(msgspec.structs.astuple(part)))))
            if choice.finish_reason in ("error", "abort"):
                return Meaning(error=f"the server gave the finish reason {choice.finish_reason!r}")
            finished |= bool(choice.finish_reason)
        reported = _reported(message) if message.usage or message.timings or message.metrics else None
        if has_output and self.streamed and not (finished or reported):
            return OUTPUT
        return Meaning(has_output, finished, len(message.data or message.choices or ()), reported)


class _Content(Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    tool_calls: Any = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Content | None = None
    message: _Content | None = None
    finish_reason: str | None = None


class _Embedding(Struct, gc=False):
    embedding: msgspec.Raw
    """Left unparsed."""


class _Usage(Struct, gc=False):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    prompt_tokens_details: Any = None


class _Message(Struct, gc=False):
    choices: list[_Choice] | None = None
    data: list[_Embedding] | None = None
    usage: _Usage | None = None
    timings: Any = None
    metrics: Any = None
    error: Any = None
    object: str | None = None


class _Extras(Struct, gc=False):
    """Not standard, so another server may use these names otherwise."""

    cached_tokens: Tokens | None = None
    predicted_n: Tokens | None = None  # llama.cpp's timings
    prompt_ms: Milliseconds | None = None
    predicted_ms: Milliseconds | None = None
    queue_time_ms: Milliseconds | None = None  # vLLM's metrics
    time_to_first_token_ms: Milliseconds | None = None
    generation_time_ms: Milliseconds | None = None


_decode = msgspec.json.Decoder(_Message).decode


def _reported(message: _Message) -> Reported:
    usage = message.usage or _Usage()
    reported = Reported(usage.prompt_tokens, usage.completion_tokens)
    if usage.prompt_tokens_details or message.timings or message.metrics:
        try:
            extras = msgspec.convert(
                {**(usage.prompt_tokens_details or {}), **(message.timings or message.metrics or {})}, _Extras
            )
        except (msgspec.ValidationError, TypeError):
            return reported
        reported.cached_tokens, reported.queue_ms = extras.cached_tokens, extras.queue_time_ms
        if not message.usage:
            reported.output_tokens = extras.predicted_n
        for prefill_ms, decode_ms in (
            (extras.prompt_ms, extras.predicted_ms),
            (extras.time_to_first_token_ms, extras.generation_time_ms),
        ):
            if prefill_ms is not None and decode_ms is not None:
                reported.compute_ms = prefill_ms + decode_ms
    return reported
