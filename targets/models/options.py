"""The models by name, and each one's own keys."""

from typing import Annotated

from msgspec import Meta, Struct

from targets.policies.base import Count, Milliseconds


class SyntheticOptions(Struct, frozen=True):
    fixed_ms: Milliseconds = 4
    per_item_ms: Milliseconds = 0.6
    exponent: Annotated[float, Meta(ge=0, le=2)] = 1


class TorchOptions(Struct, frozen=True):
    threads: Count = 1


MODELS: dict[str, type[SyntheticOptions | TorchOptions]] = {
    "tiny-decoder": TorchOptions,
    "synthetic": SyntheticOptions,
}
