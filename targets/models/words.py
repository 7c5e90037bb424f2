"""The tokenizer of the built-in models: one token for each word, so a prompt's length is its word count."""

import zlib
from collections.abc import Sequence

_SYLLABLES = [consonant + vowel for consonant in "bdklmnst" for vowel in "aeio"]
_WORDS = [first + second for first in _SYLLABLES for second in _SYLLABLES]
_TOKENS = {word: token for token, word in enumerate(_WORDS)}
VOCABULARY_SIZE = len(_WORDS)


def encode(text: str) -> list[int]:
    """The vocabulary's own words round-trip; any other word is hashed onto one of them."""
    return [_TOKENS[word] if word in _TOKENS else zlib.crc32(word.encode()) % VOCABULARY_SIZE for word in text.split()]


def decode(tokens: Sequence[int]) -> str:
    return "".join([" " + _WORDS[token] for token in tokens])
