"""Builds requests: those of a schedule's rows, the later turns of their sessions, and further attempts at either."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from harness.apis import api_class
from harness.apis.base import Api, Inputs
from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.generator.checks import Check, checked_inputs
from harness.generator.jobs import LoadPlan, Share
from harness.generator.media import MediaMaker
from harness.generator.prompts import Prompts
from harness.generator.reply import Reply
from harness.generator.sessions import OpenSession, Origin
from harness.generator.transports import TracedWriter, Transport, Writer, transport_of
from harness.store.records import attempt_id
from harness.traffic import outline
from harness.traffic.rows import Bodies, ChatMessage, Checks, MediaMessage, Row, Sessions, Texts
from harness.traffic.sessions import Turn, first_turn, place_of, turns_of
from harness.traffic.spread import TimeSpread


class Sender(Struct, frozen=True):
    """All that builds the requests of one class. Its endpoint has the headers and body fields of its tenant."""

    route: Route
    endpoint: Endpoint
    api: Api
    transport: Transport
    writers: list[Writer]
    """One for each of the target's origins."""
    prompts: Prompts
    think_s: float | TimeSpread | None


class Prepared(Struct, gc=False):
    request_id: str
    sender: Sender
    prompt_tokens: int | None
    output_tokens: int | None
    """Both token counts are totals over all the inputs of the request."""
    payload: bytes
    session: OpenSession | None = None
    position: int = 0
    """Its place among the turns of its session."""
    message: tuple[Mapping[str, str], bytes] | None = None
    """Its headers and body, which are kept only if it may be tried again."""
    attempt: int = 1
    first_due_s: float | None = None
    """For a later attempt, when the first was due."""
    outline: str | None = None
    destination: int = 0
    """Which of the target's origins it goes to."""
    is_sticky: bool = False
    check: Check | None = None
    is_kept: bool = False
    """Whether its record holds the reply's content."""

    @property
    def turn(self) -> int | None:
        """Its number within its session, from 1."""
        return self.session.origin.skipped_turns + self.position + 1 if self.session else None

    @property
    def continued_turn(self) -> int | None:
        """The number of the turn whose messages and answer it carries."""
        if not (self.session and self.session.turns[self.position].continues):
            return None
        return self.session.origin.skipped_turns + self.session.turns[self.position].after[0] + 1

    def new_reply(self) -> Reply:
        return self.sender.transport.reply(self.sender.api, self.is_kept)

    def next_attempt(self, first_due_s: float) -> "Prepared":
        """It has an id of its own, so that a batch log can tell the attempts apart."""
        assert self.message
        attempt = self.attempt + 1
        request_id = attempt_id(self.request_id, attempt)
        destination = self.destination if self.is_sticky else (self.destination + 1) % len(self.sender.writers)
        payload = self.sender.writers[destination].payload(request_id, *self.message)
        return replace(
            self,
            request_id=request_id,
            payload=payload,
            attempt=attempt,
            first_due_s=first_due_s,
            destination=destination,
        )


class Requests:
    def __init__(self, plan: LoadPlan) -> None:
        self._plan = plan
        self._next_destination = self._count = 0
        # Checked requests must have the same text in a later trial.
        keys = [route.prompts.key for route in plan.routes if isinstance(route.prompts, Checks)]
        seed = keys[0] if keys else plan.trial_id
        # Each tenant has shared prefixes of its own.
        tenants = {route.tenant for route in plan.routes}
        prompts = {tenant: Prompts(plan.vocabulary, f"{seed}{tenant or ''}") for tenant in tenants}
        think_s = plan.think_s or [None] * len(plan.routes)
        self._senders = [
            _sender(plan, route, prompts[route.tenant], own_think_s)
            for route, own_think_s in zip(plan.routes, think_s, strict=True)
        ]
        self._media = MediaMaker(plan.media) if plan.media and self._senders[0].api.takes_media else None

    def scheduled(self, laps: Iterable[Iterable[Row]], share: Share) -> Iterator[tuple[float, Prepared]]:
        """Yield each request with its due time. In an open loop, its number is its position in the whole schedule."""
        number = self._next_destination = share.worker
        for lap, rows in enumerate(laps):
            # One iterator, several times over, gives the rows in groups.
            for inputs in zip(*[iter(rows)] * self._plan.inputs_per_request, strict=True):
                yield inputs[0][0], self._first(inputs, number, lap)
                number += share.workers

    def later_turn(self, session: OpenSession, position: int) -> Prepared:
        _, _, _, item, length_class, _ = session.row
        sender = self._senders[length_class]
        turn = session.turns[position]
        source = sender.route.prompts
        output_tokens = turn.output_tokens
        assert not isinstance(source, Bodies | Checks)
        if isinstance(source, Sessions):
            return self._recorded_turn(sender, session, position)
        if isinstance(source, Texts) and source.has_follow_ups:
            follow_up = source.item(item).follow_ups[position - 1]
            text = follow_up.text
            if follow_up.output_tokens and self._plan.keeps_answer_lengths:
                output_tokens = max(1, round(follow_up.output_tokens * source.answer_scale))
        else:
            text = sender.prompts.follow_up(source, turn.prompt_tokens)
        return self._turn(sender, session, position, [ChatMessage("user", text)], None, output_tokens)

    def _recorded_turn(self, sender: Sender, session: OpenSession, position: int) -> Prepared:
        turn = session.turns[position]
        words = sender.prompts.words_for(turn.prompt_tokens, sender.api.has_chat_template)
        messages = sender.prompts.of_turn(turn, words, session.origin.lap)
        is_counted = sender.api.sends_prompt and not (self._media or turn.messages or turn.continues)
        prompt_tokens = turn.prompt_tokens if is_counted else None
        return self._turn(sender, session, position, messages, prompt_tokens, turn.output_tokens)

    def _turn(
        self,
        sender: Sender,
        session: OpenSession,
        position: int,
        own_messages: list[ChatMessage],
        prompt_tokens: int | None,
        output_tokens: int,
    ) -> Prepared:
        messages = [*session.history_for(position), *self._with_media(own_messages)]
        session.note_messages(position, messages)
        request_id = f"{session.id}_{session.origin.skipped_turns + position + 1}" if position else session.id
        body = sender.api.body(Inputs(request_id, [messages], session.turns[position].prompt_tokens, output_tokens))
        asked_tokens = output_tokens if sender.api.generates else None
        prepared = self._prepared(sender, request_id, body, prompt_tokens, asked_tokens, session, position)
        prepared.outline = self._outline(sender, session.turns[position], messages, session.origin.lap)
        return prepared

    def _first(self, inputs: Sequence[Row], number: int, lap: int) -> Prepared:
        request_id = f"{self._plan.trial_id}-{number}"
        _, _, output_tokens, item, length_class, _ = inputs[0]
        sender = self._senders[length_class]
        api, source = sender.api, sender.route.prompts
        if isinstance(source, Bodies):
            asked_tokens = output_tokens if source.sets_output_tokens and api.generates else None
            body = api.logged_body(_read_body(source, item), source.sets_model, asked_tokens)
            return self._prepared(sender, request_id, body, None, asked_tokens)
        if isinstance(source, Sessions):
            return self._recorded_turn(sender, self._recorded_session(request_id, inputs[0], source, number, lap), 0)
        if isinstance(source, Checks):
            return self._checked(sender, request_id, inputs, source)
        prompts, lengths = [], []
        for _, tokens, _, item, _, _ in inputs:
            words = sender.prompts.words_for(tokens, api.has_chat_template)
            prompts.append(self._with_media(sender.prompts.make(source, words, item, lap)))
            lengths.append(tokens)
        session = None
        if sender.think_s is not None:
            session = self._conversation(request_id, inputs[0], sender.think_s, number)
            session.note_messages(0, prompts[0])
        body = api.body(Inputs(request_id, prompts, max(lengths), output_tokens, number))
        is_counted = api.sends_prompt and not (self._media or (isinstance(source, Texts) and not source.counted))
        asked_tokens = output_tokens * len(inputs) if api.generates else None
        prompt_tokens = sum(lengths) if is_counted else None
        prepared = self._prepared(sender, request_id, body, prompt_tokens, asked_tokens, session)
        if len(inputs) == 1:
            prepared.outline = self._outline(sender, first_turn(inputs[0], source), prompts[0], lap)
        return prepared

    def _checked(self, sender: Sender, request_id: str, rows: Sequence[Row], source: Checks) -> Prepared:
        inputs, check = checked_inputs(request_id, rows, source, sender.api, sender.prompts, self._plan.vocabulary)
        asked_tokens = inputs.max_tokens * len(rows) if sender.api.generates else None
        prepared = self._prepared(sender, request_id, sender.api.body(inputs), None, asked_tokens)
        return replace(prepared, check=check, is_kept=True)

    def _outline(self, sender: Sender, turn: Turn, messages: list[ChatMessage], lap: int) -> str | None:
        """It is None where a share of the text is no share of the prompt's tokens."""
        if not (sender.api.generates and sender.api.sends_prompt):
            return None
        source = sender.route.prompts
        is_written = bool(turn.messages) or (isinstance(source, Texts) and source.verbatim)
        if not is_written and (turn.continues or not turn.blocks):
            return outline.ALL_NEW
        if self._media:
            return None
        return outline.of_text(messages) if is_written else outline.of_blocks(turn, f"{sender.route.tenant} {lap}")

    def _conversation(self, session_id: str, row: Row, think_s: float | TimeSpread, number: int) -> OpenSession:
        think_rng = random.Random(f"{self._plan.seed} {number}")
        return OpenSession(session_id, row, turns_of(row, None, think_s, think_rng), Origin(session_id, number=number))

    def _recorded_session(self, session_id: str, row: Row, source: Sessions, number: int, lap: int) -> OpenSession:
        _, _, _, item, length_class, _ = row
        think_rng = random.Random(f"{self._plan.seed} {number}")
        turns = turns_of(row, source, self._senders[length_class].think_s or 0, think_rng)
        file_pass, session, position = place_of(source, item)
        name = f"{self._plan.trial_id}-{length_class}-{lap}-{file_pass}-{session}"
        return OpenSession(session_id, row, turns, Origin(name, position, lap, file_pass + session))

    def _with_media(self, prompt: list[ChatMessage]) -> list[ChatMessage]:
        if not self._media:
            return prompt
        return [*prompt[:-1], MediaMessage(prompt[-1].role, prompt[-1].content, self._media.new_parts())]

    def _prepared(
        self,
        sender: Sender,
        request_id: str,
        body: bytes,
        prompt_tokens: int | None,
        output_tokens: int | None,
        session: OpenSession | None = None,
        position: int = 0,
    ) -> Prepared:
        headers = sender.api.body_headers()
        is_sticky = False
        if session and self._plan.session_header:
            headers = {**headers, self._plan.session_header: session.origin.name}
            destination = session.origin.number
            is_sticky = True
        else:
            destination = self._next_destination
            self._next_destination += 1
        destination %= len(sender.writers)
        payload = sender.writers[destination].payload(request_id, headers, body)
        message = (headers, body) if self._plan.patience.retries else None
        return Prepared(
            request_id,
            sender,
            prompt_tokens,
            output_tokens,
            payload,
            session,
            position,
            message,
            destination=destination,
            is_sticky=is_sticky,
            is_kept=self._enters_sample(),
        )

    def _enters_sample(self) -> bool:
        """This is the first half of reservoir sampling. `TrialFolder.thin_replies` is the second."""
        self._count += 1
        return random.random() * self._count < self._plan.kept_replies


def _sender(plan: LoadPlan, route: Route, prompts: Prompts, think_s: float | TimeSpread | None) -> Sender:
    endpoint = plan.endpoint.of_tenant(route.tenant)
    api = api_class(route.api)(endpoint, route, plan.inputs_per_request)
    transport = transport_of(endpoint)
    writers = [transport.writer(each, route.path, api, plan.timeout_s) for each in endpoint.at_each_origin]
    if plan.sends_traceparent:
        writers = [TracedWriter(each, plan.record_suffix) for each in writers]
    return Sender(route, endpoint, api, transport, writers, prompts, think_s)


def _read_body(bodies: Bodies, item: int) -> bytes:
    return bodies.spool.read(item % bodies.spool.count)
