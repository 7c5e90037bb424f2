"""Records on disk: JSON lines while a trial runs, Parquet after it. A record's fields are its table's columns."""

import io
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.json
import pyarrow.parquet
from msgspec import Struct, inspect
from numpy.typing import NDArray

from harness.errors import InputError, StorageError

BLOCK_BYTES = 2**21
PARSING_THREADS = 4
VALUES_AT_ONCE, ROWS_AT_ONCE = 2**17, 2**14
"""A column of lists with more values than this stays on disk, and is read in pieces of about this size."""
MEMBERS = pa.list_(pa.dictionary(pa.int32(), pa.string()))
"""A decoder's log names a request once for each token. As strings, those would take most of the memory."""
ADDED_COLUMNS = {
    *("device_ms", "graph_padding_tokens"),
    *("continues", "had_reasoning", "outline"),
    *("choices", "hidden_tokens", "first_output_tokens", "was_resent", "turn"),
    *("tenant", "attempt", "retrying_s"),
    *("replica", "address"),
    *("checksum", "loop", "check_number", "check_words", "reply"),
    *("least_tokens", "most_tokens", "tpot_low_ms", "tpot_high_ms", "is_length_forced", "hit_quota"),
}
"""A file from an earlier release lacks these columns, which are then read as null."""
_SCALARS = {
    inspect.StrType: pa.string(),
    inspect.IntType: pa.int64(),
    inspect.FloatType: pa.float64(),
    inspect.BoolType: pa.bool_(),
}


def schema_of(record_type: type[Struct]) -> pa.Schema:
    fields = msgspec.structs.fields(record_type)
    return pa.schema((field.name, _column_type(inspect.type_info(field.type))) for field in fields)


def seal(lines_path: Path, record_type: type[Struct]) -> None:
    """Replace a `.jsonl` file by a `.parquet` one."""
    schema, path = schema_of(record_type), lines_path.with_suffix(".parquet")
    texts = whole_lines(lines_path)
    with (
        path.open("wb") as file,
        pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer,
        ThreadPoolExecutor(PARSING_THREADS) as pool,
    ):
        parsing = deque(pool.submit(parse_lines, text, schema) for text in islice(texts, PARSING_THREADS))
        while parsing:
            writer.write_table(parsing.popleft().result())
            parsing.extend(pool.submit(parse_lines, text, schema) for text in islice(texts, 1))
    lines_path.unlink()


def read_table(
    path: Path, record_type: type[Struct], is_whole: bool = False
) -> tuple[pd.DataFrame, "StoredLists | None"]:
    """Read a JSON lines or Parquet file. Requests are sorted by due time.

    A long column of lists is returned apart from the frame, unless `is_whole`.
    """
    schema = schema_of(record_type)
    lists = next((each for each in schema if pa.types.is_list(each.type)), None)
    if lists and (is_whole or _count_values(path, lists.name) <= VALUES_AT_ONCE):
        lists = None
    schema = schema.remove(schema.get_field_index(lists.name)) if lists else schema
    if path.suffix == ".jsonl":
        table = pa.concat_tables([schema.empty_table(), *_blocks(path, schema)])
    else:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=BLOCK_BYTES)
        table = file.read(schema.names, use_threads=False)
        for column in ADDED_COLUMNS.intersection(schema.names).difference(table.column_names):
            table = table.append_column(column, pa.nulls(len(table)))
        table = table.select(schema.names).cast(schema)
    rows = np.arange(len(table))
    if "due_s" in table.column_names:
        rows[order := np.asarray(pyarrow.compute.sort_indices(table["due_s"]))] = np.arange(len(table))
        table = table.take(order)
    if "requests" in table.column_names:
        members = table["requests"].fill_null([]).cast(MEMBERS).combine_chunks()
        table = table.set_column(table.column_names.index("requests"), "requests", members)
    frame: pd.DataFrame = table.to_pandas(types_mapper={MEMBERS: pd.ArrowDtype(MEMBERS)}.get, split_blocks=True)
    del table
    pa.default_memory_pool().release_unused()
    return frame, lists and StoredLists(path, lists, rows)


def write_table(path: Path, record_type: type[Struct], frame: pd.DataFrame, lists: "StoredLists | None") -> None:
    """The inverse of `read_table`."""
    schema = schema_of(record_type)
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        if not lists:
            writer.write_table(pa.Table.from_pandas(frame, schema, preserve_index=False))
            return
        position = schema.get_field_index(lists.field.name)
        for rows, values in lists.pieces():
            others = pa.Table.from_pandas(frame.iloc[rows], schema.remove(position), preserve_index=False)
            writer.write_table(others.add_column(position, lists.field, values))


@dataclass(frozen=True, eq=False)
class StoredLists:
    """A column that has a value for each token, and so stays on disk."""

    path: Path
    field: pa.Field
    rows: NDArray[np.int64]
    """The frame's row for each of the file's."""

    def pieces(self, wanted: NDArray[np.bool_] | None = None) -> Iterator[tuple[NDArray[np.int64], pa.ListArray]]:
        """Yield rows of the frame with their lists, in the file's order. `wanted` has an entry for each row."""
        in_file = np.ones(len(self.rows), bool) if wanted is None else wanted[self.rows]
        with reading(self.path):
            for start, lists in self._read(in_file):
                chosen = in_file[start : start + len(lists)]  # A file that is still being written may have more.
                if chosen.any():
                    lists = lists[: len(chosen)]
                    yield self.rows[start : start + len(lists)][chosen], lists if chosen.all() else lists.filter(chosen)

    def _read(self, in_file: NDArray[np.bool_]) -> Iterator[tuple[int, pa.ListArray]]:
        start, name = 0, self.field.name
        if self.path.suffix == ".jsonl":
            for block in _blocks(self.path, pa.schema([self.field])):
                yield start, block[name].combine_chunks()
                start += len(block)
            return
        file = pyarrow.parquet.ParquetFile(self.path, buffer_size=BLOCK_BYTES // 8)
        size = min(ROWS_AT_ONCE, 1 + VALUES_AT_ONCE * len(self.rows) // _count_values(self.path, name))
        for group in range(file.num_row_groups):
            end = start + file.metadata.row_group(group).num_rows
            is_wanted = in_file[start:end].any()
            for batch in file.iter_batches(size, [group], [name], use_threads=False) if is_wanted else ():
                yield start, batch[name].cast(self.field.type)
                start += len(batch)
            start = end


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:  # Arrow's own is also an ArrowException.
        raise StorageError(f"there is too little memory to read {path}, which is unharmed: free some") from None
    except (OSError, KeyError, pa.ArrowException) as error:
        cause = f"{path} is missing, cut short or damaged ({error})"
        raise InputError(f"{cause}: restore it, or move that trial's folder away") from None


def _count_values(path: Path, name: str) -> int:
    """For JSON lines, this is only an estimate."""
    if path.suffix == ".jsonl":
        return path.stat().st_size // 8
    metadata = pyarrow.parquet.read_metadata(path)
    columns = [n for n in range(metadata.num_columns) if metadata.schema.column(n).path.startswith(f"{name}.")]
    return sum(
        metadata.row_group(group).column(n).num_values for group in range(metadata.num_row_groups) for n in columns
    )


def _blocks(lines_path: Path, schema: pa.Schema) -> Iterator[pa.Table]:
    return (parse_lines(text, schema) for text in whole_lines(lines_path))


def whole_lines(lines_path: Path) -> Iterator[bytes]:
    """Read a JSON lines file in blocks. An incomplete last line, as left by a killed writer, is skipped."""
    with lines_path.open("rb") as lines:
        while data := lines.read(BLOCK_BYTES) + lines.readline():
            if whole := data[: data.rfind(b"\n") + 1]:
                yield whole
            # Stop here: if the writer is still running, the next read would start in the middle of that line.
            if len(whole) < len(data):
                return


def parse_lines(text: bytes, schema: pa.Schema) -> pa.Table:
    options = pyarrow.json.ReadOptions(block_size=len(text) + 1, use_threads=False)
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    return pyarrow.json.read_json(io.BytesIO(text), options, parsing)


def _column_type(kind: inspect.Type) -> pa.DataType:
    if isinstance(kind, inspect.UnionType):
        return _column_type(kind.types[0])  # The union is always `X | None`.
    if isinstance(kind, inspect.ListType):
        return pa.list_(_column_type(kind.item_type))
    return _SCALARS[type(kind)]
