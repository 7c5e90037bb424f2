"""The Llama architecture (RMSNorm, rotary positions, grouped-query attention, SwiGLU) over a paged KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from targets.models.device import Placement
from targets.models.layout import Group, Layout


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    weights: Mapping[str, Tensor]
    """Named as in Hugging Face's `LlamaForCausalLM`."""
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
    query_key_value: Tensor
    query_key_value_bias: Tensor | None
    attention_out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    kv_cache: Tensor
    """[blocks, block size, key heads then value heads, head size]"""


class Llama:
    def __init__(self, checkpoint: Checkpoint, kv_blocks: int, block_size: int, placement: Placement) -> None:
        device, dtype = placement.device, placement.dtype

        def tensor(name: str) -> Tensor:
            return checkpoint.weights[f"{name}.weight"].to(device, dtype)

        def matrix(*names: str) -> Tensor:
            return torch.cat([tensor(name) for name in names]).T.contiguous()

        def bias(*names: str) -> Tensor | None:
            parts = [checkpoint.weights[key] for name in names if (key := f"{name}.bias") in checkpoint.weights]
            return torch.cat(parts).to(device, dtype) if parts else None

        self._heads, self._kv_heads, self._head_size = checkpoint.heads, checkpoint.kv_heads, checkpoint.head_size
        self._epsilon = checkpoint.norm_epsilon
        self._embedding = tensor("model.embed_tokens")
        self._final_norm = tensor("model.norm")
        self._head = tensor("lm_head")
        cache_shape = (kv_blocks, block_size, 2 * self._kv_heads, self._head_size)
        self._layers = [
            Layer(
                attention_norm=tensor(f"{layer}.input_layernorm"),
                query_key_value=matrix(*(f"{layer}.self_attn.{part}_proj" for part in "qkv")),
                query_key_value_bias=bias(*(f"{layer}.self_attn.{part}_proj" for part in "qkv")),
                attention_out=matrix(f"{layer}.self_attn.o_proj"),
                mlp_norm=tensor(f"{layer}.post_attention_layernorm"),
                gate_up=matrix(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                down=matrix(f"{layer}.mlp.down_proj"),
                # Zeros, not empty: a masked-out NaN would still poison the sum.
                kv_cache=torch.zeros(cache_shape, device=device, dtype=dtype),
            )
            for layer in (f"model.layers.{index}" for index in range(checkpoint.layers))
        ]
        angles = torch.outer(torch.arange(checkpoint.max_context_tokens), checkpoint.rope_frequencies)[:, None]
        self._cos = torch.cat([angles.cos(), angles.cos()], -1).to(device, dtype)
        self._signed_sin = torch.cat([-angles.sin(), angles.sin()], -1).to(device, dtype)

    def logits(self, layout: Layout) -> Tensor:
        """One row of logits for each of `layout.last_tokens`. Writes the tokens' keys and values to the cache."""
        hidden = self._embedding.index_select(0, layout.token_ids)
        cos = self._cos.index_select(0, layout.positions)
        signed_sin = self._signed_sin.index_select(0, layout.positions)
        for layer in self._layers:
            projected = self._norm(hidden, layer.attention_norm) @ layer.query_key_value
            if layer.query_key_value_bias is not None:
                projected += layer.query_key_value_bias
            heads = projected.view(-1, self._heads + 2 * self._kv_heads, self._head_size)
            rotated = heads[:, : self._heads + self._kv_heads]
            swapped = rotated.roll(self._head_size // 2, -1)
            rotated.mul_(cos).addcmul_(swapped, signed_sin)
            layer.kv_cache.flatten(0, 1).index_copy_(0, layout.slot_mapping, heads[:, self._heads :])
            attended = [
                self._attend(heads[group.tokens, : self._heads], layer.kv_cache, group) for group in layout.groups
            ]
            hidden.addmm_(attended[0] if len(attended) == 1 else torch.cat(attended), layer.attention_out)
            gate, up = (self._norm(hidden, layer.mlp_norm) @ layer.gate_up).chunk(2, -1)
            hidden.addmm_(functional.silu(gate).mul_(up), layer.down)
        last = self._norm(hidden.index_select(0, layout.last_tokens), self._final_norm)
        # This way round, a head that is tied to the embedding needs no transposed copy.
        return (self._head @ last.T).T

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(hidden, weight.shape, weight, self._epsilon)

    def _attend(self, queries: Tensor, kv_cache: Tensor, group: Group) -> Tensor:
        context = kv_cache.index_select(0, group.blocks).view(group.rows, -1, 2 * self._kv_heads, self._head_size)
        keys, values = context.transpose(1, 2).chunk(2, 1)
        if len(queries) == group.rows:
            # One token a row: the query heads that share a KV head can stand in as its sequence of queries.
            queries = queries.view(group.rows, self._kv_heads, -1, self._head_size)
            return functional.scaled_dot_product_attention(queries, keys, values, group.mask).reshape(group.rows, -1)
        if group.spread is not None:
            queries = queries.index_select(0, group.spread)
        queries = queries.view(group.rows, -1, self._heads, self._head_size).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, group.mask, is_causal=group.mask is None, enable_gqa=True
        )
        attended = attended.transpose(1, 2).reshape(-1, self._heads * self._head_size)
        return attended if group.keep is None else attended.index_select(0, group.keep)
