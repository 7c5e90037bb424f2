"""Loads Hugging Face weights and tokenizers, by name or from a folder. A model's remote code is never run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jinja2
import torch
import transformers
from tokenizers.decoders import DecodeStream

from targets.keys import InputError
from targets.models.encoder import EncoderNetwork
from targets.models.llama import Checkpoint

DECODERS = ("llama", "mistral", "qwen2")
ENCODERS = {"bert": 0, "distilbert": 0, "mpnet": 2, "roberta": 2, "xlm-roberta": 2}
"""The supported encoder types, each with the number of position embeddings that it reserves."""
FIXED_ROPE_TYPES = ("default", "linear", "llama3")


def load_weights(name: str, dtype: torch.dtype) -> Checkpoint | EncoderNetwork:
    transformers.logging.disable_progress_bar()
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type in ENCODERS:
        with _loading(name):
            module = transformers.AutoModel.from_pretrained(name, dtype=dtype)
        return EncoderNetwork(module, config.vocab_size, config.max_position_embeddings - ENCODERS[config.model_type])
    if feature := _unsupported_feature(config):
        supported = ", ".join([*DECODERS, *ENCODERS])
        raise InputError(f"{name} has {feature}, which is not supported: choose a plain model of type {supported}")
    with _loading(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    eos = model.generation_config.eos_token_id
    weights = model.state_dict()
    if model.lm_head.weight is model.model.embed_tokens.weight:
        del weights["lm_head.weight"]  # Otherwise a GPU would hold the same matrix twice.
    return Checkpoint(
        weights=weights,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=model.model.rotary_emb.inv_freq.float(),
        # The context is limited to the sliding window, within which sliding-window attention equals full attention.
        max_context_tokens=min(filter(None, [config.max_position_embeddings, getattr(config, "sliding_window", None)])),
        eos_tokens=frozenset([eos] if isinstance(eos, int) else eos or []),
    )


def _unsupported_feature(config: Any) -> str | None:
    if config.model_type not in DECODERS:
        return f"the architecture {config.model_type}"
    rope_type = config.rope_parameters["rope_type"]
    if rope_type not in FIXED_ROPE_TYPES:
        return f"rope_type {rope_type}"
    if config.hidden_act != "silu":
        return f"hidden_act {config.hidden_act}"
    return next((key for key in ("attention_bias", "mlp_bias", "quantization_config") if getattr(config, key, 0)), None)


class HuggingFaceTokenizer:
    def __init__(self, name: str) -> None:
        with _loading(name):
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, verbose=False))

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self._tokenizer.chat_template:
            return self.encode("\n".join(message["content"] for message in messages))
        try:
            return list(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from None

    def new_decoder(self) -> Callable[[Sequence[int]], str]:
        stream = DecodeStream(skip_special_tokens=True)
        backend = self._tokenizer.backend_tokenizer
        # A token that ends in the middle of a character gives no text until the rest of the character is generated.
        return lambda tokens: "".join(stream.step(backend, token) or "" for token in tokens)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {name}: {str(error).strip().splitlines()[0]}") from None
