"""Turns a schedule's rows into requests, and a conversation's answer into its next turn."""

import random
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from harness.apis import api_class
from harness.apis.base import Api, Inputs
from harness.apis.route import Route
from harness.generator.jobs import LoadPlan, Share
from harness.generator.media import MediaMaker
from harness.generator.prompts import Prompts
from harness.generator.reply import Reply
from harness.generator.transports import Transport, transport_of
from harness.traffic.rows import Bodies, ChatMessage, MediaMessage, Row, Texts
from harness.traffic.spread import draw_s


class Conversation(Struct):
    id: str
    row: Row
    messages: list[ChatMessage]
    """Everything that the latest turn sent."""
    think_rng: random.Random
    turn: int = 1

    @property
    def goes_on(self) -> bool:
        return self.turn < self.row[5]


class Prepared(Struct, gc=False):
    request_id: str
    route: Route
    api: Api
    prompt_tokens: int | None
    output_tokens: int | None
    """Both token counts are totals over all the inputs of the request."""
    payload: bytes
    transport: Transport
    conversation: Conversation | None = None

    def new_reply(self) -> Reply:
        return self.transport.reply(self.api, bool(self.conversation and self.conversation.goes_on))


class Requests:
    def __init__(self, plan: LoadPlan) -> None:
        self._plan = plan
        self._apis = [api_class(route.api)(plan.endpoint, route, plan.inputs_per_request) for route in plan.routes]
        self._transport = transport_of(plan.endpoint)
        self._writers = [
            self._transport.writer(plan.endpoint, route.path, api, plan.timeout_s)
            for route, api in zip(plan.routes, self._apis, strict=True)
        ]
        self._prompts = Prompts(plan.vocabulary, plan.trial_id)
        self._media = MediaMaker(plan.media) if plan.media and self._apis[0].takes_media else None

    def scheduled(self, laps: Iterable[Iterable[Row]], share: Share) -> Iterator[tuple[float, Prepared]]:
        """Yield each request with its due time. In an open loop, its number is its position in the whole schedule."""
        number = share.worker
        for lap, rows in enumerate(laps):
            for inputs in zip(*[iter(rows)] * self._plan.inputs_per_request, strict=True):
                yield inputs[0][0], self._first(inputs, number, lap)
                number += share.workers

    def next_turn(self, conversation: Conversation, answer: str) -> tuple[float, Prepared]:
        """Return the think time, and the request that adds the server's answer and a new question to all before."""
        _, tokens, output_tokens, item, length_class, _ = conversation.row
        route, api = self._plan.routes[length_class], self._apis[length_class]
        source = route.prompts
        assert not isinstance(source, Bodies)
        if isinstance(source, Texts) and source.has_follow_ups:
            follow_up = source.item(item).follow_ups[conversation.turn - 1]
            text = follow_up.text
            if follow_up.output_tokens and self._plan.keeps_answer_lengths:
                output_tokens = max(1, round(follow_up.output_tokens * source.answer_scale))
        else:
            text = self._prompts.follow_up(source, tokens)
        conversation.turn += 1
        conversation.messages += [ChatMessage("assistant", answer), *self._with_media([ChatMessage("user", text)])]
        request_id = f"{conversation.id}_{conversation.turn}"
        body = api.body(Inputs(request_id, [conversation.messages], tokens, output_tokens))
        asked_tokens = output_tokens if api.generates else None
        request = self._prepared(length_class, request_id, body, None, asked_tokens, conversation)
        return draw_s(self._plan.think_s or 0, conversation.think_rng), request

    def _first(self, inputs: Sequence[Row], number: int, lap: int) -> Prepared:
        plan, request_id = self._plan, f"{self._plan.trial_id}-{number}"
        _, _, output_tokens, item, length_class, _ = inputs[0]
        route, api = plan.routes[length_class], self._apis[length_class]
        if isinstance(source := route.prompts, Bodies):
            asked_tokens = output_tokens if source.sets_output_tokens and api.generates else None
            body = api.logged_body(_read_body(source, item), source.sets_model, asked_tokens)
            return self._prepared(length_class, request_id, body, None, asked_tokens, None)
        prompts, lengths = [], []
        for _, tokens, _, item, _, _ in inputs:
            words = self._prompts.words_for(tokens, api.has_chat_template)
            prompts.append(self._with_media(self._prompts.make(source, words, item, lap)))
            lengths.append(tokens)
        conversation = None
        if plan.think_s is not None:
            conversation = Conversation(request_id, inputs[0], [*prompts[0]], random.Random(f"{plan.seed} {number}"))
        body = api.body(Inputs(request_id, prompts, max(lengths), output_tokens, number))
        is_counted = api.sends_prompt and not (self._media or (isinstance(source, Texts) and not source.counted))
        asked_tokens = output_tokens * len(inputs) if api.generates else None
        return self._prepared(
            length_class, request_id, body, sum(lengths) if is_counted else None, asked_tokens, conversation
        )

    def _with_media(self, prompt: list[ChatMessage]) -> list[ChatMessage]:
        if not self._media:
            return prompt
        return [*prompt[:-1], MediaMessage(prompt[-1].role, prompt[-1].content, self._media.new_parts())]

    def _prepared(
        self,
        length_class: int,
        request_id: str,
        body: bytes,
        prompt_tokens: int | None,
        output_tokens: int | None,
        conversation: Conversation | None,
    ) -> Prepared:
        route, api = self._plan.routes[length_class], self._apis[length_class]
        headers = api.body_headers()
        if conversation and self._plan.session_header:
            headers = {**headers, self._plan.session_header: conversation.id}
        payload = self._writers[length_class].payload(request_id, headers, body)
        return Prepared(request_id, route, api, prompt_tokens, output_tokens, payload, self._transport, conversation)


def _read_body(bodies: Bodies, item: int) -> bytes:
    return bodies.spool.read(item % bodies.spool.count)
