"""Computes embeddings with an encoder: hidden states are mean-pooled over the non-padding tokens, and L2-normalised."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from targets.models.device import DeviceTimer, Placement, reporting_out_of_memory
from targets.scheduling.work import Job, ModelTraits, Output, Row, StepReport

WARM_UP_ROWS = (1, 2, 4, 8, 16, 32, 64)
WARM_UP_WIDTHS = (8, 19, 64, 150, 512)


@dataclass(frozen=True)
class EncoderNetwork:
    module: torch.nn.Module
    """The module takes token ids and an attention mask (1 for real tokens). Its first output is the hidden states."""
    vocabulary_size: int
    max_context_tokens: int


class Encoder:
    def __init__(self, network: EncoderNetwork, placement: Placement, max_rows: int = 64) -> None:
        self._module = network.module.to(placement.device, placement.dtype).eval()
        self._placement = placement
        self._max_rows = max_rows
        self._timer = DeviceTimer(placement.device)
        self.last_step = StepReport()
        self.traits = ModelTraits(
            kind="encoder",
            max_context_tokens=network.max_context_tokens,
            vocabulary_size=network.vocabulary_size,
            device=str(placement.device),
            gpu_uuid=placement.gpu_uuid,
        )

    @torch.inference_mode()
    def embeddings(self, rows: Sequence[Row]) -> Tensor:
        padded = [row.job.tokens + [0] * (row.width - row.tokens) for row in rows if row.job]
        real = [[1] * row.tokens + [0] * (row.width - row.tokens) for row in rows]
        token_ids, mask = self._placement.indices([padded, real])
        with self._timer:
            hidden = self._module(token_ids, mask)[0].float()
            return functional.normalize((hidden * mask[..., None]).sum(1))

    def run(self, rows: Sequence[Row]) -> list[Output]:
        self._placement.make_current()
        with reporting_out_of_memory():
            vectors = self.embeddings(rows).cpu().numpy()  # This is the step's only transfer from the device.
        self.last_step = StepReport(self._timer.elapsed_ms())
        pairs = zip(rows, vectors, strict=True)
        return [Output(row.job.key, [], embedding=vector.astype("<f4").tobytes()) for row, vector in pairs if row.job]

    def warm_up(self) -> None:
        """Run a range of shapes, so that no request pays for a kernel's first call.

        CUDA chooses kernels by shape, and loads each kernel on its first use.
        """
        shapes = product(WARM_UP_ROWS, WARM_UP_WIDTHS) if self._placement.device.type == "cuda" else [(2, 8)]
        reachable = {(min(rows, self._max_rows), min(width, self.traits.max_context_tokens)) for rows, width in shapes}
        for rows, width in sorted(reachable):
            lengths = [width] + [width // 2] * (rows - 1)
            self.run([Row(Job(0, "", 0, [0] * tokens, 0), 0, tokens, width) for tokens in lengths])
