"""Prompt text of a given length, cut from one long random text so that its cost hardly grows with that length."""

import random
import struct
from itertools import accumulate

from harness.traffic.rows import OPENING_WORDS, ChatMessage, Prefixes, Texts
from harness.traffic.vocabulary import Vocabulary

FILLER_WORDS = 4096
DRAWN_WORDS = 8


class Prompts:
    def __init__(self, vocabulary: Vocabulary, trial_id: str) -> None:
        """All workers of a trial make the same text for a shared block, and no other trial does."""
        self._words = vocabulary.words
        # Never seeded: if a trial could repeat an earlier one's text, the server's prefix cache would answer it.
        self._random = random.Random()
        shared = random.Random(trial_id)
        self._salt = shared.getrandbits(128) | 1
        filler = shared.choices(self._words, k=FILLER_WORDS) * 2
        self._filler = "".join(f" {word}" for word in filler)
        self._starts = [0, *accumulate(len(word) + 1 for word in filler)]

    def make(self, source: Prefixes | Texts | None, tokens: int, item: int, lap: int) -> list[ChatMessage]:
        """`lap` counts the times that a closed loop has started its schedule over."""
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
        """The key's digits pick the first words, and where in the filler the rest begins."""
        key, start = divmod(key, FILLER_WORDS)
        words, drawn = self._words, []
        for _ in range(min(tokens, DRAWN_WORDS)):
            key, digit = divmod(key, len(words))
            drawn.append(words[digit])
        whole, rest = divmod(tokens - len(drawn), FILLER_WORDS)
        starts, filler = self._starts, self._filler
        repeated = filler[starts[start] : starts[start + FILLER_WORDS]] * whole if whole else ""
        return " ".join(drawn) + repeated + filler[starts[start] : starts[start + rest]]
