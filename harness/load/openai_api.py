"""OpenAI-compatible chat, completions and embeddings: the request's bytes, and what a reply says."""

from typing import Annotated, Any
from urllib.parse import quote, urlsplit

import msgspec
from msgspec import Meta, Struct

from harness.load.plan import API_PATHS, Endpoint, Route


class Payloads:
    def __init__(self, endpoint: Endpoint, route: Route) -> None:
        self._api, self._extra_body = route.api, endpoint.extra_body
        url = urlsplit(endpoint.base_url)
        path = quote(url.path, safe="/%:@") + API_PATHS[route.api]
        headers = {"host": url.netloc, "content-type": "application/json", "accept-encoding": "identity"}
        headers |= {name.lower(): value for name, value in endpoint.headers.items()}
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        self._head = "\r\n".join(lines).encode()
        self._fields: dict[str, Any] = {"model": route.model}
        if route.api != "embeddings":
            self._fields["stream"] = endpoint.stream
            self._fields |= {"stream_options": {"include_usage": True}} if endpoint.stream else {}
            self._fields |= {"ignore_eos": True} if endpoint.ignore_eos else {}

    def build(self, request_id: str, prompt: str, max_tokens: int) -> bytes:
        match self._api:
            case "chat":
                content = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
            case "completions":
                content = {"prompt": prompt, "max_tokens": max_tokens}
            case "embeddings":
                content = {"input": prompt}
        body = msgspec.json.encode(self._fields | content | self._extra_body)
        layout = b"%s\r\nx-request-id: %s\r\ncontent-length: %d\r\n\r\n%s"
        return layout % (self._head, request_id.encode(), len(body), body)


class _Content(Struct):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    tool_calls: Any = None


class _Choice(Struct):
    text: str | None = None
    delta: _Content | None = None
    message: _Content | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        part = self.delta or self.message
        return bool(self.text or (part and any(msgspec.structs.astuple(part))))


class _Embedding(Struct):
    embedding: msgspec.Raw
    """Left unparsed."""


class Usage(Struct):
    prompt_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    completion_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None


class Message(Struct):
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
