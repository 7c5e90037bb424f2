"""What is recorded of a reply's text in place of the text: a checksum, and whether it is stuck in a loop."""

import re
from zlib import crc32

from harness.store.records import Fingerprint

HASHED_CHARACTERS, OPENING_CHARACTERS, ENDING_CHARACTERS = 256, 32, 128
LONGEST_OPENING_UNIT = 8
SHORTEST_LOOP = 4
"""The limits count characters other than white space."""
_LOOP = re.compile(r"(.{1,32}?)\1{3}")


def fingerprint_of(text: str) -> Fingerprint | None:
    """Replies that loop from their start on the same unit, such as "!", have one checksum at any length."""
    packed = "".join(text.split())
    if not packed:
        return None
    if unit := _unit_of(packed[:OPENING_CHARACTERS]):
        return Fingerprint(_checksum(unit), "start")
    backwards = packed[: -ENDING_CHARACTERS - 1 : -1]
    return Fingerprint(_checksum(packed[:HASHED_CHARACTERS]), "end" if _LOOP.match(backwards) else None)


def _unit_of(opening: str) -> str | None:
    """The shortest text whose repeats make up the whole opening."""
    if len(opening) < SHORTEST_LOOP:
        return None
    for length in range(1, min(LONGEST_OPENING_UNIT, len(opening) // 2) + 1):
        if opening.startswith(opening[length:]):
            return opening[:length]
    return None


def _checksum(text: str) -> int:
    return crc32(text.encode(errors="replace"))
