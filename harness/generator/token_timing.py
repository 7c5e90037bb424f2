"""Places a stream's tokens in time, so that the tokens that are counted are the tokens that are timed.

A chunk is not a token. It may hold several, or one with no text, or a summary of a thousand, and some tokens get no
chunk at all. So this gives bounds, from all that the stream shows, and the analysis uses them only if they are close.

    sent         anchor                         last output      finish reason
      │    head    │              tail               │    silence    │
      ├────────────┼─────────────────────────────────┼───────────────┤

The head's tokens were made before the client could watch. TPOT is the time after the anchor, divided by the tokens
that are not the head's.
"""

import math
from collections.abc import Sequence

from msgspec import Struct

from harness.generator.outputs import Outputs, Size
from harness.generator.stream import Stream

SLACK = 0.05
"""Two counts agree if they are within this fraction of one another."""


class Claims(Struct, frozen=True, gc=False):
    """What the request and the server say of a reply's length. The counts are totals over its choices."""

    asked_tokens: int | None
    counted_tokens: int | None
    reasoning_tokens: int
    reached_limit: bool
    """Whether the finish reason says that the reply has the length that was asked for."""
    is_length_forced: bool
    shows_first_token: bool


class Spans(Struct, frozen=True, gc=False):
    """The lengths of the parts of a stream, summed over its choices."""

    head_ms: float
    seen_ms: float
    """The tail."""
    whole_ms: float
    """The tail and any silence in which tokens may have been made."""


class Tpot(Struct, frozen=True, gc=False):
    low_ms: float
    high_ms: float


class TokenTiming(Struct, frozen=True, gc=False):
    counted_tokens: int | None
    """The server's count, unless the stream disproves it."""
    tokens: Size
    times_by_choice_s: list[list[float]]
    """The times of the chunks that held tokens, from the first output on."""
    last_token_s: float
    tpot: Tpot | None
    """None if the tokens came at one instant."""


def time_tokens(choices: Sequence[Outputs], claims: Claims, sent_s: float, finished_s: float | None) -> TokenTiming:
    """Each choice must have an output."""
    stream = Stream(choices, sent_s, finished_s)
    counted = _believed_count(stream, claims)
    forced = claims.asked_tokens if claims.is_length_forced and claims.reached_limit else None
    if tokens := counted or forced:
        return _with_count(stream, claims, tokens, counted)
    return _without_count(stream, claims)


def _believed_count(stream: Stream, claims: Claims) -> int | None:
    counted, asked = claims.counted_tokens, claims.asked_tokens
    if not counted or counted == asked:
        return counted or None
    is_too_few = counted < (1 - SLACK) * stream.size(skips_reasoning=True).least
    most = (1 + SLACK) * max(asked, stream.size().most) + len(stream.choices) if asked else math.inf
    return None if is_too_few or counted - claims.reasoning_tokens > most else counted


def _without_count(stream: Stream, claims: Claims) -> TokenTiming:
    """Only the text says how many tokens there were. A blank chunk or a silent end may hide more."""
    tpot = _tpot_from_text(stream, stream.anchors(after_reasoning=True))
    shown = _unless_unbundled(stream.size(), stream.chunks)
    least = shown.least
    most = shown.most + stream.blanks_before + stream.blanks
    if tpot and tpot.high_ms:
        silent_steps = round(1000 * (stream.end_s - stream.last_chunk_s) / tpot.high_ms)
        most += max(0, silent_steps - 1)  # The token that ends a reply takes a step, and no server shows it.
    counted = claims.counted_tokens
    if counted and stream.word_breaks <= counted < least:
        # The count may be right after all, if a gateway cut the text into pieces that are smaller than tokens.
        tpot = tpot and Tpot(tpot.low_ms, tpot.high_ms * least / counted)
        least = counted
    return TokenTiming(None, Size(least, most), [each.times_s for each in stream.choices], stream.end_s, tpot)


def _with_count(stream: Stream, claims: Claims, tokens: int, counted: int | None) -> TokenTiming:
    running_tokens = stream.running_tokens(tokens)
    is_shown_whole = bool(running_tokens) or tokens <= (1 + SLACK) * (stream.chunks + stream.blanks)
    is_summarised = stream.has_reasoning_then_answer and not is_shown_whole
    anchors = stream.anchors(after_reasoning=is_summarised)
    unshown = claims.reasoning_tokens if is_summarised or not stream.has_reasoning else 0
    head, tail, times_s = _place(stream, anchors, tokens - unshown, is_summarised)
    head = _plus(head, unshown)

    last_s = max(each[-1] for each in times_s)
    is_all_seen = tokens <= head.least + tail.least or running_tokens[-1:] == [tokens]
    end_s = last_s if is_all_seen else stream.end_s
    anchors_s = stream.times_at(anchors)
    seen_ms = 1000 * (sum(each[-1] for each in times_s) - sum(anchors_s))
    whole_ms = seen_ms + 1000 * (end_s - last_s)

    if tail.least < 1 or stream.was_buffered:
        tpot = None
    elif running_tokens and running_tokens[anchors[0]] < tokens:
        exact_ms = whole_ms / (tokens - running_tokens[anchors[0]])
        tpot = Tpot(exact_ms, exact_ms)
    elif is_summarised and not unshown:  # The count includes reasoning of an unknown length, and so checks nothing.
        tpot = _tpot_from_text(stream, anchors)
        tpot = tpot and Tpot(min(tpot.low_ms, 1000 * stream.quick_pace_s(anchors)), tpot.high_ms)
    else:
        head_s = sum(anchor_s - stream.sent_s for anchor_s in anchors_s)
        tpot = _tpot_from_count(stream, claims, tokens, head, tail, Spans(1000 * head_s, seen_ms, whole_ms))
    return TokenTiming(counted, Size(tokens, tokens), times_s, end_s, tpot)


def _tpot_from_count(stream: Stream, claims: Claims, tokens: int, head: Size, tail: Size, spans: Spans) -> Tpot:
    """The fewer of the tokens are the head's, the lower the TPOT. It cannot have more than there was time for."""
    fits_the_text = tokens <= head.most + tail.most
    low_ms = (spans.seen_ms if fits_the_text else spans.whole_ms) / (tokens - head.least)
    in_time = len(stream.choices) + spans.head_ms / low_ms if low_ms else math.inf
    if fits_the_text:
        most_in_head = head.most if claims.shows_first_token else max(head.most, in_time)
        return Tpot(low_ms, spans.whole_ms / max(tail.least, tokens - most_in_head))
    # Some tokens had no chunk, or the count is too high. Either way, the chunks that came show the slowest pace.
    high_ms = max(low_ms, spans.seen_ms / tail.least)
    is_count_sure = claims.reached_limit and tokens == claims.asked_tokens
    most_in_head = max(in_time, head.most + tokens / stream.chunks)
    if is_count_sure and most_in_head < tokens:
        high_ms = min(high_ms, spans.whole_ms / (tokens - most_in_head))
    return Tpot(low_ms, high_ms)


def _place(
    stream: Stream, anchors: list[int], tokens: int, skips_reasoning: bool
) -> tuple[Size, Size, list[list[float]]]:
    """The tokens that the head's chunks hold, those of the tail's, and the times of all those chunks.

    Blank chunks are tokens if the count has room for them, and otherwise heartbeats.
    """
    head, tail = stream.head_size(anchors, skips_reasoning), stream.tail_size(anchors)
    if head.least + tail.least > tokens:  # The count outweighs the text, so only the chunks are used.
        head_chunks = sum(anchors) + len(anchors)
        head = Size(head_chunks, head_chunks)
        tail = Size(min(stream.chunks, tokens) - head_chunks, stream.chunks - head_chunks)
    times_s = [each.times_s for each in stream.choices]
    if 0 < stream.blanks <= tokens - head.most - tail.most:
        times_s = [sorted(each.times_s + each.blank_times_s) for each in stream.choices]
        early = stream.blanks_until(anchors)
        head, tail = _plus(head, early), _plus(tail, stream.blanks - early)
    room = max(0, tokens - head.most - tail.most)
    return _plus(head, min(room, stream.blanks_before)), tail, times_s


def _tpot_from_text(stream: Stream, anchors: list[int]) -> Tpot | None:
    tail = stream.tail_size(anchors)
    if not tail.least or stream.was_buffered:
        return None
    lasts = [len(each.times_s) - 1 for each in stream.choices]
    tail = _unless_unbundled(tail, sum(lasts) - sum(anchors))
    blanks = stream.blanks_until(lasts) - stream.blanks_until(anchors)
    seen_ms = 1000 * (sum(stream.times_at(lasts)) - sum(stream.times_at(anchors)))
    return Tpot(seen_ms / (tail.most + blanks), seen_ms / tail.least)


def _unless_unbundled(size: Size, chunks: int) -> Size:
    """If nearly every chunk is a single word, the server sends each token by itself."""
    return Size(chunks, chunks) if size.least <= (1 + SLACK) * chunks else size


def _plus(size: Size, tokens: int) -> Size:
    return Size(size.least + tokens, size.most + tokens)
