"""What servers send: pieces of replies, and metrics."""

import json

from harness.apis import api_class
from harness.apis.endpoint import Endpoint
from harness.apis.route import Route

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


DONE = b"data: [DONE]\n\n"


def api_for(api="chat", stream=True, inputs=1, **more):
    return api_class(api)(Endpoint(origin="", stream=stream), Route("", "m", api, "/", **more), inputs)


def event(**fields):
    return b"data: %s\n\n" % json.dumps(fields, ensure_ascii=False).encode()


def delta(finish_reason=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish_reason}])


CHAT = {"choices": [{"message": {"content": "a"}}]}


def vllm(tokens, steps, waiting=0, model="m"):
    series = {"generation_tokens_total": tokens, "iteration_tokens_total_count": steps, "num_requests_waiting": waiting}
    return "".join(f'vllm:{name}{{engine="0",model_name="{model}"}} {value}\n' for name, value in series.items())
