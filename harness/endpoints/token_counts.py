"""Asks a server how it counts a prompt's tokens, so that prompts have the length that the user asked for."""

from msgspec.structs import replace

from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.endpoints.preflight import send_one
from harness.settings import Plan
from harness.traffic.rows import ChatMessage, Texts, Vocabulary


def counted_vocabulary(endpoint: Endpoint, route: Route, plan: Plan) -> Vocabulary | None:
    """Send a few small requests, and read their usage. Return None if it is missing, or does not follow the prompt."""

    def count(*words: str) -> float | None:
        prompts = Texts([[ChatMessage("user", " ".join(words))]], verbatim=True, counted=False)
        reply = send_one(endpoint, replace(route, prompts=prompts), 1, plan)
        return None if reply.fault or not (tokens := reply.reported.prompt_tokens) else tokens / plan.inputs_per_request

    if not ((one := count("a")) and (two := count("a", "a")) and two > one):
        return None
    added_tokens = max(0, 2 * one - two)
    for words in (Vocabulary().words, Vocabulary.counted(0, 0).words):
        if not (tokens := count("a", *words)) or (tokens_per_word := (tokens - one) / len(words)) < 0.5:
            return None
        if tokens_per_word == 1:
            break
    return Vocabulary.counted(tokens_per_word, added_tokens)
