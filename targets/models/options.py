"""The names of the built-in models, and the settings that each model accepts."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from targets.keys import InputError, unknown
from targets.policies.base import Count, Milliseconds


class SyntheticOptions(Struct, frozen=True):
    fixed_ms: Milliseconds = 4
    per_item_ms: Milliseconds = 0.6
    exponent: Annotated[float, Meta(ge=0, le=2)] = 1


class SyntheticDecoderOptions(SyntheticOptions, frozen=True):
    per_token_ms: Milliseconds = 0.02


class TorchOptions(Struct, frozen=True):
    threads: Count | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"


class DecoderOptions(TorchOptions, frozen=True):
    attention: Literal["auto", "paged", "plain"] = "auto"
    """With `auto`, the plain backend runs if the paged one fails its self-check. With `paged`, that is an error."""
    cuda_graphs: bool = True
    kv_memory_fraction: Annotated[float, Meta(gt=0, lt=1)] = 0.8
    """The share of a CUDA device's free memory that the KV cache takes, unless `kv_blocks` is set."""


class TinyOptions(TorchOptions, frozen=True):
    threads: Count | None = 1
    """The default is one thread, because the tiny models' operations are too small to gain from more."""


class TinyDecoderOptions(DecoderOptions, frozen=True):
    threads: Count | None = 1


BUILT_IN: dict[str, type[Struct]] = {
    "tiny-decoder": TinyDecoderOptions,
    "tiny-encoder": TinyOptions,
    "random-1b": DecoderOptions,
    "synthetic": SyntheticOptions,
    "synthetic-decoder": SyntheticDecoderOptions,
}


def options_of(model: str) -> type[Struct]:
    """Return the struct that defines the settings of this model."""
    if model in BUILT_IN:
        return BUILT_IN[model]
    if "/" not in model and not Path(model).is_dir():
        raise InputError(f"{unknown('model', model, BUILT_IN)} (or give a Hugging Face owner/name, or a folder)")
    if not find_spec("transformers"):
        raise InputError(f"the model {model} needs transformers: in your clone of batchlens, run pip install '.[hf]'")
    return DecoderOptions  # Encoders accept these settings too, because a model's kind is unknown until it loads.
