"""The native `/embed` route of Text Embeddings Inference (TEI)."""

from typing import Any

import msgspec
from msgspec import Raw

from harness.apis.base import Api, Headers, Inputs, ParsedReply, Reported, Server
from harness.apis.route import Template

_decode = msgspec.json.Decoder(list[Raw] | dict[str, Any]).decode


class Tei(Api):
    url_pattern = "/embed"
    listing_route = "/info"

    @classmethod
    def needs_model_name(cls, template: Template | None) -> bool:
        return False

    @classmethod
    def request_path(cls, server: Server, model: str) -> str:
        return f"{server.location.root}/embed"

    def body(self, inputs: Inputs) -> bytes:
        fields = {"inputs": inputs.texts if self.inputs > 1 else inputs.texts[0]}
        return msgspec.json.encode(self._with_extra_body(fields))

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        vectors = _decode(data)
        if isinstance(vectors, dict):
            return ParsedReply(error=vectors.get("error"))
        return ParsedReply(has_output=bool(vectors), results=len(vectors), reported=reported_times(headers))


def reported_times(headers: Headers) -> Reported:
    queue_ms, compute_ms = (headers.get(name, b"") for name in (b"x-queue-time", b"x-inference-time"))
    return Reported(
        queue_ms=float(queue_ms) if queue_ms.isdigit() else None,
        compute_ms=float(compute_ms) if compute_ms.isdigit() else None,
    )
