"""KServe v2 over HTTP, as Triton serves it: tensors are sent in the JSON, or as binary data that follows it.

Triton refuses a decoupled model on that route, so such a model is asked on its `generate_stream` route.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from harness.apis.base import GREEDY, Api, CheckMethod, Headers, Inputs, ListedModel, ParsedReply, Response, Server
from harness.apis.endpoint import Endpoint
from harness.apis.numbers import Rows, rows_of_tensors
from harness.apis.openai import OpenAi
from harness.apis.route import InputChoice, Location, Route, Tensor
from harness.apis.tensors import FLOAT_TYPES, OUTPUT_LENGTHS, item_values, raw_bytes, read_metadata, shape_of, unpack
from harness.errors import InputError

JSON_LENGTH = b"inference-header-content-length"
HALF_TYPES = ("FP16", "BF16")
STREAM_FLAGS = ("stream", "streaming")
"""The inputs by which Triton's LLM backends are asked to send each token as it comes."""
SAMPLING = "sampling_parameters"
"""The input in which Triton's vLLM backend takes a JSON object, with the length of the output."""
TEXT_OUTPUT = "text_output"
"""The output in which that backend gives the text of the tokens since its last response."""
TRITONS_OWN_PARAMETERS = ("priority", "timeout", "sequence_", "triton_", "binary_data_output")
"""Triton keeps the request parameters that begin so, and passes the others to the model."""
NAMES_IN_EVERY_EVENT = {"id", "model_name", "model_version", "sequence_id", "sequence_start", "sequence_end", "error"}
_encode = msgspec.json.encode


class _Reply(Struct, gc=False):
    outputs: list[Raw] = []
    error: Any = None


class _OutputParameters(Struct):
    binary_data_size: int = 0


class _Output(Struct):
    name: str = ""
    datatype: str = ""
    data: list[Any] = []
    parameters: _OutputParameters | None = None


class _Metadata(Struct):
    inputs: list[Tensor]
    outputs: list[Tensor] = []


class _ConfiguredInput(Struct):
    name: str
    optional: bool = False


class _Policy(Struct):
    decoupled: bool = False


class _Config(Struct):
    """Triton's model configuration. Other KServe servers have none."""

    max_batch_size: int
    input: list[_ConfiguredInput] = []
    model_transaction_policy: _Policy | None = None


class _IndexEntry(Struct):
    """A model in Triton's repository index."""

    name: str
    state: str = ""


class KServe(Api):
    url_pattern = r"/v2(/models/(?P<model>[^/]+)(?P<version>/versions/[^/]+)?(/infer)?)?"
    listing_route = "/v2/models"
    always_binary = False
    decoupled_routes: tuple[str, ...] = ("/generate", "/generate_stream")

    @classmethod
    def locate(cls, origin: str, path: str, requested: type[Api] | None) -> Location | None:
        location = super().locate(origin, path, requested)
        # Some OpenAI-compatible gateways have their routes under /v2.
        is_gateway = location and not location.model and requested and issubclass(requested, OpenAi)
        return None if is_gateway else location

    @classmethod
    def list_models(cls, server: Server, response: Response) -> list[ListedModel]:
        listed = super().list_models(server, response)
        if listed:
            return listed
        index = server.client.read(f"{server.location.root}/v2/repository/index", list[_IndexEntry], "POST") or []
        return list(map(ListedModel, dict.fromkeys(model.name for model in index if model.state == "READY")))

    @classmethod
    def request_path(cls, server: Server, model: str) -> str:
        path = model_path(server.location, model)
        if not is_decoupled(server, model):
            return f"{path}/infer"
        has_flag = any(each.name in STREAM_FLAGS for each in cls.input_tensors(server, model))
        return f"{path}/generate" if has_flag and not server.client.endpoint.stream else f"{path}/generate_stream"

    @classmethod
    def statistics_path(cls, location: Location, model: str) -> str:
        return f"{model_path(location, model)}/stats"

    @classmethod
    def input_tensors(cls, server: Server, model: str) -> list[Tensor]:
        """Without a model configuration, a variable first dimension is taken to be the batch dimension."""
        path = model_path(server.location, model)
        metadata = read_metadata(server, path, _Metadata)
        config = server.client.read(f"{path}/config", _Config)
        optional = {each.name for each in config.input if each.optional} if config else set()
        optional -= {SAMPLING, *server.input_choices}
        decoupled = is_decoupled(server, model)
        if decoupled:
            optional -= {*STREAM_FLAGS, *OUTPUT_LENGTHS}
        _sampling_fields(server.input_choices.get(SAMPLING, InputChoice()).value)
        tensors = []
        has_half_output = any(each.datatype in HALF_TYPES for each in metadata.outputs)
        for tensor in metadata.inputs:
            is_vector = len(tensor.shape) == 1 and tensor.datatype != "BYTES"
            batched = config.max_batch_size > 0 if config else tensor.shape[:1] == [-1] and not is_vector
            value = server.client.endpoint.stream if decoupled and tensor.name in STREAM_FLAGS else None
            if tensor.name not in optional:
                tensors.append(
                    Tensor(tensor.name, tensor.datatype, tensor.shape[batched:], batched, value, has_half_output)
                )
        return tensors

    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        super().__init__(endpoint, route, inputs)
        self._is_decoupled = route.path.endswith(self.decoupled_routes)
        is_asked_whole = any(each.name in STREAM_FLAGS and each.value is False for each in route.tensors)
        self.streamed = self._is_decoupled and not is_asked_whole
        self._sampling = _sampling_of(route, endpoint)
        has_length_input = any(
            each.name.lower() in OUTPUT_LENGTHS and each.value is None and not each.samples for each in route.tensors
        )
        has_sampled_length = self._sampling is not None and "max_tokens" not in self._sampling
        self.generates = has_sampled_length or (self._is_decoupled and has_length_input)
        # JSON cannot carry half-precision numbers.
        has_half = any(each.datatype in HALF_TYPES or each.needs_binary for each in route.tensors)
        self._binary = (self.always_binary or has_half) and not self._is_decoupled
        self.content_type = "application/octet-stream" if self._binary else "application/json"
        self._json_bytes = 0

    def body(self, inputs: Inputs) -> bytes:
        if self._is_decoupled:
            return self._generate_body(inputs)
        described, packed = [], []
        for tensor in self._tensors_for(inputs):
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
            self._with_extra_body(fields | ({"parameters": {"binary_data_output": True}} if self._binary else {}))
        )
        self._json_bytes = len(head)
        return b"".join([head, *packed])

    def _generate_body(self, inputs: Inputs) -> bytes:
        """Each input is a field, whose value is a scalar or a flat list."""
        fields: dict[str, object] = {"id": inputs.request_id}
        for tensor in self._tensors_for(inputs):
            values = []
            for item in range(self.inputs):
                first, rest, times = item_values(tensor, inputs, item)
                values += first + [rest] * times
            fields[tensor.name] = values[0] if len(values) == 1 else values
        return _encode(self._with_extra_body(fields))

    def _tensors_for(self, inputs: Inputs) -> list[Tensor]:
        if self._sampling is None:
            return self._route.tensors
        fields = {"max_tokens": inputs.max_tokens} | self._sampling
        sampling = _encode(fields | GREEDY if inputs.check_seed else fields).decode()
        return [replace(each, value=sampling) if each.name == SAMPLING else each for each in self._route.tensors]

    def body_headers(self) -> Mapping[str, str]:
        return {JSON_LENGTH.decode(): str(self._json_bytes)} if self._binary else {}

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        if self._is_decoupled:
            event = msgspec.json.decode(data, type=dict[str, Any])
            text = event.get(TEXT_OUTPUT)
            if isinstance(text, str) and self._sampling is not None:
                return text_reply(text)
            return ParsedReply(has_output=bool(event.keys() - NAMES_IN_EVERY_EVENT), error=event.get("error"))
        reply = msgspec.json.decode(data[: int(headers.get(JSON_LENGTH, len(data)))], type=_Reply)
        return ParsedReply(has_output=bool(reply.outputs), error=reply.error)

    @property
    def check_method(self) -> CheckMethod | None:
        if self._is_decoupled:
            return "copy" if self._sampling is not None and self.generates else None
        return super().check_method

    def numbers(self, data: bytes, headers: Headers) -> Rows:
        start = int(headers.get(JSON_LENGTH, len(data)))
        by_name = {}
        for described in msgspec.json.decode(data[:start], type=_Reply).outputs:
            output = msgspec.json.decode(described, type=_Output)
            end = start + (output.parameters.binary_data_size if output.parameters else 0)
            if output.datatype in FLOAT_TYPES:
                by_name[output.name] = unpack(output.datatype, data[start:end]) or _flattened(output.data)
            start = end
        return rows_of_tensors(by_name, self.inputs)


class KServeBinary(KServe):
    always_binary = True


def _flattened(data: list[Any]) -> list[Any]:
    """The protocol allows a tensor's data to be nested."""
    return [value for each in data for value in (_flattened(each) if isinstance(each, list) else [each])]


def text_reply(text: str) -> ParsedReply:
    return ParsedReply(has_output=bool(text), text=text, is_blank=not text)


def model_path(location: Location, model: str) -> str:
    return f"{location.root}/v2/models/{quote(model, safe='')}{location.version}"


def is_decoupled(server: Server, model: str) -> bool:
    config = server.client.read(f"{model_path(server.location, model)}/config", _Config)
    return bool(config and config.model_transaction_policy and config.model_transaction_policy.decoupled)


def _sampling_of(route: Route, endpoint: Endpoint) -> dict[str, Any] | None:
    """What the model's sampling input holds beside the length, or None if there is no such input to fill.

    The backend ignores a request's parameters once it has that input, so they are copied into it.
    """
    tensor = next((each for each in route.tensors if each.name == SAMPLING), None)
    if not tensor or tensor.datatype != "BYTES" or tensor.samples:
        return None
    fields: dict[str, Any] = {"ignore_eos": True} if endpoint.ignore_eos else {}
    parameters = endpoint.extra_body.get("parameters")
    if isinstance(parameters, dict):
        inputs = {each.name for each in route.tensors}
        for name, value in parameters.items():
            if value is not None and name not in inputs and not name.startswith(TRITONS_OWN_PARAMETERS):
                fields[name] = value
    return fields | _sampling_fields(tensor.value)


def _sampling_fields(value: object) -> dict[str, Any]:
    try:
        return {} if value is None else msgspec.json.decode(str(value), type=dict[str, Any])
    except msgspec.DecodeError:
        raise InputError(
            f"""the input {SAMPLING} takes a JSON object, as in value = '{{"temperature": 0}}'"""
        ) from None
