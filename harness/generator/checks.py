"""Builds checked requests, which are the same each time that they are sent, and says what to record of a reply."""

import random
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from harness.apis.base import Api, Inputs
from harness.apis.numbers import thinned
from harness.generator.prompts import Prompts
from harness.generator.reply import Reply
from harness.traffic import word_lists
from harness.traffic.rows import ChatMessage, Checks, Row, Vocabulary

KEPT_CHARACTERS = 4000


class Check(Struct, frozen=True):
    number: int
    words: str | None
    """The list that it asks for. It is None if the reply is numbers."""
    keeps_text: bool


def checked_inputs(
    request_id: str, rows: Sequence[Row], source: Checks, api: Api, prompts: Prompts, vocabulary: Vocabulary
) -> tuple[Inputs, Check]:
    _, tokens, output_tokens, item, _, _ = rows[0]
    number = item // Checks.WORDINGS
    seed = f"{source.key} {number}"
    names = [f"{seed} {position}" for position in range(len(rows))]
    if api.check_method == "copy":
        filler_words = max(0, round(vocabulary.words_for(tokens - word_lists.OWN_TOKENS, api.has_chat_template)))
        lists = [word_lists.draw_list(random.Random(name)) for name in names]
        texts = [_copy_prompt(*each, filler_words, item, prompts) for each in zip(lists, names, strict=True)]
        output_tokens = max(output_tokens, word_lists.REPLY_TOKENS)
        words = " ".join(lists[0])
    else:
        count = max(1, round(vocabulary.words_for(tokens, api.has_chat_template)))
        texts = [prompts.named_text(name, count) for name in names]
        words = None
    messages = [[ChatMessage("user", text)] for text in texts]
    return Inputs(request_id, messages, tokens, output_tokens, number, seed), Check(number, words, source.keeps_text)


def _copy_prompt(words: list[str], name: str, filler_words: int, heading: int, prompts: Prompts) -> str:
    """The list may stand anywhere, so that over many requests every part of a prompt is checked."""
    words_before = random.Random(f"{name} place").randint(0, filler_words)
    before = prompts.named_text(f"{name} before", words_before)
    after = prompts.named_text(f"{name} after", filler_words - words_before)
    return word_lists.prompt_for(words, before, after, heading)


def content_of(reply: Reply, api: Api, check: Check | None) -> str | None:
    """A reply's numbers as JSON, or its text. Of a checked reply, the user may want only the listed words stored."""
    if api.check_method == "numbers":
        rows = thinned(api.numbers(reply.message, reply.headers))
        return msgspec.json.encode(rows).decode() if rows else None
    if not check:
        return reply.generated[:KEPT_CHARACTERS]
    if not check.words:
        return None
    text = reply.generated if check.keeps_text else " ".join(word_lists.listed_in(reply.generated))
    return text[:KEPT_CHARACTERS]
