"""A tensor model's inputs, from the metadata that KServe or TF Serving gives for it."""

import math
import struct
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.apis.base import error_in
from harness.apis.placeholders import as_string
from harness.apis.route import STRUCT_CODES, Tensor
from harness.endpoints.client import ControlClient, NoResponse
from harness.endpoints.spec import Spec
from harness.errors import InputError, TargetError, unknown

MAX_VALUES = 2**24
TF_DATATYPES = {"FLOAT": "FP32", "DOUBLE": "FP64", "HALF": "FP16", "BFLOAT16": "BF16", "STRING": "BYTES"}

KindT = TypeVar("KindT")


class _Metadata(Struct):
    inputs: list[Tensor]


class _ConfiguredInput(Struct):
    name: str
    optional: bool = False


class _Config(Struct):
    max_batch_size: int
    input: list[_ConfiguredInput] = []


class _Dimension(Struct):
    size: int


class _TfShape(Struct):
    dim: list[_Dimension] = []


class _TfInput(Struct):
    dtype: str
    tensor_shape: _TfShape


class _TfSignature(Struct):
    inputs: dict[str, _TfInput] = {}


class _TfSignatures(Struct):
    signature_def: dict[str, _TfSignature]


class _TfMetadata(Struct):
    metadata: dict[str, _TfSignatures]


def tensors_of(label: str, spec: Spec, client: ControlClient, model: str, inputs: int) -> list[Tensor]:
    """Empty for an API without tensors."""
    location = spec.location
    if location.api not in ("kserve", "kserve-binary", "tf-serving"):
        return []
    path = location.model_path(location.api, model)
    found = (
        _from_tf_serving(label, client, path, spec)
        if location.api == "tf-serving"
        else _from_kserve(label, client, path, spec)
    )
    for name in spec.inputs.keys() - {tensor.name for tensor in found}:
        raise unknown(f"input of {model}:", name, [tensor.name for tensor in found])
    tensors = []
    for tensor in found:
        if choice := spec.inputs.get(tensor.name):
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


def _from_kserve(label: str, client: ControlClient, path: str, spec: Spec) -> list[Tensor]:
    """Only Triton has a config. Without one, a first dimension that is variable is taken for the batch."""
    described, config = _metadata(label, client, path, _Metadata).inputs, client.read(f"{path}/config", _Config)
    left_out = {each.name for each in config.input if each.optional} - spec.inputs.keys() if config else set()
    tensors = []
    for tensor in described:
        is_vector = len(tensor.shape) == 1 and tensor.datatype != "BYTES"
        batched = config.max_batch_size > 0 if config else tensor.shape[:1] == [-1] and not is_vector
        if tensor.name not in left_out:
            tensors.append(Tensor(tensor.name, tensor.datatype, tensor.shape[batched:], batched))
    return tensors


def _from_tf_serving(label: str, client: ControlClient, path: str, spec: Spec) -> list[Tensor]:
    metadata = _metadata(label, client, f"{path}/metadata", _TfMetadata).metadata
    signatures = {name: each for group in metadata.values() for name, each in group.signature_def.items()}
    if (name := str(spec.extra_body.get("signature_name", "serving_default"))) not in signatures:
        raise unknown("signature_name for --extra-body:", name, signatures)
    return [
        Tensor(key, TF_DATATYPES.get(kind, kind), [each.size for each in tensor.tensor_shape.dim[1:]], batched=True)
        for key, tensor in signatures[name].inputs.items()
        for kind in [tensor.dtype.removeprefix("DT_")]
    ]


def _metadata(label: str, client: ControlClient, path: str, kind: type[KindT]) -> KindT:
    try:
        status, body = client.ask(path)
        if status == 200:
            return msgspec.json.decode(body, type=kind, strict=False)
        cause = f"{status}: {client.endpoint.excerpt(as_string(error_in(body)))}"
    except NoResponse as error:
        raise TargetError(f"{label} does not answer: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = f"no model's metadata ({error})"
    raise InputError(f"{label} answered {path} with {cause}; check the URL, --api, --model and the key")
