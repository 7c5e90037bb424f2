"""KServe v2 over HTTP, as Triton serves it: tensors are sent in the JSON, or as binary data that follows it."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Raw, Struct

from harness.apis.base import Api, Headers, Inputs, ListedModel, ParsedReply, Response, Server
from harness.apis.endpoint import Endpoint
from harness.apis.openai import OpenAi
from harness.apis.route import Location, Route, Tensor
from harness.apis.tensors import item_values, raw_bytes, read_metadata, shape_of

JSON_LENGTH = b"inference-header-content-length"
HALF_TYPES = ("FP16", "BF16")
_encode = msgspec.json.encode


class _Reply(Struct, gc=False):
    outputs: list[Raw] = []
    error: Any = None


class _Metadata(Struct):
    inputs: list[Tensor]
    outputs: list[Tensor] = []


class _ConfiguredInput(Struct):
    name: str
    optional: bool = False


class _Config(Struct):
    """Triton's model configuration. Other KServe servers have none."""

    max_batch_size: int
    input: list[_ConfiguredInput] = []


class _IndexEntry(Struct):
    """A model in Triton's repository index."""

    name: str
    state: str = ""


class KServe(Api):
    url_pattern = r"/v2(/models/(?P<model>[^/]+)(?P<version>/versions/[^/]+)?(/infer)?)?"
    listing_route = "/v2/models"
    always_binary = False

    @classmethod
    def locate(cls, origin: str, path: str, requested: type[Api] | None) -> Location | None:
        location = super().locate(origin, path, requested)
        # Some OpenAI-compatible gateways have their routes under /v2.
        is_gateway = location and not location.model and requested and issubclass(requested, OpenAi)
        return None if is_gateway else location

    @classmethod
    def list_models(cls, server: Server, response: Response) -> list[ListedModel]:
        if listed := super().list_models(server, response):
            return listed
        index = server.client.read(f"{server.location.root}/v2/repository/index", list[_IndexEntry], "POST") or []
        return list(map(ListedModel, dict.fromkeys(model.name for model in index if model.state == "READY")))

    @classmethod
    def request_path(cls, server: Server, model: str) -> str:
        return f"{model_path(server.location, model)}/infer"

    @classmethod
    def statistics_path(cls, location: Location, model: str) -> str:
        return f"{model_path(location, model)}/stats"

    @classmethod
    def input_tensors(cls, server: Server, model: str) -> list[Tensor]:
        """Without a model configuration, a variable first dimension is taken to be the batch dimension."""
        path = model_path(server.location, model)
        metadata, config = read_metadata(server, path, _Metadata), server.client.read(f"{path}/config", _Config)
        optional = {each.name for each in config.input if each.optional} if config else set()
        tensors = []
        has_half_output = any(each.datatype in HALF_TYPES for each in metadata.outputs)
        for tensor in metadata.inputs:
            is_vector = len(tensor.shape) == 1 and tensor.datatype != "BYTES"
            batched = config.max_batch_size > 0 if config else tensor.shape[:1] == [-1] and not is_vector
            if tensor.name not in optional or tensor.name in server.input_choices:
                tensors.append(
                    Tensor(tensor.name, tensor.datatype, tensor.shape[batched:], batched, None, has_half_output)
                )
        return tensors

    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        super().__init__(endpoint, route, inputs)
        # JSON cannot carry half-precision numbers.
        self._binary = self.always_binary or any(
            each.datatype in HALF_TYPES or each.needs_binary for each in route.tensors
        )
        self.content_type = "application/octet-stream" if self._binary else "application/json"
        self._json_bytes = 0

    def body(self, inputs: Inputs) -> bytes:
        described, packed = [], []
        for tensor in self._route.tensors:
            shape = shape_of(tensor, inputs)
            entry: dict[str, object] = {"name": tensor.name, "datatype": tensor.datatype, "shape": shape}
            if self._binary:
                packed.append(raw_bytes(tensor, inputs))
                entry["parameters"] = {"binary_data_size": len(packed[-1])}
            else:
                items = [item_values(tensor, inputs, item) for item in range(self.inputs)]
                listed = (
                    b"".join(_encode(each) + b"," for each in first) + (_encode(rest) + b",") * times
                    for first, rest, times in items
                )
                entry["data"] = Raw(b"[%s]" % b"".join(listed)[:-1])
            described.append(entry)
        fields = {"id": inputs.request_id, "inputs": described}
        head = _encode(
            fields | ({"parameters": {"binary_data_output": True}} if self._binary else {}) | self._extra_body
        )
        self._json_bytes = len(head)
        return b"".join([head, *packed])

    def body_headers(self) -> Mapping[str, str]:
        return {JSON_LENGTH.decode(): str(self._json_bytes)} if self._binary else {}

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        reply = msgspec.json.decode(data[: int(headers.get(JSON_LENGTH, len(data)))], type=_Reply)
        return ParsedReply(has_output=bool(reply.outputs), error=reply.error)


class KServeBinary(KServe):
    always_binary = True


def model_path(location: Location, model: str) -> str:
    return f"{location.root}/v2/models/{quote(model, safe='')}{location.version}"
