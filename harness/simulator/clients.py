"""The users of a simulated server. They play sessions, hang up and try again by the live generator's rules.

Every time here is on the server's clock, so a request is due when it reaches the server.
"""

import heapq
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from harness.generator.sessions import OpenSession
from harness.store.records import CANCELLED, GAVE_UP, attempt_id
from harness.traffic.patience import Patience, backoff_s
from harness.traffic.sessions import Turn
from targets.simulator import OUTPUT_TOKEN, Ending, Job, SimulatedServer

MAX_BACKLOG = 500
"""How many requests may be in flight in an open loop, on top of four full batches, before it counts as overloaded."""
TIMEOUT = "timeout"
REFUSED = "http_503"
ERRORS = {"ok": None, "too_long": "http_400"}
NO_ROW = (0.0, 0, 0, 0, 0, 0)

Text = tuple[tuple[int, int], ...]
"""Runs of equal tokens, each a token and a count. A prefix cache needs to know only which parts are alike."""


class Arrival(NamedTuple):
    """A user's session. A single request is a session of one turn."""

    at_s: float
    turns: Sequence[Turn]
    priority: int = 0
    shared_start: Callable[[Turn], Text] = lambda turn: ()
    """The start of a turn's own text that other prompts may have too. Its tokens are above `OUTPUT_TOKEN`."""


class Habits(NamedTuple):
    """How all the users behave."""

    users: int | None = None
    """This makes the loop closed: so many sessions begin first, and each later one when another has ended."""
    round_trip_s: float = 0
    """From the end of a reply until a request that follows at once reaches the server."""
    patience: Patience = Patience()
    timeout_s: float = math.inf
    window_s: tuple[float, float] | None = None
    """If set, the load stops once every user's request that was first due within it has ended."""
    last_turn_s: float = math.inf
    """No later turn is sent that would be due after this."""
    seed: int = 0


@dataclass(slots=True)
class Attempt:
    """One request, as its client sees it."""

    row: int
    """The index of the arrival that began its session."""
    position: int
    prompt_tokens: int
    output_tokens: int
    due_s: float
    first_due_s: float
    number: int = 1
    outputs_s: list[float] = field(default_factory=list)
    ended_s: float | None = None
    error: str | None = TIMEOUT
    """A request that has not ended when the simulation does counts as a timeout."""
    cached_tokens: int | None = None
    was_retried: bool = False

    @property
    def id(self) -> str:
        turn_id = f"{self.row}_{self.position + 1}" if self.position else str(self.row)
        return attempt_id(turn_id, self.number)


@dataclass(slots=True)
class _User:
    arrival: Arrival
    session: OpenSession | None
    prompts: dict[int, Text] = field(default_factory=dict)


class Clients:
    def __init__(self, server: SimulatedServer, arrivals: Iterable[Arrival], habits: Habits = Habits()) -> None:  # noqa: B008
        self.attempts: list[Attempt] = []
        """Those that were sent. An attempt's index is the key of its job."""
        self.is_overloaded = False
        self._server = server
        self._habits = habits
        self._upcoming = enumerate(arrivals)
        self._users: dict[int, _User] = {}
        self._agenda: list[tuple[float, int, Callable[[Attempt], None], Attempt]] = []
        self._order = count()
        self._own_tokens = count(OUTPUT_TOKEN - 1, -1)
        self._rng = random.Random(habits.seed)
        self._in_flight: dict[str, int] = {}
        self._failed: dict[str, Attempt] = {}
        """By the id of the attempt that is to follow."""
        self._measured_waiting = 0
        self._is_out_of_arrivals = False
        self._now_s = -math.inf

    def play(self, longest_wait_s: float = 0) -> list[Attempt]:
        """Play until every request has ended, or a closed loop has run out of arrivals.

        An open loop stops early if it is overloaded, and its oldest request has waited for `longest_wait_s`.
        """
        server = self._server
        agenda = self._agenda
        max_in_flight = (self._habits.users or MAX_BACKLOG) + 4 * server.scheduler.policy.max_batch_size
        for _ in range(self._habits.users or 1):
            self._begin_next_session()
        while (now_s := min(server.next_event_s, agenda[0][0] if agenda else math.inf)) < math.inf:
            self._now_s = now_s
            for ending in server.advance(now_s):
                self._receive(ending)
            if self._is_over():
                self._stop()
                break
            if len(self._in_flight) > max_in_flight and self._longest_wait_s() > longest_wait_s:
                self.is_overloaded = True
                break
            while agenda and agenda[0][0] <= now_s:
                _, _, act, attempt = heapq.heappop(agenda)
                act(attempt)
            server.start_step(now_s)
        return self.attempts

    def _longest_wait_s(self) -> float:
        return self._now_s - self.attempts[next(iter(self._in_flight.values()))].due_s

    def _is_over(self) -> bool:
        if self._habits.users:
            return self._is_out_of_arrivals
        window_s = self._habits.window_s
        return window_s is not None and self._now_s >= window_s[1] and not self._measured_waiting

    def _stop(self) -> None:
        """A closed loop only runs out of requests. An open one hangs up on those that it no longer needs."""
        if not self._habits.users:
            for key in self._in_flight.values():
                self._server.cancel(key)
                self.attempts[key].ended_s = self._now_s
                self.attempts[key].error = CANCELLED

    def _plan(self, at_s: float, act: Callable[[Attempt], None], attempt: Attempt) -> None:
        heapq.heappush(self._agenda, (at_s, next(self._order), act, attempt))

    def _begin_next_session(self, at_s: float | None = None) -> None:
        row, arrival = next(self._upcoming, (0, None))
        if not arrival:
            self._is_out_of_arrivals = True
            return
        due_s = arrival.at_s if at_s is None else at_s
        session = OpenSession(str(row), NO_ROW, arrival.turns) if len(arrival.turns) > 1 else None
        self._users[row] = _User(arrival, session)
        self._plan_turn(row, 0, due_s)
        for later in session.begin(due_s) if session else ():
            self._plan_turn(row, later.position, later.due_s)

    def _plan_turn(self, row: int, position: int, due_s: float) -> None:
        if position and due_s >= self._habits.last_turn_s:
            return
        user = self._users[row]
        user.prompts[position] = prompt = self._prompt(user, position)
        prompt_tokens = sum(length for _, length in prompt)
        attempt = Attempt(row, position, prompt_tokens, user.arrival.turns[position].output_tokens, due_s, due_s)
        self._plan(due_s, self._ask, attempt)

    def _prompt(self, user: _User, position: int) -> Text:
        turns = user.arrival.turns
        turn = turns[position]
        start = user.arrival.shared_start(turn)
        own = (next(self._own_tokens), turn.prompt_tokens - sum(length for _, length in start))
        if not turn.continues:
            return (*start, own)
        answer = (OUTPUT_TOKEN, turns[turn.after[0]].output_tokens)
        return (*user.prompts[turn.after[0]], answer, *start, own)

    def _ask(self, attempt: Attempt) -> None:
        self._measured_waiting += self._is_measured(attempt)
        if not (self._habits.users or attempt.position):
            self._begin_next_session()
        self._send(attempt)

    def _ask_again(self, attempt: Attempt) -> None:
        self._failed.pop(attempt.id).was_retried = True
        self._send(attempt)

    def _send(self, attempt: Attempt) -> None:
        user = self._users[attempt.row]
        key = len(self.attempts)
        request_id = attempt.id
        self.attempts.append(attempt)
        self._in_flight[request_id] = key
        self._plan_limits(attempt)
        tokens: list[int] = []
        for token, length in user.prompts[attempt.position]:
            tokens += [token] * length
        max_tokens = 0 if self._server.scheduler.traits.kind == "encoder" else attempt.output_tokens
        job = Job(key, request_id, attempt.due_s, tokens, max_tokens, ignore_eos=True, priority=user.arrival.priority)
        if refusal := self._server.submit(job, attempt.outputs_s):
            self._receive(refusal)

    def _plan_limits(self, attempt: Attempt) -> None:
        patience = self._habits.patience
        if patience.ttft_s:
            self._plan(attempt.due_s + patience.ttft_s, self._give_up_on_silence, attempt)
        if patience.latency_s:
            self._plan(attempt.due_s + patience.latency_s, self._give_up, attempt)
        if math.isfinite(self._habits.timeout_s):
            self._plan(attempt.due_s + self._habits.timeout_s, self._time_out, attempt)

    def _give_up_on_silence(self, attempt: Attempt) -> None:
        if not attempt.outputs_s:
            self._hang_up(attempt, GAVE_UP)

    def _give_up(self, attempt: Attempt) -> None:
        self._hang_up(attempt, GAVE_UP)

    def _time_out(self, attempt: Attempt) -> None:
        self._hang_up(attempt, TIMEOUT)

    def _hang_up(self, attempt: Attempt, error: str) -> None:
        if attempt.ended_s is None:
            self._server.cancel(self._in_flight[attempt.id])
            self._end(attempt, error, self._now_s)

    def _receive(self, ending: Ending) -> None:
        attempt = self.attempts[ending.job.key]
        if ending.outcome == "ok":
            attempt.cached_tokens = ending.job.reused_tokens
        self._end(attempt, ERRORS.get(ending.outcome, REFUSED), self._now_s + self._habits.round_trip_s)

    def _end(self, attempt: Attempt, error: str | None, next_s: float) -> None:
        """`next_s` is when a request that follows at once would be due."""
        attempt.ended_s = self._now_s
        attempt.error = error
        del self._in_flight[attempt.id]
        if attempt.number <= self._habits.patience.retries and _is_worth_retrying(attempt):
            self._plan_retry(attempt, next_s)
            return
        self._measured_waiting -= self._is_measured(attempt)
        if session := self._users[attempt.row].session:
            for later in session.end_turn(attempt.position, next_s, None if error else ""):
                self._plan_turn(attempt.row, later.position, later.due_s)
        if not session or session.is_over:
            del self._users[attempt.row]
            if self._habits.users:
                self._begin_next_session(next_s)

    def _plan_retry(self, failed: Attempt, next_s: float) -> None:
        due_s = next_s + (backoff_s(failed.number, None, self._rng) or 0)
        lengths = failed.prompt_tokens, failed.output_tokens
        attempt = Attempt(failed.row, failed.position, *lengths, due_s, failed.first_due_s, failed.number + 1)
        self._failed[attempt.id] = failed
        self._plan(due_s, self._ask_again, attempt)

    def _is_measured(self, attempt: Attempt) -> bool:
        window_s = self._habits.window_s
        return window_s is not None and window_s[0] <= attempt.first_due_s < window_s[1]


def _is_worth_retrying(attempt: Attempt) -> bool:
    """A client's library cannot try again once it has handed a stream to its user."""
    return attempt.error in (GAVE_UP, REFUSED) or (attempt.error == TIMEOUT and not attempt.outputs_s)
