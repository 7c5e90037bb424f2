"""OpenAI's audio transcriptions: a form with a WAV file, answered with its text."""

import os
from typing import Any

import msgspec
from msgspec import Struct

from harness.apis.base import OUTPUT, Headers, Inputs, ParsedReply, Reported, Tokens
from harness.apis.endpoint import Endpoint
from harness.apis.openai import OpenAi
from harness.apis.placeholders import as_string
from harness.apis.route import Route

BOUNDARY = "batchlens-5c1d0e9a7b3f48d2a6e4"
NEW_BYTES = 8
"""The recording's last samples are new in each request, since servers cache audio by a hash of the whole."""


class _Usage(Struct, gc=False):
    output_tokens: Tokens | None = None


class _Reply(Struct, gc=False):
    type: str | None = None
    text: str | None = None
    delta: str | None = None
    usage: _Usage | None = None


class Transcriptions(OpenAi):
    route = "/audio/transcriptions"
    url_pattern = f"(?P<version>/v1)?{route}"
    content_type = f"multipart/form-data; boundary={BOUNDARY}"
    takes_recording = True
    takes_several_inputs = sends_prompt = False

    def __init__(self, endpoint: Endpoint, route: Route, inputs: int) -> None:
        super().__init__(endpoint, route, inputs)
        fields = [
            _part(f'name="{name}"') + as_string(each).encode() + b"\r\n"
            for name, value in self._with_extra_body(self._fields).items()
            for each in (value if isinstance(value, list) else [value])
        ]
        file = _part('name="file"; filename="audio.wav"\r\nContent-Type: audio/wav')
        self._beginning = b"".join([*fields, file, route.recording[:-NEW_BYTES]])

    def prompt_fields(self, inputs: Inputs) -> dict[str, Any]:
        return {}

    def body(self, inputs: Inputs) -> bytes:
        return b"%s%s\r\n--%s--\r\n" % (self._beginning, os.urandom(NEW_BYTES), BOUNDARY.encode())

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        """An empty text is a success, since a recording may hold no speech."""
        if self._extra_body.get("response_format") in ("text", "srt", "vtt"):
            return OUTPUT
        reply = msgspec.json.decode(data, type=_Reply)
        if reply.delta:
            return ParsedReply(True, reply.delta)
        if reply.text is None:  # An error, or one of vLLM's chunks, which look like those of a chat.
            return super().parse(data, headers)
        reported = Reported(output_tokens=reply.usage.output_tokens) if reply.usage else None
        is_last = reply.type in (None, "transcript.text.done")
        return ParsedReply(not reply.type, finish_reason="stop" if is_last else None, reported=reported)


def _part(disposition: str) -> bytes:
    return f"--{BOUNDARY}\r\nContent-Disposition: form-data; {disposition}\r\n\r\n".encode()
