"""The tokenizer of the built-in models: one token for each word, so a prompt's length is its word count."""

import zlib
from collections.abc import Callable, Sequence

_SYLLABLES = [consonant + vowel for consonant in "bdklmnst" for vowel in "aeio"]
_WORDS = [first + second for first in _SYLLABLES for second in _SYLLABLES]
_TOKENS = {word: token for token, word in enumerate(_WORDS)}
VOCABULARY_SIZE = len(_WORDS)


class WordTokenizer:
    def encode(self, text: str) -> list[int]:
        """The vocabulary's own words round-trip; any other word is hashed onto one of them."""
        words = text.split()
        return [_TOKENS[word] if word in _TOKENS else zlib.crc32(word.encode()) % VOCABULARY_SIZE for word in words]

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        return self.encode(" ".join(message["content"] for message in messages))

    def new_decoder(self) -> Callable[[Sequence[int]], str]:
        """`random-1b` has more tokens than there are words, so its tokens share them."""
        return lambda tokens: "".join([" " + _WORDS[token % VOCABULARY_SIZE] for token in tokens])
