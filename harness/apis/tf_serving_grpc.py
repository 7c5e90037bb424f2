"""TensorFlow Serving's `Predict` call."""

import re
from urllib.parse import unquote

from harness.apis.base import OUTPUT, ControlCall, Headers, Inputs, ParsedReply, Server
from harness.apis.endpoint import Endpoint
from harness.apis.numbers import Rows, rows_of_tensors
from harness.apis.protobuf import FLOAT32, Message, map_of
from harness.apis.route import Route, Tensor
from harness.apis.tensors import FLOAT_TYPES, raw_bytes, shape_of, strings_in, unpack
from harness.apis.tf_serving import TfServing
from harness.errors import InputError

SERVICE = "/tensorflow.serving.PredictionService/"
DATATYPE_NUMBERS = {
    **{"FP32": 1, "FP64": 2, "INT32": 3, "UINT8": 4, "INT16": 5, "INT8": 6, "BYTES": 7, "INT64": 9, "BOOL": 10},
    **{"BF16": 14, "UINT16": 17, "FP16": 19, "UINT32": 22, "UINT64": 23},
}

_SPEC = {"name": (1, str), "version": (2, {"value": (1, int)}), "signature_name": (3, str), "version_label": (4, str)}
_SHAPE = {"dim": (2, [{"size": (1, int)}])}
_TENSOR = {"dtype": (1, int), "tensor_shape": (2, _SHAPE), "tensor_content": (4, bytes), "string_val": (8, [bytes])}
_SIGNATURE = {"inputs": (1, map_of({"dtype": (2, int), "tensor_shape": (3, _SHAPE)}))}
PREDICT, PREDICT_REPLY = Message(model_spec=(1, _SPEC), inputs=(2, map_of(_TENSOR))), Message(outputs=(1, [bytes]))
_FLOATS = {"float_val": (5, [FLOAT32]), "double_val": (6, [float])}
NUMBERS_REPLY = Message(outputs=(1, map_of(_TENSOR | _FLOATS)))
METADATA = Message(model_spec=(1, _SPEC), metadata_field=(2, [str]))
METADATA_REPLY = Message(metadata=(2, map_of({"value": (2, {"signature_def": (1, map_of(_SIGNATURE))})})))
"""Each entry is an `Any`, whose `value` holds the signatures."""


class TfServingGrpc(TfServing):
    @classmethod
    def request_path(cls, server: Server, model: str) -> str:
        unusable = server.client.endpoint.extra_body.keys() - {"signature_name"}
        if unusable:
            raise InputError(
                f"a gRPC request has no place for {min(unusable)} of --extra-body, only for signature_name"
            )
        if not re.fullmatch(r"|/labels/.*|/versions/[0-9]{1,18}", server.location.version):
            raise InputError(f"the version in {server.label} is not a number: for a label, write /labels/NAME")
        return f"{SERVICE}Predict"

    @classmethod
    def control_call(cls, path: str) -> ControlCall | None:
        if path == cls.listing_route:
            return ControlCall("/grpc.health.v1.Health/Check", b"", lambda _: {})
        found = re.fullmatch(r"/v1/models/([^/]+)(/versions/[0-9]+|/labels/[^/]+|)/metadata", path)
        if not found:
            return None
        request = METADATA.encode(model_spec=_model_spec(unquote(found[1]), found[2]), metadata_field=["signature_def"])
        return ControlCall(f"{SERVICE}GetModelMetadata", request, _metadata)

    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        super().__init__(endpoint, route, inputs)
        signature = str(endpoint.extra_body.get("signature_name", "serving_default"))
        self._spec = _model_spec(route.model, route.version) | {"signature_name": signature}

    def body(self, inputs: Inputs) -> bytes:
        tensors = [{"key": each.name, "value": _tensor(each, inputs)} for each in self._route.tensors]
        return PREDICT.encode(model_spec=self._spec, inputs=tensors)

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        return OUTPUT if PREDICT_REPLY.decode(data).outputs else ParsedReply()

    def numbers(self, data: bytes, headers: Headers) -> Rows:
        float_types = {DATATYPE_NUMBERS[name]: name for name in FLOAT_TYPES}
        by_name = {}
        for output in NUMBERS_REPLY.decode(data).outputs:
            tensor = output.value
            if tensor.dtype in float_types:
                typed = [*tensor.float_val, *tensor.double_val]
                by_name[output.key] = typed or unpack(float_types[tensor.dtype], tensor.tensor_content)
        return rows_of_tensors(by_name, self.inputs)


def _model_spec(model: str, version: str) -> dict[str, object]:
    kind, _, name = version[1:].partition("/")
    if kind == "versions":
        return {"name": model, "version": {"value": int(name)}}
    return {"name": model, "version_label": unquote(name) or None}


def _tensor(tensor: Tensor, inputs: Inputs) -> dict[str, object]:
    data = raw_bytes(tensor, inputs)
    sizes = [{"size": size} for size in shape_of(tensor, inputs)]
    content = {"string_val": list(strings_in(data))} if tensor.datatype == "BYTES" else {"tensor_content": data}
    return {"dtype": DATATYPE_NUMBERS[tensor.datatype], "tensor_shape": {"dim": sizes}, **content}


def _metadata(data: bytes) -> object:
    names = {number: name for name, number in DATATYPE_NUMBERS.items()}
    signatures = {
        signature.key: {
            "inputs": {
                each.key: {
                    "dtype": names.get(each.value.dtype, f"number {each.value.dtype}"),
                    "tensor_shape": {"dim": [{"size": dim.size} for dim in each.value.tensor_shape.dim]},
                }
                for each in signature.value.inputs
            }
        }
        for entry in METADATA_REPLY.decode(data).metadata
        for signature in entry.value.value.signature_def
    }
    return {"metadata": {"signature_def": {"signature_def": signatures}}}
