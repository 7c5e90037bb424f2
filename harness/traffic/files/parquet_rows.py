"""The rows of a Parquet file as JSON, so that their cells get the same checks as those of a text file.

A file's metadata gives the size of its pages, and not of its values. A page may hold a value once and stand for it a
billion times, so the values are measured before any row is built.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from harness.errors import InputError
from harness.traffic.files.limits import FREE_BYTES, MAX_ROW_VALUES, Limits

BATCH_BYTES = 4 * 2**20
MAX_BATCH_ROWS = 4096
BUFFER_BYTES = 2**20


def parquet_rows(limits: Limits) -> Iterator[bytes]:
    try:
        file = _open(limits.path)
        size_bytes = _checked_size_bytes(file, limits)
        batch_rows = BATCH_BYTES * file.metadata.num_rows // max(1, size_bytes)
        number = 1
        for batch in file.iter_batches(min(max(1, batch_rows), MAX_BATCH_ROWS), use_threads=False):
            yield from _encoded(limits, batch, number)
            number += len(batch)
    except (pa.ArrowException, OSError, OverflowError, UnicodeDecodeError) as error:
        raise InputError(f"{limits.path} is not a whole Parquet file: {error}") from None


def _open(path: Path, **options: object) -> pyarrow.parquet.ParquetFile:
    return pyarrow.parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False, **options)


def _encoded(limits: Limits, batch: pa.RecordBatch, first_number: int) -> Iterator[bytes]:
    """Rows may differ widely in size, so a batch is halved until it is within the limits of one row."""
    values = sum(len(leaf) for column in batch.columns for leaf in _leaves(column))
    if batch.nbytes <= limits.max_row_bytes and values <= MAX_ROW_VALUES:
        for number, row in enumerate(batch.to_pylist(), first_number):
            encoded = msgspec.json.encode(row, enc_hook=str)
            if len(encoded) > limits.max_row_bytes:
                raise limits.oversized_row(f"{limits.path}, row {number}")
            yield encoded
    elif len(batch) == 1:
        raise limits.oversized_row(f"{limits.path}, row {first_number}")
    else:
        half = len(batch) // 2
        yield from _encoded(limits, batch[:half], first_number)
        yield from _encoded(limits, batch[half:], first_number + half)


def _leaves(array: pa.Array) -> Iterator[pa.Array]:
    """Yield the arrays of plain values inside an array. A list of empty lists ends in those lists."""
    if isinstance(array, pa.ExtensionArray):
        yield from _leaves(array.storage)
    elif pa.types.is_struct(array.type):
        for member in array.flatten():
            yield from _leaves(member)
    elif pa.types.is_map(array.type):
        yield from _leaves(array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field]))))
    elif pa.types.is_nested(array.type):
        items = array.flatten()
        yield from _leaves(items) if len(items) else [array]
    else:
        yield array


def _checked_size_bytes(file: pyarrow.parquet.ParquetFile, limits: Limits) -> int:
    """Return about how much the file unpacks to. The checks that need only the metadata come first."""
    metadata = file.metadata
    limits.check_rows(metadata.num_rows, "rows")
    places = [(group, column) for group in range(metadata.num_row_groups) for column in range(metadata.num_columns)]
    chunks = [metadata.row_group(group).column(column) for group, column in places]
    limits.check_values(sum(chunk.num_values for chunk in chunks))
    pages_bytes = sum(chunk.total_uncompressed_size for chunk in chunks)
    limits.check_bytes(pages_bytes)
    if metadata.num_rows and pages_bytes > limits.max_row_bytes * metadata.num_rows:
        raise limits.oversized_row(f"the average row of {limits.path}")
    values_bytes = 0
    for group, column in places:
        for more_bytes in _value_sizes_bytes(limits, file, group, column):
            values_bytes += more_bytes
            limits.check_bytes(values_bytes)
    return max(pages_bytes, values_bytes)


def _value_sizes_bytes(limits: Limits, file: pyarrow.parquet.ParquetFile, group: int, column: int) -> Iterator[int]:
    """Yield the size of one column's values in one row group, in parts that each take little memory to find."""
    row_group = file.metadata.row_group(group)
    chunk = row_group.column(column)
    if chunk.physical_type != "BYTE_ARRAY":
        yield chunk.num_values * max(1, file.schema.column(column).length)
    elif any(encoding.startswith("DELTA") for encoding in chunk.encodings):
        # Each value may repeat the one before it, and none is longer than all the pages.
        longest_row_bytes = chunk.total_uncompressed_size * chunk.num_values // max(1, row_group.num_rows)
        limits.check_bytes(longest_row_bytes)
        batch_rows = max(1, FREE_BYTES // max(1, longest_row_bytes))
        for batch in file.reader.iter_batches(batch_rows, [group], [column], use_threads=False):
            yield batch.nbytes
    else:
        as_dictionary = _open(limits.path, metadata=file.metadata, read_dictionary=[column])
        yield from _dictionary_sizes_bytes(as_dictionary, group, column)


def _dictionary_sizes_bytes(file: pyarrow.parquet.ParquetFile, group: int, column: int) -> Iterator[int]:
    """A writer gives up on a dictionary that is full. The values from there on take no more than their pages."""
    entries = None
    for batch in file.reader.iter_batches(MAX_BATCH_ROWS, [group], [column], use_threads=False):
        for leaf in _leaves(batch.column(0)):
            if not pa.types.is_dictionary(leaf.type):
                yield leaf.nbytes
                continue
            lengths = pyarrow.compute.binary_length(leaf.dictionary).take(leaf.indices)
            yield pyarrow.compute.sum(lengths).as_py() or 0
            if entries and len(leaf.dictionary) > entries:
                yield file.metadata.row_group(group).column(column).total_uncompressed_size
                return
            entries = len(leaf.dictionary)
