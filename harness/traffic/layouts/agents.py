"""kv-cache-tester's traces of agents. A session lists its requests and, among them, sub-agents with their own."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct, field

from harness.errors import InputError
from harness.traffic.files.columns import LeftOut
from harness.traffic.files.json_rows import Fields
from harness.traffic.files.limits import MAX_ROW_VALUES, Limits
from harness.traffic.files.text import open_text
from harness.traffic.layouts.session_file import WHOLE_GAP_NOTE, SessionFile, in_order_of_time
from harness.traffic.rows import MAX_TOKENS
from harness.traffic.session_table import SessionWriter
from harness.traffic.sessions import HISTORY_SCOPE, OWN_SCOPE, SHARED_SCOPE, Blocks, Turn

MAX_DEPTH = 16
StructT = TypeVar("StructT", bound=Struct)
Count = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Time = Annotated[float, Meta(ge=-1e12, le=1e12)]


class _Session(Struct):
    requests: list[Fields]
    block_size: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] = 64
    hash_id_scope: Literal["local", "global", "per_context"] = "per_context"


class _SubAgent(Struct):
    t: Time
    requests: list[Fields]


class _Request(Struct):
    t: Time
    prompt_tokens: Count = field(name="in")
    output_tokens: Count = field(name="out")
    hash_ids: Raw = Raw(b"[]")
    api_time: Time | None = None
    think_time: Time | None = None


_decode_objects = msgspec.json.Decoder(Fields).decode_lines
_decode_ids = msgspec.json.Decoder(list[int] | None, strict=False).decode


def read_agents(paths: Sequence[Path]) -> SessionFile:
    writer = SessionWriter()
    left_out = LeftOut()
    notes: dict[str, None] = {}
    for path in paths:
        for where, fields in _objects(path):
            reader = _SessionReader(_typed(fields, _Session, where, left_out), where, left_out)
            turns = reader.read()
            if turns:
                writer.add(turns, where)
            else:
                left_out.add("sessions with no requests")
            notes |= dict.fromkeys(reader.notes)
    if not writer.turns:
        raise InputError(f"{paths[0]} has no requests")
    return SessionFile(writer.finish(), list(notes), list(left_out))


def _objects(path: Path) -> Iterator[tuple[str, Fields]]:
    """A session may be far larger than a row, so the limits of a row apply to each of its requests."""
    limits = Limits(path)
    with open_text(limits) as file:
        text = file.read().encode()
    limits.check_rows(text.count(b"{"), "objects")
    limits.check_values(text.count(b":"))
    try:
        objects = _decode_objects(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON with one object for each session: {error}") from None
    for number, fields in enumerate(objects, 1):
        yield f"{path}, session {number}" if len(objects) > 1 else str(path), fields


def _typed(fields: Fields, kind: type[StructT], where: str, left_out: LeftOut) -> StructT:
    left_out.update(key for key in fields if key not in kind.__struct_encode_fields__)
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=kind, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{where} is not in kv-cache-tester's layout: {error}") from None


class _SessionReader:
    def __init__(self, session: _Session, where: str, left_out: LeftOut) -> None:
        self.notes: list[str] = []
        self._session = session
        self._where = where
        self._left_out = left_out
        self._turns: list[Turn] = []
        self._starts_s: list[float] = []
        self._ends_s: list[float] = []
        self._agents = 0

    def read(self) -> list[Turn]:
        self._add_agent(self._session.requests, None, 0, self._where, 0)
        return in_order_of_time(self._turns, self._starts_s)

    def _add_agent(
        self, entries: list[Fields], parent: int | None, began_s: float, where: str, depth: int
    ) -> list[int]:
        """Return the agent's last turn, if it has any.

        A sub-agent joins at the first turn of its parent that began after it had ended. Earlier turns run beside it.
        """
        if depth > MAX_DEPTH or self._agents + OWN_SCOPE >= HISTORY_SCOPE:
            raise InputError(f"{self._where} has too many sub-agents, or nests them over {MAX_DEPTH} deep")
        scopes = {"global": SHARED_SCOPE, "local": OWN_SCOPE, "per_context": OWN_SCOPE + self._agents}
        scope = scopes[self._session.hash_id_scope]
        self._agents += 1
        latest = parent
        running: list[int] = []
        zero_s: float | None = None
        for number, fields in enumerate(entries, 1):
            place = f"{where}, request {number}"
            entry = _typed(fields, _SubAgent if "requests" in fields else _Request, place, self._left_out)
            assert isinstance(entry, _SubAgent | _Request)
            if zero_s is None:  # A sub-agent's times count from its own start, or in some files from the session's.
                zero_s = began_s if entry.t < began_s - 1 else 0
            start_s = zero_s + entry.t
            if isinstance(entry, _SubAgent):
                running += self._add_agent(entry.requests, latest, start_s, place, depth + 1)
                continue
            joined = [each for each in running if self._ends_s[each] <= start_s]
            running = [each for each in running if self._ends_s[each] > start_s]
            after = joined if latest is None else [latest, *joined]
            pause_s = self._pause_s(entry, start_s, after, follows_own=latest != parent and not joined)
            blocks = _blocks(entry.hash_ids, place)
            lengths = max(1, entry.prompt_tokens), max(1, entry.output_tokens)
            latest = len(self._turns)
            self._turns.append(Turn(*lengths, tuple(after), pause_s, False, blocks, self._session.block_size, scope))
            self._starts_s.append(start_s)
            self._ends_s.append(start_s + max(0, entry.api_time or 0))
        return [] if latest is None or latest == parent else [latest]

    def _pause_s(self, request: _Request, start_s: float, after: list[int], follows_own: bool) -> float:
        """A recorded pause counts from the agent's own last reply, so it includes any wait for sub-agents."""
        if not after:
            return max(0, start_s - min(self._starts_s, default=start_s))
        if follows_own and request.think_time is not None:
            return max(0, request.think_time)
        if follows_own and request.api_time is None and not self.notes:
            self.notes.append(f"where think_time is missing, {WHOLE_GAP_NOTE}")
        return max(0, start_s - max(self._ends_s[each] for each in after))


def _blocks(hash_ids: Raw, where: str) -> Blocks:
    if len(hash_ids) > MAX_ROW_VALUES and bytes(hash_ids).count(b",") > MAX_ROW_VALUES:
        raise InputError(f"{where} is over the limit of {MAX_ROW_VALUES:,} hash_ids")
    try:
        ids = np.array(_decode_ids(hash_ids) or [], np.int64)
    except (msgspec.DecodeError, OverflowError) as error:
        raise InputError(f"{where}: hash_ids is not a list of 64-bit integers: {error}") from None
    if not len(ids):
        return ()
    starts = np.flatnonzero(np.r_[True, ids[1:] - ids[:-1] != 1])
    return tuple(zip(ids[starts].tolist(), np.diff(starts, append=len(ids)).tolist(), strict=True))
