"""Judges each checked request: its reply under load, against its replies alone.

Rounding differs with the batch, so a healthy server may answer a near tie in either way. A list that is missing under
load is therefore wrong only if the model gives it alone in every wording. Numbers are wrong only if they are steady
alone. A request that the server cannot answer rightly even alone says nothing, and stays unchecked.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from harness.analysis.digest import Digest
from harness.stats.intervals import Sample
from harness.traffic.rows import Checks
from harness.traffic.word_lists import listed_in

TELLING_WORDS = 5
"""This many words in a row are those of a given other list by a chance of under one in ten billion."""
FARTHEST = 2.0
MUCH_NEARER = 10

Numbers = list[Sample]


class Answered(NamedTuple):
    trial: int
    row: int
    id: str
    number: int
    words: str | None
    reply: str | None
    has_failed: bool


@dataclass(frozen=True)
class Outcome:
    request: Answered
    status: Literal["right", "wrong", "unchecked", "open"]
    next_wording: int = 0
    """For an open one, what must be sent alone next."""
    alone: str | None = None
    owner: Answered | None = None
    distance: float | None = None


class Verification:
    """The checked requests of one target on one profile."""

    def __init__(self, trials: Sequence[Digest], max_distance: float) -> None:
        self.loaded = [each for each in trials if each.info.role == "checked"]
        self.alone_trials = [each for each in trials if each.info.role == "alone"]
        self.alone: dict[int, list[Answered]] = defaultdict(list)
        for each in _requests_in(self.alone_trials):
            self.alone[each.number].append(each)
        sent = _requests_in(self.loaded)
        requests = [each for each in sent if not each.has_failed]
        self.failed = len(sent) - len(requests)
        self._requests = {each.number: each for each in sorted(requests, key=lambda each: each.number)}
        self._owners = {run: each for each in requests if each.words for run in _runs_in(each.words.split())}
        first_alone = {number: tries[0] for number, tries in self.alone.items()}
        self._numbers = {
            number: _decoded(each) for number, each in first_alone.items() if each.reply and not each.words
        }
        self._scales = _scales_of(list(self._numbers.values()))
        self._max_distance = max_distance
        self.outcomes = [
            self._of_copy(each) if each.words else self._of_numbers(each) for each in self._requests.values()
        ]

    @property
    def judged(self) -> list[Outcome]:
        """It ends before the first open one. Right replies are known sooner, and would otherwise weigh more."""
        settled = takewhile(lambda each: each.status != "open", self.outcomes)
        return [each for each in settled if each.status != "unchecked"]

    @property
    def answers_alone(self) -> bool:
        """Whether any request that was sent alone got its list, or numbers."""
        first_tries = [tries[0] for tries in self.alone.values()]
        return bool(self._numbers) or any(map(_holds_its_list, first_tries))

    @property
    def tells_inputs_apart(self) -> bool:
        """If different inputs get the same numbers, a swap of replies would not show."""
        distances = [self._distance(*pair) for pair in pairwise(self._numbers.values())]
        return not distances or bool(np.median(distances) > self._max_distance)

    def _of_copy(self, request: Answered) -> Outcome:
        tries = self.alone.get(request.number, [])
        alone = next((each.reply for each in tries if _holds_its_list(each)), None)
        if owner := self._owner_of_words(request):
            return Outcome(request, "wrong", alone=alone, owner=owner)
        if _holds_its_list(request):
            return Outcome(request, "right")
        if _ends_with_its_given_start(request):
            return Outcome(request, "unchecked")
        # A prefix cache may serve the same damage to the same wording. The others differ from their start.
        if not all(map(_holds_its_list, tries[1:] if _lacks_most_of_its_list(request) else tries)):
            return Outcome(request, "unchecked")
        if len(tries) < Checks.WORDINGS:
            return Outcome(request, "open", len(tries))
        return Outcome(request, "wrong", alone=alone)

    def _owner_of_words(self, request: Answered) -> Answered | None:
        own_words = set((request.words or "").split())
        runs = [run for run in _runs_in(listed_in(request.reply or "")) if not own_words.issuperset(run)]
        return next((self._owners[run] for run in runs if run in self._owners), None)

    def _of_numbers(self, request: Answered) -> Outcome:
        tries = self.alone.get(request.number, [])
        if not tries:
            return Outcome(request, "open")
        if not all(each.reply for each in tries):
            return Outcome(request, "unchecked")
        loaded, alone = _decoded(request), self._numbers[request.number]
        distance = self._distance(loaded, alone)
        if distance <= self._max_distance:
            return Outcome(request, "right", distance=distance)
        if len(tries) == 1:
            return Outcome(request, "open")
        if self._distance(_decoded(tries[1]), alone) > self._max_distance / MUCH_NEARER:
            return Outcome(request, "unchecked")
        owner = self._owner_of_numbers(request, distance)
        return Outcome(request, "wrong", alone=tries[0].reply, owner=owner, distance=distance)

    def _owner_of_numbers(self, request: Answered, own_distance: float) -> Answered | None:
        """Only a request that was in flight at about the same time can be the owner."""
        loaded, reach = _decoded(request), 2 * (self.loaded[request.trial].info.concurrency or 1)
        nearby = range(request.number - reach, request.number + reach + 1)
        known = [number for number in nearby if number in self._numbers and number in self._requests]
        distance, number = min((self._distance(loaded, self._numbers[each]), each) for each in known)
        return self._requests[number] if distance <= min(self._max_distance, own_distance / MUCH_NEARER) else None

    def _distance(self, one: Numbers, other: Numbers) -> float:
        if [len(row) for row in one] != [len(row) for row in other]:
            return FARTHEST
        pairs = enumerate(zip(one, other, strict=True))
        return max((distance_between(*rows, self._scales.get(position, 0)) for position, rows in pairs), default=0)


def distance_between(one: Sample, other: Sample, usual_square: float = 0) -> float:
    """For vectors of equal length it is the cosine distance. Unlike that, it also sees a change of scale.

    A score may lie near 0 by chance, so the difference is never measured against less than the usual mean square.
    """
    is_finite = np.isfinite(one)
    if (is_finite != np.isfinite(other)).any():
        return FARTHEST
    one, other = one[is_finite], other[is_finite]
    size = max(one @ one + other @ other, 2 * usual_square * len(one))
    return float(((one - other) ** 2).sum() / size) if size else 0


def _scales_of(replies: Sequence[Numbers]) -> Mapping[int, float]:
    """The usual mean square of each row of a reply."""
    squares = defaultdict(list)
    for rows in replies:
        for position, row in enumerate(rows):
            squares[position].append(np.mean(np.nan_to_num(row) ** 2))
    return {position: float(np.mean(own)) for position, own in squares.items()}


def _requests_in(trials: Sequence[Digest]) -> list[Answered]:
    found = []
    for position, trial in enumerate(trials):
        records = trial.records[["id", "check_number", "check_words", "reply", "error"]].dropna(subset="check_number")
        for row, request_id, number, words, reply, error in records.itertuples(name=None):
            found.append(
                Answered(position, row, request_id, int(number), _text_of(words), _text_of(reply), pd.notna(error))
            )
    return found


def _text_of(cell: str | float) -> str | None:
    return None if pd.isna(cell) else str(cell)


def _decoded(request: Answered) -> Numbers:
    return [np.array(row, float) for row in msgspec.json.decode(request.reply or "[]")]


def _holds_its_list(request: Answered) -> bool:
    """The prompt ends with the list's first word, so a reply may start after it."""
    wanted = (request.words or "").partition(" ")[2]
    return bool(wanted) and f" {wanted} " in f" {' '.join(listed_in(request.reply or ''))} "


def _ends_with_its_given_start(request: Answered) -> bool:
    """The prompt says how to start the answer. To stop there obeys it too, so that is often a near tie."""
    first_word = (request.words or "").partition(" ")[0]
    reply = request.reply or ""
    return listed_in(reply) == [first_word] and reply.lower().rstrip('". \n').endswith(first_word)


def _lacks_most_of_its_list(request: Answered) -> bool:
    """A near tie costs a word or two."""
    wanted = set((request.words or "").split())
    return 2 * len(wanted.intersection(listed_in(request.reply or ""))) < len(wanted)


def _runs_in(words: Sequence[str]) -> list[tuple[str, ...]]:
    return [tuple(words[start : start + TELLING_WORDS]) for start in range(len(words) - TELLING_WORDS + 1)]
