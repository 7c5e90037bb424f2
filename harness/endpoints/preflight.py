"""The requests before the load, which turn a wrong key, model, path, field or length into one clear error.

They also show how the server counts a prompt's tokens, so that prompts have the length that the user asked for.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from harness.apis.base import ListedModel
from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.endpoints.blocking import exchange
from harness.endpoints.readiness import NotReady, is_not_ready
from harness.endpoints.refusals import LENGTH_REFUSALS, advice_for, answer_of, http_status
from harness.errors import InputError
from harness.generator.jobs import LoadPlan, Share
from harness.generator.reply import Reply
from harness.generator.requests import Requests
from harness.settings import Plan
from harness.traffic.rows import Bodies, ChatMessage, Media, Row, Texts, Vocabulary, as_text
from harness.traffic.spread import Spread, counts_in
from harness.traffic.timing import Timing
from harness.traffic.workload import Workload

PROMPT_TOKENS, OUTPUT_TOKENS = 8, 16
OTHER_LENGTH_FIELD = "max_completion_tokens"
WATCH_S = 2
"""A long stream is left this long after it began. It has shown by then that it was accepted."""
RARE_FRACTION = 0.005
"""This many requests may be more extreme. If only they are refused, they count as failures, and the run goes on."""
CLOSED_LOOP_ROWS = 1000
"""A closed loop's schedule has far more rows than it is likely to send."""


@dataclass
class Preflight:
    """Its requests are built and parsed by the same code as the timed ones."""

    label: str
    endpoint: Endpoint
    """It is changed to suit the server, where the server says how."""
    plan: Plan
    attempt: int = 0
    """How often the server has said that it is not ready."""
    _accepted_output_tokens: int = OUTPUT_TOKENS
    _has_bundled: bool = False
    _miscounted_route: Route | None = None

    def send_first(self, route: Route, listed: Sequence[ListedModel]) -> Reply:
        """Send a small request. Raises `NotReady`, or `InputError` if the reply shows a mistake."""
        own = route.prompts
        first = replace(route, prompts=None)
        if isinstance(own, Texts):  # A server may insist on the user's own prompts.
            shortest = min(own.prompts, key=lambda each: len(as_text(each)))
            first = replace(route, prompts=replace(own, prompts=[shortest]))
        for output_tokens in self._first_output_lengths():
            reply = self._send(first, _small_row(output_tokens))
            if self._adapt_to(reply):
                reply = self._send(first, _small_row(output_tokens))
            self._accepted_output_tokens = output_tokens
            if not _is_refused(reply):
                break
        self._has_bundled |= reply.streamed and (reply.reported.output_tokens or 0) > len(reply.output_times_s) + 1
        counted = reply.reported.prompt_tokens
        if counted and counted != PROMPT_TOKENS * self.plan.inputs_per_request and not isinstance(own, Texts | Bodies):
            self._miscounted_route = self._miscounted_route or route
        if not reply.fault:
            return reply
        answer = answer_of(reply.fault, self.endpoint)
        status = http_status(reply.fault)
        if status and is_not_ready(status, reply.fault.message):
            raise NotReady(self.label, answer)
        if advice := advice_for(reply, self.endpoint, route.model, [model.id for model in listed]):
            place = self.endpoint.redact(route.path.partition("?")[0])
            raise InputError(f"{self.label} answered a first request to {place} with {answer}: {advice}")
        return reply

    def try_one_token(self, route: Route) -> None:
        """If chunks may hold several tokens, see whether a reply opens with a token that has a text."""
        if self._has_bundled and not self.plan.max_requests:
            reply = self._send(replace(route, prompts=None), _small_row(1))
            if reply.output_times_s and reply.reported.output_tokens == 1:
                self.endpoint = replace(self.endpoint, shows_first_token=True)

    def count_tokens(self) -> Vocabulary | None:
        """If a first request showed that a word is not a token here, find out what it is from a few small requests.

        Return None if their usage is missing, or does not follow the prompt.
        """
        route = self._miscounted_route
        self._miscounted_route = None
        if not route:
            return None
        one = self._count(route, "a")
        two = self._count(route, "a a") if one else None
        if not one or not two or two <= one:
            return None
        for words in (Vocabulary().words, Vocabulary.counted(0, 0).words):
            tokens = self._count(route, " ".join(["a", *words]))
            tokens_per_word = (tokens - one) / len(words) if tokens else 0
            if tokens_per_word < 0.5:
                return None
            if tokens_per_word == 1:
                break
        return Vocabulary.counted(tokens_per_word, added_tokens=max(0, 2 * one - two))

    def _count(self, route: Route, text: str) -> float | None:
        route = replace(route, prompts=Texts([[ChatMessage("user", text)]], verbatim=True, counted=False))
        reply = self._send(route, _small_row(1))
        if _is_refused(reply):  # Some services have a minimum for the output's length.
            reply = self._send(route, _small_row(self._accepted_output_tokens))
        tokens = reply.reported.prompt_tokens
        return tokens / self.plan.inputs_per_request if tokens else None

    def try_extremes(
        self, routes: Sequence[Route], workload: Workload, round_number: int, vocabulary: Vocabulary
    ) -> None:
        """Raise `InputError` if the server refuses one of the round's shortest and longest requests."""
        schedule = workload.schedule(self.plan.seed, round_number)
        rows = _extreme_rows(schedule if workload.rate_rps else schedule[:CLOSED_LOOP_ROWS])
        for due_s, prompt_tokens, output_tokens, item, length_class, _ in rows:
            route = routes[length_class]
            # The trial would find a prompt that is sent word for word in the server's cache.
            if not _follows_lengths(route) or workload.classes[length_class].verbatim_prompts:
                continue
            row = (due_s, prompt_tokens, output_tokens, item, 0, 1)
            reply = self._send(route, row, vocabulary, workload.media, WATCH_S)
            if reply.fault and _is_refused(reply):
                lengths = f"{prompt_tokens:,} prompt tokens and {output_tokens:,} output tokens"
                answer = answer_of(reply.fault, self.endpoint)
                cause = f"{self.label} answered a request of this traffic, for {lengths}, with {answer}"
                fix = "change --prompt-tokens, --output-tokens or --length-scale, or the server's limit"
                raise InputError(f"{cause}: {fix}")

    def _send(
        self,
        route: Route,
        row: Row,
        vocabulary: Vocabulary | None = None,
        media: Media | None = None,
        watch_s: float = math.inf,
    ) -> Reply:
        """The row is for a plan with only this route. A stream is left `watch_s` after its first output."""
        inputs = self.plan.inputs_per_request
        load_plan = LoadPlan(
            endpoint=self.endpoint,
            trial_id="preflight",
            routes=[route],
            vocabulary=vocabulary or Vocabulary(),
            timing=Timing(0, 0, 0),
            timeout_s=self.plan.timeout_s,
            inputs_per_request=inputs,
            media=media,
        )
        [(_, request)] = Requests(load_plan).scheduled([[row] * inputs], Share())
        reply = request.new_reply()
        with suppress(OSError):
            exchange(self.endpoint, request.payload, reply, self.plan.timeout_s, watch_s, self.attempt)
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
        if not (reply.fault and _is_refused(reply)):
            return False
        if OTHER_LENGTH_FIELD in reply.fault.message and endpoint.max_tokens_field == "max_tokens":
            self.endpoint = replace(endpoint, max_tokens_field=OTHER_LENGTH_FIELD)
        elif endpoint.counts_as:  # A gateway or an old release may refuse what asks for a running count.
            self.endpoint = replace(endpoint, counts_as=None)
        return self.endpoint is not endpoint


def _small_row(output_tokens: int) -> Row:
    return 0, PROMPT_TOKENS, output_tokens, 0, 0, 1


def _is_refused(reply: Reply) -> bool:
    """Whether the server objects to what the request holds."""
    return bool(reply.fault and http_status(reply.fault) in LENGTH_REFUSALS and not reply.hit_quota)


def _token_budgets(fields: object) -> Iterator[int]:
    """The numbers of tokens that an extra body sets aside or demands. An output's limit must be above them."""
    for name, value in fields.items() if isinstance(fields, dict) else ():
        if type(value) is int and ("budget" in name.lower() or name == "min_tokens"):
            yield value
        yield from _token_budgets(value)


def _follows_lengths(route: Route) -> bool:
    """A recording, or tensors of fixed shapes, are the same in every request, and so in the first."""
    is_variable = any(-1 in each.shape or each.datatype == "BYTES" for each in route.tensors)
    return not route.recording and (is_variable or not route.tensors)


def _extreme_rows(rows: NDArray[np.void]) -> list[Row]:
    """The rows with the shortest output, the longest output and the longest context, without repeats."""
    if not len(rows):
        return []
    rare = int(RARE_FRACTION * len(rows))
    by_output = np.lexsort((rows["prompt_tokens"], rows["output_tokens"]))
    by_context = np.argsort(rows["prompt_tokens"] + rows["output_tokens"], kind="stable")
    chosen = [rows[each].item() for each in (by_output[rare], by_output[-1 - rare], by_context[-1 - rare])]
    by_lengths: dict[object, Row] = {row[1:3]: row for row in chosen}
    return list(by_lengths.values())
