"""The interface of the backends, and the code that flattens a step's rows into one sequence of tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from targets.scheduling.work import Row


class PreparedStep(NamedTuple):
    """A step whose inputs are on the device."""

    logits: Callable[[], Tensor]
    """Calling this launches the forward pass, and returns the logits of each row without waiting for the device. The
    next step may overwrite the returned tensor."""
    graph_padding_tokens: int | None = None
    """The number of padding tokens that were added to fill a CUDA graph, or None if the step does not use a graph."""


class Backend(Protocol):
    @property
    def warm_up_shapes(self) -> Sequence[tuple[int, int]]:
        """The (rows, tokens) shapes that must each run once, as a check and a warm-up, before serving starts."""

    def prepare(self, rows: Sequence[Row]) -> PreparedStep: ...

    def sample(self, logits: Tensor) -> Tensor:
        """Sample greedily: return the argmax of each row, on the device. A tie goes to the lowest token id."""


class FlatTokens(NamedTuple):
    token_ids: list[int]
    positions: list[int]
    slot_mapping: list[int]
    """The KV cache slot that each token's key and value are written to."""
    last_tokens: list[int]
    """The index of each row's last real token. An idle slot also has one, whose logits are computed and discarded."""


def flatten(rows: Sequence[Row], block_size: int, scratch_block: int) -> FlatTokens:
    """Concatenate the rows' tokens, including padding. Padding tokens are mapped to the scratch block."""
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    last_tokens: list[int] = []
    for job, start, tokens, width in rows:
        # Decode rows get a fast path, because most rows are decode rows and the GPU is idle while this loop runs.
        if job and width == 1:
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
