"""Small Llama checkpoints with seeded random weights, for testing the attention kernels."""

import math

import torch

from targets.models.llama import Checkpoint

VOCABULARY_SIZE, HIDDEN, INTERMEDIATE = 50, 48, 72


def checkpoint_with(heads, kv_heads, head_size, layers=2):
    """Return a checkpoint with the given attention shape, and a context of 300 tokens."""
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "self_attn.q_proj": (heads * head_size, HIDDEN),
        "self_attn.k_proj": (kv_heads * head_size, HIDDEN),
        "self_attn.v_proj": (kv_heads * head_size, HIDDEN),
        "self_attn.o_proj": (HIDDEN, heads * head_size),
        "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
        "mlp.up_proj": (INTERMEDIATE, HIDDEN),
        "mlp.down_proj": (HIDDEN, INTERMEDIATE),
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
    }
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens": (VOCABULARY_SIZE, HIDDEN), "model.norm": (HIDDEN,)}
    weights = {
        f"{name}.weight": torch.randn(shape, generator=generator) / math.prod(shape[1:]) ** 0.5
        for name, shape in shapes.items()
    }
    return Checkpoint(
        weights=weights,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        norm_epsilon=1e-5,
        rope_frequencies=10_000 ** -(torch.arange(0, head_size, 2) / head_size),
        max_context_tokens=300,
    )
