"""The tokenizer of the built-in models. Each word is one token, so a prompt's length is its word count."""

import zlib
from collections.abc import Callable, Sequence

_SYLLABLES = [consonant + vowel for consonant in "bdklmnst" for vowel in "aeio"]
_WORDS = [first + second for first in _SYLLABLES for second in _SYLLABLES]
_TOKENS = {word: token for token, word in enumerate(_WORDS)}
VOCABULARY_SIZE = len(_WORDS)


class WordTokenizer:
    def encode(self, text: str) -> list[int]:
        """Map each word to a token. Words in the vocabulary round-trip, and any other word is hashed to a token."""
        words = text.split()
        return [_TOKENS[word] if word in _TOKENS else zlib.crc32(word.encode()) % VOCABULARY_SIZE for word in words]

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        return self.encode(" ".join(message["content"] for message in messages))

    def new_decoder(self) -> Callable[[Sequence[int]], str]:
        """Return a detokenizer. `random-1b` has more tokens than there are words, so several tokens share each word."""
        return lambda tokens: "".join([" " + _WORDS[token % VOCABULARY_SIZE] for token in tokens])
