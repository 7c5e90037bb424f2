"""Records on disk: JSON lines while a trial runs, Parquet after it. A record's fields are its table's columns."""

import io
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.json
import pyarrow.parquet
from msgspec import Struct, inspect

BLOCK_BYTES = 2**25
MEMBERS = pa.list_(pa.dictionary(pa.int32(), pa.string()))
ADDED_COLUMNS = {
    *("device_ms", "graph_padding_tokens"),
    *("choices", "hidden_tokens", "first_output_tokens", "was_resent", "turn"),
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
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for block in _blocks(lines_path, schema):
            writer.write_table(block)
    lines_path.unlink()


def read_frame(path: Path, record_type: type[Struct]) -> pd.DataFrame:
    """Read a JSON lines or Parquet file. Requests are sorted by due time."""
    schema = schema_of(record_type)
    if path.suffix == ".jsonl":
        table = pa.concat_tables([schema.empty_table(), *_blocks(path, schema)])
    else:
        table = pyarrow.parquet.ParquetFile(path).read()
        for column in ADDED_COLUMNS.intersection(schema.names).difference(table.column_names):
            table = table.append_column(column, pa.nulls(len(table)))
        table = table.select(schema.names).cast(schema)
    if "due_s" in table.column_names:
        table = table.sort_by("due_s")
    if "requests" in table.column_names:
        # A decoder's log names a request once for each token. As strings, those would take most of the memory.
        sizes = pyarrow.compute.list_value_length(table["requests"]).fill_null(0)
        names = pyarrow.compute.list_flatten(table["requests"]).dictionary_encode().combine_chunks()
        members = pa.ListArray.from_arrays(np.r_[0, np.cumsum(sizes)].astype(np.int32), names)
        table = table.set_column(table.column_names.index("requests"), "requests", members)
    frame: pd.DataFrame = table.to_pandas(types_mapper={MEMBERS: pd.ArrowDtype(MEMBERS)}.get, split_blocks=True)
    del table
    pa.default_memory_pool().release_unused()
    return frame


def _blocks(lines_path: Path, schema: pa.Schema) -> Iterator[pa.Table]:
    """Read a JSON lines file in blocks. An incomplete last line, as left by a killed writer, is skipped."""
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    with lines_path.open("rb") as lines:
        while data := lines.read(BLOCK_BYTES) + lines.readline():
            if whole := data[: data.rfind(b"\n") + 1]:
                reading = pyarrow.json.ReadOptions(block_size=len(whole) + 1)
                yield pyarrow.json.read_json(io.BytesIO(whole), reading, parsing)
            # Stop here: if the writer is still running, the next read would start in the middle of that line.
            if len(whole) < len(data):
                return


def _column_type(kind: inspect.Type) -> pa.DataType:
    if isinstance(kind, inspect.UnionType):
        return _column_type(kind.types[0])  # The union is always `X | None`.
    if isinstance(kind, inspect.ListType):
        return pa.list_(_column_type(kind.item_type))
    return _SCALARS[type(kind)]
