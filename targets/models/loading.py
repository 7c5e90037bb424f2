"""Loads the model and the tokenizer that a deployment's settings name."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from targets.keys import InputError
from targets.models.options import BUILT_IN, DecoderOptions, SyntheticDecoderOptions, SyntheticOptions
from targets.models.synthetic import Synthetic, SyntheticDecoder
from targets.models.words import WordTokenizer
from targets.scheduling.work import ModelTraits, OutOfDeviceMemory, Output, Row, StepReport
from targets.settings import Deployment

if TYPE_CHECKING:
    from targets.models.device import Placement
    from targets.models.encoder import EncoderNetwork
    from targets.models.llama import Checkpoint


class Model(Protocol):
    traits: ModelTraits
    last_step: StepReport

    def run(self, rows: Sequence[Row]) -> list[Output]:
        """Run one forward pass, including padding, and wait for the device to finish.

        Returns an output for each row for which `Row.yields` is true. Raises `OutOfDeviceMemory` if the step does not
        fit, after which the model can still run other steps.
        """


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """Tokenize a conversation. Raises ValueError if the model's chat template rejects it."""

    def new_decoder(self) -> Callable[[Sequence[int]], str]:
        """Return an incremental detokenizer for one reply. It takes new tokens, and returns the text that they add."""


def load_model(deployment: Deployment, models_on_gpus: int = 1) -> Model:
    """Load a model and warm it up.

    `models_on_gpus` is the number of GPU models in the server. `kv_memory_fraction` is divided by it, so that their KV
    caches share the free memory.
    """
    common = deployment.common
    if common.model == "synthetic":
        return Synthetic(SyntheticOptions(**deployment.model_keys))
    if common.model == "synthetic-decoder":
        return SyntheticDecoder(SyntheticDecoderOptions(**deployment.model_keys), common.kv_blocks, common.block_size)

    if not all(map(find_spec, ("torch", "numba"))):
        fix = "add it with: pip install torch numba nvidia-ml-py; or give --model synthetic-decoder"
        raise InputError(f"the model {common.model} needs torch, which this install lacks: {fix}")

    from targets.models.decoder import Decoder
    from targets.models.device import choose_placement, reporting_out_of_memory
    from targets.models.encoder import Encoder, EncoderNetwork

    options = DecoderOptions(**deployment.model_keys)
    options = replace(options, kv_memory_fraction=options.kv_memory_fraction / models_on_gpus)
    placement = choose_placement(common.device, options)
    placement.make_current()
    max_rows = deployment.new_policy().max_batch_size
    try:
        with reporting_out_of_memory():
            weights = _load_weights(common.model, placement)
            model = (
                Encoder(weights, placement, max_rows)
                if isinstance(weights, EncoderNetwork)
                else Decoder(weights, placement, common.kv_blocks, common.block_size, options, max_rows)
            )
            model.warm_up()
    except OutOfDeviceMemory as error:
        fix = "lower kv_blocks or kv_memory_fraction, or choose a smaller model"
        raise InputError(f"{common.model} does not fit on {placement.device} ({error}): {fix}") from None
    return model


def _load_weights(model: str, placement: "Placement") -> "Checkpoint | EncoderNetwork":
    if model not in BUILT_IN:
        from targets.models.hugging_face import load_weights

        return load_weights(model, placement.dtype)

    from targets.models.random_llama import random_1b
    from targets.models.tiny import tiny_encoder, tiny_llama

    if model == "random-1b":
        return random_1b(placement.device)
    return tiny_llama() if model == "tiny-decoder" else tiny_encoder()


def load_tokenizer(model: str) -> Tokenizer:
    if model in BUILT_IN:
        return WordTokenizer()

    from targets.models.hugging_face import HuggingFaceTokenizer

    return HuggingFaceTokenizer(model)
