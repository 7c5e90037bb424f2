"""Greedy decoding with a Llama, one batch at a time."""

from collections.abc import Sequence

import torch

from targets.models.layout import lay_out
from targets.models.llama import Checkpoint, Llama
from targets.scheduling.work import Job, ModelTraits, Output, Row

DEFAULT_KV_TOKENS = 65_536


class Decoder:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, kv_blocks: int | None, block_size: int) -> None:
        self.traits = ModelTraits(
            autoregressive=True,
            max_context_tokens=checkpoint.max_context_tokens,
            vocabulary_size=len(checkpoint.weights["lm_head.weight"]),
            device=str(device),
            kv_blocks=kv_blocks or -(-DEFAULT_KV_TOKENS // block_size),
            eos_tokens=checkpoint.eos_tokens,
        )
        self._block_size = block_size
        self._device, self._dtype = device, torch.float32
        # The block after the scheduler's last is the scratch block.
        self._llama = Llama(checkpoint, self.traits.kv_blocks + 1, block_size, device, self._dtype)

    @torch.inference_mode()
    def run(self, rows: Sequence[Row]) -> list[Output]:
        layout = lay_out(rows, self._block_size, self.traits.kv_blocks, self._device, self._dtype)
        next_tokens = self._llama.logits(layout).argmax(-1).tolist()  # the step's only wait for the device
        return [
            Output(row.job.key, [token])
            for row, token in zip(layout.rows, next_tokens, strict=True)
            if row.job and row.yields
        ]

    def warm_up(self) -> None:
        """Take each kernel's first-call cost now, in the scratch block."""
        job = Job(0, "", 0, [0] * 32, 1, block_table=[self.traits.kv_blocks] * 32)
        self.run([Row(job, 0, 32, 32), Row(job, 0, 20, 20), Row(job, 8, 8, 8), Row(job, 31, 1, 1)])
