"""Embeddings from an encoder: the mean over the real tokens of a padded batch, scaled to length 1."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from targets.models.device import Placement
from targets.scheduling.work import Job, ModelTraits, Output, Row


@dataclass(frozen=True)
class EncoderNetwork:
    module: torch.nn.Module
    """Takes token ids and a mask that is 1 for real tokens. The first thing that it returns is the hidden states."""
    vocabulary_size: int
    max_context_tokens: int


class Encoder:
    def __init__(self, network: EncoderNetwork, placement: Placement) -> None:
        self._module = network.module.to(placement.device, placement.dtype).eval()
        self._placement = placement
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
        hidden = self._module(token_ids, mask)[0].float()
        return functional.normalize((hidden * mask[..., None]).sum(1))

    def run(self, rows: Sequence[Row]) -> list[Output]:
        vectors = self.embeddings(rows).cpu().numpy()  # the step's only wait for the device
        pairs = zip(rows, vectors, strict=True)
        return [Output(row.job.key, [], embedding=vector.astype("<f4").tobytes()) for row, vector in pairs if row.job]

    def warm_up(self) -> None:
        self.run([Row(Job(0, "", 0, [0] * tokens, 0), 0, tokens, 8) for tokens in (8, 4)])
