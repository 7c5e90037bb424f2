"""Prompt text of a given length, cut from one long random text so that its cost hardly grows with that length."""

import random
import struct
from collections.abc import Iterable, Iterator
from itertools import accumulate
from urllib.parse import quote, urlsplit

from msgspec import Struct

from harness.apis import api_class
from harness.apis.base import Api, Inputs
from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.generator.jobs import LoadPlan, Share
from harness.traffic.rows import OPENING_WORDS, ChatMessage, Prefixes, Row, Texts, Vocabulary

FILLER_WORDS = 4096
DRAWN_WORDS = 8


class Prompts:
    def __init__(self, vocabulary: Vocabulary, trial_id: str) -> None:
        """All workers of a trial generate the same text for a shared prefix block. Other trials get different text."""
        self._words = vocabulary.words
        # Never seeded: if a trial could repeat an earlier one's text, the server's prefix cache would answer it.
        self._random = random.Random()
        shared = random.Random(trial_id)
        self._salt = shared.getrandbits(128) | 1
        filler = shared.choices(self._words, k=FILLER_WORDS) * 2
        self._filler = "".join(f" {word}" for word in filler)
        self._starts = [0, *accumulate(len(word) + 1 for word in filler)]

    def make(self, source: Prefixes | Texts | None, tokens: int, item: int, lap: int) -> list[ChatMessage]:
        """Build one prompt. `lap` counts the times that a closed loop has restarted its schedule."""
        if isinstance(source, Texts):
            first, *others = prompt = source.prompts[item]
            if source.verbatim:
                return prompt
            return [ChatMessage(first.role, f"{self._new_text(OPENING_WORDS)} {first.content}"), *others]
        return [ChatMessage("user", self._prefixed(source, tokens, item, lap) if source else self._new_text(tokens))]

    def _prefixed(self, prefixes: Prefixes, tokens: int, item: int, lap: int) -> str:
        trace_pass, item = divmod(item, len(prefixes.offsets) // 8 - 1)
        first, end = struct.unpack_from("=2q", prefixes.offsets, item * 8)
        parts, made = [], 0
        for number, block_id in enumerate(struct.unpack_from(f"={end - first}q", prefixes.ids, first * 8), 1):
            if (length := min(tokens, round(number * prefixes.block_tokens)) - made) <= 0:
                break
            key = (block_id % 2**64 + (lap << 96) + (trace_pass << 64) + 1) * self._salt % (2**127 - 1)
            parts.append(self._text(key, length))
            made += length
        return " ".join([*parts, self._new_text(tokens - made)] if made < tokens else parts)

    def _new_text(self, tokens: int) -> str:
        return self._text(self._random.getrandbits(96), tokens)

    def _text(self, key: int, tokens: int) -> str:
        """Build a text from a key, whose digits choose the first words and the offset of the rest in the filler."""
        key, start = divmod(key, FILLER_WORDS)
        words, drawn = self._words, []
        for _ in range(min(tokens, DRAWN_WORDS)):
            key, digit = divmod(key, len(words))
            drawn.append(words[digit])
        whole, rest = divmod(tokens - len(drawn), FILLER_WORDS)
        starts, filler = self._starts, self._filler
        repeated = filler[starts[start] : starts[start + FILLER_WORDS]] * whole if whole else ""
        return " ".join(drawn) + repeated + filler[starts[start] : starts[start + rest]]


class Prepared(Struct, gc=False):
    request_id: str
    route: Route
    api: Api
    prompt_tokens: int | None
    output_tokens: int | None
    """Both token counts are totals over all the inputs of the request."""
    payload: bytes


def prepare(plan: LoadPlan, laps: Iterable[Iterable[Row]], share: Share) -> Iterator[tuple[float, Prepared]]:
    """Yield each request with its due time. In an open loop, its number is its position in the whole schedule."""
    apis = [api_class(route.api)(plan.endpoint, route, plan.inputs_per_request) for route in plan.routes]
    heads = [_head(plan.endpoint, *each) for each in zip(plan.routes, apis, strict=True)]
    prompts = Prompts(plan.vocabulary, plan.trial_id)
    number = share.worker
    for lap, rows in enumerate(laps):
        for inputs in zip(*[iter(rows)] * plan.inputs_per_request, strict=True):
            due_s, _, output_tokens, _, length_class = inputs[0]
            route, api = plan.routes[length_class], apis[length_class]
            special = 0 if api.has_chat_template else plan.vocabulary.special_tokens
            texts, lengths = [], []
            for _, tokens, _, item, _ in inputs:
                texts.append(prompts.make(route.prompts, max(1, tokens - special), item, lap))
                lengths.append(tokens)
            request_id = f"{plan.trial_id}-{number}"
            number += share.workers
            body = api.body(Inputs(request_id, texts, max(lengths), output_tokens))
            layout = b"%s%sx-request-id: %s\r\ncontent-length: %d\r\n\r\n%s"
            payload = layout % (heads[length_class], api.extra_header_lines(), request_id.encode(), len(body), body)
            prompt_tokens = None if isinstance(route.prompts, Texts) and not route.prompts.counted else sum(lengths)
            asked_tokens = output_tokens * len(inputs) if api.generates else None
            yield due_s, Prepared(request_id, route, api, prompt_tokens, asked_tokens, payload)


def _head(endpoint: Endpoint, route: Route, api: Api) -> bytes:
    headers = {
        "host": urlsplit(endpoint.origin).netloc,
        "user-agent": "batchlens",
        "content-type": api.content_type,
        "accept-encoding": "identity",
    }
    headers |= {name.lower(): value for name, value in endpoint.headers.items()}
    lines = [
        f"{api.method} {endpoint.with_query(quote(route.path or '/', safe='/%:@?=&,+'))} HTTP/1.1",
        *map(": ".join, headers.items()),
    ]
    return "".join(f"{line}\r\n" for line in lines).encode()
