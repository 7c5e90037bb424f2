"""KServe v2 over gRPC, as Triton and MLServer serve it. A decoupled model's replies are streamed."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from harness.apis.base import OUTPUT, ControlCall, Headers, Inputs, ParsedReply, Server
from harness.apis.endpoint import Endpoint
from harness.apis.kserve import TEXT_OUTPUT, KServe, is_decoupled, text_reply
from harness.apis.numbers import Rows, rows_of_tensors
from harness.apis.protobuf import FLOAT32, Message, map_of
from harness.apis.route import Route
from harness.apis.tensors import FLOAT_TYPES, raw_bytes, shape_of, unpack
from harness.errors import InputError

SERVICE = "/inference.GRPCInferenceService/"
PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param", float: "double_param"}

_TENSOR = {"name": (1, str), "datatype": (2, str), "shape": (3, [int])}
_PARAMETER = {name: (number, kind) for number, (kind, name) in enumerate(PARAMETER_FIELDS.items(), 1)}
_OUTPUTS = {"outputs": (5, [bytes])}
_TIME = {"count": (1, int), "ns": (2, int)}
_COMPUTE = ("compute_input", "compute_infer", "compute_output")
_STATISTICS = {
    "name": (1, str),
    "version": (2, str),
    "inference_count": (4, int),
    "execution_count": (5, int),
    "inference_stats": (6, {name: (n, _TIME) for n, name in enumerate(("success", "fail", "queue", *_COMPUTE), 1)}),
    "batch_stats": (7, [{"batch_size": (1, int)} | {name: (n, _TIME) for n, name in enumerate(_COMPUTE, 2)}]),
}
_CONFIG = {
    "platform": (2, str),
    "backend": (17, str),
    "max_batch_size": (4, int),
    "input": (5, [{"name": (1, str), "optional": (8, bool)}]),
    "model_transaction_policy": (19, {"decoupled": (1, bool)}),
}
INFER = Message(
    model_name=(1, str),
    model_version=(2, str),
    id=(3, str),
    parameters=(4, map_of(_PARAMETER)),
    inputs=(5, [_TENSOR]),
    raw_input_contents=(7, [bytes]),
)
INFER_REPLY, STREAM_REPLY = Message(**_OUTPUTS), Message(error_message=(1, str), infer_response=(2, _OUTPUTS))
TEXT_REPLY = Message(infer_response=(2, {"outputs": (5, [{"name": (1, str)}]), "raw_output_contents": (6, [bytes])}))
_CONTENTS = {"fp32_contents": (6, [FLOAT32]), "fp64_contents": (7, [float])}
NUMBERS_REPLY = Message(outputs=(5, [_TENSOR | {"contents": (5, _CONTENTS)}]), raw_output_contents=(6, [bytes]))
LENGTH_BYTES = 4
"""A string in a tensor follows its length."""
MODEL, READY = Message(name=(1, str), version=(2, str)), Message(ready=(1, bool))
METADATA, CONFIG = Message(inputs=(4, [_TENSOR]), outputs=(5, [_TENSOR])), Message(config=(1, _CONFIG))
STATISTICS, INDEX = (
    Message(model_stats=(1, [_STATISTICS])),
    Message(models=(1, [{"name": (1, str), "state": (3, str)}])),
)


class KServeGrpc(KServe):
    decoupled_routes = ("/ModelStreamInfer",)

    @classmethod
    def request_path(cls, server: Server, model: str) -> str:
        unusable = _unusable_fields(server.client.endpoint.extra_body)
        if unusable:
            cause = f"a gRPC request has no place for {unusable} of --extra-body"
            raise InputError(f"""{cause}: it takes only plain values, as in '{{"parameters": {{"priority": 1}}}}'""")
        return SERVICE + ("ModelStreamInfer" if is_decoupled(server, model) else "ModelInfer")

    @classmethod
    def control_call(cls, path: str) -> ControlCall | None:
        if path in ("/health", "/v2/health/ready"):
            return ControlCall(f"{SERVICE}ServerReady", b"", _require_ready)
        if path == cls.listing_route:
            return ControlCall(f"{SERVICE}ServerLive", b"", lambda _: {})
        if path == "/v2/repository/index":
            return ControlCall(f"{SERVICE}RepositoryIndex", b"", lambda data: INDEX.as_json(data).get("models", []))
        found = re.fullmatch(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/\w+|)", path)
        if not found:
            return None
        calls = {
            "": ("ModelMetadata", _metadata),
            "/ready": ("ModelReady", _require_ready),
            "/config": ("ModelConfig", lambda data: {"max_batch_size": 0} | CONFIG.as_json(data).get("config", {})),
            "/stats": ("ModelStatistics", STATISTICS.as_json),
        }
        if found[3] not in calls:
            return None
        method, as_json = calls[found[3]]
        return ControlCall(SERVICE + method, MODEL.encode(name=unquote(found[1]), version=found[2]), as_json)

    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        super().__init__(endpoint, route, inputs)
        self._binary = False  # That form has an HTTP header, and gRPC needs none.
        parameters = endpoint.extra_body.get("parameters", {})
        self._fields = {
            "model_name": route.model,
            "model_version": route.version.rpartition("/")[2] or None,
            "parameters": [
                {"key": key, "value": {PARAMETER_FIELDS[type(each)]: each}} for key, each in parameters.items()
            ],
        }

    def body(self, inputs: Inputs) -> bytes:
        tensors = self._tensors_for(inputs)
        return INFER.encode(
            **self._fields,
            id=inputs.request_id,
            inputs=[
                {"name": each.name, "datatype": each.datatype, "shape": shape_of(each, inputs)} for each in tensors
            ],
            raw_input_contents=[raw_bytes(each, inputs) for each in tensors],
        )

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        """A decoupled model may end with a response that has no outputs."""
        if not self._is_decoupled:
            return OUTPUT if INFER_REPLY.decode(data).outputs else ParsedReply()
        reply = STREAM_REPLY.decode(data)
        message = reply.error_message
        if message:
            is_shed = "maximum queue size" in message or "timeout expired" in message
            return ParsedReply(error=message, error_cause="overload_in_reply" if is_shed else None)
        if self._sampling is not None:
            response = TEXT_REPLY.decode(data).infer_response
            for output, content in zip(response.outputs, response.raw_output_contents, strict=False):
                if output.name == TEXT_OUTPUT:
                    return text_reply(content[LENGTH_BYTES:].decode(errors="replace"))
        return OUTPUT if reply.infer_response.outputs else ParsedReply()

    def numbers(self, data: bytes, headers: Headers) -> Rows:
        """Triton gives raw bytes, and MLServer typed contents."""
        reply = NUMBERS_REPLY.decode(data)
        by_name = {}
        contents = reply.raw_output_contents or [b""] * len(reply.outputs)
        for output, raw in zip(reply.outputs, contents, strict=True):
            if output.datatype in FLOAT_TYPES:
                typed = [*output.contents.fp32_contents, *output.contents.fp64_contents]
                by_name[output.name] = typed or unpack(output.datatype, raw)
        return rows_of_tensors(by_name, self.inputs)


def _unusable_fields(extra_body: Mapping[str, Any]) -> str:
    parameters = extra_body.get("parameters", {})
    if not isinstance(parameters, dict):
        return "parameters"
    is_plain = {
        key: type(each) in PARAMETER_FIELDS and not (isinstance(each, int) and abs(each) >= 2**63)
        for key, each in parameters.items()
    }
    return ", ".join([*(extra_body.keys() - {"parameters"}), *(key for key in parameters if not is_plain[key])])


def _metadata(data: bytes) -> object:
    fields = METADATA.as_json(data)
    return {side: [{"shape": []} | each for each in fields.get(side, [])] for side in ("inputs", "outputs")}


def _require_ready(data: bytes) -> object:
    if not READY.decode(data).ready:
        raise ValueError("it is not ready")
    return {}
