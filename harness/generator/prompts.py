"""Prompt text of a given length, cut from one long text of sentences so that its cost hardly grows with that length."""

import random
import struct
from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import accumulate

from harness.traffic.prose import Grammar
from harness.traffic.rows import OPENING_WORDS, ChatMessage, Prefixes, Texts, Vocabulary
from harness.traffic.sessions import Turn

FILLER_SENTENCES = 3200
"""These hold over 32,768 words. A prompt that repeats itself would flatter speculation that looks up the prompt."""
PAGE_WORDS = 256
"""Blocks with consecutive ids are cut from pages of about this size, so that a long prompt has few pieces."""
CACHED_PIECES = 2**14
"""A session sends nearly the same pieces in each turn. These hold about four million words."""


class Prompts:
    def __init__(self, vocabulary: Vocabulary, trial_id: str) -> None:
        """All workers of a trial generate the same text for a shared prefix block. Other trials get different text."""
        self._words = vocabulary.words
        self._vocabulary = vocabulary
        # Never seeded: if a trial could repeat an earlier one's text, the server's prefix cache would answer it.
        self._random = random.Random()
        shared = random.Random(trial_id)
        self._salt = shared.getrandbits(128) | 1
        grammar = Grammar(vocabulary.words)
        self._title = grammar.title
        sentences = grammar.sentences(FILLER_SENTENCES, shared)
        *self._first_words, self._filler_words = accumulate(map(len, sentences), initial=0)
        filler = [f" {word}" for sentence in sentences for word in sentence] * 2
        self._filler = "".join(filler)
        self._starts = list(accumulate(map(len, filler), initial=0))
        self._cached_piece = lru_cache(CACHED_PIECES)(self._piece)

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
            prompt = source.item(item).prompt
            first, *others = prompt
            if source.verbatim:
                return prompt
            return [ChatMessage(first.role, f"{self._new_text(OPENING_WORDS)} {first.content}"), *others]
        text = self._prefixed(source, words, item, lap) if source else self._new_text(words)
        return [ChatMessage("user", text)]

    def of_turn(self, turn: Turn, words: int, lap: int) -> list[ChatMessage]:
        """The own messages of a recorded turn. A written prompt gets an opening that is new on each pass."""
        scope = f"{self._salt} {lap} {turn.block_scope}"
        if not turn.messages:
            return [ChatMessage("user", self._of_blocks(turn, words, scope))]
        if turn.continues:
            return list(turn.messages)
        first, *others = turn.messages
        return [ChatMessage(first.role, f"{self.named_text(scope, OPENING_WORDS)} {first.content}"), *others]

    def named_text(self, name: str, count: int) -> str:
        """Equal names give equal text."""
        return self._text(_key(name), count)

    def _of_blocks(self, turn: Turn, count: int, scope: str) -> str:
        """The first block has a title of its own. Within a page it could start just as some other prompt does."""
        block_words = turn.block_tokens / self._vocabulary.tokens_per_word
        parts: list[str] = []
        left = count
        for name, start, end in _pieces(turn, block_words, scope):
            end = min(end, start + left)
            if end > start:
                parts.append(self._cached_piece(name, start, end))
                left -= end - start
            if not left:
                break
        if left:
            parts.append(self._new_text(left))
        return " ".join(parts)

    def _piece(self, name: str, start: int, end: int) -> str:
        text = self.named_text(name, max(end, OPENING_WORDS + 1))
        return text if not start and end > OPENING_WORDS else " ".join(text.split(" ")[start:end])

    def _prefixed(self, prefixes: Prefixes, count: int, item: int, lap: int) -> str:
        trace_pass, item = divmod(item, len(prefixes.offsets) // 8 - 1)
        first, end = struct.unpack_from("=2q", prefixes.offsets, item * 8)
        block_ids = struct.unpack_from(f"={end - first}q", prefixes.ids, first * 8)
        block_words = prefixes.block_tokens / self._vocabulary.tokens_per_word
        parts = []
        made = 0
        for number, block_id in enumerate(block_ids, 1):
            length = min(count, round(number * block_words)) - made
            if length <= 0:
                break
            key = (block_id % 2**64 + (lap << 96) + (trace_pass << 64) + 1) * self._salt % (2**127 - 1)
            parts.append(self._text(key, length))
            made += length
        if made < count:
            parts.append(self._new_text(count - made))
        return " ".join(parts)

    def _new_text(self, count: int) -> str:
        return self._text(self._random.getrandbits(96), count)

    def _text(self, key: int, count: int) -> str:
        """Build a text from a key, whose digits choose a title and the sentence of the filler that follows it.

        A text of a few words draws each from the whole vocabulary, since a title's first words would often repeat.
        """
        key, sentence = divmod(key, len(self._first_words))
        drawn = []
        choices = self._title[:count] if count > OPENING_WORDS else [self._words] * count
        for words in choices:
            key, digit = divmod(key, len(words))
            drawn.append(words[digit])
        whole, rest = divmod(count - len(drawn), self._filler_words)
        start = self._first_words[sentence]
        starts, filler = self._starts, self._filler
        repeated = filler[starts[start] : starts[start + self._filler_words]] * whole if whole else ""
        return " ".join(drawn) + repeated + filler[starts[start] : starts[start + rest]]


def _pieces(turn: Turn, block_words: float, scope: str) -> Iterator[tuple[str, int, int]]:
    """Yield the name of each text that the blocks are cut from, and the first and the end of their words in it."""
    runs = [(first, count) for first, count in turn.blocks if count]
    if not runs:
        return
    first, count = runs[0]
    yield f"{scope} first {first}", 0, max(1, round(block_words))
    runs[0] = (first + 1, count - 1)
    page_blocks = max(1, round(PAGE_WORDS / block_words))
    for first, count in runs:
        while count:
            page, start = divmod(first, page_blocks)
            taken = min(count, page_blocks - start)
            yield f"{scope} {page}", round(start * block_words), round((start + taken) * block_words)
            first += taken
            count -= taken


def _key(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=12).digest())
