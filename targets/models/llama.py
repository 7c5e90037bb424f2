"""The Llama architecture: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from targets.models.device import Placement
from targets.models.linear import Linear, linear


class Kernels(NamedTuple):
    """The operations that a backend supplies for one step. They run between the matrix multiplications."""

    attend: Callable[[Tensor, int], Tensor]
    """`attend` takes a tensor of [tokens, query then key then value heads, head size] and the layer index. It
    applies RoPE to the queries and keys, writes the keys and values to the KV cache, and returns the attention
    output as [tokens, hidden size]."""
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    """`rms_norm` takes the hidden states, the weight and epsilon."""
    swiglu: Callable[[Tensor], Tensor]
    """`swiglu` takes the concatenated gate and up projections, and returns `silu(gate) * up`."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    weights: Mapping[str, Tensor]
    """The weights, named as in Hugging Face's `LlamaForCausalLM`. If `lm_head.weight` is missing, the LM head is
    tied to the embedding."""
    layers: int
    heads: int
    kv_heads: int
    norm_epsilon: float
    rope_frequencies: Tensor
    max_context_tokens: int
    eos_tokens: frozenset[int] = frozenset()

    @property
    def head_size(self) -> int:
        return 2 * len(self.rope_frequencies)


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    query_key_value: Linear
    query_key_value_bias: Tensor | None
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Llama:
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        device, dtype = placement.device, placement.dtype

        def tensor(name: str) -> Tensor:
            return checkpoint.weights[f"{name}.weight"].to(device, dtype)

        def matrix(*names: str) -> Linear:
            return linear(torch.cat([tensor(name) for name in names]))

        def bias(*names: str) -> Tensor | None:
            keys = [f"{name}.bias" for name in names]
            parts = [checkpoint.weights[key] for key in keys if key in checkpoint.weights]
            return torch.cat(parts).to(device, dtype) if parts else None

        self.layers, self.head_size = checkpoint.layers, checkpoint.head_size
        self.heads, self.kv_heads = checkpoint.heads, checkpoint.kv_heads
        self.max_context_tokens = checkpoint.max_context_tokens
        self._epsilon = checkpoint.norm_epsilon
        self._embedding = tensor("model.embed_tokens")
        self._final_norm = tensor("model.norm")
        self._head = linear(tensor("lm_head") if "lm_head.weight" in checkpoint.weights else self._embedding)
        self.vocabulary_size = len(self._embedding)
        self._layers = [
            Layer(
                attention_norm=tensor(f"{layer}.input_layernorm"),
                query_key_value=matrix(*(f"{layer}.self_attn.{part}_proj" for part in "qkv")),
                query_key_value_bias=bias(*(f"{layer}.self_attn.{part}_proj" for part in "qkv")),
                attention_out=matrix(f"{layer}.self_attn.o_proj"),
                mlp_norm=tensor(f"{layer}.post_attention_layernorm"),
                gate_up=matrix(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                down=matrix(f"{layer}.mlp.down_proj"),
            )
            for layer in (f"model.layers.{index}" for index in range(checkpoint.layers))
        ]
        # The RoPE tables have the shape [positions, 1, head size]. A rotated head is `head * cos +
        # head_with_halves_swapped * signed_sin`.
        angles = torch.outer(torch.arange(checkpoint.max_context_tokens), checkpoint.rope_frequencies)[:, None]
        self.cos = torch.cat([angles.cos(), angles.cos()], -1).to(device, dtype)
        self.signed_sin = torch.cat([-angles.sin(), angles.sin()], -1).to(device, dtype)

    def logits(self, token_ids: Tensor, last_tokens: Tensor, kernels: Kernels, out: Tensor | None = None) -> Tensor:
        """Run the forward pass, and return the logits for each index in `last_tokens` (in `out`, if that is given)."""
        attend, rms_norm, swiglu = kernels
        hidden = self._embedding.index_select(0, token_ids)
        for index, layer in enumerate(self._layers):
            projected = layer.query_key_value(rms_norm(hidden, layer.attention_norm, self._epsilon))
            if layer.query_key_value_bias is not None:
                projected += layer.query_key_value_bias
            layer.attention_out.add_to(hidden, attend(projected.view(len(hidden), -1, self.head_size), index))
            layer.down.add_to(hidden, swiglu(layer.gate_up(rms_norm(hidden, layer.mlp_norm, self._epsilon))))
        return self._head(rms_norm(hidden.index_select(0, last_tokens), self._final_norm, self._epsilon), out)
