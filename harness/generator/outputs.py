"""The outputs of one choice of a stream: when each came, and what its text says about the tokens in it.

The text is measured as it comes, and is not stored.
"""

import re
from functools import lru_cache

from msgspec import Struct

from harness.apis.base import ParsedReply

LONGEST_TOKEN_BYTES = 24
SHORT_CHARACTERS, MAX_SEARCHED_BYTES = 32, 2048
_SHORT_TOKEN = re.compile(rb"[A-Za-z]{1,4}|\S")


class Size(Struct, frozen=True, gc=False):
    """How many tokens some text holds, whatever the tokenizer."""

    least: int
    most: int


class Outputs:
    def __init__(self) -> None:
        self.times_s: list[float] = []
        self.blank_times_s: list[float] = []
        """When the chunks came that had a place for text, and no text. They may be tokens or heartbeats."""
        self.blanks_before = 0
        """Such chunks that came before the first output."""
        self.word_breaks = 0
        """The breaks between words. No token spans one, however the text was cut into chunks."""
        self.running_tokens: dict[int, int] = {}
        """The server's count of tokens so far, by the position of each output that had one."""
        self.reasoning: set[int] = set()
        """The positions of the outputs that showed reasoning."""
        self._sizes: dict[int, Size] = {}
        """An output of one word is taken to be one token, and is not listed."""

    def add(self, parsed: ParsedReply, at_s: float) -> None:
        text = parsed.text + parsed.aside
        size, word_breaks = _measure_short(text) if len(text) <= SHORT_CHARACTERS else _measure(text)
        self.word_breaks += word_breaks
        if size or parsed.has_reasoning or parsed.reported:
            self._note(len(self.times_s), parsed, size)
        self.times_s.append(at_s)

    def _note(self, position: int, parsed: ParsedReply, size: Size | None) -> None:
        if size:
            self._sizes[position] = size
        if parsed.has_reasoning:
            self.reasoning.add(position)
        if parsed.reported and parsed.reported.output_tokens:
            self.running_tokens[position] = parsed.reported.output_tokens

    def add_blank(self, at_s: float) -> None:
        if self.times_s:
            self.blank_times_s.append(at_s)
        else:
            self.blanks_before += 1

    def most_at(self, position: int) -> int:
        return self._sizes[position].most if position in self._sizes else 1

    def size(self, start: int = 0, end: int | None = None, skips_reasoning: bool = False) -> Size:
        """The tokens in a range of the outputs."""
        positions = range(len(self.times_s))[start:end]
        skipped = self.reasoning if skips_reasoning else ()
        least = most = len(positions)
        for position in skipped:
            if position in positions:
                least -= 1
                most -= 1
        for position, size in self._sizes.items():
            if position in positions and position not in skipped:
                least += size.least - 1
                most += size.most - 1
        return Size(least, most)


def _measure(text: str) -> tuple[Size | None, int]:
    """The text's size, or None for one word, and its breaks between words."""
    words = text.split()
    word_breaks = len(words) - 1 + (text != text.strip()) if words else 0
    if len(words) <= 1 and text.isascii():
        return None, word_breaks
    data = " ".join(words).encode(errors="replace")
    least = max(1, len(words), len(data) // LONGEST_TOKEN_BYTES)
    most = len(_SHORT_TOKEN.findall(data)) if len(data) <= MAX_SEARCHED_BYTES else len(data)
    return Size(least, max(least, most)), word_breaks


_measure_short = lru_cache(maxsize=2**14)(_measure)
"""Most chunks are one common token."""
