"""The input tensors of KServe and TF Serving models: their metadata, and values to fill them with."""

import math
import random
import struct
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from harness.apis.base import Inputs, KindT, Server, error_in
from harness.apis.placeholders import as_string
from harness.apis.route import InputChoice, Scalar, Tensor
from harness.errors import InputError, NoResponse, TargetError, unknown

VARIED_VALUES = 8
OUTPUT_LENGTHS = ("max_tokens", "max_new_tokens", "request_output_len")
MAX_VALUES = 2**24
STRUCT_CODES = {
    "BOOL": "?",
    **{"INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q"},
    **{"UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q"},
    **{"FP16": "e", "BF16": "f", "FP32": "f", "FP64": "d"},
}


def read_metadata(server: Server, path: str, kind: type[KindT]) -> KindT:
    try:
        status, body = server.client.request(path)
        if status == 200:
            return msgspec.json.decode(body, type=kind, strict=False)
        cause = f"{status}: {server.client.endpoint.excerpt(as_string(error_in(body)))}"
    except NoResponse as error:
        raise TargetError(f"{server.label} does not answer: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = f"something other than model metadata ({error})"
    raise InputError(f"{server.label} answered {path} with {cause}; check the URL, --api, --model and the key")


def with_choices(found: list[Tensor], choices: Mapping[str, InputChoice], model: str, inputs: int) -> list[Tensor]:
    """Apply a target file's `[inputs]` table to a model's tensors, and check that each one can be generated."""
    for name in choices.keys() - {tensor.name for tensor in found} if found else ():
        raise unknown(f"input of {model}:", name, [tensor.name for tensor in found])
    tensors = []
    for tensor in found:
        if choice := choices.get(tensor.name):
            tensor = replace(tensor, shape=tensor.shape if choice.shape is None else choice.shape, value=choice.value)
        if fault := _fault(tensor, inputs):
            raise InputError(f"the input {tensor.name} of {model} {fault}")
        tensors.append(tensor)
    return tensors


def _fault(tensor: Tensor, inputs: int) -> str | None:
    if tensor.datatype not in (*STRUCT_CODES, "BYTES"):
        return f"has the type {tensor.datatype}, which bench cannot make: send it with a [request] template"
    if sum(size < 0 for size in tensor.shape) > 1 or not 0 < abs(math.prod(tensor.shape)) * inputs <= MAX_VALUES:
        fix = f"set a fixed one, of up to {MAX_VALUES:,} values, under [inputs] in a target file"
        return f"has the shape {tensor.shape}: {fix}"
    if inputs > 1 and not tensor.batched:
        return "has no batch dimension: leave out --inputs-per-request"
    if tensor.value is not None and tensor.datatype != "BYTES":
        try:
            struct.pack(f"<{STRUCT_CODES[tensor.datatype]}", tensor.value)
        except (struct.error, OverflowError):
            return f"is {tensor.datatype}, which cannot hold the value {tensor.value!r}"
    return None


def item_shape(tensor: Tensor, inputs: Inputs) -> list[int]:
    """The shape without the batch dimension. A variable size becomes the length of the request's longest prompt."""
    length = 1 if tensor.datatype == "BYTES" else inputs.longest_tokens
    return [length if size < 0 else size for size in tensor.shape]


def item_values(tensor: Tensor, inputs: Inputs, item: int) -> tuple[list[Scalar], Scalar, int]:
    """The flattened values of one item of the batch: its first values, a filler value, and the filler's count.

    The first values are random wherever that is safe, so that a response cache cannot answer the request.
    """
    count = math.prod(item_shape(tensor, inputs))
    varied, name = min(count, VARIED_VALUES), tensor.name.lower()
    if tensor.value is not None:
        return [], tensor.value, count
    if tensor.datatype == "BYTES":
        return [], inputs.texts[item], count
    if tensor.datatype == "BOOL":
        return [], count > 1, count  # a mask is all true, and a single flag is false
    if "FP" in tensor.datatype or "BF" in tensor.datatype:
        return [random.getrandbits(16) / 2**16 for _ in range(varied)], 0.5, count - varied
    if name in OUTPUT_LENGTHS:
        return [], inputs.max_tokens, count
    if "length" in name:
        return [], inputs.longest_tokens, count
    if count == 1 or "mask" in name or "type" in name or "segment" in name or "position" in name:
        return [], 1, count
    return [random.randrange(5, 100) for _ in range(varied)], 5, count - varied
