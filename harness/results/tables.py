"""Records on disk: JSON lines while a trial runs, Parquet after it. A record's fields are its table's columns."""

import io
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet
from msgspec import Struct, inspect

BLOCK_BYTES = 2**25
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
    """Replace a `.jsonl` file by a `.parquet` one. A last line that a dying writer cut short is left out."""
    schema = schema_of(record_type)
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    with (
        lines_path.open("rb") as lines,
        pyarrow.parquet.ParquetWriter(lines_path.with_suffix(".parquet"), schema, compression="zstd") as writer,
    ):
        while data := lines.read(BLOCK_BYTES) + lines.readline():
            if whole := data[: data.rfind(b"\n") + 1]:
                reading = pyarrow.json.ReadOptions(block_size=len(whole) + 1)
                writer.write_table(pyarrow.json.read_json(io.BytesIO(whole), reading, parsing))
    lines_path.unlink()


def _column_type(kind: inspect.Type) -> pa.DataType:
    if isinstance(kind, inspect.UnionType):
        return _column_type(kind.types[0])  # `X | None`
    if isinstance(kind, inspect.ListType):
        return pa.list_(_column_type(kind.item_type))
    return _SCALARS[type(kind)]
