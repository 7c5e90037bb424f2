"""A handler for TorchServe. It prints the size of each batch."""

import time


def handle(requests: list[dict[str, bytes]] | None, context: object) -> list[dict[str, int]] | None:
    if requests is None:  # TorchServe calls it so once, to load the model.
        return None
    time.sleep(0.01 + 0.0005 * len(requests))  # This stands in for the model's forward pass.
    print("batch of", len(requests), flush=True)
    return [{"score": len(each["body"])} for each in requests]
