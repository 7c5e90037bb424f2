"""The HTTP routes."""

import uuid
from typing import TypeVar

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from targets.models import words
from targets.server.engine_link import EngineLink
from targets.server.generation import GenerationResponse, json_response
from targets.server.log_buffer import MAX_PAGE_RECORDS, LogBuffer
from targets.server.openai_format import ApiError, Chat, Completion, Generation

MAX_BODY_BYTES = 4 * 2**20
MAX_REQUEST_ID_CHARACTERS = 128

BodyT = TypeVar("BodyT")


class Routes:
    def __init__(self, model: str, engine: EngineLink, log: LogBuffer) -> None:
        self._model = model
        self._engine = engine
        self._log = log

    def app(self) -> Starlette:
        routes = [
            Route("/v1/chat/completions", self.chat, methods=["POST"]),
            Route("/v1/completions", self.completions, methods=["POST"]),
            Route("/v1/models", self.models),
            Route("/health", self.health),
            Route("/telemetry", self.telemetry),
        ]
        return Starlette(routes=routes, exception_handlers={ApiError: _refuse, HTTPException: _refuse})

    async def chat(self, request: Request) -> Response:
        body = await _read_body(request, Chat)
        return self._generate(request, body, words.encode("\n".join(message.text for message in body.messages)))

    async def completions(self, request: Request) -> Response:
        body = await _read_body(request, Completion)
        vocabulary_size = self._engine.traits.vocabulary_size
        match body.prompt:
            case str(text) | [str(text)]:
                return self._generate(request, body, words.encode(text))
        tokens = [token for token in body.prompt if isinstance(token, int) and 0 <= token < vocabulary_size]
        if len(tokens) < len(body.prompt):
            raise ApiError(400, "invalid_prompt", f"prompt must be one text, or token ids below {vocabulary_size}")
        return self._generate(request, body, tokens)

    async def models(self, request: Request) -> Response:
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "batchlens"}
        return json_response({"object": "list", "data": [model]})

    async def health(self, request: Request) -> Response:
        return json_response({"status": "ok"})

    async def telemetry(self, request: Request) -> Response:
        cursor = _whole_number(request, "cursor", default=0)
        limit = _whole_number(request, "limit", default=MAX_PAGE_RECORDS)
        return json_response(self._log.page(cursor, limit, self._engine.traits.device))

    def _generate(self, request: Request, body: Generation, tokens: list[int]) -> Response:
        if body.model not in (None, self._model):
            raise ApiError(404, "model_not_found", f"no model {body.model!r} here: this server has {self._model!r}")
        if not tokens:
            raise ApiError(400, "invalid_prompt", "the prompt is empty")
        request_id = request.headers.get("x-request-id", "")[:MAX_REQUEST_ID_CHARACTERS] or uuid.uuid4().hex
        return GenerationResponse(self._engine, self._model, request_id, body, tokens)


async def _read_body(request: Request, kind: type[BodyT]) -> BodyT:
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise ApiError(413, "body_too_large", f"the body is over the limit of {MAX_BODY_BYTES} bytes")
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError, ClientDisconnect) as error:
        raise ApiError(400, "invalid_body", f"the body cannot be read: {error}") from None


def _whole_number(request: Request, name: str, default: int) -> int:
    text = request.query_params.get(name, str(default))
    if not text.isdecimal() or len(text) > 18:
        raise ApiError(400, "invalid_query", f"{name} must be a whole number, from 0")
    return int(text)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, "no_such_route", f"{error.detail}: {request.method} {request.url.path}")
    assert isinstance(error, ApiError)
    return json_response(error.body, error.status)
