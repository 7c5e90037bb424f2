"""TensorFlow Serving's predict API, in its row format."""

import re
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Raw, Struct

from harness.apis.base import Api, Headers, Inputs, ParsedReply, Server
from harness.apis.numbers import Rows, rows_in
from harness.apis.route import Location, Tensor
from harness.apis.tensors import item_shape, item_values, read_metadata
from harness.errors import unknown

TF_DATATYPES = {"FLOAT": "FP32", "DOUBLE": "FP64", "HALF": "FP16", "BFLOAT16": "BF16", "STRING": "BYTES"}
_NOT_FINITE = re.compile(rb"([\[,:]\s*-?)(?:NaN|Infinity)(?=\s*[,\]}])")


class _Dimension(Struct):
    size: int


class _Shape(Struct):
    dim: list[_Dimension] = []


class _Input(Struct):
    dtype: str
    tensor_shape: _Shape


class _Signature(Struct):
    inputs: dict[str, _Input] = {}


class _Signatures(Struct):
    signature_def: dict[str, _Signature]


class _Metadata(Struct):
    metadata: dict[str, _Signatures]


class _Reply(Struct, gc=False):
    predictions: list[Raw] = []
    error: Any = None


class TfServing(Api):
    url_pattern = r"/v1/models/(?P<model>[^/]+)(?P<version>/(versions|labels)/[^/]+)?:predict"

    @classmethod
    def request_path(cls, server: Server, model: str) -> str:
        return f"{model_path(server.location, model)}:predict"

    @classmethod
    def input_tensors(cls, server: Server, model: str) -> list[Tensor]:
        metadata = read_metadata(server, f"{model_path(server.location, model)}/metadata", _Metadata).metadata
        signatures = {name: each for group in metadata.values() for name, each in group.signature_def.items()}
        name = str(server.client.endpoint.extra_body.get("signature_name", "serving_default"))
        if name not in signatures:
            raise unknown("signature_name for --extra-body:", name, signatures)
        return [
            Tensor(key, TF_DATATYPES.get(kind, kind), sizes[1:], batched=bool(sizes))
            for key, tensor in signatures[name].inputs.items()
            for kind, sizes in [(tensor.dtype.removeprefix("DT_"), [each.size for each in tensor.tensor_shape.dim])]
        ]

    def body(self, inputs: Inputs) -> bytes:
        tensors = self._route.tensors
        rows = [{tensor.name: _nested(tensor, inputs, item) for tensor in tensors} for item in range(self.inputs)]
        instances = [row[tensors[0].name] for row in rows] if len(tensors) == 1 else rows
        return msgspec.json.encode(self._with_extra_body({"instances": instances}))

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        if b"NaN" in data or b"Infinity" in data:  # TF Serving writes these, although JSON has no such numbers.
            data = _NOT_FINITE.sub(rb"\g<1>0", data)
        reply = msgspec.json.decode(data, type=_Reply)
        return ParsedReply(has_output=bool(reply.predictions), results=len(reply.predictions), error=reply.error)

    def numbers(self, data: bytes, headers: Headers) -> Rows:
        reply = msgspec.json.decode(_NOT_FINITE.sub(rb"\g<1>0", data), type=_Reply)
        return rows_in([msgspec.json.decode(each) for each in reply.predictions], self.inputs)


def model_path(location: Location, model: str) -> str:
    return f"{location.root}/v1/models/{quote(model, safe='')}{location.version}"


def _nested(tensor: Tensor, inputs: Inputs, item: int) -> object:
    first, rest, times = item_values(tensor, inputs, item)
    nested: list[Any] = first + [rest] * times
    for size in reversed(item_shape(tensor, inputs)):
        nested = [nested[start : start + size] for start in range(0, len(nested), size)]
    return nested[0]
