"""OpenAI-compatible chat, completions and embeddings."""

from abc import abstractmethod
from base64 import b64decode
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from harness.apis.base import (
    GREEDY,
    Api,
    CheckMethod,
    Headers,
    Inputs,
    Milliseconds,
    ParsedReply,
    Reported,
    Server,
    Tokens,
    with_fields,
)
from harness.apis.endings import is_whole
from harness.apis.endpoint import Endpoint
from harness.apis.numbers import Rows, as_floats
from harness.apis.placeholders import texts_in
from harness.apis.route import Location, Route
from harness.apis.tensors import unpack
from harness.traffic.rows import MediaMessage

_CONTINUOUS_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
RUNNING_COUNT_FIELDS: dict[str, dict[str, Any]] = {
    "vllm": _CONTINUOUS_USAGE,
    "sglang": _CONTINUOUS_USAGE,
    "llamacpp": {"timings_per_token": True},
}
"""What makes a server put its count of tokens in every chunk, by the owner that it gives its models."""


class OpenAi(Api):
    """What these routes have in common, with each other and with the APIs that servers offer beside them."""

    route: ClassVar[str]
    length_fields: ClassVar[tuple[str, ...]] = ("max_tokens", "max_completion_tokens")
    """The fields that can limit the output's length. If there are several, a target file chooses."""
    reports_usage_on_request: ClassVar[bool] = True
    """Whether a stream has token counts only if `stream_options` asks for them."""
    has_end_marker = True

    @classmethod
    def locate_without_route(cls, origin: str, path: str) -> Location:
        return super().locate_without_route(origin, path)._replace(version="/v1")

    @classmethod
    def listing_path(cls, location: Location) -> str:
        return f"{location.root}{location.version}/models"

    @classmethod
    def request_path(cls, server: Server, model: str) -> str:
        return server.location.root + server.location.version + cls.route

    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        super().__init__(endpoint, route, inputs)
        self.streamed = endpoint.stream and self.generates and inputs == 1
        self._max_tokens_field = endpoint.max_tokens_field if len(self.length_fields) > 1 else self.length_fields[0]
        self._fields: dict[str, Any] = {"model": route.model}
        if self.generates:
            self._fields["stream"] = self.streamed
            if self.streamed and self.reports_usage_on_request:
                self._fields["stream_options"] = {"include_usage": True}
                self._fields |= RUNNING_COUNT_FIELDS.get(endpoint.counts_as or "", {})
            self._fields |= {"ignore_eos": True} if endpoint.ignore_eos else {}

    @abstractmethod
    def prompt_fields(self, inputs: Inputs) -> dict[str, object]: ...

    def body(self, inputs: Inputs) -> bytes:
        content = self.prompt_fields(inputs)
        if self.generates:
            content[self._max_tokens_field] = inputs.max_tokens
        fields = self._with_extra_body(self._fields | content)
        if inputs.check_seed and self.check_method == "copy":
            fields |= GREEDY
        return msgspec.json.encode(fields)

    @property
    def check_method(self) -> CheckMethod | None:
        """A null in the extra body says that the model refuses a temperature, so its replies are sampled."""
        if not self.generates:
            return super().check_method
        return None if self._extra_body.get("temperature", 0) is None else "copy"

    def logged_body(self, body: bytes, sets_model: bool, max_tokens: int | None) -> bytes:
        changes: dict[str, object] = {"model": self._route.model} if sets_model else {}
        if self.generates:
            if "ignore_eos" in self._fields:
                changes["ignore_eos"] = True
            if max_tokens:
                changes |= dict.fromkeys(self.length_fields) | {self._max_tokens_field: max_tokens}
            if not self.streamed:
                changes |= {"stream": False, "stream_options": None}
        return with_fields(body, changes | self._extra_body)

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        message = _decode(data)
        if message.error or message.object == "error":  # SGLang's errors can come without the wrapper
            return ParsedReply(error=message.error or msgspec.json.decode(data))
        reported = _reported(message) if message.usage or message.timings or message.metrics else None
        token = _plain_token(message) if self.streamed else None
        if token:
            return ParsedReply(True, token, reported=reported)
        with_output, blank = [], []
        text = aside = ""
        finish_reason, has_reasoning = None, False
        for choice in message.choices or ():
            part = choice.delta or choice.message or _Content(choice.text)
            reasoning = part.reasoning or part.reasoning_content
            if part.content or choice.text or reasoning or part.refusal or part.tool_calls:
                with_output.append(choice.index or 0)
                has_reasoning |= bool(reasoning)
            elif "" in (part.content, choice.text) and not (part.role or choice.finish_reason):
                blank.append(choice.index or 0)
            if len(with_output) == 1 and not (text or aside):
                text = part.content if isinstance(part.content, str) else choice.text or ""
                if reasoning or part.refusal or part.tool_calls:
                    aside = "".join(texts_in([reasoning, part.refusal, _arguments_of(part.tool_calls)]))
            if not finish_reason or is_whole(finish_reason):
                finish_reason = choice.finish_reason or finish_reason
        return ParsedReply(
            has_output=bool(with_output or message.data),
            text=text,
            aside=aside,
            is_blank=bool(blank and not with_output),
            finish_reason=finish_reason,
            results=len(message.data or message.choices or ()),
            reported=reported,
            choices=tuple(with_output or blank) or (0,),
            has_reasoning=has_reasoning,
        )


class Chat(OpenAi):
    route = "/chat/completions"
    url_pattern = f"(?P<version>/v1)?{route}"
    generates = has_chat_template = takes_media = converses = True
    takes_several_inputs = False

    def prompt_fields(self, inputs: Inputs) -> dict[str, object]:
        return {
            "messages": [_with_parts(each) if isinstance(each, MediaMessage) else each for each in inputs.prompts[0]]
        }


def _with_parts(message: MediaMessage) -> dict[str, object]:
    return {"role": message.role, "content": [{"type": "text", "text": message.content}, *message.media]}


class Completions(OpenAi):
    route = "/completions"
    url_pattern = f"(?P<version>/v1)?(?<!/chat){route}"
    generates = converses = True

    def prompt_fields(self, inputs: Inputs) -> dict[str, object]:
        return {"prompt": inputs.texts if self.inputs > 1 else inputs.texts[0]}


class Embeddings(OpenAi):
    route = "/embeddings"
    url_pattern = f"(?P<version>/v1)?{route}"

    def prompt_fields(self, inputs: Inputs) -> dict[str, object]:
        return {"input": inputs.texts if self.inputs > 1 else inputs.texts[0]}

    def numbers(self, data: bytes, headers: Headers) -> Rows:
        vectors = [msgspec.json.decode(each.embedding, type=list[Any] | str) for each in _decode(data).data or ()]
        return [as_floats(unpack("FP32", b64decode(each)) if isinstance(each, str) else each) for each in vectors]


class _Content(Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    tool_calls: Any = None
    role: Any = None


class _Choice(Struct, gc=False):
    index: int | None = None
    text: str | None = None
    delta: _Content | None = None
    message: _Content | None = None
    finish_reason: str | None = None


class _Embedding(Struct, gc=False):
    embedding: msgspec.Raw
    """The vector is left unparsed, which saves time."""


class _Usage(Struct, gc=False):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    total_tokens: Any = None
    prompt_tokens_details: Any = None
    completion_tokens_details: Any = None


class _Message(Struct, gc=False):
    choices: list[_Choice] | None = None
    data: list[_Embedding] | None = None
    usage: _Usage | None = None
    timings: Any = None
    metrics: Any = None
    error: Any = None
    object: str | None = None


class _Extras(Struct, gc=False):
    """Fields outside the OpenAI standard. Another server may give these names other types."""

    cached_tokens: Tokens | None = None
    predicted_n: Tokens | None = None  # llama.cpp's timings
    prompt_ms: Milliseconds | None = None
    predicted_ms: Milliseconds | None = None
    queue_time_ms: Milliseconds | None = None  # vLLM's metrics
    time_to_first_token_ms: Milliseconds | None = None
    generation_time_ms: Milliseconds | None = None


_decode = msgspec.json.Decoder(_Message).decode


def _plain_token(message: _Message) -> str | None:
    """The text of a chunk that holds only text of the first choice. Nearly all do, so they take this quick path."""
    if not message.choices or len(message.choices) > 1:
        return None
    choice = message.choices[0]
    if choice.index or choice.finish_reason:
        return None
    part = choice.delta
    if not part:
        return choice.text
    is_plain = isinstance(part.content, str) and not (part.reasoning or part.reasoning_content or part.tool_calls)
    return part.content if is_plain else None


def _arguments_of(tool_calls: Any) -> list[Any]:
    calls = tool_calls if isinstance(tool_calls, list) else []
    return [call.get("function") for call in calls if isinstance(call, dict)]


def _reported(message: _Message) -> Reported:
    usage = message.usage or _Usage()
    reported = Reported(usage.prompt_tokens, usage.completion_tokens)
    details = usage.completion_tokens_details
    reasoning = details.get("reasoning_tokens") if isinstance(details, dict) else None
    if isinstance(reasoning, int):
        _count_reasoning(reported, reasoning, usage.total_tokens)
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


def _count_reasoning(reported: Reported, reasoning_tokens: int, total_tokens: object) -> None:
    """OpenAI counts reasoning among the completion tokens. Some other services count it beside them."""
    if reported.output_tokens is None or not 0 < reasoning_tokens < 2**31:
        return
    reported.reasoning_tokens = reasoning_tokens
    all_tokens = (reported.prompt_tokens or 0) + reported.output_tokens + reasoning_tokens
    if reasoning_tokens > reported.output_tokens or total_tokens == all_tokens:
        reported.output_tokens += reasoning_tokens
