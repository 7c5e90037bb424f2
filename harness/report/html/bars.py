"""Bars drawn in plain HTML: where the time went, and the timeline around a slow request."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import asdict

from harness.analysis.evidence import Evidence
from harness.analysis.join import PARTS
from harness.analysis.timeline import Moment, around
from harness.apis.trace_context import trace_id
from harness.report import replicas
from harness.report.causes import CAUSES, AnySplit, names_of, tail_split
from harness.report.html.plotly import GREY, PART_COLOURS
from harness.report.text import ESTIMATED, number
from harness.store.result import PartialSplit, Result

MAX_BATCHES = 80
OWN, OTHERS, WAITING = PART_COLOURS["compute"], GREY, "#f3e3c3"
RETRYING = PART_COLOURS["retrying"]


class Piece(NamedTuple):
    """One segment of a bar. `left` and `width` are percentages of its lane."""

    left: float
    width: float
    colour: str
    title: str
    text: str = ""


class Lane(NamedTuple):
    name: str
    pieces: list[Piece]
    total: str = ""
    is_self: bool = False


class SlowRequest(NamedTuple):
    heading: str
    detail: str
    lanes: list[Lane]
    ticks: list[tuple[float, str]]


def split_lanes(results: Sequence[Result], with_replicas: bool) -> dict[str, list[Lane]]:
    """The lanes of each figure that has any, by its title."""
    typical: dict[str, AnySplit | None] = {}
    slow: dict[str, AnySplit | None] = {}
    for result in results:
        typical[result.target] = result.typical_ms or result.estimated_typical_ms
        slow[result.target] = tail_split(result)
        for each in replicas.shown(result) if with_replicas else []:
            slow[replicas.label(result, each, results)] = each.tail_ms or each.estimated_tail_ms
    figures = {"Typical requests: the middle half": typical, "The slowest 5%": slow}
    return {
        title: [_split_lane(name, split) for name, split in splits.items() if split]
        for title, splits in figures.items()
        if any(splits.values())
    }


def _split_lane(name: str, split: AnySplit) -> Lane:
    """The total is measured, even if its parts are estimated."""
    parts = {part: value for part, value in asdict(split).items() if value and value > 0}
    total_ms = sum(parts.values())
    mark = ESTIMATED if isinstance(split, PartialSplit) else ""
    pieces = []
    left = 0.0
    for part, value_ms in parts.items():
        width = 100 * value_ms / total_ms
        cause, _ = names_of(split)[part]
        figure = mark + number(value_ms)
        text = f"{cause} {figure}" if width > 40 else figure
        title = f"{cause}: {figure} ms, {width:.0f}%"
        pieces.append(Piece(round(left, 2), round(width, 2), PART_COLOURS[part], title, text if width > 11 else ""))
        left += width
    return Lane(name, pieces, f"{number(total_ms)} ms")


def slowest(evidence: Evidence, count: int) -> Iterator[SlowRequest]:
    kind = "estimated time" if evidence.is_estimate else "time"
    mark = ESTIMATED if evidence.is_estimate else ""
    for found in evidence.succeeded.nlargest(count, "latency_ms").to_dict("records"):
        trial, row = evidence.whole.rounds[found["trial"]], found["row"]
        request = trial.requests.loc[row]
        facts = [f"Request {request.id}, due at {request.due_s:.3f} s of round {found['trial'] + 1}"]
        for side in ("prompt", "output"):
            if pd.notna(tokens := request[f"{side}_tokens"]):
                facts.append(f"{tokens:,.0f} {side} tokens")
        if request.attempt > 1:
            facts.append(f"{request.attempt:.0f} attempts")
        if trial.info.sends_traceparent:
            facts.append(f"trace id {trace_id(request.id)}")
        heading = f"{number(found['latency_ms'])} ms, {request.length_class}"
        detail = f"{', '.join(facts)}."
        if parts := [part for part in PARTS if found[part] >= 0.005 * found["latency_ms"]]:
            parts.sort(key=found.__getitem__, reverse=True)
            ranked = [f"{CAUSES[part][0]} {mark}{number(found[part])} ms" for part in parts]
            heading += f": {ranked[0]}"
            detail += f" Its {kind}: {', '.join(ranked)}."
        yield SlowRequest(heading, detail, *_timeline(around(trial, trial.split, row), found["latency_ms"]))


def _timeline(moment: Moment, latency_ms: float) -> tuple[list[Lane], list[tuple[float, str]]]:
    from_ms, span_ms = -0.1 * latency_ms, max(1.15 * latency_ms, 1e-6)

    def place(at_ms: float) -> float:
        return min(max((at_ms - from_ms) / span_ms * 100, 0), 100)

    def pieces(*spans: tuple[float, float, str, str]) -> Iterator[Piece]:
        for start_ms, end_ms, colour, what in spans:
            left, right = place(start_ms), place(end_ms)
            if right > left:
                yield Piece(round(left, 2), round(right - left, 2), colour, f"{what}: {number(end_ms - start_ms)} ms")

    lanes = []
    if moment.batches is not None:
        lanes.append(Lane("device", list(pieces(*_batch_spans(moment.batches)))))
    waited, served = ("waiting", "from its first batch") if lanes else ("to first token", "the rest")
    for each in moment.requests.to_dict("records"):
        colour = OWN if each["is_self"] or each["shared"] else OTHERS
        started_ms = each["due_ms"] + each["retrying_ms"] if pd.isna(each["started_ms"]) else each["started_ms"]
        what = "total latency" if pd.isna(each["started_ms"]) else served
        what = what if each["ok"] else each["error"]
        attempt_ms = each["due_ms"] + each["retrying_ms"]
        own = pieces(
            (each["due_ms"], attempt_ms, RETRYING, "retrying"),
            (attempt_ms, started_ms, WAITING, waited),
            (started_ms, each["ended_ms"], colour, what),
        )
        name = "this request" if each["is_self"] else each["length_class"] + ("" if each["ok"] else ", failed")
        lanes.append(Lane(name, list(own), f"{number(each['ended_ms'] - each['due_ms'])} ms", each["is_self"]))
    ticks_ms = (0, latency_ms / 2, latency_ms)
    return lanes, [(round(place(at_ms), 2), f"{number(at_ms)} ms" if at_ms else "due") for at_ms in ticks_ms]


def _batch_spans(batches: pd.DataFrame) -> Iterator[tuple[float, float, str, str]]:
    """Yield a span per batch. If there are too many, merge neighbours, but split at the request's own batches."""
    changes = (batches.is_own != batches.is_own.shift()).cumsum().to_numpy()
    runs = np.arange(len(batches)) // (len(batches) // MAX_BATCHES + 1)
    for _, run in batches.groupby([runs, changes] if changes.max(initial=0) < MAX_BATCHES else runs):
        sizes = run.members
        what = f"{len(run)} batches of {sizes.mean():.1f} on average" if len(run) > 1 else f"a batch of {sizes.iloc[0]}"
        yield run.start_ms.min(), run.end_ms.max(), OWN if run.is_own.mean() >= 0.5 else OTHERS, what
