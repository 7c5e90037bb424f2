"""The words that prompts are made of: short and common, so that most tokenizers count each as one token."""

from msgspec import Struct

_TEXT = """the of and to in is that for it as was with be by on not he this are or his from at which but have an had
they you were their one all we can her has there been if more when will would who so no she other its may these what
them than some him time into only do such my new about out also two any up first our then most could after very
between should your work must people through many made even before years way like well those each where over see
same life because being under while world still own use good long great here both man know part used day make much
how old place high case small again found house point water light city night book road tree door river table"""


class Vocabulary(Struct, frozen=True):
    words: tuple[str, ...] = tuple(_TEXT.split())
    special_tokens: int = 0
    """Those that the tokenizer adds to a plain text, such as a start token."""
