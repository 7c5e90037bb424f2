"""Ollama's own chat and generate routes. They stream lines of JSON, and the last one has the server's timings."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct

from harness.apis.base import (
    GREEDY,
    UNREADABLE,
    Api,
    CheckMethod,
    Headers,
    Inputs,
    ListedModel,
    ParsedReply,
    Reported,
    Response,
    Server,
    Tokens,
    merged,
    with_fields,
)
from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.errors import InputError

Nanoseconds = Annotated[int, Meta(ge=0, le=10**15)]


class _Content(Struct, gc=False):
    content: str = ""
    thinking: str | None = None
    tool_calls: Any = None


class _Line(Struct, gc=False):
    message: _Content | None = None
    response: str = ""
    thinking: str | None = None
    done: bool = False
    done_reason: str | None = None
    error: Any = None
    prompt_eval_count: Tokens | None = None
    eval_count: Tokens | None = None
    total_duration: Nanoseconds | None = None
    prompt_eval_duration: Nanoseconds = 0
    eval_duration: Nanoseconds | None = None


class _Tag(Struct):
    name: str


class _Tags(Struct):
    models: list[_Tag]


_decode = msgspec.json.Decoder(_Line).decode


class Ollama(Api):
    route: ClassVar[str]
    listing_route = "/api/tags"
    generates = has_end_marker = has_chat_template = converses = True
    takes_several_inputs = False

    @classmethod
    def list_models(cls, server: Server, response: Response) -> list[ListedModel]:
        try:
            tags = msgspec.json.decode(response.body, type=_Tags)
        except UNREADABLE:
            return []
        return [ListedModel(each.name.removesuffix(":latest"), owned_by="library") for each in tags.models]

    @classmethod
    def request_path(cls, server: Server, model: str) -> str:
        if not isinstance(server.client.endpoint.extra_body.get("options") or {}, dict):
            raise InputError("""Ollama's options are an object, as in --extra-body '{"options": {"seed": 1}}'""")
        return server.location.root + cls.route

    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        super().__init__(endpoint, route, inputs)
        self.streamed = endpoint.stream
        self._options = endpoint.extra_body.get("options") or {}

    @abstractmethod
    def prompt_fields(self, inputs: Inputs) -> dict[str, object]: ...

    def body(self, inputs: Inputs) -> bytes:
        fields = {"model": self._route.model, "stream": self.streamed, **self.prompt_fields(inputs)}
        options = merged({"num_predict": inputs.max_tokens}, self._options)
        if inputs.check_seed:
            options |= GREEDY
        return msgspec.json.encode(self._with_extra_body(fields) | {"options": options})

    @property
    def check_method(self) -> CheckMethod:
        return "copy"

    def logged_body(self, body: bytes, sets_model: bool, max_tokens: int | None) -> bytes:
        changes: dict[str, object] = {} if self.streamed else {"stream": False}
        limit = {"num_predict": max_tokens} if max_tokens else {}
        options = limit | self._options
        if options:
            own = msgspec.json.decode(body).get("options")
            changes["options"] = merged(own if isinstance(own, dict) else {}, options)
        return with_fields(super().logged_body(body, sets_model, max_tokens), changes)

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        line = _decode(data)
        part = line.message or _Content(line.response, line.thinking)
        if part.content and not (line.done or part.thinking):
            return ParsedReply(True, part.content)
        has_output = bool(part.content or part.thinking or part.tool_calls)
        return ParsedReply(
            has_output=has_output,
            text=part.content,
            aside=part.thinking or "",
            is_blank=not (has_output or line.done),
            finish_reason=(line.done_reason or "stop") if line.done else None,
            reported=_reported(line) if line.done else None,
            error=line.error,
            has_reasoning=bool(part.thinking),
        )


class OllamaChat(Ollama):
    route = url_pattern = "/api/chat"

    def prompt_fields(self, inputs: Inputs) -> dict[str, object]:
        return {"messages": inputs.prompts[0]}


class OllamaGenerate(Ollama):
    route = url_pattern = "/api/generate"

    def prompt_fields(self, inputs: Inputs) -> dict[str, object]:
        return {"prompt": inputs.texts[0]}


def _reported(line: _Line) -> Reported:
    """The time that was not spent computing was spent waiting, for a slot or for the model to load."""
    reported = Reported(line.prompt_eval_count, line.eval_count)
    if line.eval_duration is not None:
        reported.compute_ms = (line.prompt_eval_duration + line.eval_duration) / 1e6
        if line.total_duration is not None:
            reported.queue_ms = max(0, line.total_duration / 1e6 - reported.compute_ms)
    return reported
