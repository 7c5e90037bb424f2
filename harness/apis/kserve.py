"""KServe v2 over HTTP, as Triton serves it: tensors in JSON, or in binary after it."""

import struct
from typing import Any

import msgspec
from msgspec import Raw, Struct

from harness.apis.base import Headers, Inputs, Meaning, Protocol
from harness.apis.endpoint import Endpoint
from harness.apis.route import STRUCT_CODES, Route, Tensor
from harness.apis.tensors import Value, item_shape, values

JSON_LENGTH = b"inference-header-content-length"
_encode = msgspec.json.encode


class _Reply(Struct, gc=False):
    outputs: list[Raw] = []
    error: Any = None


class KServe(Protocol):
    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        super().__init__(endpoint, route, inputs)
        # JSON cannot carry half-precision numbers.
        self._binary = route.api == "kserve-binary" or any(each.datatype in ("FP16", "BF16") for each in route.tensors)
        self.content_type = "application/octet-stream" if self._binary else "application/json"
        self._json_bytes = 0

    def body(self, inputs: Inputs) -> bytes:
        described, packed = [], []
        for tensor in self._route.tensors:
            items = [values(tensor, inputs, item) for item in range(self.inputs)]
            shape = [self.inputs] * tensor.batched + item_shape(tensor, inputs)
            entry: dict[str, object] = {"name": tensor.name, "datatype": tensor.datatype, "shape": shape}
            if self._binary:
                packed.append(
                    b"".join(_pack(tensor, first) + _pack(tensor, [rest]) * times for first, rest, times in items)
                )
                entry["parameters"] = {"binary_data_size": len(packed[-1])}
            else:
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

    def more_headers(self) -> bytes:
        return b"%s: %d\r\n" % (JSON_LENGTH, self._json_bytes) if self._binary else b""

    def meaning(self, data: bytes, headers: Headers) -> Meaning:
        reply = msgspec.json.decode(data[: int(headers.get(JSON_LENGTH, len(data)))], type=_Reply)
        return Meaning(has_output=bool(reply.outputs), error=reply.error)


def _pack(tensor: Tensor, given: list[Value]) -> bytes:
    if tensor.datatype == "BYTES":
        return b"".join(struct.pack("<I", len(data := str(each).encode())) + data for each in given)
    if tensor.datatype == "BF16":  # the top half of a float32
        return b"".join(struct.pack("<f", each)[2:] for each in given)
    return struct.pack(f"<{len(given)}{STRUCT_CODES[tensor.datatype]}", *given)
