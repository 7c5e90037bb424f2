"""TorchServe's predictions API. Each handler defines its own body, and we send plain text, as text handlers expect."""

from urllib.parse import quote

from harness.apis.base import Api, Headers, Inputs, ParsedReply, Server
from harness.apis.template import any_reply


class TorchServe(Api):
    url_pattern = r"/predictions/(?P<model>[^/]+)(?P<version>/[^/]+)?"
    listing_route = "/ping"
    takes_several_inputs = False
    content_type = "text/plain; charset=utf-8"

    @classmethod
    def request_path(cls, server: Server, model: str) -> str:
        return f"{server.location.root}/predictions/{quote(model, safe='')}{server.location.version}"

    def body(self, inputs: Inputs) -> bytes:
        return inputs.texts[0].encode()

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        return any_reply(data, headers)
