"""One reply, whatever its transport: the times of its outputs, and its outcome. It uses no socket or clock."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from harness.apis.base import OUTPUT, UNREADABLE, Headers, ParsedReply, Reported
from harness.apis.placeholders import as_string

MAX_REPLY_BYTES = 64 * 2**20
UNREPORTED = Reported()
OVERLOADS = (429, 503, "429", "503", "rate_limit_error", "rate_limit_exceeded", "overloaded_error")
HEARTBEATS = 2
"""This many chunks without output count as heartbeats. A single one may just be the opening `role` delta."""


class Fault(NamedTuple):
    cause: str
    message: str


class Parser(Protocol):
    """The part of an API that reads replies."""

    inputs: int
    streamed: bool
    has_end_marker: bool

    def parse(self, data: bytes, headers: Headers) -> ParsedReply: ...

    def text_in(self, data: bytes) -> str: ...


class Reply(ABC):
    def __init__(self, api: Parser, keeps_text: bool = False) -> None:
        self.ended = False
        self.reusable = False
        self.chunked = False
        self.streamed = api.streamed
        self.fault: Fault | None = None
        self.status: int | None = None
        self.output_times_s: list[float] = []
        self.ends_in_output = False
        """Whether the latest read ended with an output, and not with another event or the stream's end."""
        self.finished_s: float | None = None
        self.reported = UNREPORTED
        self.saw_done = False
        self.first_output_tokens: int | None = None
        """The server's running count of tokens at the first output, if it gave one."""
        self._choices_at: dict[int, tuple[int, ...]] = {}
        """The choices in each output, by its position. An output of only the first choice is not listed."""
        self._shows_reasoning = False
        self._texts: list[str] | None = [] if keeps_text else None
        self._api = api
        self._headers: dict[bytes, bytes] = {}
        self._body = bytearray()
        self._bytes = self._pieces_without_output = 0
        self._read_s = 0.0

    @property
    def hidden_tokens(self) -> int:
        """The reasoning tokens that the server counted but did not show."""
        return 0 if self._shows_reasoning else self.reported.reasoning_tokens or 0

    @property
    def text(self) -> str:
        return "".join(self._texts or ())

    def times_by_choice_s(self) -> list[list[float]]:
        if not self._choices_at:
            return [self.output_times_s] if self.output_times_s else []
        times_s: dict[int, list[float]] = {}
        for position, at_s in enumerate(self.output_times_s):
            for choice in self._choices_at.get(position, (0,)):
                times_s.setdefault(choice, []).append(at_s)
        return list(times_s.values())

    @abstractmethod
    def feed(self, data: Any, read_s: float) -> None:
        """Parse one read, in the form that the transport's connection gives it. If empty, the server has closed."""

    def abort(self, cause: str, message: str) -> None:
        """End the reply now. It counts as a failure unless the stream had already sent [DONE]."""
        self.reusable = False
        if self.saw_done:
            self._conclude()
        elif not self.ended:
            self._fail(cause, message)
            self._end()

    def cause_of_timeout(self, asked_tokens: int | None) -> Fault:
        if self.finished_s is not None or len(self.output_times_s) > (asked_tokens or MAX_REPLY_BYTES):
            return Fault(
                "endless_stream",
                f"the stream had all that was asked for, in {len(self.output_times_s)} chunks, but no end",
            )
        if self._pieces_without_output >= HEARTBEATS:
            return Fault("only_heartbeats", "the stream sent heartbeats, but no more output")
        return Fault("timeout", "no complete reply")

    def _read_message(self, data: bytes) -> None:
        try:
            parsed = self._api.parse(data, self._headers)
        except UNREADABLE as error:
            return self._fail("malformed_reply", f"{error}: {data.decode(errors='replace')}")
        if parsed is not OUTPUT:
            if parsed.error_cause:
                return self._fail(parsed.error_cause, parsed.error)
            if parsed.error:
                return self._fail_with(parsed.error)
            if parsed.results is not None and (inputs := self._api.inputs) > max(1, parsed.results):
                return self._fail("malformed_reply", f"{inputs} inputs got {parsed.results} results")
            if parsed.reported:
                is_first = self.reported is UNREPORTED  # Most replies report once, and merging is slow.
                self.reported = parsed.reported if is_first else self.reported.updated(parsed.reported)
                if parsed.has_output and self.streamed and not self.output_times_s:
                    self.first_output_tokens = parsed.reported.output_tokens or None
            if parsed.choices != (0,) and self.streamed:
                self._choices_at[len(self.output_times_s)] = parsed.choices
            self._shows_reasoning |= parsed.has_reasoning
            if parsed.finished:
                self.finished_s = self._read_s
        if parsed.has_output:
            self.output_times_s.append(self._read_s)
            self.ends_in_output, self._pieces_without_output = True, 0
            if self._texts is not None:
                self._texts.append(self._api.text_in(data))
        return None

    @abstractmethod
    def _conclude(self) -> None:
        """Judge the reply, now that all of it has come."""

    def _check_completeness(self) -> None:
        finished = self.finished_s is not None
        if not (self.output_times_s or finished):
            self._fail("empty_reply", "the reply had neither output nor a finish reason")
        elif self.streamed and self._api.has_end_marker and not (self.saw_done or finished):
            self._fail("cut_stream", "the stream ended with neither a finish reason nor its final event")

    def _fail_with(self, error: Any) -> None:
        self._fail("overload_in_reply" if _is_overload(error) else "error_in_reply", message_of(error))

    def _fail(self, cause: str, message: str) -> None:
        self.fault = self.fault or Fault(cause, message)

    def _end(self) -> None:
        self.ended = True


def message_of(error: Any) -> str:
    return as_string(error.get("message") or error if isinstance(error, dict) else error)


def _is_overload(error: Any) -> bool:
    """Whether an error reports overload. Many servers can shed a request after answering it with a 200."""
    kinds = (error.get("code"), error.get("type")) if isinstance(error, Mapping) else ()
    return any(kind in OVERLOADS for kind in kinds) or "overloaded" in message_of(error).lower()
