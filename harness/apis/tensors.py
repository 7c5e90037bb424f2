"""Values for a model's input tensors."""

import math
import random

from harness.apis.base import Inputs
from harness.apis.route import Tensor

VARIED_VALUES = 8
OUTPUT_LENGTHS = ("max_tokens", "max_new_tokens", "request_output_len")

Value = bool | int | float | str


def item_shape(tensor: Tensor, inputs: Inputs) -> list[int]:
    """Without the batch. A variable dimension is the length of the request's longest prompt."""
    length = 1 if tensor.datatype == "BYTES" else inputs.longest_tokens
    return [length if size < 0 else size for size in tensor.shape]


def values(tensor: Tensor, inputs: Inputs, item: int) -> tuple[list[Value], Value, int]:
    """One item, flat: its first values, then one value and how often that follows.

    The first are random wherever that is safe, so that no cache of responses can answer.
    """
    count = math.prod(item_shape(tensor, inputs))
    varied, name = min(count, VARIED_VALUES), tensor.name.lower()
    if tensor.value is not None:
        return [], tensor.value, count
    if tensor.datatype == "BYTES":
        return [], inputs.texts[item], count
    if tensor.datatype == "BOOL":
        return [], count > 1, count  # a mask is on, and a switch off
    if "FP" in tensor.datatype or "BF" in tensor.datatype:
        return [random.getrandbits(16) / 2**16 for _ in range(varied)], 0.5, count - varied
    if name in OUTPUT_LENGTHS:
        return [], inputs.max_tokens, count
    if "length" in name:
        return [], inputs.longest_tokens, count
    if count == 1 or "mask" in name or "type" in name or "segment" in name or "position" in name:
        return [], 1, count
    return [random.randrange(5, 100) for _ in range(varied)], 5, count - varied
