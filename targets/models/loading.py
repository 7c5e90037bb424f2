"""From settings to a model that is ready to run, and to its tokenizer."""

from collections.abc import Callable, Sequence
from typing import Protocol

from targets.models.options import BUILT_IN, SyntheticDecoderOptions, SyntheticOptions, TorchOptions
from targets.models.synthetic import Synthetic, SyntheticDecoder
from targets.models.words import WordTokenizer
from targets.scheduling.work import ModelTraits, Output, Row
from targets.settings import Deployment


class Model(Protocol):
    traits: ModelTraits

    def run(self, rows: Sequence[Row]) -> list[Output]:
        """One forward pass, padding included. Returns when the device has: an output for each row that yields."""


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """Raises ValueError for a conversation that the model cannot take."""

    def new_decoder(self) -> Callable[[Sequence[int]], str]:
        """For one reply: gives the text that each further piece of it adds."""


def load_model(deployment: Deployment) -> Model:
    common = deployment.common
    if common.model == "synthetic":
        return Synthetic(SyntheticOptions(**deployment.model_keys))
    if common.model == "synthetic-decoder":
        return SyntheticDecoder(SyntheticDecoderOptions(**deployment.model_keys), common.kv_blocks, common.block_size)

    from targets.models.decoder import Decoder
    from targets.models.device import choose_placement
    from targets.models.encoder import Encoder, EncoderNetwork
    from targets.models.tiny import tiny_encoder, tiny_llama

    placement = choose_placement(common.device, TorchOptions(**deployment.model_keys))
    if common.model in BUILT_IN:
        weights = tiny_llama() if common.model == "tiny-decoder" else tiny_encoder()
    else:
        from targets.models.hugging_face import load_weights

        weights = load_weights(common.model, placement.dtype)
    model = (
        Encoder(weights, placement)
        if isinstance(weights, EncoderNetwork)
        else Decoder(weights, placement, common.kv_blocks, common.block_size)
    )
    model.warm_up()
    return model


def load_tokenizer(model: str) -> Tokenizer:
    if model in BUILT_IN:
        return WordTokenizer()

    from targets.models.hugging_face import HuggingFaceTokenizer

    return HuggingFaceTokenizer(model)
