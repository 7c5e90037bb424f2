"""Where the requests of one class go, and what their API needs to know to make them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from harness.traffic.rows import Prefixes, Texts

Api = Literal[
    "chat", "completions", "embeddings", "kserve", "kserve-binary", "tei", "tf-serving", "torchserve", "template"
]
TEMPLATE_VALUES = ("prompt", "prompts", "messages", "max_tokens", "model", "request_id", "stream")
STRUCT_CODES = {
    "BOOL": "?",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
STRUCT_CODES |= {"UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q", "BF16": "f"}


class Tensor(Struct, frozen=True):
    name: str
    datatype: str
    """As KServe names it."""
    shape: list[int]
    """Of one item; -1 is variable."""
    batched: bool = False
    value: bool | int | float | str | None = None


class Template(Struct, frozen=True, forbid_unknown_fields=True):
    path: Annotated[str, Meta(pattern="^(/|$)")] = ""
    method: Annotated[str, Meta(pattern=r"^[A-Z]+\Z")] = "POST"
    body: Any = None
    output: str = ""
    output_tokens: str = ""
    """Where a reply, or each event of a stream, has those."""


class Route(Struct, frozen=True):
    length_class: str
    model: str
    api: Api
    path: str
    prompts: Prefixes | Texts | None = None
    tensors: list[Tensor] = []
    template: Template | None = None
