"""What all backends share: their interface, and a step's rows as one flat sequence of tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from targets.scheduling.work import Row


class PreparedStep(NamedTuple):
    """A step whose inputs are on the device."""

    logits: Callable[[], Tensor]
    """Starts the forward pass, and returns a row of logits for each row without waiting for the device. The next
    step may overwrite them."""
    graph_padding_tokens: int | None = None
    """The tokens that were added to fill a CUDA graph. None if the step does not run as one."""


class Backend(Protocol):
    @property
    def warm_up_shapes(self) -> Sequence[tuple[int, int]]:
        """The (rows, tokens) of the steps that must each run once before the backend is trusted and timed."""

    def prepare(self, rows: Sequence[Row]) -> PreparedStep: ...

    def sample(self, logits: Tensor) -> Tensor:
        """The index of each row's first highest logit, on the device."""


class FlatTokens(NamedTuple):
    token_ids: list[int]
    positions: list[int]
    slot_mapping: list[int]
    """Where each token's key and value go in the KV cache."""
    last_tokens: list[int]
    """The index of each row's last real token. An idle slot has one too: its logits are computed and thrown away."""


def flatten(rows: Sequence[Row], block_size: int, scratch_block: int) -> FlatTokens:
    """The rows' tokens one after another, padding included. Padding is written to the scratch block."""
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    last_tokens: list[int] = []
    for job, start, tokens, width in rows:
        if job and width == 1:  # Most rows are these, and a GPU is idle while this loop runs.
            last_tokens.append(len(token_ids))
            token_ids.append(job.tokens[start])
            slots.append(job.block_table[start // block_size] * block_size + start % block_size)
            positions.append(start)
            continue
        last_tokens.append(len(token_ids) + max(tokens - 1, 0))
        if job:
            table = job.block_table
            token_ids += job.tokens[start : start + tokens]
            slots += [table[at // block_size] * block_size + at % block_size for at in range(start, start + tokens)]
        token_ids += [0] * (width - tokens)
        slots += [scratch_block * block_size] * (width - tokens)
        positions += range(start, start + width)
    return FlatTokens(token_ids, positions, slots, last_tokens)
