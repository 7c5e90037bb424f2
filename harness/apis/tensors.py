"""The input tensors of KServe and TF Serving models: their metadata, and values to fill them with."""

import math
import struct
from collections.abc import Iterator, Mapping

import msgspec
from msgspec.structs import replace

from harness.apis.base import Inputs, KindT, Server, error_in
from harness.apis.placeholders import as_string
from harness.apis.route import InputChoice, Sample, Scalar, Tensor
from harness.errors import InputError, NoResponse, TargetError, unknown

Samples = Mapping[str, list[Sample]]
"""By the name of the input."""
VARIED_VALUES, VARIED_IN_A_CHECK = 8, 4096
"""Checked requests must differ enough for a swap of their outputs to show."""
OUTPUT_LENGTHS = ("max_tokens", "max_new_tokens", "request_output_len")
MAX_VALUES = 2**24
FLOAT_TYPES = ("FP16", "BF16", "FP32", "FP64")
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


def with_choices(
    found: list[Tensor], choices: Mapping[str, InputChoice], model: str, inputs: int, samples: Samples
) -> list[Tensor]:
    """Apply the user's samples and `[inputs]` table to a model's tensors, and check that each one can be made."""
    for name in choices.keys() - {tensor.name for tensor in found} if found else ():
        raise unknown(f"input of {model}:", name, [tensor.name for tensor in found])
    tensors = []
    for tensor in found:
        choice = choices.get(tensor.name)
        if choice:
            tensor = replace(tensor, shape=tensor.shape if choice.shape is None else choice.shape, value=choice.value)
        tensor = replace(tensor, samples=samples.get(tensor.name, []))
        fault = _fault(tensor, inputs)
        if fault:
            raise InputError(f"the input {tensor.name} of {model} {fault}")
        tensors.append(tensor)
    return tensors


def _fault(tensor: Tensor, inputs: int) -> str | None:
    if tensor.datatype not in (*STRUCT_CODES, "BYTES"):
        return f"has the type {tensor.datatype}, which bench cannot make: send it with a [request] template"
    if inputs > 1 and any(each.shape != tensor.samples[0].shape for each in tensor.samples):
        return "has samples of several shapes, which cannot share a request: leave out --inputs-per-request"
    is_known = sum(size < 0 for size in tensor.shape) <= 1 and 0 < abs(math.prod(tensor.shape)) * inputs <= MAX_VALUES
    if not (is_known or tensor.samples):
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


def shape_of(tensor: Tensor, inputs: Inputs) -> list[int]:
    shape = item_shape(tensor, inputs)
    return [len(inputs.prompts), *shape] if tensor.batched else list(shape)


def raw_bytes(tensor: Tensor, inputs: Inputs) -> bytes:
    """The whole tensor, in KServe's binary form."""
    items = range(len(inputs.prompts))
    if tensor.samples:
        return b"".join(_sample(tensor, inputs, item).data for item in items)
    values = (item_values(tensor, inputs, item) for item in items)
    return b"".join(_pack(tensor, first) + _pack(tensor, [rest]) * times for first, rest, times in values)


def item_shape(tensor: Tensor, inputs: Inputs) -> list[int]:
    """The shape without the batch dimension. A variable size becomes the length of the request's longest prompt."""
    if tensor.samples:
        return _sample(tensor, inputs, 0).shape
    length = 1 if tensor.datatype == "BYTES" else inputs.longest_tokens
    return [length if size < 0 else size for size in tensor.shape]


def item_values(tensor: Tensor, inputs: Inputs, item: int) -> tuple[list[Scalar], Scalar, int]:
    """The flattened values of one item of the batch: its first values, a filler value, and the filler's count.

    The first values are random wherever that is safe, so that a response cache cannot answer the request.
    """
    if tensor.samples:
        return unpack(tensor.datatype, _sample(tensor, inputs, item).data), 0, 0
    count = math.prod(item_shape(tensor, inputs))
    varied = min(count, VARIED_IN_A_CHECK if inputs.check_seed else VARIED_VALUES)
    name = tensor.name.lower()
    rng = inputs.rng(f"{name} {item}")
    if tensor.value is not None:
        return [], tensor.value, count
    if tensor.datatype == "BYTES":
        return [], inputs.texts[item], count
    if tensor.datatype == "BOOL":
        return [], count > 1, count  # a mask is all true, and a single flag is false
    if tensor.datatype in FLOAT_TYPES:
        first: list[Scalar] = [rng.getrandbits(16) / 2**16 for _ in range(varied)]
        return first, first[0] if inputs.check_seed else 0.5, count - varied
    if name in OUTPUT_LENGTHS:
        return [], inputs.max_tokens, count
    if "length" in name:
        return [], inputs.longest_tokens, count
    if count == 1 or "mask" in name or "type" in name or "segment" in name or "position" in name:
        return [], 1, count
    return [rng.randrange(5, 100) for _ in range(varied)], 5, count - varied


def strings_in(data: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(data):
        end = start + 4 + int.from_bytes(data[start : start + 4], "little")
        yield data[start + 4 : end]
        start = end


def _sample(tensor: Tensor, inputs: Inputs, item: int) -> Sample:
    return tensor.samples[(inputs.number * len(inputs.prompts) + item) % len(tensor.samples)]


def _pack(tensor: Tensor, given: list[Scalar]) -> bytes:
    if tensor.datatype == "BYTES":
        texts = [str(each).encode() for each in given]
        return b"".join(struct.pack("<I", len(text)) + text for text in texts)
    if tensor.datatype == "BF16":  # the top half of a float32
        return b"".join(struct.pack("<f", each)[2:] for each in given)
    return struct.pack(f"<{len(given)}{STRUCT_CODES[tensor.datatype]}", *given)


def unpack(datatype: str, data: bytes) -> list[Scalar]:
    """Raises `ValueError` if the data is not a whole number of values."""
    if datatype == "BYTES":
        return [each.decode(errors="replace") for each in strings_in(data)]
    if datatype == "BF16":
        data = b"".join(b"\0\0" + data[start : start + 2] for start in range(0, len(data), 2))
    code = STRUCT_CODES[datatype]
    count, rest = divmod(len(data), struct.calcsize(f"<{code}"))
    if rest:
        raise ValueError(f"{len(data)} bytes are no tensor of {datatype}")
    return list(struct.unpack(f"<{count}{code}", data))
