"""From settings to a model that is ready to run."""

from collections.abc import Sequence
from typing import Protocol

from targets.models.options import SyntheticOptions, TorchOptions
from targets.models.synthetic import Synthetic
from targets.scheduling.work import ModelTraits, Output, Row
from targets.settings import Deployment


class Model(Protocol):
    traits: ModelTraits

    def run(self, rows: Sequence[Row]) -> list[Output]:
        """One forward pass, padding included. Returns when the device has: an output for each row that yields."""


def load_model(deployment: Deployment) -> Model:
    common = deployment.common
    if common.model == "synthetic":
        return Synthetic(SyntheticOptions(**deployment.model_keys))

    from targets.models.decoder import Decoder
    from targets.models.device import choose_device
    from targets.models.tiny import tiny_llama

    device = choose_device(common.device, TorchOptions(**deployment.model_keys))
    decoder = Decoder(tiny_llama(), device, common.kv_blocks, common.block_size)
    decoder.warm_up()
    return decoder
