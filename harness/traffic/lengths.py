"""A profile's classes of requests, and how their lengths are drawn."""

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from harness.traffic.rows import MAX_TOKENS, RequestClass
from harness.traffic.spread import Spread, Tokens
from harness.traffic.timing import Positive

MAX_CLASSES = 100
ONE_LABEL = "all"


class SharedPrefix(Struct, frozen=True, forbid_unknown_fields=True):
    """Each prompt starts with one of `count` shared texts, which counts towards its length."""

    tokens: Tokens
    count: Annotated[int, Meta(ge=1, le=100_000)] = 1


class LengthClass(Struct, frozen=True, forbid_unknown_fields=True):
    prompt_tokens: Tokens | Spread | None = None
    output_tokens: Tokens | Spread | None = None
    name: str = ""
    weight: Positive = 1
    model: str | None = None
    """If this is unset, requests go to the target's only model, or to the one that --model names."""
    shared_prefix: SharedPrefix | None = None
    prompts: str | None = None
    """The path of a prompt file, relative to the profile's folder."""
    verbatim: bool = False

    def __post_init__(self) -> None:
        if self.prompts and (self.prompt_tokens or self.shared_prefix):
            raise ValueError("a prompts file is sent as it is written: leave out prompt_tokens and shared_prefix")
        if not self.prompts and not (self.prompt_tokens and self.output_tokens):
            raise ValueError("a class needs prompt_tokens and output_tokens, or a prompts file")


def under_one_label(classes: list[RequestClass]) -> list[RequestClass]:
    """Drop the classes' own names. A class that goes to a model of its own is named after that."""
    return [each._replace(name=each.model or ONE_LABEL) for each in classes] if len(classes) > 1 else classes


def tokens_at(quantiles: NDArray[np.float64], tokens: int | Spread) -> NDArray[np.int64]:
    if isinstance(tokens, int):
        return np.full(len(quantiles), tokens)
    low, high = tokens.min or 1, tokens.max or MAX_TOKENS
    if not (tokens.median and tokens.sigma):
        return np.asarray(low + np.floor(quantiles * (high - low + 1)), dtype=np.int64)
    from scipy.special import ndtr, ndtri  # SciPy is slow to import.

    below, within = ndtr(np.log(np.array([low - 0.5, high + 0.5]) / tokens.median) / tokens.sigma)
    drawn = tokens.median * np.exp(tokens.sigma * ndtri(below + quantiles * (within - below)))
    return np.asarray(np.rint(drawn).clip(low, high), dtype=np.int64)
