"""Greedy decoding with a Llama, one batch at a time."""

from collections.abc import Sequence

import torch

from targets.models.device import Placement
from targets.models.layout import lay_out
from targets.models.llama import Checkpoint, Llama
from targets.scheduling.work import Job, ModelTraits, Output, Row

DEFAULT_KV_TOKENS = 65_536
DEFAULT_KV_BYTES = {"cpu": 2**30, "mps": 2**30, "cuda": 8 * 2**30}
"""The default is the smaller of the two."""


class Decoder:
    def __init__(self, checkpoint: Checkpoint, placement: Placement, kv_blocks: int | None, block_size: int) -> None:
        self.traits = ModelTraits(
            kind="decoder",
            max_context_tokens=checkpoint.max_context_tokens,
            vocabulary_size=len(checkpoint.weights["lm_head.weight"]),
            device=str(placement.device),
            gpu_uuid=placement.gpu_uuid,
            kv_blocks=kv_blocks or -(-_default_kv_tokens(checkpoint, placement) // block_size),
            eos_tokens=checkpoint.eos_tokens,
        )
        self._block_size = block_size
        self._placement = placement
        # The block after the scheduler's last is the scratch block.
        self._llama = Llama(checkpoint, self.traits.kv_blocks + 1, block_size, placement)

    @torch.inference_mode()
    def logits(self, rows: Sequence[Row]) -> tuple[list[Row], torch.Tensor]:
        """The rows in the order of their logits."""
        layout = lay_out(rows, self._block_size, self.traits.kv_blocks, self._placement)
        return layout.rows, self._llama.logits(layout)

    def run(self, rows: Sequence[Row]) -> list[Output]:
        rows, logits = self.logits(rows)
        next_tokens = logits.argmax(-1).tolist()  # the step's only wait for the device
        return [
            Output(row.job.key, [token]) for row, token in zip(rows, next_tokens, strict=True) if row.job and row.yields
        ]

    def warm_up(self) -> None:
        """Take each kernel's first-call cost now, in the scratch block."""
        job = Job(0, "", 0, [0] * 32, 1, block_table=[self.traits.kv_blocks] * 32)
        self.run([Row(job, 0, 32, 32), Row(job, 0, 20, 20), Row(job, 8, 8, 8), Row(job, 31, 1, 1)])


def _default_kv_tokens(checkpoint: Checkpoint, placement: Placement) -> int:
    token_bytes = checkpoint.layers * 2 * checkpoint.kv_heads * checkpoint.head_size * placement.dtype.itemsize
    return min(DEFAULT_KV_TOKENS, DEFAULT_KV_BYTES[placement.device.type] // token_bytes)
