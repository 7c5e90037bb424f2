"""TensorFlow Serving's predict API, in its row format."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from harness.apis.base import Headers, Inputs, Meaning, Protocol
from harness.apis.route import Tensor
from harness.apis.tensors import item_shape, values


class _Reply(Struct, gc=False):
    predictions: list[Raw] = []
    error: Any = None


class TfServing(Protocol):
    def body(self, inputs: Inputs) -> bytes:
        tensors = self._route.tensors
        rows = [{tensor.name: _nested(tensor, inputs, item) for tensor in tensors} for item in range(self.inputs)]
        instances = [row[tensors[0].name] for row in rows] if len(tensors) == 1 else rows
        return msgspec.json.encode({"instances": instances} | self._extra_body)

    def meaning(self, data: bytes, headers: Headers) -> Meaning:
        reply = msgspec.json.decode(data, type=_Reply)
        return Meaning(has_output=bool(reply.predictions), results=len(reply.predictions), error=reply.error)


def _nested(tensor: Tensor, inputs: Inputs, item: int) -> object:
    first, rest, times = values(tensor, inputs, item)
    nested: list[Any] = first + [rest] * times
    for size in reversed(item_shape(tensor, inputs)):
        nested = [nested[start : start + size] for start in range(0, len(nested), size)]
    return nested[0]
