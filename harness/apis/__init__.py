"""The APIs that a target may speak: each file makes one's request bodies, and says what its replies mean."""

from collections.abc import Callable

from harness.apis.base import Protocol
from harness.apis.endpoint import Endpoint
from harness.apis.kserve import KServe
from harness.apis.openai import OpenAi
from harness.apis.route import Api, Route
from harness.apis.tei import Tei
from harness.apis.template import Templated
from harness.apis.tf_serving import TfServing
from harness.apis.torchserve import TorchServe

PROTOCOLS: dict[Api, Callable[[Endpoint, Route, int], Protocol]] = {
    "chat": OpenAi,
    "completions": OpenAi,
    "embeddings": OpenAi,
    "kserve": KServe,
    "kserve-binary": KServe,
    "tei": Tei,
    "tf-serving": TfServing,
    "torchserve": TorchServe,
    "template": Templated,
}
