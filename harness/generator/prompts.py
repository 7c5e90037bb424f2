"""Prompt text of a given length, cut from one long random text so that its cost hardly grows with that length."""

import random
import struct
from itertools import accumulate

from harness.traffic.rows import OPENING_WORDS, ChatMessage, Prefixes, Texts, Vocabulary

FILLER_WORDS = 4096
DRAWN_WORDS = 8


class Prompts:
    def __init__(self, vocabulary: Vocabulary, trial_id: str) -> None:
        """All workers of a trial generate the same text for a shared prefix block. Other trials get different text."""
        self._words, self._vocabulary = vocabulary.words, vocabulary
        # Never seeded: if a trial could repeat an earlier one's text, the server's prefix cache would answer it.
        self._random = random.Random()
        shared = random.Random(trial_id)
        self._salt = shared.getrandbits(128) | 1
        filler = shared.choices(self._words, k=FILLER_WORDS) * 2
        self._filler = "".join(f" {word}" for word in filler)
        self._starts = [0, *accumulate(len(word) + 1 for word in filler)]

    def words_for(self, tokens: int, has_chat_template: bool) -> int:
        """The count is rounded at random, so that the mean length is right."""
        return max(1, int(self._vocabulary.words_for(tokens, has_chat_template) + self._random.random()))

    def follow_up(self, source: Prefixes | Texts | None, tokens: int) -> str:
        """A later question of a conversation. It is as long as the first, apart from a shared prefix of a profile."""
        shared = source.block_tokens if isinstance(source, Prefixes) and source.block_tokens < tokens else 0
        return self._new_text(max(1, round((tokens - shared) / self._vocabulary.tokens_per_word)))

    def make(self, source: Prefixes | Texts | None, words: int, item: int, lap: int) -> list[ChatMessage]:
        """Build one prompt. `lap` counts the times that a closed loop has restarted its schedule."""
        if isinstance(source, Texts):
            first, *others = prompt = source.item(item).prompt
            if source.verbatim:
                return prompt
            return [ChatMessage(first.role, f"{self._new_text(OPENING_WORDS)} {first.content}"), *others]
        return [ChatMessage("user", self._prefixed(source, words, item, lap) if source else self._new_text(words))]

    def _prefixed(self, prefixes: Prefixes, count: int, item: int, lap: int) -> str:
        trace_pass, item = divmod(item, len(prefixes.offsets) // 8 - 1)
        first, end = struct.unpack_from("=2q", prefixes.offsets, item * 8)
        parts, made, block_words = [], 0, prefixes.block_tokens / self._vocabulary.tokens_per_word
        for number, block_id in enumerate(struct.unpack_from(f"={end - first}q", prefixes.ids, first * 8), 1):
            if (length := min(count, round(number * block_words)) - made) <= 0:
                break
            key = (block_id % 2**64 + (lap << 96) + (trace_pass << 64) + 1) * self._salt % (2**127 - 1)
            parts.append(self._text(key, length))
            made += length
        return " ".join([*parts, self._new_text(count - made)] if made < count else parts)

    def _new_text(self, count: int) -> str:
        return self._text(self._random.getrandbits(96), count)

    def _text(self, key: int, count: int) -> str:
        """Build a text from a key, whose digits choose the first words and the offset of the rest in the filler."""
        key, start = divmod(key, FILLER_WORDS)
        words, drawn = self._words, []
        for _ in range(min(count, DRAWN_WORDS)):
            key, digit = divmod(key, len(words))
            drawn.append(words[digit])
        whole, rest = divmod(count - len(drawn), FILLER_WORDS)
        starts, filler = self._starts, self._filler
        repeated = filler[starts[start] : starts[start + FILLER_WORDS]] * whole if whole else ""
        return " ".join(drawn) + repeated + filler[starts[start] : starts[start + rest]]
