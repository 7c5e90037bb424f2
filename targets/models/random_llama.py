"""`random-1b` has the shape of Llama 3.2 1B and seeded random weights. It gives a GPU real work with no download."""

import zlib
from collections.abc import Iterator, Mapping

import torch

from targets.models.llama import Checkpoint

LAYERS, HIDDEN, INTERMEDIATE, HEADS, KV_HEADS, VOCABULARY_SIZE = 16, 2048, 8192, 32, 8, 128_256
HEAD_SIZE = HIDDEN // HEADS
LAYER_SHAPES = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
    "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}
SHAPES = {
    "model.embed_tokens.weight": (VOCABULARY_SIZE, HIDDEN),
    "model.norm.weight": (HIDDEN,),
    **{f"model.layers.{n}.{name}.weight": shape for n in range(LAYERS) for name, shape in LAYER_SHAPES.items()},
}


class _SeededWeights(Mapping[str, torch.Tensor]):
    """Generates each tensor on the device when it is accessed, so that the weights are never in memory twice."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __getitem__(self, name: str) -> torch.Tensor:
        shape = SHAPES[name]
        if len(shape) == 1:
            return torch.ones(shape, device=self._device)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        # Larger query weights sharpen attention. Each token then depends on its context, so a KV cache bug changes the
        # output.
        gain = 2 if "q_proj" in name else 1
        return torch.randn(shape, generator=generator, device=self._device).mul_(gain * shape[1] ** -0.5)

    def __iter__(self) -> Iterator[str]:
        return iter(SHAPES)

    def __len__(self) -> int:
        return len(SHAPES)


def random_1b(device: torch.device) -> Checkpoint:
    return Checkpoint(
        weights=_SeededWeights(device),
        layers=LAYERS,
        heads=HEADS,
        kv_heads=KV_HEADS,
        norm_epsilon=1e-5,
        rope_frequencies=500_000 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE),
        max_context_tokens=32_768,
    )
