"""One completion, from its submission to the last byte of its reply."""

import asyncio
from collections.abc import AsyncIterator

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from targets.models import words
from targets.scheduling.work import Failure, FinishReason
from targets.server.engine_link import EngineLink, Ticket
from targets.server.openai_format import ApiError, Chat, Envelope, Generation, event, usage

DEFAULT_MAX_TOKENS = 16
STATUSES = {"too_long": 400, "queue_full": 503, "queue_timeout": 503, "step_failed": 500, "policy_fault": 500}
STREAM_START = {
    "type": "http.response.start",
    "status": 200,
    "headers": [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")],
}
STREAM_END = b"data: [DONE]\n\n"


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


class GenerationResponse(Response):
    """Holds back its headers until the first output, so that a refusal or a queue timeout gets its real status."""

    def __init__(self, engine: EngineLink, model: str, request_id: str, body: Generation, tokens: list[int]) -> None:
        self._engine = engine
        self._request_id = request_id
        self._body = body
        self._tokens = tokens
        self._envelope = Envelope(request_id, model, chat=isinstance(body, Chat))
        self._output_tokens = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self._body
        max_tokens = body.max_completion_tokens or body.max_tokens or DEFAULT_MAX_TOKENS
        with self._engine.submit(self._request_id, self._tokens, max_tokens, body.ignore_eos) as ticket:
            # The body has been read, so the only message left is the disconnect.
            disconnect = asyncio.ensure_future(receive())
            disconnect.add_done_callback(lambda _: ticket.events.put_nowait(None))
            try:
                if body.stream:
                    await self._stream(ticket, send)
                elif reply := await self._collect(ticket):
                    await reply(scope, receive, send)
            finally:
                disconnect.cancel()

    async def _pieces(self, ticket: Ticket) -> AsyncIterator[tuple[str, FinishReason | None]]:
        while item := await ticket.events.get():
            if isinstance(item, Failure):
                ticket.visit.outcome = item.cause
                raise ApiError(STATUSES[item.cause], item.cause, item.message)
            output, ticket.visit.last_output_s = item
            self._output_tokens += len(output.tokens)
            yield words.decode(output.tokens), output.finish_reason
            if output.finish_reason:
                ticket.visit.outcome = "ok"
                return

    async def _collect(self, ticket: Ticket) -> Response | None:
        texts, reply = [], None
        async for text, finish_reason in self._pieces(ticket):
            texts.append(text)
            if finish_reason:
                reply = json_response(self._envelope.whole("".join(texts), finish_reason, self._usage()))
        return reply

    async def _stream(self, ticket: Ticket, send: Send) -> None:
        started = False
        try:
            async for text, finish_reason in self._pieces(ticket):
                data = self._envelope.chunk(text, finish_reason, first=not started)
                if not started:
                    await send(STREAM_START)
                    started = True
                if finish_reason:
                    options = self._body.stream_options
                    data += self._envelope.usage_chunk(self._usage()) if options and options.include_usage else b""
                    data += STREAM_END
                await send({"type": "http.response.body", "body": data, "more_body": not finish_reason})
        except ApiError as error:
            if not started:
                raise
            await send({"type": "http.response.body", "body": event(error.body) + STREAM_END})

    def _usage(self) -> dict[str, int]:
        return usage(len(self._tokens), self._output_tokens)
