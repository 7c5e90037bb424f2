"""A model for MLServer. It prints the size of each batch."""

import asyncio

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class Toy(MLModel):
    async def load(self) -> bool:
        self._device = asyncio.Lock()
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        rows = NumpyCodec.decode_input(payload.inputs[0])
        async with self._device:
            await asyncio.sleep(0.01 + 0.0005 * len(rows))  # This stands in for the model's forward pass.
        print("batch of", len(rows), flush=True)
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("Y", rows)])
