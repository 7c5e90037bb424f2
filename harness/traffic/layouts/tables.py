"""Tables with a row for each turn: AIPerf's traces and BurstGPT name its session, and Qwen-Bailian its parent."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.errors import InputError
from harness.traffic import trace
from harness.traffic.files.columns import Columns
from harness.traffic.files.table import Table, read_table
from harness.traffic.layouts.session_file import (
    DEFAULT_OUTPUT_NOTE,
    DEFAULT_OUTPUT_TOKENS,
    WHOLE_GAP_NOTE,
    SessionFile,
)
from harness.traffic.rows import Prefixes
from harness.traffic.session_table import SessionWriter
from harness.traffic.sessions import FINE_BLOCK_TOKENS, OWN_SCOPE, Turn, as_runs

LINK_COLUMNS = {"session": ("session_id",), "parent": ("parent_chat_id",)}
COLUMNS = trace.COLUMNS | LINK_COLUMNS | {"id": ("chat_id",), "delay": ("delay",), "elapsed": ("Elapsed time",)}
NO_PARENT = -1
Numbers = NDArray[np.int64]
Times = NDArray[np.float64]


def read_turn_table(path: Path, mapped: Mapping[str, str], unit: str | None) -> SessionFile | None:
    """Return None if no row follows another, so that the file holds single requests."""
    required = ["prompt", *(role for role in mapped if role in trace.COLUMNS and role != "time")]
    table = read_table(path, Columns(COLUMNS, required, mapped), list_roles=["blocks"])
    notes: list[str] = []
    if trace.is_burstgpt(table):
        table = trace.without_failures(table, notes)
    is_aiperf = "session" in table.names and "parent" not in table.names and table.names.get("prompt") == "inputlength"
    times_s = _times_s(table, unit, is_aiperf, notes)
    if "time" in table.names and not (is_aiperf or "delay" in table.names):
        table.require(table.cells["time"], ~np.isnan(times_s), "a time, which every row needs")
    parents = _named_parents(table) if "parent" in table.names else _earlier_rows(table, times_s)
    if (parents == NO_PARENT).all():
        return None
    roots, depths = _roots_and_depths(table, parents)
    firsts = np.flatnonzero(parents == NO_PARENT)
    has_starts = not np.isnan(times_s[firsts]).any()
    if has_starts:
        firsts = firsts[np.argsort(times_s[firsts], kind="stable")]
    elif not np.isnan(times_s[firsts]).all():
        notes.append("its sessions' own starts are not used, since only some have one")
    numbers = np.zeros(len(parents), np.int64)
    numbers[firsts] = np.arange(len(firsts))
    order = np.lexsort((depths, numbers[roots]))
    turns = _Turns(table, parents, _pauses_s(table, parents, times_s, notes), is_aiperf, notes)
    writer = SessionWriter()
    for rows in _sessions(order, numbers[roots][order]):
        writer.add(turns.of(rows), f"{path}: the session of {table.counted_in} {table.cells.index[rows[0]]}")
    label_role = trace.label_role(table)
    used = {"time", "prompt", "output", "blocks", "delay", "elapsed", label_role}
    used |= {"id", "parent"} if "parent" in table.names else {"session"}
    unused = [name for role, name in table.spellings.items() if role not in used]
    return SessionFile(
        table=writer.finish(),
        notes=notes,
        left_out=[*table.unread, *unused],
        starts_s=times_s[firsts] - times_s[firsts[0]] if has_starts else None,
        labels=table.cells[label_role].iloc[firsts].tolist() if label_role else None,
        labels_are_models=label_role == "model",
    )


def _sessions(order: Numbers, numbers: Numbers) -> Iterator[list[int]]:
    start = 0
    for end in [*(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(order)]:
        yield order[start:end].tolist()
        start = end


def _times_s(table: Table, unit: str | None, is_aiperf: bool, notes: list[str]) -> Times:
    """A row without a time has NaN."""
    times_s = np.full(len(table.cells), np.nan)
    if "time" not in table.names:
        return times_s
    is_timed = (table.cells["time"] != "").to_numpy()
    if not is_timed.any():
        return times_s
    timed = replace(table, cells=table.cells[is_timed])
    is_numeric = timed.cells["time"].str.fullmatch(r"[0-9.eE+]+").all()
    is_unix_s = timed.cells["time"].str.fullmatch(r"[12][0-9]{9}(\.[0-9]*)?").all()
    is_aiperf_time = is_aiperf and table.names["time"] == "timestamp" and is_numeric and not is_unix_s
    if not unit and (is_aiperf_time or table.names["time"].endswith("ms")):
        unit = "ms"
        notes.append("times read as milliseconds")
    times_s[is_timed] = trace.read_times_s(timed, unit)
    return times_s


def _as_names(table: Table, role: str) -> "pd.Series[str]":
    """A data frame writes 7 as 7.0 in a column that has gaps."""
    return table.cells[role].str.replace(r"^(-?[0-9]+)\.0$", r"\1", regex=True)


def _earlier_rows(table: Table, times_s: Times) -> Numbers:
    """A session's rows follow one another in time or, unless all have one, in the order of the file."""
    order = np.arange(len(times_s)) if np.isnan(times_s).any() else np.argsort(times_s, kind="stable")
    names = _as_names(table, "session").to_numpy()[order]
    earlier = pd.Series(order).groupby(names).shift(fill_value=NO_PARENT).to_numpy(np.int64)
    parents = np.empty(len(order), np.int64)
    parents[order] = np.where(names == "", NO_PARENT, earlier)
    return parents


def _named_parents(table: Table) -> Numbers:
    if "id" not in table.names:
        raise InputError(
            f"{table.path} has {table.spellings['parent']}, but no chat_id: name it with --columns id=NAME"
        )
    ids, named = (_as_names(table, role) for role in ("id", "parent"))
    table.require(ids, ~ids.duplicated().to_numpy(), f"a {table.spellings['id']} of its own")
    is_first = named.isin(["", str(NO_PARENT)]).to_numpy()
    parents = pd.Index(ids).get_indexer(pd.Index(named))
    expected = f"the {table.spellings['id']} of any row: add its parent, or give it the parent {NO_PARENT}"
    table.require(named, is_first | (parents != NO_PARENT), expected)
    return np.where(is_first, NO_PARENT, parents)


def _roots_and_depths(table: Table, parents: Numbers) -> tuple[Numbers, Numbers]:
    """Each step doubles how far back every row looks."""
    ancestors = np.where(parents == NO_PARENT, np.arange(len(parents)), parents)
    depths = (parents != NO_PARENT).astype(np.int64)
    for _ in range(len(parents).bit_length()):
        depths = depths + depths[ancestors]
        ancestors = ancestors[ancestors]
    is_circular = parents[ancestors] != NO_PARENT
    if is_circular.any():
        raise table.fault(table.cells.index[is_circular.argmax()], "its parents form a cycle, so it can never be sent")
    return ancestors, depths


def _durations(table: Table, role: str, unit: str) -> Times:
    if role not in table.names:
        return np.full(len(table.cells), np.nan)
    cells = table.cells[role]
    values = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
    is_good = (cells == "").to_numpy() | ((values >= 0) & (values < math.inf))
    table.require(cells, is_good, f"a number of {unit}, 0 or more, as {table.spellings[role]} must be")
    return values


def _pauses_s(table: Table, parents: Numbers, times_s: Times, notes: list[str]) -> Times:
    delays_s = _durations(table, "delay", "milliseconds") / 1000
    elapsed_s = _durations(table, "elapsed", "seconds")[parents]
    gaps_s = times_s - times_s[parents]
    is_later = parents != NO_PARENT
    if (is_later & np.isnan(delays_s) & np.isnan(elapsed_s) & (gaps_s > 0)).any():
        notes.append(WHOLE_GAP_NOTE)
    if (~is_later & (delays_s > 0)).any():
        notes.append("the delay of a first turn is not used")
    pauses_s = np.where(np.isnan(delays_s), gaps_s - np.nan_to_num(elapsed_s), delays_s)
    return np.where(is_later, np.nan_to_num(pauses_s).clip(0), 0)


class _Turns:
    """Builds the turns of a table's sessions."""

    def __init__(self, table: Table, parents: Numbers, pauses_s: Times, is_aiperf: bool, notes: list[str]) -> None:
        self._parents = parents
        self._pauses_s = pauses_s
        self._prompts = table.tokens("prompt").astype(np.int64).clip(1)
        outputs = np.full(len(parents), np.nan)
        if "output" in table.names:
            outputs = table.tokens("output", may_be_empty=True)
        if np.isnan(outputs).any():
            notes.append(DEFAULT_OUTPUT_NOTE)
        self._outputs = np.nan_to_num(outputs, nan=DEFAULT_OUTPUT_TOKENS).astype(np.int64).clip(1)
        self._prefixes: Prefixes | None = None
        if "blocks" in table.names:
            self._prefixes = trace.read_prefixes(table, np.arange(len(parents)), self._prompts)
            self._offsets = np.frombuffer(self._prefixes.offsets, np.int64)
            self._ids = np.frombuffer(self._prefixes.ids, np.int64)
            notes.append(f"blocks read as {self._prefixes.block_tokens:g} tokens")
        self._continues = is_aiperf and not self._repeats_first_blocks()
        if self._continues:
            notes.append("a later turn adds its length to the history, as in AIPerf")
        elif not self._prefixes:
            notes.append("a prompt that has grown is taken to begin with the one before it")

    def of(self, rows: list[int]) -> list[Turn]:
        positions = {row: position for position, row in enumerate(rows)}
        turns: list[Turn] = []
        for row in rows:
            after = (positions[int(self._parents[row])],) if turns else ()
            prompt_tokens = int(self._prompts[row])
            fields = prompt_tokens, int(self._outputs[row]), after, float(self._pauses_s[row])
            continues = self._continues and bool(after)
            if self._prefixes:
                blocks = as_runs(self._ids[self._offsets[row] : self._offsets[row + 1]].tolist())
                turns.append(Turn(*fields, continues, blocks, self._prefixes.block_tokens))
            elif self._continues:
                turns.append(Turn(*fields, continues))
            else:
                parent = turns[after[0]] if after else None
                has_grown = parent and prompt_tokens > parent.prompt_tokens
                first_id = parent.blocks[0][0] if parent and has_grown else len(turns) << 32
                blocks = ((first_id, prompt_tokens // FINE_BLOCK_TOKENS),)
                turns.append(Turn(*fields, False, blocks, FINE_BLOCK_TOKENS, OWN_SCOPE))
        return turns

    def _repeats_first_blocks(self) -> bool:
        """Whether most later turns start as their parents do, which shows that a row holds its whole prompt."""
        if not self._prefixes or not len(self._ids):
            return False
        has_blocks = np.diff(self._offsets) > 0
        first_ids = self._ids[self._offsets[:-1].clip(max=len(self._ids) - 1)]
        is_compared = (self._parents != NO_PARENT) & has_blocks & has_blocks[self._parents]
        return bool(2 * (first_ids == first_ids[self._parents])[is_compared].sum() > is_compared.sum())
