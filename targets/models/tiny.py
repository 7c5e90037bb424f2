"""`tiny-decoder` and `tiny-encoder` are real networks with seeded random weights, so their outputs are meaningless."""

import math

import torch

from targets.models.encoder import EncoderNetwork
from targets.models.llama import Checkpoint
from targets.models.words import VOCABULARY_SIZE

LAYERS, HIDDEN, INTERMEDIATE, HEADS, KV_HEADS = 2, 128, 384, 4, 2
HEAD_SIZE = HIDDEN // HEADS
ENCODER_CONTEXT_TOKENS = 1024


def tiny_llama() -> Checkpoint:
    generator = torch.Generator().manual_seed(0)

    def matrix(rows: int, columns: int, gain: float = 1) -> torch.Tensor:
        return torch.randn(rows, columns, generator=generator) * gain / math.sqrt(columns)

    weights = {
        "model.embed_tokens.weight": matrix(VOCABULARY_SIZE, HIDDEN, gain=HIDDEN**0.5),
        "model.norm.weight": torch.ones(HIDDEN),
        "lm_head.weight": matrix(VOCABULARY_SIZE, HIDDEN),
    }
    for layer in range(LAYERS):
        parts = {
            "input_layernorm": torch.ones(HIDDEN),
            # Larger query weights sharpen attention. Each token then depends on its context, so a KV cache bug changes
            # the output.
            "self_attn.q_proj": matrix(HIDDEN, HIDDEN, gain=2),
            "self_attn.k_proj": matrix(KV_HEADS * HEAD_SIZE, HIDDEN),
            "self_attn.v_proj": matrix(KV_HEADS * HEAD_SIZE, HIDDEN),
            "self_attn.o_proj": matrix(HIDDEN, HIDDEN),
            "post_attention_layernorm": torch.ones(HIDDEN),
            "mlp.gate_proj": matrix(INTERMEDIATE, HIDDEN),
            "mlp.up_proj": matrix(INTERMEDIATE, HIDDEN),
            "mlp.down_proj": matrix(HIDDEN, INTERMEDIATE),
        }
        weights |= {f"model.layers.{layer}.{name}.weight": tensor for name, tensor in parts.items()}
    return Checkpoint(
        weights=weights,
        layers=LAYERS,
        heads=HEADS,
        kv_heads=KV_HEADS,
        norm_epsilon=1e-5,
        rope_frequencies=10_000 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE),
        max_context_tokens=8192,
    )


class _Bert(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = torch.nn.Embedding(VOCABULARY_SIZE, HIDDEN)
        self.positions = torch.nn.Parameter(torch.randn(ENCODER_CONTEXT_TOKENS, HIDDEN))
        # torch's `TransformerEncoder` is not used, because it would skip the padding that the batch log counts.
        self.layers = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(HIDDEN, HEADS, INTERMEDIATE, activation="gelu", batch_first=True)
            for _ in range(LAYERS)
        )

    def forward(self, token_ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor]:
        hidden = self.words(token_ids) + self.positions[: token_ids.shape[1]]
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=mask == 0)
        return (hidden,)


def tiny_encoder() -> EncoderNetwork:
    torch.manual_seed(0)
    return EncoderNetwork(_Bert(), VOCABULARY_SIZE, ENCODER_CONTEXT_TOKENS)
