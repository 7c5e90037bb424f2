"""A schedule: each request's due time, class and lengths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from harness.traffic.rows import MAX_TOKENS, ROW_FIELDS, PromptSource, RequestClass, Sessions, Texts
from harness.traffic.session_table import SessionTable
from harness.traffic.sessions import place_of, record_of
from harness.traffic.spread import Spread

SCHEDULE_ROW = np.dtype([(name, f"<{code}") for name, code in ROW_FIELDS.items()])
STRATA = 64
ONE_LABEL = "all"

Counts = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Source:
    """What a schedule is made from: a profile or a trace."""

    own_classes: list[RequestClass]
    warnings: list[str]
    has_one_label: bool = False
    """Whether flags have replaced the lengths that the names of its classes stand for."""
    sessions: SessionTable | None = None
    """If it is set, each arrival starts one of these, and its item is the number of that session."""

    @property
    def classes(self) -> list[RequestClass]:
        """Under one label, they lose their own names. A class that goes to a model of its own is named after that."""
        if self.has_one_label and len(self.own_classes) > 1:
            return [each._replace(name=each.model or ONE_LABEL) for each in self.own_classes]
        return self.own_classes


@dataclass(frozen=True)
class Lengths:
    prompt_tokens: Counts
    output_tokens: Counts
    length_class: NDArray[np.int64]
    item: NDArray[np.int64]

    def take(self, indices: NDArray[np.int64]) -> "Lengths":
        return Lengths(*(column[indices] for column in vars(self).values()))

    def lose_their_classes(self, prompts: bool, outputs: bool) -> bool:
        """Whether the classes no longer describe these rows once their prompts, their outputs or both are replaced."""
        return prompts or (outputs and bool(np.ptp(self.prompt_tokens) == 0))


def tokens_at(quantiles: NDArray[np.float64], tokens: int | Spread) -> Counts:
    if isinstance(tokens, int):
        return np.full(len(quantiles), tokens)
    low = tokens.min or 1
    high = tokens.max or MAX_TOKENS
    if not (tokens.median and tokens.sigma):
        return np.asarray(low + np.floor(quantiles * (high - low + 1)), dtype=np.int64)
    from scipy.special import ndtr, ndtri  # SciPy is slow to import.

    below, within = ndtr(np.log(np.array([low - 0.5, high + 0.5]) / tokens.median) / tokens.sigma)
    drawn = tokens.median * np.exp(tokens.sigma * ndtri(below + quantiles * (within - below)))
    return np.asarray(np.rint(drawn).clip(low, high), dtype=np.int64)


class LengthOverrides(Struct, frozen=True):
    """Overrides for prompt and output lengths. `scale` does not apply to a length that is set explicitly."""

    prompt_tokens: int | Spread | None = None
    output_tokens: int | Spread | None = None
    scale: float = 1

    def apply(self, lengths: Lengths, written: NDArray[np.bool_], inputs: int, rng: np.random.Generator) -> Lengths:
        """Apply the overrides. `written` marks the prompts that come from a file, which keep their length."""
        prompt_draws, output_draws = rng.random((len(written), 2)).T
        prompts = self._adjusted(lengths.prompt_tokens, self.prompt_tokens, prompt_draws)
        outputs = self._adjusted(lengths.output_tokens, self.output_tokens, output_draws[::inputs].repeat(inputs))
        return replace(lengths, prompt_tokens=np.where(written, lengths.prompt_tokens, prompts), output_tokens=outputs)

    def _adjusted(self, tokens: Counts, given: int | Spread | None, draws: NDArray[np.float64]) -> Counts:
        if given:
            return tokens_at(draws, given)
        return np.asarray(np.rint(tokens * self.scale).clip(1, MAX_TOKENS), dtype=np.int64)


def as_schedule(due_s: NDArray[np.float64], lengths: Lengths) -> NDArray[np.void]:
    schedule = np.empty(len(due_s), SCHEDULE_ROW)
    for name, column in (vars(lengths) | {"due_s": due_s, "turns": 1}).items():
        schedule[name] = column
    return schedule


def with_prompts_in_memory(
    schedule: NDArray[np.void], sources: Sequence[PromptSource | None]
) -> tuple[NDArray[np.void], list[PromptSource | None]]:
    """Return each class's source with just the prompts that the schedule uses, and the schedule renumbered to match."""
    schedule = schedule.copy()
    loaded = list(sources)
    for number, source in enumerate(sources):
        if isinstance(source, Texts):
            rows = schedule["length_class"] == number
            used, renumbered = np.unique(schedule["item"][rows], return_inverse=True)
            schedule["item"][rows] = renumbered
            items = [source.item(each) for each in used.tolist()]
            prompts = [each.prompt for each in items]
            follow_ups = [each.follow_ups for each in items]
            loaded[number] = structs.replace(source, prompts=prompts, follow_ups=follow_ups, spool=None)
        elif isinstance(source, Sessions):
            firsts = np.unique(schedule["item"][schedule["length_class"] == number]).tolist()
            sessions = {place_of(source, each).session for each in firsts}
            records = {each: record_of(source, each) for each in sessions}
            loaded[number] = structs.replace(source, records=records, spool=None)
    return schedule, loaded


def share_of(schedule: bytes, inputs: int, concurrency: int | None, worker: int, workers: int) -> bytes:
    """Return a worker's share: every `workers`th request or, in a closed loop, those of every `workers`th user."""
    requests = np.frombuffer(schedule, f"V{inputs * SCHEDULE_ROW.itemsize}")
    turns = np.arange(len(requests)) % (concurrency or workers)
    return bytes(requests[turns % workers == worker].tobytes())


def stratified(lengths: Lengths, inputs: int, rng: np.random.Generator) -> Lengths:
    """Reorder the requests so that each run of `STRATA` requests holds the whole mix of lengths, in random order.

    A short probe's throughput then does not depend on how many long requests it happened to draw.
    """
    by_size = np.lexsort((lengths.prompt_tokens[::inputs], lengths.output_tokens[::inputs])).reshape(STRATA, -1)
    runs = rng.permuted(by_size, axis=1).T
    return lengths.take((rng.permuted(runs, axis=1).reshape(-1, 1) * inputs + np.arange(inputs)).ravel())
