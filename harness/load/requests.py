"""A schedule's rows as requests that are ready to send."""

from collections.abc import Iterable, Iterator
from urllib.parse import quote, urlsplit

from msgspec import Struct

from harness.load.apis import PROTOCOLS
from harness.load.apis.base import Inputs, Protocol
from harness.load.endpoint import Endpoint
from harness.load.plan import LoadPlan, Share
from harness.load.prompts import Prompts
from harness.load.route import Route
from harness.traffic.rows import Row, Texts


class Prepared(Struct, gc=False):
    request_id: str
    route: Route
    protocol: Protocol
    prompt_tokens: int | None
    output_tokens: int | None
    """Both over all its inputs."""
    payload: bytes


def prepare(plan: LoadPlan, laps: Iterable[Iterable[Row]], share: Share) -> Iterator[tuple[float, Prepared]]:
    """Each with its due time. In an open loop, a request's number is its place in the whole schedule."""
    protocols = [PROTOCOLS[route.api](plan.endpoint, route, plan.inputs_per_request) for route in plan.routes]
    heads = [_head(plan.endpoint, *each) for each in zip(plan.routes, protocols, strict=True)]
    prompts = Prompts(plan.vocabulary, plan.trial_id)
    number = share.worker
    for lap, rows in enumerate(laps):
        for inputs in zip(*[iter(rows)] * plan.inputs_per_request, strict=True):
            due_s, _, output_tokens, _, length_class = inputs[0]
            route, protocol = plan.routes[length_class], protocols[length_class]
            special = 0 if route.api == "chat" else plan.vocabulary.special_tokens  # a chat template has its own
            texts, lengths = [], []
            for _, tokens, _, item, _ in inputs:
                texts.append(prompts.make(route.prompts, max(1, tokens - special), item, lap))
                lengths.append(tokens)
            request_id = f"{plan.trial_id}-{number}"
            number += share.workers
            body = protocol.body(Inputs(request_id, texts, max(lengths), output_tokens))
            layout = b"%s%sx-request-id: %s\r\ncontent-length: %d\r\n\r\n%s"
            payload = layout % (heads[length_class], protocol.more_headers(), request_id.encode(), len(body), body)
            prompt_tokens = None if isinstance(route.prompts, Texts) and not route.prompts.counted else sum(lengths)
            asked_tokens = output_tokens * len(inputs) if protocol.generates else None
            yield due_s, Prepared(request_id, route, protocol, prompt_tokens, asked_tokens, payload)


def _head(endpoint: Endpoint, route: Route, protocol: Protocol) -> bytes:
    headers = {
        "host": urlsplit(endpoint.origin).netloc,
        "user-agent": "batchlens",
        "content-type": protocol.content_type,
        "accept-encoding": "identity",
    }
    headers |= {name.lower(): value for name, value in endpoint.headers.items()}
    lines = [
        f"{protocol.method} {quote(route.path or '/', safe='/%:@?=&,+')} HTTP/1.1",
        *map(": ".join, headers.items()),
    ]
    return "".join(f"{line}\r\n" for line in lines).encode()
