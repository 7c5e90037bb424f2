"""A trace: recorded arrival times and lengths."""

import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.errors import InputError
from harness.traffic.dates import seconds_since_earliest
from harness.traffic.files.columns import Columns, left_out_warnings, plain
from harness.traffic.files.limits import Limits
from harness.traffic.files.table import Table, read_table
from harness.traffic.rows import MAX_CLASSES, Prefixes, RequestClass
from harness.traffic.schedule import ONE_LABEL, Counts, Lengths, Source

COLUMNS = {
    "time": ("timestamp", "time", "time_s", "time_ms", "timestamp_ms", "datetime", "arrived_at"),
    "date": ("date", "day"),
    "prompt": (
        *("prompt_tokens", "ContextTokens", "Request tokens", "input_tokens", "input_length"),
        *("num_prefill_tokens", "prompt"),
    ),
    "output": (
        *("output_tokens", "GeneratedTokens", "Response tokens", "completion_tokens", "output_length"),
        *("num_decode_tokens", "output"),
    ),
    "class": ("length_class", "class", "model"),
    "model": (),
    "blocks": ("hash_ids",),
}
UNITS_S = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
GROUP_SPACES = " \u00a0\u202f"
BLOCK_TOKENS = 512
CLUMPED = 0.25
MIN_TICKS = 10
"""With fewer distinct times than this, whole seconds are no sign of a coarse clock."""
SPREADSHEET_DAYS = (43_831, 51_136)
"""The years 2020 to 2039."""
LATEST_UNIX_S = 1e11
"""This is the year 5138 in Unix time. A larger timestamp must be in a finer unit than seconds."""


@dataclass(frozen=True)
class Trace(Source):
    times_s: NDArray[np.float64]
    """The arrival times, sorted and starting from 0."""
    lengths: Lengths
    """The lengths of each request. Its `item` is its row number or, in a log, the number of its body."""
    notes: list[str]
    """Notes on how the file was interpreted or adjusted when it was read."""
    labels_lengths: bool = False
    """Whether the names of the classes may stand for lengths, as those of models do not."""
    as_logged: "Trace | None" = None
    """The trace before `with_ties_settled` moved its times. It identifies the file."""

    def with_replaced_lengths(self, prompts: bool, outputs: bool) -> "Trace":
        return replace(self, has_one_label=self.labels_lengths and self.lengths.lose_their_classes(prompts, outputs))

    def with_ties_settled(self) -> "Trace":
        """Spread the requests of a log whose clock counts whole seconds. In any other, equal times are a burst."""
        ticks_s = np.unique(self.times_s)
        tied = 1 - (len(ticks_s) - 1) / (len(self.times_s) - 1)
        counts_seconds = len(ticks_s) >= MIN_TICKS and not (ticks_s % 1).any() and np.diff(ticks_s).min() == 1
        if tied and counts_seconds:
            # Shared prefixes and logged bodies depend on their order.
            lengths = self.lengths if self.own_classes[0].prompts else self.lengths.take(_shuffled_ties(self.times_s))
            notes = [*self.notes, "spread within its ticks of 1 s"]
            times_s = _spread(self.times_s, ticks_s, 1)
            return replace(self, times_s=times_s, lengths=lengths, notes=notes, as_logged=self)
        if tied > CLUMPED:
            note = f"{tied:.0%} have the time of the one before, so they are sent in clumps"
            return replace(self, notes=[*self.notes, note])
        return self

    def sped_up(self, speed: float) -> "Trace":
        return replace(
            self,
            times_s=self.times_s / speed,
            sessions=self.sessions and self.sessions.sped_up(speed),
            notes=[*self.notes, f"played {speed:g} times as fast"],
            as_logged=self.as_logged.sped_up(speed) if self.as_logged else None,
        )

    @property
    def length_s(self) -> float:
        """The last arrival time plus one mean gap, so that rows / length is the trace's rate."""
        return float(self.times_s[-1]) * len(self.times_s) / (len(self.times_s) - 1)

    @property
    def own_rps(self) -> float:
        return len(self.times_s) / self.length_s

    @property
    def description(self) -> str:
        content = self.sessions.description if self.sessions else f"{len(self.times_s):,} requests"
        return "; ".join([f"a trace of {content} over {self.length_s:,.1f} s", *self.notes])

    def due_times_s(self, rows: NDArray[np.int64], rate_rps: float) -> NDArray[np.float64]:
        """Return the rows' due times. Here and in the methods below, rows past the end belong to later passes."""
        passes, rows = np.divmod(rows, len(self.times_s))
        return np.asarray((passes * self.length_s + self.times_s[rows]) * (self.own_rps / rate_rps))

    def rows_within(self, duration_s: float, rate_rps: float) -> int:
        passes, rest_s = divmod(duration_s * rate_rps / self.own_rps, self.length_s)
        return int(min(passes, 1e12)) * len(self.times_s) + int(np.searchsorted(self.times_s, rest_s - 1e-9))

    def lengths_of(self, rows: NDArray[np.int64]) -> Lengths:
        positions = rows % len(self.times_s)
        lengths = self.lengths.take(positions)
        return replace(lengths, item=lengths.item + rows - positions)

    def draw_lengths(self, requests: int, inputs: int, rng: np.random.Generator) -> Lengths:
        """Draw rows at random, or in order if the trace has shared prefixes, which depend on the order."""
        rows = np.arange(requests) if self.classes[0].prompts else rng.integers(len(self.times_s), size=requests)
        return self.lengths_of(rows.repeat(inputs))


class FileRequests(NamedTuple):
    """The requests of a table or a log, apart from their times."""

    lengths: Lengths
    classes: list[RequestClass]
    left_out: list[str]
    labels_lengths: bool = False


def read_trace(path: Path, mapped: Mapping[str, str], unit: str | None) -> Trace:
    """Read a trace. `mapped` gives the column name for a role, in place of the usual names."""
    table = _read_columns(path, mapped, ("time", "prompt", "output"))
    is_mooncake = _is_mooncake(table)
    counts_seconds = is_burstgpt(table)
    notes: list[str] = []
    if counts_seconds:
        table = without_failures(table, notes)
    if len(table.cells) < 2:
        raise InputError(f"{path} has {len(table.cells)} rows of data: a trace needs at least 2")
    if not unit and (is_mooncake or table.names["time"].endswith("ms")):
        unit = "ms"
        notes.append("times read as milliseconds")
    times_s = read_times_s(table, unit)
    if not times_s.any():
        raise InputError(f"{path}: every row has the same time, so there is no pace to replay")
    tokens = _token_counts(table)
    # Break ties by length, so that the file's order does not matter. With prefixes, which grow in file order, keep it.
    order = np.lexsort((times_s,) if "blocks" in table.names else (tokens["output"], tokens["prompt"], times_s))
    times_s = times_s[order]
    ticks_s = np.unique(times_s) if is_mooncake or counts_seconds else times_s
    if len(ticks_s) < len(times_s):
        tick_s = 1 if counts_seconds else float(np.median(np.diff(ticks_s)))
        if counts_seconds:
            order = order[_shuffled_ties(times_s)]
        times_s = _spread(times_s, ticks_s, tick_s)
        notes.append(f"spread within its ticks of {tick_s:.3g} s")
    file = _requests(table, tokens, order, ["time", "date"] if _needs_date(table) else ["time"])
    prefixes = file.classes[0].prompts
    if isinstance(prefixes, Prefixes) and prefixes.block_tokens != BLOCK_TOKENS:
        notes.append(f"blocks read as {prefixes.block_tokens:g} tokens")
    warnings = left_out_warnings(path, file.left_out)
    trace = Trace(times_s, file.lengths, notes, file.labels_lengths, own_classes=file.classes, warnings=warnings)
    return trace.with_ties_settled()


def is_burstgpt(table: Table) -> bool:
    return _has(table, prompt="Request tokens", output="Response tokens") and "class" in table.names


def without_failures(table: Table, notes: list[str]) -> Table:
    """BurstGPT gives a failed request no output."""
    failed = table.tokens("output") == 0
    if not failed.any():
        return table
    notes.append(f"{failed.sum():,} failed requests left out")
    return replace(table, cells=table.cells[~failed])


def read_lengths(path: Path, mapped: Mapping[str, str]) -> FileRequests:
    """Read a file that has lengths but no times."""
    table = _read_columns(path, mapped, ("prompt", "output"))
    if table.cells.empty:
        raise InputError(f"{path} has no rows of data")
    return _requests(table, _token_counts(table), np.arange(len(table.cells)), [])


def _read_columns(path: Path, mapped: Mapping[str, str], required: Sequence[str]) -> Table:
    own_mapped = [role for role in mapped if role in COLUMNS]
    return read_table(path, Columns(COLUMNS, [*required, *own_mapped], mapped), list_roles=["blocks"])


def _token_counts(table: Table) -> dict[str, Counts]:
    return {role: table.tokens(role).astype(np.int64) for role in ("prompt", "output")}


def _requests(table: Table, tokens: dict[str, Counts], order: NDArray[np.intp], time_roles: list[str]) -> FileRequests:
    prefixes = read_prefixes(table, order, tokens["prompt"][order]) if "blocks" in table.names else None
    labelled_by = label_role(table)
    numbers, classes = _classes(table, labelled_by, prefixes)
    lengths = Lengths(tokens["prompt"][order], tokens["output"][order], numbers[order], np.arange(len(order)))
    # A column may have a role's name and still go unused, like a date beside times that have their own.
    used = {name for role, name in table.spellings.items() if role in (*time_roles, *tokens, "blocks", labelled_by)}
    unused = dict.fromkeys(name for name in table.spellings.values() if name not in used)
    labels_lengths = labelled_by == "class" and table.names["class"] != "model"
    return FileRequests(lengths, classes, [*table.unread, *unused], labels_lengths)


def _is_mooncake(table: Table) -> bool:
    """Qwen's traces have the same columns, but their times are in seconds. Unix times also fit these column names."""
    times = table.cells["time"]
    if not _has(table, time="timestamp", prompt="input_length") or not times.str.fullmatch(r"[0-9]+(\.0+)?").all():
        return False
    if "blocks" in table.names:
        return True
    return _has(table, output="output_length") and not times.str.fullmatch(r"[12][0-9]{9}").all()


def _needs_date(table: Table) -> bool:
    return "date" in table.names and bool(re.match(r"\d\d?:", table.cells["time"].iloc[0]))


def _has(table: Table, **names: str) -> bool:
    return all(table.names.get(role) == plain(name) for role, name in names.items())


def read_times_s(table: Table, unit: str | None) -> NDArray[np.float64]:
    """Return seconds since the earliest row. The first row decides whether the column holds numbers or dates."""
    cells = table.cells["time"]
    if re.fullmatch(rf"[-+\d.,eE{GROUP_SPACES}]+", cells.iloc[0]) and not re.match(r"\d+-", cells.iloc[0]):
        values = pd.to_numeric(_with_decimal_points(cells), errors="coerce").to_numpy(float)
        table.require(cells, np.isfinite(values), f"a number of {unit or 'seconds'}, such as 12.5")
        if not unit:
            table.require(cells, values < LATEST_UNIX_S, "a time in seconds: give its unit with --trace-unit")
            _refuse_spreadsheet_days(table, values)
        elif unit != "s" and _has_thousands_points(cells):
            has_point = cells.str.contains(".", regex=False).to_numpy()
            table.require(cells, ~has_point, "clear: drop its thousands separator")
        return np.asarray((values - values.min()) * UNITS_S[unit or "s"])
    if _needs_date(table):
        cells = table.cells["date"] + " " + cells
    return seconds_since_earliest(table, cells)


def _refuse_spreadsheet_days(table: Table, values: NDArray[np.float64]) -> None:
    """A spreadsheet's date that has lost its format is a count of days, and would be played 86,400 times too fast."""
    first_day, last_day = SPREADSHEET_DAYS
    has_unit = table.names["time"] in ("times", "arrivedat")
    if not has_unit and first_day <= values.min() and values.max() <= last_day and (values % 1).any():
        cause = f"{table.cells['time'].iloc[0]!r} may be a spreadsheet's count of days"
        fix = "format the column as a date and time with seconds, or give --trace-unit s"
        raise table.fault(table.cells.index[0], f"{cause}: {fix}")


def _with_decimal_points(cells: "pd.Series[str]") -> "pd.Series[str]":
    """Rewrite numbers such as 1,250.5 and 1.250,5 as 1250.5.

    The comma in 1,500 may be either kind of mark, so it stays, and is refused, unless another value shows which.
    """

    def ungrouped(separator: str, decimal_mark: str) -> "pd.Series[str]":
        grouped = cells.str.fullmatch(rf"[1-9]\d{{0,2}}([{separator}]\d{{3}})+([{decimal_mark}]\d+)?")
        return cells.mask(grouped, cells.str.replace(f"[{separator}]", "", regex=True))

    cells = ungrouped(GROUP_SPACES, ".,")
    if cells.str.fullmatch(r"\d{1,3}(,\d{3})+\.\d+").any():
        return ungrouped(",", ".")
    if cells.str.fullmatch(r"\d{1,3}(\.\d{3})+,\d+").any():
        return ungrouped(".", ",").str.replace(",", ".")
    return cells.str.replace(",", ".") if cells.str.fullmatch(r"0,\d+|\d+,(\d{1,2}|\d{4,})").any() else cells


def _has_thousands_points(cells: "pd.Series[str]") -> bool:
    """Whether points separate thousands, as in 500 and 1.200. Written with decimals, those would be 500 and 1.2."""
    whole = cells.str.fullmatch("[0-9]{1,3}")
    grouped = cells.str.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}")
    return bool((whole | grouped).all() and whole.any() and cells[grouped].str.endswith("0").any())


def _shuffled_ties(times_s: NDArray[np.float64]) -> NDArray[np.int64]:
    """An order that shuffles each tick, which would otherwise run from short requests to long ones."""
    return np.lexsort((np.random.default_rng(0).random(len(times_s)), times_s))


def _spread(times_s: NDArray[np.float64], ticks_s: NDArray[np.float64], tick_s: float) -> NDArray[np.float64]:
    """Spread arrivals at random within each clock tick. As logged, they would come in bursts that favour a batcher."""
    widths_s = np.diff(ticks_s, append=np.inf).clip(max=tick_s)[np.searchsorted(ticks_s, times_s)]
    spread_s = np.sort(times_s + np.random.default_rng(1).random(len(times_s)) * widths_s)
    return np.asarray(spread_s - spread_s[0])


def label_role(table: Table) -> str | None:
    """The role that labels the requests, if any. A column with too many values to be classes labels nothing."""
    role = next((role for role in ("model", "class") if role in table.names), None)
    count = table.cells[role].nunique() if role else 0
    if role == "model" and count > MAX_CLASSES:
        raise InputError(f"{table.path} names {count:,} models, over the limit of {MAX_CLASSES}")
    return role if count <= MAX_CLASSES else None


def _classes(table: Table, role: str | None, prefixes: Prefixes | None) -> tuple[NDArray[np.int64], list[RequestClass]]:
    """Return each row's class, and the classes. A model column only labels requests, unless it is mapped as `model`."""
    if not role:
        return np.zeros(len(table.cells), np.int64), [RequestClass(ONE_LABEL, None, prefixes)]
    numbers, names = pd.factorize(table.cells[role], sort=True)
    return numbers, [
        RequestClass(name or "unnamed", name if role == "model" and name else None, prefixes) for name in names
    ]


def read_prefixes(table: Table, order: NDArray[np.intp], prompt_tokens: NDArray[np.int64]) -> Prefixes:
    """Read the shared prefix blocks.

    The block size is the largest power of two, up to Mooncake's 512, at which the median prompt still has tokens left
    for its last block.
    """
    decode = msgspec.json.Decoder(list[int], strict=False).decode
    limits = Limits(table.path)
    offsets = array("q", [0])
    ids = array("q")
    for line, cell in zip(table.cells.index[order].tolist(), table.cells.blocks.to_numpy()[order], strict=True):
        try:
            ids.fromlist(decode(cell or "[]"))
        except (msgspec.DecodeError, OverflowError) as error:
            raise table.fault(line, f"{table.spellings['blocks']} is not a list of 64-bit integers: {error}") from None
        limits.check_values(len(ids))
        offsets.append(len(ids))
    full_blocks = np.diff(offsets) - 1
    several = full_blocks > 0
    room = np.median(prompt_tokens[several] / full_blocks[several]) if several.any() else np.inf
    block_tokens = max(size for size in (2**power for power in range(BLOCK_TOKENS.bit_length())) if size < max(room, 2))
    return Prefixes(block_tokens, offsets.tobytes(), ids.tobytes())
