"""Asks a server how it counts a prompt's tokens, so that prompts have the length that the user asked for."""

from msgspec.structs import replace

from harness.apis.route import Route
from harness.endpoints.preflight import Preflight, is_refused, small_row
from harness.traffic.prose import Grammar
from harness.traffic.rows import ChatMessage, Texts, Vocabulary

TYPICAL_WORDS = 128


def counted_vocabulary(preflight: Preflight, route: Route) -> Vocabulary | None:
    """Send a few small requests, and read their usage. Return None if it is missing, or does not follow the prompt."""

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
