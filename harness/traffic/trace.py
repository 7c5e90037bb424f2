"""A trace: recorded arrival times and lengths, read from a CSV file."""

import csv
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.errors import InputError
from harness.traffic.schedule import MAX_TOKENS, Lengths

MAX_FILE_BYTES = 2 * 2**30
HEADER_WITHIN_LINES = 20
COLUMNS = {
    "time": ("timestamp", "time", "time_s"),
    "prompt": ("prompt_tokens", "ContextTokens", "Request tokens", "input_tokens", "input_length", "prompt"),
    "output": ("output_tokens", "GeneratedTokens", "Response tokens", "completion_tokens", "output_length", "output"),
}


@dataclass(frozen=True)
class Trace:
    times_s: NDArray[np.float64]
    """Sorted, from 0."""
    lengths: Lengths

    @property
    def classes(self) -> list[tuple[str, str | None]]:
        return [("all", None)]

    @property
    def length_s(self) -> float:
        """One mean gap longer than the last arrival, so that rows / length is the trace's rate."""
        return float(self.times_s[-1]) * len(self.times_s) / (len(self.times_s) - 1)

    @property
    def rate_rps(self) -> float:
        return len(self.times_s) / self.length_s

    def due_times_s(self, rate_rps: float, duration_s: float) -> NDArray[np.float64]:
        due_s = self.times_s * (self.rate_rps / rate_rps)
        return due_s[due_s < duration_s]

    def draw_lengths(self, count: int, rng: np.random.Generator) -> Lengths:
        return self.lengths.take(rng.integers(len(self.times_s), size=count))


def read_trace(path: Path) -> Trace:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**30} GiB: cut out the part to replay")
    try:
        table = _read_columns(path)
    except (csv.Error, pd.errors.ParserError) as error:
        raise InputError(f"{path} is not well-formed CSV: {error}") from None
    if len(table) < 2:
        raise InputError(f"{path} has {len(table)} rows of data: a trace needs at least 2")
    times_s = _times_s(path, table["time"])
    if not times_s.any():
        raise InputError(f"{path}: every row has the same time, so there is no pace to replay")
    lengths = Lengths(_tokens(path, table["prompt"]), _tokens(path, table["output"]), np.zeros(len(table), np.int64))
    order = np.lexsort((lengths.output_tokens, lengths.prompt_tokens, times_s))
    return Trace(times_s[order], lengths.take(order))


def _read_columns(path: Path) -> pd.DataFrame:
    """The three columns as text, indexed by line number, without blank rows."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header_line, delimiter, width, positions = _find_header(path, list(islice(file, HEADER_WITHIN_LINES)))
        file.seek(0)
        table = pd.read_csv(
            file,
            sep=delimiter,
            skiprows=header_line - 1,
            header=None,
            names=range(width + 1),
            dtype=str,
            skip_blank_lines=False,
            na_filter=False,
        )[1:]
    table.index += header_line
    # The spare last column lets a row end in a delimiter. A value there means that the cells have shifted.
    _require(path, table[width], (table[width].str.strip() == "").to_numpy(), "under any column of the header")
    table = pd.DataFrame({role: table[position].str.strip() for role, position in positions.items()})
    return table[(table != "").any(axis=1)]


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, int, dict[str, int]]:
    """The header's line number, delimiter and width, and the position of each of our columns."""
    most: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            cells = [_plain(cell) for cell in next(csv.reader([line], delimiter=delimiter))]
            found = {
                role: cells.index(name)
                for role, names in COLUMNS.items()
                for name in map(_plain, reversed(names))  # the first name listed wins
                if name in cells
            }
            if len(found) < len(COLUMNS):
                most = max(most, found, key=len)
            elif twice := [cells[position] for position in found.values() if cells.count(cells[position]) > 1]:
                raise InputError(f"{path}, line {number}: two columns are named {twice[0]!r}: remove one")
            else:
                return number, delimiter, len(cells), found
    role = next(role for role in COLUMNS if role not in most)
    raise InputError(f"{path} has no {role} column: a trace is a UTF-8 CSV file with one of {', '.join(COLUMNS[role])}")


def _plain(name: str) -> str:
    return re.sub(r"[\s_\"()-]", "", name).lower()


def _times_s(path: Path, cells: "pd.Series[str]") -> NDArray[np.float64]:
    """Seconds from the earliest row. The first row decides between numbers and dates."""
    if re.fullmatch(r"[-+\d.,eE]+", cells.iloc[0]) and not re.match(r"\d+-", cells.iloc[0]):
        # 1,500 might be a thousand and more, but one value like 1,5 shows that the commas are decimal ones.
        decimal_commas = cells.str.fullmatch(r"0,\d+|\d+,(\d{1,2}|\d{4,})").any()
        seconds = pd.to_numeric(cells.str.replace(",", ".") if decimal_commas else cells, errors="coerce").to_numpy(
            float
        )
        _require(path, cells, np.isfinite(seconds), "a number of seconds, such as 12.5")
        return np.asarray(seconds - seconds.min())
    moments = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    _require(path, cells, moments.notna().to_numpy(), "a time such as 2024-01-31 18:17:03.98, or seconds")
    return np.asarray((moments - moments.min()).dt.total_seconds(), dtype=float)


def _tokens(path: Path, cells: "pd.Series[str]") -> NDArray[np.int64]:
    # 1.000 might be one or a thousand, so only one or two decimal zeros are taken to be decimals.
    whole = cells.str.fullmatch(r"\+?[0-9]{1,7}(\.00?)?|[0-9](\.[0-9]+)?[eE]\+?0?[0-6]")
    counts = cells.where(whole, "-1").astype(float).to_numpy().round(6)
    expected = f"a count of tokens in plain digits, up to {MAX_TOKENS}"
    _require(path, cells, (counts >= 0) & (counts <= MAX_TOKENS) & (counts % 1 == 0), expected)
    return counts.astype(np.int64)


def _require(path: Path, cells: "pd.Series[str]", good: NDArray[np.bool_], expected: str) -> None:
    if not good.all():
        row = int(good.argmin())
        raise InputError(f"{path}, line {cells.index[row]}: {cells.iloc[row][:60]!r} is not {expected}")
