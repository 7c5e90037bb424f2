"""The APIs that a target may speak: each file makes one's request bodies, and says what its replies mean."""

from collections.abc import Callable

from harness.load.apis.base import Protocol
from harness.load.apis.kserve import KServe
from harness.load.apis.openai import OpenAi
from harness.load.apis.tei import Tei
from harness.load.apis.template import Templated
from harness.load.apis.tf_serving import TfServing
from harness.load.apis.torchserve import TorchServe
from harness.load.endpoint import Endpoint
from harness.load.route import Api, Route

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
