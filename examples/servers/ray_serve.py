"""A Ray Serve deployment that batches its requests, and prints the size of each batch.

python ray_serve.py PORT METRICS_PORT
"""

import asyncio
import sys

import ray
from ray import serve
from starlette.requests import Request


@serve.deployment(max_ongoing_requests=256, logging_config={"enable_access_log": False})
class Scorer:
    @serve.batch(max_batch_size=16, batch_wait_timeout_s=0.02)
    async def predict(self, texts: list[str]) -> list[int]:
        await asyncio.sleep(0.02 + 0.0005 * len(texts))  # This stands in for the model's forward pass.
        print("batch of", len(texts), flush=True)
        return [len(each) for each in texts]

    async def __call__(self, request: Request) -> dict[str, int]:
        return {"score": await self.predict((await request.json())["text"])} if request.method == "POST" else {}


if __name__ == "__main__":
    ray.init(
        address="local", include_dashboard=False, _node_ip_address="127.0.0.1", _metrics_export_port=int(sys.argv[2])
    )
    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
    serve.run(Scorer.bind(), blocking=True)
