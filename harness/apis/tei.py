"""Text Embeddings Inference's own `/embed`."""

from typing import Any

import msgspec
from msgspec import Raw

from harness.apis.base import Headers, Inputs, Meaning, Protocol, Reported

_decode = msgspec.json.Decoder(list[Raw] | dict[str, Any]).decode


class Tei(Protocol):
    def body(self, inputs: Inputs) -> bytes:
        return msgspec.json.encode({"inputs": inputs.texts if self.inputs > 1 else inputs.texts[0]} | self._extra_body)

    def meaning(self, data: bytes, headers: Headers) -> Meaning:
        if isinstance(vectors := _decode(data), dict):
            return Meaning(error=vectors.get("error"))
        queue_ms, compute_ms = (headers.get(name, b"") for name in (b"x-queue-time", b"x-inference-time"))
        reported = Reported(
            queue_ms=float(queue_ms) if queue_ms.isdigit() else None,
            compute_ms=float(compute_ms) if compute_ms.isdigit() else None,
        )
        return Meaning(has_output=bool(vectors), results=len(vectors), reported=reported)
