"""What a run found out about the content of a target's replies. It is part of `summary.json`."""

from typing import Literal

from msgspec import Struct

DegenerateKind = Literal["looping", "same"]


class Degenerate(Struct, kw_only=True):
    """Replies that loop, or are the same for different prompts, far more often than others that should be like them."""

    kind: DegenerateKind
    count: int
    of: int
    other_count: int
    other_of: int
    above_in_flight: int | None = None
    """If set, the others are this target's own, with no more than this many requests in flight."""
    other_target: str | None = None
    """If set, the others are this target's, for the same work."""


class WrongReply(Struct, kw_only=True):
    request_id: str
    reply: str
    right: str
    """The reply to the same request alone or, if that was not needed, the list that it asked for."""
    owner: str | None = None
    """The id of another request, whose words or numbers it holds."""
    distance: float | None = None


class Trait(Struct, kw_only=True):
    """Something that most of the wrong replies have in common, and that sets them apart from the right ones."""

    description: str
    wrong: int
    right: int


class Replies(Struct, kw_only=True):
    checked: int = 0
    wrong: int = 0
    failed: int = 0
    """The checked requests that got an error under load. They are not among `checked`."""
    method: Literal["copy", "numbers", "copy and numbers"] | None = None
    """It is None if nothing could be checked."""
    unchecked_reason: str | None = None
    is_checkable: bool = True
    """It is False if no run could check this target, as opposed to this run not having done so."""
    in_flight: int | None = None
    """The load under which they were checked."""
    low: float | None = None
    high: float | None = None
    """The bounds of the fraction of replies that are wrong under that load."""
    foreign: int = 0
    """The wrong replies that hold another request's words or numbers."""
    is_proven: bool = False
    """Whether the wrong replies are more than rounding explains."""
    traits: list[Trait] = []
    examples: list[WrongReply] = []
    degenerate: Degenerate | None = None
