"""Responses that submit a request to the engine and send its outputs to the client."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from targets.models.loading import Tokenizer
from targets.scheduling.work import Failure, FinishReason, ModelTraits, Output
from targets.server.engine_client import EngineClient, RequestHandle
from targets.server.openai_format import (
    ApiError,
    Chat,
    CompletionFormatter,
    Embeddings,
    Generation,
    embedding_list,
    event,
    usage,
)
from targets.server.protocol import DISCONNECTED

DEFAULT_MAX_TOKENS = 16
STATUSES = {
    "too_long": 400,
    "queue_full": 503,
    "queue_timeout": 503,
    "out_of_memory": 503,
    "step_failed": 500,
    "policy_fault": 500,
}
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
STREAM_END = b"data: [DONE]\n\n"


@dataclass(frozen=True)
class ServedModel:
    name: str
    root: str
    """The underlying model that is served under `name`."""
    traits: ModelTraits
    kv_tokens: int | None
    tokenizer: Tokenizer
    engine: EngineClient


class _ClientDisconnected(Exception):
    pass


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


class _EngineReply(Response, ABC):
    """A response that delays its headers until the first output, so that a rejection or timeout gets its own status."""

    def __init__(
        self,
        model: ServedModel,
        request_id: str,
        prompts: list[list[int]],
        max_tokens: int,
        ignore_eos: bool,
        priority: int,
    ) -> None:
        self._submission = model.engine.submit(model.name, request_id, prompts, max_tokens, ignore_eos, priority)
        self._prompt_tokens = sum(map(len, prompts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        disconnected: asyncio.Future[None] = scope["state"][DISCONNECTED]
        with self._submission as handle:
            disconnected.add_done_callback(handle.disconnect)
            try:
                if body := await self._answer(handle, send):
                    await json_response(body)(scope, receive, send)
            except _ClientDisconnected:
                pass
            finally:
                disconnected.remove_done_callback(handle.disconnect)

    @abstractmethod
    async def _answer(self, handle: RequestHandle, send: Send) -> object:
        """Return the response body, or None if the response has already been streamed."""

    async def _next_output(self, handle: RequestHandle) -> tuple[Output, float]:
        item = await handle.next_event()
        if item is None:
            raise _ClientDisconnected
        if isinstance(item, Failure):
            handle.visit.outcome = item.cause
            raise ApiError(STATUSES[item.cause], item.cause, item.message)
        return item


class EmbeddingsReply(_EngineReply):
    def __init__(self, model: ServedModel, request_id: str, body: Embeddings, prompts: list[list[int]]) -> None:
        super().__init__(model, request_id, prompts, max_tokens=0, ignore_eos=False, priority=body.priority)
        self._model = model.name
        self._body = body
        self._count = len(prompts)

    async def _answer(self, handle: RequestHandle, send: Send) -> object:
        vectors: dict[int, bytes] = {}
        while len(vectors) < self._count:
            output, handle.visit.last_output_s = await self._next_output(handle)
            vectors[output.key] = output.embedding
        handle.visit.outcome = "ok"
        return embedding_list(self._model, [vectors[key] for key in sorted(vectors)], self._body, self._prompt_tokens)


class GenerationReply(_EngineReply):
    def __init__(self, model: ServedModel, request_id: str, body: Generation, prompt: list[int]) -> None:
        max_tokens = body.max_completion_tokens or body.max_tokens or DEFAULT_MAX_TOKENS
        super().__init__(model, request_id, [prompt], max_tokens, body.ignore_eos, body.priority)
        self._body = body
        self._decode = model.tokenizer.new_decoder()
        self._formatter = CompletionFormatter(request_id, model.name, chat=isinstance(body, Chat))
        self._output_tokens = 0
        self._reused_tokens: int | None = None

    async def _answer(self, handle: RequestHandle, send: Send) -> object:
        if self._body.stream:
            await self._stream(handle, send)
            return None
        deltas = [delta async for delta in self._deltas(handle)]
        return self._formatter.response("".join(text for text, _ in deltas), deltas[-1][1], self._usage())

    async def _deltas(self, handle: RequestHandle) -> AsyncIterator[tuple[str, FinishReason | None]]:
        visit = handle.visit
        while visit.outcome != "ok":
            output, end_s = await self._next_output(handle)
            self._output_tokens += len(output.tokens)
            self._reused_tokens = output.reused_tokens
            text = self._decode(output.tokens)
            finish_reason = output.finish_reason
            # For a stream, `last_output_s` is the time of the last text, and not of the end-of-sequence token, which
            # comes one step later.
            if text or (finish_reason and (not self._body.stream or visit.last_output_s is None)):
                visit.last_output_s = end_s
            if finish_reason:
                visit.outcome = "ok"
            if text or finish_reason:
                yield text, finish_reason

    async def _stream(self, handle: RequestHandle, send: Send) -> None:
        started = False
        try:
            async for text, finish_reason in self._deltas(handle):
                data = self._formatter.chunk(text, finish_reason, first=not started)
                if not started:
                    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
                    started = True
                if finish_reason:
                    options = self._body.stream_options
                    if options and options.include_usage:
                        data += self._formatter.usage_chunk(self._usage())
                    data += STREAM_END
                await send({"type": "http.response.body", "body": data, "more_body": not finish_reason})
        except ApiError as error:
            if not started:
                raise
            await send({"type": "http.response.body", "body": event(error.body) + STREAM_END})

    def _usage(self) -> dict[str, object]:
        return usage(self._prompt_tokens, self._output_tokens, self._reused_tokens)
