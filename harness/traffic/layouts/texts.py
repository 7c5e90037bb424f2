"""AIPerf's files of written turns. A line is one turn of a session, or a session with its `turns`.

In a DAG file a turn also starts other sessions. One that it `forks` carries its history. One that it `spawns` starts
afresh, and a later turn waits for it. Only the sessions that no other starts arrive by themselves.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from harness.errors import InputError
from harness.traffic.files.columns import LeftOut
from harness.traffic.files.json_rows import json_rows
from harness.traffic.files.limits import Limits
from harness.traffic.layouts.session_file import (
    DEFAULT_OUTPUT_NOTE,
    DEFAULT_OUTPUT_TOKENS,
    WHOLE_GAP_NOTE,
    SessionFile,
)
from harness.traffic.messages import TOOL_KEYS, chat_message
from harness.traffic.prompt_file import CHARACTERS_PER_TOKEN
from harness.traffic.rows import MAX_TOKENS, ChatMessage
from harness.traffic.session_table import MAX_RECORDED_TURNS, SessionWriter
from harness.traffic.sessions import OWN_SCOPE, Turn

MAX_DEPTH = 100
Milliseconds = Annotated[float, Meta(ge=0, le=1e15)]
Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]


class _Fork(Struct, forbid_unknown_fields=True):
    child: str
    background: bool = False


class _Spawn(Struct, forbid_unknown_fields=True):
    children: list[str]
    join_at: int | None = None


class _Contents(Struct):
    contents: list[str]


class _Turn(Struct):
    messages: list[dict[str, Any]] | None = None
    text: str | None = None
    text_input: str | None = None
    texts: list[str | _Contents] | None = None
    role: str | None = None
    output_length: Tokens | None = None
    max_tokens: Tokens | None = None
    timestamp: Milliseconds | None = None
    delay: Milliseconds | None = None
    forks: list[str | _Fork] = []
    spawns: list[str | _Spawn] = []


class _Round(Struct, forbid_unknown_fields=True):
    spawns: list[str]
    think_time_ms: Milliseconds | None = None


class _Session(Struct):
    turns: list[_Turn] = []
    session_id: str | int | None = None
    context_mode: Literal["deltas_without_responses", "message_array_with_responses"] | None = None
    pre_session_spawns: list[str] = []
    orchestrator: bool = False
    spawns: list[str] = []
    rounds: Annotated[int, Meta(ge=1, le=MAX_RECORDED_TURNS)] | list[_Round] = 1
    think_time_ms: Milliseconds | None = None

    @property
    def own_rounds(self) -> list[_Round]:
        """Those of an orchestrator, which sends nothing itself."""
        return self.rounds if isinstance(self.rounds, list) else [_Round(self.spawns)] * self.rounds

    @property
    def children(self) -> Iterator[str]:
        yield from [*self.pre_session_spawns, *self.spawns]
        for each in self.rounds if isinstance(self.rounds, list) else ():
            yield from each.spawns
        for turn in self.turns:
            yield from (each if isinstance(each, str) else each.child for each in turn.forks)
            for spawn in turn.spawns:
                yield from [spawn] if isinstance(spawn, str) else spawn.children


class _Start(NamedTuple):
    """What the first turn of a session follows."""

    after: tuple[int, ...] = ()
    pause_s: float = 0
    continues: bool = False


def read_texts(path: Path) -> SessionFile:
    limits = Limits(path)
    left_out = LeftOut()
    sessions = _sessions(limits, left_out)
    started = {child for each in sessions.values() for child in each.children}
    roots = [name for name in sessions if name not in started]
    starts_ms = {name: sessions[name].turns[0].timestamp for name in roots if sessions[name].turns}
    has_starts = len(starts_ms) == len(roots) and None not in starts_ms.values()
    if has_starts:
        roots.sort(key=lambda name: starts_ms[name] or 0)
    elif any(each is not None for each in starts_ms.values()):
        left_out.add("timestamp of first turns, which only some have")
    builder = _Builder(path, sessions, left_out)
    writer = SessionWriter()
    for name in roots:
        writer.add(builder.build(name), f"{path}: the session {name[:60]!r}")
        limits.check_rows(writer.turns, "turns")
    for name in sessions.keys() - builder.reached:
        builder.build(name)  # No root leads to it, so it is in a cycle or follows one.
    if not writer.turns or len(builder.reached) < len(sessions):
        raise InputError(f"{path} has no session that starts by itself")
    starts_s = np.array([starts_ms[name] for name in roots], float) / 1000 if has_starts else None
    notes = ["its lengths are estimates from its texts", *builder.notes]
    return SessionFile(writer.finish(), notes, list(left_out), None if starts_s is None else starts_s - starts_s[0])


def _sessions(limits: Limits, left_out: LeftOut) -> dict[str, _Session]:
    sessions: dict[str, _Session] = {}
    with json_rows(limits, lambda fields: True, left_out) as (rows, counted_in):
        for number, text in rows:
            try:
                session = _session(msgspec.json.decode(text, type=dict[str, Any]), left_out)
            except (msgspec.DecodeError, RecursionError) as error:
                raise InputError(f"{limits.path}, {counted_in} {number} is not in AIPerf's layout: {error}") from None
            name = f"{counted_in} {number}" if session.session_id is None else str(session.session_id)
            if name in sessions:
                sessions[name].turns += session.turns
            else:
                sessions[name] = session
    return sessions


def _session(fields: dict[str, Any], left_out: LeftOut) -> _Session:
    """A line of one turn carries the history only if it is a `text_input`. AIPerf sends any other as it is."""
    if "turns" not in fields and "orchestrator" not in fields:
        own = {key: fields.pop(key) for key in ("session_id",) if key in fields}
        mode = None if "text_input" in fields else "message_array_with_responses"
        fields = {**own, "turns": [fields], "context_mode": mode}
    session = msgspec.convert(fields, _Session, strict=False)
    left_out.update(key for key in fields if key not in _Session.__struct_fields__)
    left_out.update(key for turn in fields.get("turns", ()) for key in turn if key not in _Turn.__struct_fields__)
    return session


class _Builder:
    def __init__(self, path: Path, sessions: dict[str, _Session], left_out: LeftOut) -> None:
        self.reached: set[str] = set()
        self.notes: dict[str, None] = {}
        self._path = path
        self._sessions = sessions
        self._left_out = left_out
        self._turns: list[Turn] = []
        self._ancestors: list[str] = []

    def build(self, name: str) -> list[Turn]:
        self._turns = []
        self._add(name, _Start())
        return self._turns

    def _add(self, name: str, start: _Start) -> tuple[int, ...]:
        """Add a session and those that it starts. Return the turns with which it ends."""
        if name not in self._sessions:
            raise self._fault(f"starts {name[:60]!r}, which is not the session_id of any line")
        if name in self._ancestors:
            raise self._fault(f"starts {name[:60]!r}, and so a cycle, which would never end")
        if len(self._ancestors) >= MAX_DEPTH or len(self._turns) > MAX_RECORDED_TURNS:
            raise self._fault(f"is over the limit of {MAX_DEPTH} levels or {MAX_RECORDED_TURNS:,} turns in all")
        self.reached.add(name)
        self._ancestors.append(name)
        session = self._sessions[name]
        for child in session.pre_session_spawns:
            self._add(child, start._replace(continues=False))
        ends = self._add_rounds(session, start) if session.orchestrator else self._add_turns(session, start)
        self._ancestors.pop()
        return ends

    def _add_rounds(self, session: _Session, start: _Start) -> tuple[int, ...]:
        rounds = session.own_rounds
        if session.turns or not rounds or not all(each.spawns for each in rounds):
            raise self._fault("is an orchestrator, so it needs spawns, and no turns")
        start = start._replace(continues=False)
        for each in rounds:
            ends = tuple(end for child in each.spawns for end in self._add(child, start))
            think_ms = session.think_time_ms if each.think_time_ms is None else each.think_time_ms
            start = _Start(ends, (think_ms or 0) / 1000)
        return start.after

    def _add_turns(self, session: _Session, start: _Start) -> tuple[int, ...]:
        if not session.turns or session.spawns or session.rounds != 1:
            raise self._fault("needs turns, and only an orchestrator has spawns or rounds beside them")
        accumulates = session.context_mode != "message_array_with_responses"
        joins: dict[int, list[int]] = {}
        before: _Turn | None = None
        for index, turn in enumerate(session.turns):
            messages = self._messages(turn, index)
            own = len(self._turns)
            self._turns.append(
                Turn(
                    prompt_tokens=-(-sum(len(each.content) for each in messages) // CHARACTERS_PER_TOKEN),
                    output_tokens=self._output_tokens(turn),
                    after=(*start.after, *joins.pop(index, ())),
                    pause_s=start.pause_s + self._pause_s(turn, before),
                    continues=start.continues and accumulates,
                    block_scope=OWN_SCOPE,
                    messages=messages,
                )
            )
            start = _Start((own,), continues=True)
            before = turn
            for fork in turn.forks:
                self._add(fork if isinstance(fork, str) else fork.child, start)
            for spawn in (_Spawn([each]) if isinstance(each, str) else each for each in turn.spawns):
                if spawn.join_at is not None and not index < spawn.join_at < len(session.turns):
                    raise self._fault(f"has a join_at of {spawn.join_at}, which is not one of its later turns")
                ends = [end for child in spawn.children for end in self._add(child, _Start((own,)))]
                joins.setdefault(spawn.join_at or index + 1, []).extend(ends)
        return start.after

    def _messages(self, turn: _Turn, index: int) -> tuple[ChatMessage, ...]:
        texts = [turn.text, turn.text_input]
        for each in turn.texts or ():
            texts += [each] if isinstance(each, str) else each.contents
        self._left_out.update(f"{key} in messages" for each in turn.messages or () for key in TOOL_KEYS if key in each)
        try:
            messages = [chat_message(each, self._left_out) for each in turn.messages or ()]
        except ValueError as error:
            raise self._fault(f"has a bad turn {index + 1}: {error}") from None
        if any(texts):
            messages.append(ChatMessage(turn.role or "user", "\n".join(filter(None, texts))))
        if not any(each.content for each in messages):
            raise self._fault(f"has no text or messages in turn {index + 1}")
        return tuple(messages)

    def _output_tokens(self, turn: _Turn) -> int:
        if not (turn.max_tokens or turn.output_length):
            self.notes[DEFAULT_OUTPUT_NOTE] = None
        return turn.max_tokens or turn.output_length or DEFAULT_OUTPUT_TOKENS

    def _pause_s(self, turn: _Turn, before: _Turn | None) -> float:
        if turn.delay is not None or not before or turn.timestamp is None or before.timestamp is None:
            return (turn.delay or 0) / 1000
        self.notes[WHOLE_GAP_NOTE] = None
        return max(0, turn.timestamp - before.timestamp) / 1000

    def _fault(self, cause: str) -> InputError:
        return InputError(f"{self._path}: the session {self._ancestors[-1][:60]!r} {cause}")
