"""The tokenizer of the built-in models. Each word is one token, so a prompt's length is its word count."""

import zlib
from collections.abc import Callable, Sequence

_SYLLABLES = [consonant + vowel for consonant in "bdklmnst" for vowel in "aeio"]
_WORDS = [first + second for first in _SYLLABLES for second in _SYLLABLES]
VOCABULARY_SIZE = len(_WORDS)
MAX_KNOWN_WORDS, MAX_KNOWN_CHARACTERS = 10_000, 20


class _Tokens(dict[str, int]):
    def __missing__(self, word: str) -> int:
        token = zlib.crc32(word.encode()) % VOCABULARY_SIZE
        if len(self) < MAX_KNOWN_WORDS and len(word) <= MAX_KNOWN_CHARACTERS:
            self[word] = token
        return token


_TOKENS = _Tokens({word: token for token, word in enumerate(_WORDS)})


class WordTokenizer:
    def encode(self, text: str) -> list[int]:
        """Map each word to a token. Words in the vocabulary round-trip, and any other word is hashed to a token."""
        return list(map(_TOKENS.__getitem__, text.split()))

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        return self.encode(" ".join(message["content"] for message in messages))

    def new_decoder(self) -> Callable[[Sequence[int]], str]:
        """Return a detokenizer. `random-1b` has more tokens than there are words, so several tokens share each word."""
        return lambda tokens: "".join([" " + _WORDS[token % VOCABULARY_SIZE] for token in tokens])
