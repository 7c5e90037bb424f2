"""TorchServe's predictions. Each handler defines its own body: this is that of the text handlers."""

from harness.apis.base import Headers, Inputs, Meaning, Protocol
from harness.apis.template import any_reply


class TorchServe(Protocol):
    content_type = "text/plain; charset=utf-8"

    def body(self, inputs: Inputs) -> bytes:
        return inputs.texts[0].encode()

    def meaning(self, data: bytes, headers: Headers) -> Meaning:
        return any_reply(data, headers)
