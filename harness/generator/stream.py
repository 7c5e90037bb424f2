"""A stream that has ended: what its choices' outputs show together."""

from collections.abc import Iterable, Sequence

from harness.generator.outputs import Outputs, Size

SAME_BURST_S, SAME_BURST_GAPS = 0.001, 0.1
"""Outputs came together if they are closer than both this time and this fraction of their mean gap."""
SHORTEST_STEP_S, BUFFERED_FRACTION = 0.00025, 0.1
"""A stream was buffered if its outputs are closer than any decoder's steps, and took this little of its time."""


class Stream:
    """Where a method takes `anchors` or `positions`, they name one output of each choice."""

    def __init__(self, choices: Sequence[Outputs], sent_s: float, finished_s: float | None) -> None:
        self.choices = choices
        self.sent_s = sent_s
        self.chunks = self.blanks = self.blanks_before = self.word_breaks = 0
        self.has_reasoning = False
        self.last_chunk_s = first_s = choices[0].times_s[0]
        for each in choices:
            self.chunks += len(each.times_s)
            self.blanks += len(each.blank_times_s)
            self.blanks_before += each.blanks_before
            self.word_breaks += each.word_breaks
            self.has_reasoning |= bool(each.reasoning)
            self.last_chunk_s = max(self.last_chunk_s, each.times_s[-1], *each.blank_times_s[-1:])
            first_s = min(first_s, each.times_s[0])
        self.end_s = max(self.last_chunk_s, finished_s or self.last_chunk_s)
        """When the reply ended, if tokens may have followed its last chunk."""
        streaming_s = self.last_chunk_s - first_s
        is_dense = streaming_s < SHORTEST_STEP_S * (self.chunks - len(choices))
        self.was_buffered = is_dense and streaming_s <= BUFFERED_FRACTION * (first_s - sent_s)

    @property
    def has_reasoning_then_answer(self) -> bool:
        return self.has_reasoning and all(map(_answer_start, self.choices))

    def anchors(self, after_reasoning: bool) -> list[int]:
        """The last output of each choice's first burst."""
        anchors = []
        for each in self.choices:
            times_s = each.times_s
            anchor = _answer_start(each) if after_reasoning else 0
            mean_gap_s = (times_s[-1] - times_s[anchor]) / max(1, len(times_s) - 1 - anchor)
            together_s = min(SAME_BURST_S, SAME_BURST_GAPS * mean_gap_s)
            while anchor + 1 < len(times_s) and times_s[anchor + 1] - times_s[anchor] <= together_s:
                anchor += 1
            anchors.append(anchor)
        return anchors

    def times_at(self, positions: list[int]) -> list[float]:
        return [each.times_s[position] for each, position in zip(self.choices, positions, strict=True)]

    def size(self, skips_reasoning: bool = False) -> Size:
        return _total(each.size(skips_reasoning=skips_reasoning) for each in self.choices)

    def head_size(self, anchors: list[int], skips_reasoning: bool) -> Size:
        pairs = zip(self.choices, anchors, strict=True)
        return _total(each.size(0, anchor + 1, skips_reasoning) for each, anchor in pairs)

    def tail_size(self, anchors: list[int]) -> Size:
        return _total(each.size(anchor + 1) for each, anchor in zip(self.choices, anchors, strict=True))

    def blanks_until(self, positions: list[int]) -> int:
        pairs = zip(self.choices, self.times_at(positions), strict=True)
        return sum(at_s <= until_s for each, until_s in pairs for at_s in each.blank_times_s)

    def quick_pace_s(self, anchors: list[int]) -> float:
        """The lower quartile of the time per token after the anchors. A token with no chunk does not raise it."""
        paces_s = sorted(
            (each.times_s[position] - each.times_s[position - 1]) / each.most_at(position)
            for each, anchor in zip(self.choices, anchors, strict=True)
            for position in range(anchor + 1, len(each.times_s))
        )
        return paces_s[len(paces_s) // 4]

    def running_tokens(self, tokens: int) -> list[int]:
        """The server's count at each output, or none. A gateway may repeat a placeholder, or mix several choices."""
        counts = list(self.choices[0].running_tokens.values())
        is_usable = len(self.choices) == 1 and len(counts) == self.chunks and counts[0] < counts[-1] <= tokens
        return counts if is_usable else []


def _answer_start(outputs: Outputs) -> int:
    """The position of the first output after all reasoning, or 0 if there is no reasoning or nothing after it."""
    start = max(outputs.reasoning, default=-1) + 1
    return start if start < len(outputs.times_s) else 0


def _total(sizes: Iterable[Size]) -> Size:
    least = most = 0
    for size in sizes:
        least += size.least
        most += size.most
    return Size(least, most)
