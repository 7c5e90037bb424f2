"""A user's session while it is played: which turns become due as others end. It uses no socket or clock."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from harness.traffic.rows import ChatMessage, Row
from harness.traffic.sessions import Turn


class DueTurn(NamedTuple):
    due_s: float
    position: int


class Origin(NamedTuple):
    name: str
    """What a router knows it by. A recorded session has the name of its primer."""
    skipped_turns: int = 0
    """Those before the turn at which it was joined."""
    lap: int = 0
    number: int = 0
    """Sessions that stay on one of several addresses take them in the order of this."""


class OpenSession:
    def __init__(self, session_id: str, row: Row, turns: Sequence[Turn], origin: Origin | None = None) -> None:
        self.id = session_id
        self.row = row
        self.turns = turns
        self.origin = origin or Origin(session_id)
        self._under_way = 1
        """The turns that have become due, and have not ended."""
        self._has_failed = False
        self._awaited = [len(turn.after) for turn in turns]
        self._last_end_s: dict[int, float] = {}
        """For each turn that still waits, the latest end so far of those that it waits for."""
        self._followers: defaultdict[int, list[int]] = defaultdict(list)
        for position, turn in enumerate(turns):
            for before in turn.after:
                self._followers[before].append(position)
        self._readers = Counter(turn.after[0] for turn in turns if turn.continues)
        self._histories: dict[int, list[ChatMessage]] = {}

    @property
    def is_over(self) -> bool:
        return not self._under_way

    def begin(self, due_s: float) -> list[DueTurn]:
        """The first turn is due then. Return the others that wait for no turn."""
        later = list(enumerate(self.turns))[1:]
        return self._released([DueTurn(due_s + turn.pause_s, position) for position, turn in later if not turn.after])

    def end_turn(self, position: int, ended_s: float, answer: str | None) -> list[DueTurn]:
        """Return the turns that waited only for this one. A failed turn has no answer, and none follows it."""
        self._under_way -= 1
        self._has_failed |= answer is None
        if self._has_failed:
            return []
        if position in self._histories:
            self._histories[position].append(ChatMessage("assistant", answer or ""))
        due = []
        for follower in self._followers.pop(position, ()):
            self._awaited[follower] -= 1
            self._last_end_s[follower] = max(self._last_end_s.get(follower, ended_s), ended_s)
            if not self._awaited[follower]:
                due.append(DueTurn(self._last_end_s.pop(follower) + self.turns[follower].pause_s, follower))
        return self._released(due)

    def _is_continued(self, position: int) -> bool:
        """Whether a later turn carries this one's messages and answer."""
        return self._readers[position] > 0

    def note_messages(self, position: int, messages: list[ChatMessage]) -> None:
        if self._is_continued(position):
            self._histories[position] = list(messages)

    def history_for(self, position: int) -> list[ChatMessage]:
        """The messages that come before this turn's own. They are released once no other turn needs them."""
        turn = self.turns[position]
        if not turn.continues:
            return []
        before = turn.after[0]
        self._readers[before] -= 1
        return self._histories[before] if self._readers[before] else self._histories.pop(before)

    def _released(self, due: list[DueTurn]) -> list[DueTurn]:
        self._under_way += len(due)
        return due
