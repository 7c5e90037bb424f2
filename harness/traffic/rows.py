"""A schedule as the load process reads it: packed rows, and the prompts that they point to. Imports no numpy."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from msgspec import Struct

MAX_TOKENS = 1_000_000
ROW_FIELDS = {"due_s": "d", "prompt_tokens": "i", "output_tokens": "i", "item": "i", "length_class": "B"}
"""A schedule has one row per input of a request. `item` indexes the `Prefixes` or `Texts` of the row's class."""
Row = tuple[float, int, int, int, int]
OPENING_WORDS = 4
"""This many random words are put before a prompt from a file, so that it misses any prefix cache."""

_ROW = struct.Struct("<" + "".join(ROW_FIELDS.values()))


class ChatMessage(Struct, frozen=True):
    role: str
    content: str


class Prefixes(Struct, frozen=True, tag=True):
    """Prompts that start with shared blocks of text. Equal block ids give equal text.

    Item n has `ids[offsets[n]:offsets[n + 1]]`. Both are packed 64-bit integers, since a trace has millions. An item
    past the last starts over with new text, so that a second pass of a trace does not hit the cache of the first.
    """

    block_tokens: float
    offsets: bytes
    ids: bytes


class Texts(Struct, frozen=True, tag=True):
    prompts: list[list[ChatMessage]]
    verbatim: bool
    counted: bool
    """Whether a tokenizer gave their lengths, which are otherwise only estimates."""


class RequestClass(NamedTuple):
    name: str
    model: str | None = None
    prompts: Prefixes | Texts | None = None


def read_rows(file: BinaryIO) -> Iterator[Row]:
    """Read the rows from the start, in small blocks so that memory use does not grow with the schedule."""
    file.seek(0)
    while block := file.read(1024 * _ROW.size):
        yield from _ROW.iter_unpack(block)


def as_text(prompt: list[ChatMessage]) -> str:
    """Join the messages into plain text, for an API that takes no chat messages."""
    return "\n\n".join(message.content for message in prompt)


_TEXT = """the of and to in is that for it as was with be by on not he this are or his from at which but have an had
they you were their one all we can her has there been if more when will would who so no she other its may these what
them than some him time into only do such my new about out also two any up first our then most could after very
between should your work must people through many made even before years way like well those each where over see
same life because being under while world still own use good long great here both man know part used day make much
how old place high case small again found house point water light city night book road tree door river table"""


class Vocabulary(Struct, frozen=True):
    words: tuple[str, ...] = tuple(_TEXT.split())
    special_tokens: int = 0
    """The number of tokens that the tokenizer adds to plain text, such as a start token."""
