"""One reply, whatever its transport: the times of its outputs, and its outcome. It uses no socket or clock."""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, Protocol

from harness.apis import endings
from harness.apis.base import UNREADABLE, Headers, ParsedReply, Reported
from harness.generator.faults import Fault, is_out_of_credit, is_overload, is_quota, message_of
from harness.generator.outputs import Outputs

MAX_REPLY_BYTES = 64 * 2**20
UNREPORTED = Reported()
HEARTBEATS = 2
"""This many chunks without output count as heartbeats. A single one may just be the opening `role` delta."""


class Parser(Protocol):
    """The part of an API that reads replies."""

    inputs: int
    streamed: bool
    has_end_marker: bool

    def parse(self, data: bytes, headers: Headers) -> ParsedReply: ...


class Reply(ABC):
    def __init__(self, api: Parser, keeps_message: bool = False) -> None:
        self.ended = False
        self.reusable = False
        self.chunked = False
        self.streamed = api.streamed
        self.fault: Fault | None = None
        self.hit_quota = False
        """Whether it failed by a limit that the service set for this client."""
        self.is_out_of_credit = False
        self.status: int | None = None
        self.headers: dict[bytes, bytes] = {}
        self.output_times_s: list[float] = []
        self.ends_in_output = False
        """Whether the latest read ended with an output, and not with another event or the stream's end."""
        self.finished_s: float | None = None
        self.finish_reason: str | None = None
        self.reported = UNREPORTED
        self.saw_done = False
        self.message = b""
        """The last message, as it came. It is kept only on request."""
        self._by_choice: defaultdict[int, Outputs] = defaultdict(Outputs)
        self._outputs_at_finish = 0
        self._shows_reasoning = False
        self._texts: list[str] = []
        self._asides: list[str] = []
        self._keeps_message = keeps_message
        self._api = api
        self._body = bytearray()
        self._bytes = self._pieces_without_output = 0
        self._read_s = 0.0

    @property
    def hidden_tokens(self) -> int:
        """The reasoning tokens that the server counted but did not show."""
        return 0 if self._shows_reasoning else self.reported.reasoning_tokens or 0

    @property
    def text(self) -> str:
        """The answer, without any reasoning or calls of tools."""
        return "".join(self._texts)

    @property
    def generated(self) -> str:
        return "".join(self._asides) + self.text

    @property
    def choices(self) -> list[Outputs]:
        """The outputs of each choice of a stream that had any."""
        return [each for each in self._by_choice.values() if each.times_s]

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
        if self._keeps_message:
            self.message = data
        try:
            parsed = self._api.parse(data, self.headers)
        except UNREADABLE as error:
            return self._fail("malformed_reply", f"{error}: {data.decode(errors='replace')}")
        if parsed.error:
            return self._fail_with(parsed.error, parsed.error_cause)
        if parsed.results is not None and self._api.inputs > max(1, parsed.results):
            return self._fail("malformed_reply", f"{self._api.inputs} inputs got {parsed.results} results")
        if parsed.reported:
            # A chunk with output repeats all of the counts, and merging them for each token would be slow.
            replaces = self.reported is UNREPORTED or (parsed.has_output and not parsed.finish_reason)
            self.reported = parsed.reported if replaces else self.reported.updated(parsed.reported)
        if parsed.has_output:
            self._add_output(parsed)
        elif parsed.is_blank and self.streamed:
            for choice in parsed.choices:
                self._by_choice[choice].add_blank(self._read_s)
        if parsed.finish_reason:
            self._finish(parsed.finish_reason)
        return None

    def _add_output(self, parsed: ParsedReply) -> None:
        self.output_times_s.append(self._read_s)
        self.ends_in_output = True
        self._pieces_without_output = 0
        self._shows_reasoning |= parsed.has_reasoning
        if self.streamed:
            for choice in parsed.choices:
                self._by_choice[choice].add(parsed, self._read_s)
        if not parsed.choices[0]:
            self._texts.append(parsed.text)
            if parsed.aside:
                self._asides.append(parsed.aside)

    def _finish(self, reason: str) -> None:
        """A later event may repeat that the reply has ended, as with its usage. That does not move the end."""
        if self.finished_s is None or self._outputs_at_finish < len(self.output_times_s) or len(self._by_choice) > 1:
            self.finished_s = self._read_s
            self.finish_reason = reason
            self._outputs_at_finish = len(self.output_times_s)
        if not endings.is_whole(reason):
            self._fail(endings.cause_of(reason), f"the server gave the finish reason {reason!r}")

    @abstractmethod
    def _conclude(self) -> None:
        """Judge the reply, now that all of it has come."""

    def _check_completeness(self) -> None:
        finished = self.finished_s is not None
        if not (self.output_times_s or finished):
            self._fail("empty_reply", "the reply had neither output nor a finish reason")
        elif self.streamed and self._api.has_end_marker and not (self.saw_done or finished):
            self._fail("cut_stream", "the stream ended with neither a finish reason nor its final event")

    def _fail_with(self, error: Any, cause: str | None = None) -> None:
        """Fail with the server's own error. Without a `cause`, it came inside a success."""
        if not self.fault:
            self.hit_quota = is_quota(error, self.status, self.headers)
            self.is_out_of_credit = self.hit_quota and is_out_of_credit(error)
        in_reply = "overload_in_reply" if is_overload(error) and not self.hit_quota else "error_in_reply"
        self._fail(cause or in_reply, message_of(error))

    def _fail(self, cause: str, message: str) -> None:
        self.fault = self.fault or Fault(cause, message)

    def _end(self) -> None:
        self.ended = True
