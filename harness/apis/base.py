"""What every API has in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.traffic.rows import ChatMessage, as_text

Tokens = Annotated[int, Meta(ge=0, le=2**31)]
Milliseconds = Annotated[float, Meta(ge=0, le=1e9)]
Headers = Mapping[bytes, bytes]
UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


class Inputs(Struct, gc=False):
    request_id: str
    prompts: list[list[ChatMessage]]
    longest_tokens: int
    max_tokens: int

    @property
    def texts(self) -> list[str]:
        return [as_text(prompt) for prompt in self.prompts]


class Reported(Struct, gc=False):
    """What a server says of one request."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    queue_ms: float | None = None
    compute_ms: float | None = None


class Meaning(Struct, frozen=True, gc=False):
    """Of a whole reply, or of one event of a stream."""

    has_output: bool = False
    finished: bool = False
    results: int | None = None
    reported: Reported | None = None
    error: Any = None


OUTPUT = Meaning(has_output=True)


class Protocol(ABC):
    method = "POST"
    content_type = "application/json"
    streamed = False
    generates = False
    """Whether requests ask for a number of output tokens."""
    marks_its_end = False
    """Whether a stream is cut unless it says that it is complete."""

    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        self.inputs = inputs
        self._route = route
        self._extra_body = endpoint.extra_body

    @abstractmethod
    def body(self, inputs: Inputs) -> bytes: ...

    @abstractmethod
    def meaning(self, data: bytes, headers: Headers) -> Meaning:
        """Raises one of `UNREADABLE` for what is not of this API."""

    def more_headers(self) -> bytes:
        """Lines for the body made last."""
        return b""


class _Failure(Struct):
    error: Any = None
    message: Any = None
    detail: Any = None


def error_in(body: bytes) -> Any:
    """The error object or text of a reply that has failed, however its server wraps that."""
    try:
        failure = msgspec.json.decode(body, type=_Failure)
    except UNREADABLE:
        failure = _Failure()
    return failure.error or failure.message or failure.detail or body.decode(errors="replace")
