"""The HTTP routes."""

import uuid
from typing import TypeVar

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from targets.server.log_buffer import MAX_PAGE_RECORDS, LogBuffer
from targets.server.metrics import Metrics
from targets.server.openai_format import ApiError, Chat, Completion, Embeddings, Prompts
from targets.server.replies import EmbeddingsReply, GenerationReply, ServedModel, json_response

MAX_BODY_BYTES = 4 * 2**20
MAX_INPUTS = 2048
MAX_REQUEST_ID_CHARACTERS = 128

BodyT = TypeVar("BodyT")


class _App(Starlette):
    """Calls the inference routes directly. Starlette's middleware and router would slow every request."""

    def __init__(self, routes: list[Route]) -> None:
        super().__init__(routes=routes, exception_handlers={ApiError: _error_response, HTTPException: _error_response})
        self._inference = {route.path: route.endpoint for route in routes if route.methods == {"POST"}}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = self._inference.get(scope["path"]) if scope["method"] == "POST" else None
        if not endpoint:
            return await super().__call__(scope, receive, send)
        try:
            response = await endpoint(Request(scope, receive))
            await response(scope, receive, send)
        except ApiError as error:
            await json_response(error.body, error.status)(scope, receive, send)
        return None


class Routes:
    def __init__(self, models: list[ServedModel], log: LogBuffer, metrics: Metrics) -> None:
        self._models = {model.name: model for model in models}
        self._devices = ", ".join(dict.fromkeys(model.traits.device for model in models))
        self._log = log
        self._metrics = metrics

    def app(self) -> Starlette:
        routes = [
            Route("/v1/chat/completions", self.chat, methods=["POST"]),
            Route("/v1/completions", self.completions, methods=["POST"]),
            Route("/v1/embeddings", self.embeddings, methods=["POST"]),
            Route("/v1/models", self.models),
            Route("/health", self.health),
            Route("/metrics", self.metrics),
            Route("/telemetry", self.telemetry),
        ]
        return _App(routes)

    async def chat(self, request: Request) -> Response:
        body = await _read_body(request, Chat)
        model = self._model(body.model, embeds=False)
        try:
            tokens = model.tokenizer.encode_chat([{"role": each.role, "content": each.text} for each in body.messages])
        except ValueError as error:
            raise ApiError(400, "invalid_prompt", str(error)) from None
        return GenerationReply(model, _request_id(request), body, _not_empty(tokens))

    async def completions(self, request: Request) -> Response:
        body = await _read_body(request, Completion)
        model = self._model(body.model, embeds=False)
        [tokens] = _tokenize(model, body.prompt, max_prompts=1)
        return GenerationReply(model, _request_id(request), body, tokens)

    async def embeddings(self, request: Request) -> Response:
        body = await _read_body(request, Embeddings)
        model = self._model(body.model, embeds=True)
        return EmbeddingsReply(model, _request_id(request), body, _tokenize(model, body.input, max_prompts=MAX_INPUTS))

    async def models(self, request: Request) -> Response:
        common = {"object": "model", "created": 0, "owned_by": "batchlens"}
        data = [
            {
                "id": each.name,
                **common,
                "root": each.root,
                "kind": each.traits.kind,
                "kv_tokens": each.kv_tokens,
                "attention": each.traits.attention,
                "attention_failure": each.traits.attention_failure,
            }
            for each in self._models.values()
        ]
        return json_response({"object": "list", "data": data})

    async def health(self, request: Request) -> Response:
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        in_flight = {name: model.engine.in_flight[name] for name, model in self._models.items()}
        return Response(self._metrics.render(in_flight), media_type=CONTENT_TYPE_LATEST)

    async def telemetry(self, request: Request) -> Response:
        cursor = _query_integer(request, "cursor", default=0)
        limit = _query_integer(request, "limit", default=MAX_PAGE_RECORDS)
        return json_response(self._log.page(cursor, limit, self._devices))

    def _model(self, name: str | None, embeds: bool) -> ServedModel:
        if name is None and len(self._models) == 1:
            [name] = self._models
        if name not in self._models:
            served = ", ".join(self._models)
            raise ApiError(404, "model_not_found", f"unknown model {name!r}: this server has {served}")
        model = self._models[name]
        if (model.traits.kind == "encoder") != embeds:
            routes = "/v1/completions and /v1/chat/completions" if embeds else "/v1/embeddings"
            raise ApiError(400, "wrong_route", f"{name} is served at {routes}")
        return model


def _request_id(request: Request) -> str:
    return request.headers.get("x-request-id", "")[:MAX_REQUEST_ID_CHARACTERS] or uuid.uuid4().hex


def _tokenize(model: ServedModel, given: Prompts, max_prompts: int) -> list[list[int]]:
    """Return the token ids of each prompt. `given` is one prompt or a list, and a prompt is a string or token ids."""
    prompts: list[object] = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else [*given]
    if len(prompts) > max_prompts:
        raise ApiError(400, "invalid_prompt", f"{len(prompts)} prompts are over this route's limit of {max_prompts}")
    size = model.traits.vocabulary_size
    tokenized = []
    for prompt in prompts:
        if isinstance(prompt, str):
            tokenized.append(_not_empty(model.tokenizer.encode(prompt)))
        elif isinstance(prompt, list) and all(isinstance(token, int) and 0 <= token < size for token in prompt):
            tokenized.append(_not_empty(prompt))
        else:
            raise ApiError(400, "invalid_prompt", f"a prompt must be a string, or a list of token ids below {size}")
    return tokenized


def _not_empty(tokens: list[int]) -> list[int]:
    if not tokens:
        raise ApiError(400, "invalid_prompt", "the prompt is empty")
    return tokens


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


def _query_integer(request: Request, name: str, default: int) -> int:
    text = request.query_params.get(name, str(default))
    if not text.isdecimal() or len(text) > 18:
        raise ApiError(400, "invalid_query", f"{name} must be a non-negative integer")
    return int(text)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, "no_such_route", f"{error.detail}: {request.method} {request.url.path}")
    assert isinstance(error, ApiError)
    return json_response(error.body, error.status)
