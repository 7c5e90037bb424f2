"""OpenAI-compatible chat, completions and embeddings: the request's bytes, and what a reply says."""

from typing import Annotated, Any
from urllib.parse import quote, urlsplit

import msgspec
from msgspec import Meta, Struct

from harness.load.endpoint import Endpoint
from harness.load.plan import API_PATHS, Route
from harness.traffic.rows import ChatMessage, as_text


class Payloads:
    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        self.streamed = endpoint.stream and route.api != "embeddings" and inputs == 1
        self._api, self._extra_body = route.api, endpoint.extra_body
        url = urlsplit(endpoint.base_url)
        path = quote(url.path, safe="/%:@") + API_PATHS[route.api]
        headers = {"host": url.netloc, "content-type": "application/json", "accept-encoding": "identity"}
        headers |= {name.lower(): value for name, value in endpoint.headers.items()}
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        self._head = "\r\n".join(lines).encode()
        self._fields: dict[str, Any] = {"model": route.model}
        if route.api != "embeddings":
            self._fields["stream"] = self.streamed
            self._fields |= {"stream_options": {"include_usage": True}} if self.streamed else {}
            self._fields |= {"ignore_eos": True} if endpoint.ignore_eos else {}

    def build(self, request_id: str, prompts: list[list[ChatMessage]], max_tokens: int) -> bytes:
        content: dict[str, object]
        if self._api == "chat":
            content = {"messages": prompts[0], "max_tokens": max_tokens}
        else:
            texts = as_text(prompts[0]) if len(prompts) == 1 else [as_text(prompt) for prompt in prompts]
            content = {"input": texts} if self._api == "embeddings" else {"prompt": texts, "max_tokens": max_tokens}
        body = msgspec.json.encode(self._fields | content | self._extra_body)
        layout = b"%s\r\nx-request-id: %s\r\ncontent-length: %d\r\n\r\n%s"
        return layout % (self._head, request_id.encode(), len(body), body)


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

    @property
    def has_output(self) -> bool:
        part = self.delta or self.message
        return bool(self.text or (part and (part.content or any(msgspec.structs.astuple(part)))))


class _Embedding(Struct, gc=False):
    embedding: msgspec.Raw
    """Left unparsed."""


class Usage(Struct, gc=False):
    prompt_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    completion_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None


class Message(Struct, gc=False):
    """A whole reply, or one event of a stream."""

    choices: list[_Choice] | None = None
    data: list[_Embedding] | None = None
    usage: Usage | None = None
    error: Any = None
    object: str | None = None
    message: Any = None

    @property
    def error_text(self) -> str | None:
        if self.object == "error":  # SGLang's errors can come without the wrapper
            return str(self.message)
        if not self.error:
            return None
        return str(self.error.get("message", self.error) if isinstance(self.error, dict) else self.error)


decode_message = msgspec.json.Decoder(Message).decode
