"""Prompt text of a given length, without a tokenizer: short common words are one token each in most of them."""

import random

_TEXT = """the of and to in is that for it as was with be by on not he this are or his from at which but have an had
they you were their one all we can her has there been if more when will would who so no she other its may these what
them than some him time into only do such my new about out also two any up first our then most could after very
between should your work must people through many made even before years way like well those each where over see
same life because being under while world still own use good long great here both man know part used day make much
how old place high case small again found house point water light city night book road tree door river table"""
WORDS = _TEXT.split()
OPENING_WORDS = 8


class Prompts:
    def __init__(self) -> None:
        # Never seeded: if a trial could repeat an earlier one's text, the server's prefix cache would answer it.
        self._random = random.Random()
        self._filler = self._random.choices(WORDS, k=4096)

    def text(self, tokens: int) -> str:
        opening = self._random.choices(WORDS, k=min(tokens, OPENING_WORDS))
        rest = tokens - len(opening)
        while len(self._filler) < rest:
            self._filler *= 2
        start = self._random.randint(0, len(self._filler) - rest)
        return " ".join(opening + self._filler[start : start + rest])
