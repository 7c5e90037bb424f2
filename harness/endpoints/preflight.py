"""The requests before the load, which turn a wrong key, model, path, field or length into one clear error."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from msgspec.structs import replace

from harness.apis.base import ListedModel
from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.endpoints.blocking import exchange
from harness.endpoints.readiness import NotReady, is_not_ready
from harness.endpoints.refusals import LENGTH_REFUSALS, advice_for, answer_of, http_cause
from harness.errors import InputError
from harness.generator.fingerprint import fingerprint_of
from harness.generator.jobs import LoadPlan, Share
from harness.generator.reply import Reply
from harness.generator.requests import Requests
from harness.settings import Plan
from harness.store.records import EarlyReply
from harness.traffic.prose import Grammar
from harness.traffic.rows import ChatMessage, Media, Row, Texts, Vocabulary, as_text
from harness.traffic.spread import Spread, counts_in
from harness.traffic.timing import Timing

PROMPT_TOKENS, OUTPUT_TOKENS = 8, 16
OTHER_LENGTH_FIELD = "max_completion_tokens"
TYPICAL_WORDS = 128
CONTEXT_SHARE = 0.98
"""A server may count a prompt a little differently."""
WATCH_S = 2
"""A long stream is left this long after it began. It has shown by then that it was accepted."""


@dataclass
class Preflight:
    """Its requests are built and parsed by the same code as the timed ones."""

    label: str
    endpoint: Endpoint
    """It is changed to suit the server, where the server says how."""
    plan: Plan
    attempt: int = 0
    """How often the server has said that it is not ready."""
    accepted_output_tokens: int = OUTPUT_TOKENS
    early_replies: list[EarlyReply] = field(default_factory=list)
    """They show what the server says when it is alone."""
    _has_bundled: bool = False
    _token_s: float | None = None
    """The least time for each output token asked for, over the replies so far. It sets the timeout of longer ones."""

    def send_first(self, route: Route, listed: Sequence[ListedModel]) -> Reply:
        """Send a small request. Raises `NotReady`, or `InputError` if the reply shows a mistake."""
        own = route.prompts  # A server may insist on the user's own prompts.
        shortest = None
        if isinstance(own, Texts):
            prompt = min(own.prompts, key=lambda each: len(as_text(each)))
            shortest = replace(own, prompts=[prompt])
        route = replace(route, prompts=shortest)
        for output_tokens in self._first_output_lengths():
            reply = self.send(route, small_row(output_tokens))
            if self._adapt_to(reply):
                reply = self.send(route, small_row(output_tokens))
            self.accepted_output_tokens = output_tokens
            if not is_refused(reply):
                break
        self._has_bundled |= reply.streamed and (reply.reported.output_tokens or 0) > len(reply.output_times_s) + 1
        fault = reply.fault
        if not fault:
            return reply
        status = http_cause(fault.cause).removeprefix("http_")
        if status.isdecimal() and is_not_ready(int(status), fault.message):
            raise NotReady(self.label, answer_of(reply, self.endpoint))
        endpoint = self.endpoint.of_tenant(route.tenant)
        if advice := advice_for(reply, endpoint, route.model, [model.id for model in listed]):
            place = endpoint.redact(route.path.partition("?")[0])
            request = f"a first request of the tenant {route.tenant}" if route.tenant else "a first request"
            raise InputError(f"{self.label} answered {request} to {place} with {answer_of(reply, endpoint)}: {advice}")
        return reply

    def try_one_token(self, route: Route) -> None:
        """If chunks may hold several tokens, see whether a reply opens with a token that has a text."""
        if self._has_bundled and not self.plan.max_requests:
            reply = self.send(replace(route, prompts=None), small_row(1))
            if reply.output_times_s and reply.reported.output_tokens == 1:
                self.endpoint = replace(self.endpoint, shows_first_token=True)

    def try_extreme(self, route: Route, row: Row, vocabulary: Vocabulary, media: Media | None) -> None:
        """Raise `InputError` if the server refuses this request of the schedule."""
        reply = self.send(route, row, vocabulary, media, WATCH_S)
        if is_refused(reply):
            _, prompt_tokens, output_tokens, *_ = row
            lengths = f"{prompt_tokens:,} prompt tokens and {output_tokens:,} output tokens"
            answer = answer_of(reply, self.endpoint)
            cause = f"{self.label} answered a request of this traffic, for {lengths}, with {answer}"
            fix = "change --prompt-tokens, --output-tokens or --length-scale, or the server's limit"
            if not (self.plan.prompt_tokens or self.plan.output_tokens):
                scale = _scale_for(answer, prompt_tokens + output_tokens, self.plan.length_scale)
                if scale:
                    fix += f". It would fit with --length-scale {scale:g}"
                elif reply.fault and http_cause(reply.fault.cause) == "http_413":
                    fix += f". Try --length-scale {self.plan.length_scale / 2:g}"
            raise InputError(f"{cause}: {fix}")

    def send(
        self,
        route: Route,
        row: Row,
        vocabulary: Vocabulary | None = None,
        media: Media | None = None,
        watch_s: float = math.inf,
    ) -> Reply:
        """A stream is left `watch_s` after its first output."""
        inputs = self.plan.inputs_per_request
        output_tokens = max(1, row[2])
        timeout_s = self.plan.timeout_for((self._token_s or 0) * output_tokens)
        load_plan = LoadPlan(
            endpoint=self.endpoint,
            trial_id="preflight",
            routes=[route],
            vocabulary=vocabulary or Vocabulary(),
            timing=Timing(0, 0, 0),
            timeout_s=timeout_s,
            inputs_per_request=inputs,
            media=media,
        )
        [(_, request)] = Requests(load_plan).scheduled([[row] * inputs], Share())
        reply = request.new_reply()
        began_s = monotonic()
        with suppress(OSError):
            exchange(self.endpoint, request.payload, reply, timeout_s, watch_s, self.attempt)
        if not reply.fault and math.isinf(watch_s):
            self._token_s = min(self._token_s or math.inf, (monotonic() - began_s) / output_tokens)
        fingerprint = fingerprint_of(reply.generated)
        shows_its_opening = reply.ended or len(reply.output_times_s) >= OUTPUT_TOKENS
        if fingerprint and shows_its_opening and not reply.fault:
            self.early_replies.append(EarlyReply(route.length_class, output_tokens, fingerprint))
        return reply

    def _first_output_lengths(self) -> list[int]:
        """A short output, and then the shortest that the user asked for, in case the server has a minimum."""
        given = counts_in(self.plan.output_tokens) if self.plan.output_tokens else OUTPUT_TOKENS
        shortest = (given.min or OUTPUT_TOKENS) if isinstance(given, Spread) else given
        budget = max(_token_budgets(self.endpoint.extra_body), default=0)
        short = max(min(shortest, OUTPUT_TOKENS), budget + 1)
        return [short, shortest] if shortest > short else [short]

    def _adapt_to(self, reply: Reply) -> bool:
        """Change the endpoint if a refusal says how. Return whether it changed."""
        endpoint = self.endpoint
        if not (reply.fault and is_refused(reply)):
            return False
        if OTHER_LENGTH_FIELD in reply.fault.message and endpoint.max_tokens_field == "max_tokens":
            self.endpoint = replace(endpoint, max_tokens_field=OTHER_LENGTH_FIELD)
        elif endpoint.counts_as:  # A gateway or an old release may refuse what asks for a running count.
            self.endpoint = replace(endpoint, counts_as=None)
        return self.endpoint is not endpoint


def small_row(output_tokens: int) -> Row:
    return 0, PROMPT_TOKENS, output_tokens, 0, 0, 1


def is_refused(reply: Reply) -> bool:
    """Whether the server objects to what the request holds."""
    return bool(reply.fault and http_cause(reply.fault.cause) in LENGTH_REFUSALS and not reply.hit_quota)


def _scale_for(refusal: str, tokens: int, scale: float) -> float | None:
    """The scale at which these tokens fit a context length that the refusal states."""
    found = re.search(r"context (?:length|window|size|and KV cache)\D{0,20}(\d[\d,]{2,9})", refusal)
    if not found:
        return None
    limit = int(found[1].replace(",", ""))
    return scale_to_fit(tokens, limit, scale) if 0 < limit < tokens else None


def scale_to_fit(tokens: int, limit_tokens: int, scale: float) -> float:
    """The --length-scale, to two digits, at which a request that has these tokens at `scale` is within a limit."""
    fitting = CONTEXT_SHARE * scale * limit_tokens / tokens
    step = 10.0 ** (math.floor(math.log10(fitting)) - 1)
    return math.floor(fitting / step) * step


def _token_budgets(fields: object) -> Iterator[int]:
    """The numbers of tokens that an extra body sets aside or demands. An output's limit must be above them."""
    if not isinstance(fields, dict):
        return
    for name, value in fields.items():
        if type(value) is int and ("budget" in name.lower() or name == "min_tokens"):
            yield value
        yield from _token_budgets(value)


def counted_vocabulary(preflight: Preflight, route: Route) -> Vocabulary | None:
    """Ask a server how it counts a prompt's tokens, so that prompts have the length that the user asked for.

    This reads the usage of a few small requests. Return None if it is missing, or does not follow the prompt.
    """

    def count(*words: str) -> float | None:
        prompts = Texts([[ChatMessage("user", " ".join(words))]], verbatim=True, counted=False)
        reply = preflight.send(replace(route, prompts=prompts), small_row(1))
        if is_refused(reply):  # Some services have a minimum for the output's length.
            reply = preflight.send(replace(route, prompts=prompts), small_row(preflight.accepted_output_tokens))
        tokens = reply.reported.prompt_tokens
        return tokens / preflight.plan.inputs_per_request if tokens else None

    one = count("a")
    if not one:
        return None
    two = count("a", "a")
    if not two or two <= one:
        return None
    added_tokens = max(0, 2 * one - two)
    for words in (Vocabulary().words, Grammar(Vocabulary.counted(0, 0).words).typical_words(TYPICAL_WORDS)):
        tokens = count("a", *words)
        if not tokens:
            return None
        tokens_per_word = (tokens - one) / len(words)
        if tokens_per_word < 0.5:
            return None
        if tokens_per_word == 1:
            break
    return Vocabulary.counted(tokens_per_word, added_tokens)
