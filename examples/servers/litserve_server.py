"""A LitServe server that writes a batch log. The lines marked `log` are all that the log needs.

python litserve_server.py PORT batches.jsonl
bench run examples/targets/litserve.toml --rate 100
"""

import sys
import time

import litserve
from pydantic import BaseModel, Field

from targets.batch_logger import BatchLogger


class Input(BaseModel):
    text: str
    id: str = ""  # log: LitServe does not pass headers on, so the id comes in the body.
    arrived_s: float = Field(default_factory=time.monotonic)  # log


class Scorer(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.log = BatchLogger(sys.argv[2])  # log

    def decode_request(self, request: Input) -> Input:
        return request

    def predict(self, inputs: list[Input]) -> list[int]:
        with self.log.batch((each.id, each.arrived_s) for each in inputs):  # log
            time.sleep(0.004 + 0.0005 * len(inputs))  # This stands in for the model's forward pass.
        return [len(each.text) for each in inputs]

    def encode_response(self, output: int) -> dict[str, int]:
        return {"score": output}


if __name__ == "__main__":
    server = litserve.LitServer(Scorer(max_batch_size=16, batch_timeout=0.02), accelerator="cpu")
    server.run(host="127.0.0.1", port=int(sys.argv[1]), generate_client_file=False, log_level="warning")
