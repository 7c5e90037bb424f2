"""Reads a file of real values for a model's input tensors, and converts them to the types that the model takes."""

import hashlib
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from harness.apis.route import Sample, Tensor
from harness.apis.tensors import STRUCT_CODES
from harness.errors import InputError, unknown, unreadable

MAX_BYTES = 64 * 2**20
ONLY_INPUT = ""
"""The name of a sample that names no input."""

Columns = Mapping[str, Sequence[Any]]
"""The samples of each input, as arrays or nested lists."""


def sample_file_hash(path: Path) -> str:
    _check_size(path)
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_samples(path: Path) -> Columns:
    _check_size(path)
    columns = _read_arrays(path) if path.suffix.lower() in (".npy", ".npz") else _read_json(path)
    counts = set(map(len, columns.values()))
    if len(counts) > 1:
        raise InputError(f"the inputs in {path} have from {min(counts)} to {max(counts)} samples: give each as many")
    if not any(counts):
        raise InputError(f"{path} holds no sample")
    return columns


def samples_for(tensors: Sequence[Tensor], columns: Columns, path: Path) -> dict[str, list[Sample]]:
    by_name = {each.name: each for each in tensors}
    samples: dict[str, list[Sample]] = {}
    for name, values in columns.items():
        if name == ONLY_INPUT and len(tensors) > 1:
            raise InputError(f"{path} names no input, and the model has {', '.join(by_name)}: save it as .npz or JSON")
        if not (tensor := by_name.get(name or tensors[0].name)):
            raise InputError(f"{path}: {unknown('input', name, by_name)}")
        converted = samples[tensor.name] = []
        for number, value in enumerate(values, 1):
            try:
                converted.append(_convert(value, tensor))
            except (ValueError, TypeError, OverflowError) as error:
                raise InputError(f"{path}, sample {number} of {tensor.name}: {error}") from None
    return samples


def _check_size(path: Path) -> None:
    try:
        with path.open("rb") as file:
            size = file.seek(0, 2)
    except OSError as error:
        raise unreadable(path, error) from None
    if size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB: keep fewer samples")


def _read_arrays(path: Path) -> Columns:
    try:
        if isinstance(loaded := np.load(path), np.ndarray):
            return {ONLY_INPUT: list(loaded)}
        with loaded:
            if sum(each.file_size for each in loaded.zip.infolist()) > MAX_BYTES:
                raise InputError(f"{path} unpacks to over the limit of {MAX_BYTES // 2**20} MiB: keep fewer samples")
            return {ONLY_INPUT if name == "arr_0" else name: list(loaded[name]) for name in loaded}
    except (ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} does not hold NumPy arrays of numbers or text, a row for each sample: {error}"
        ) from None


def _read_json(path: Path) -> Columns:
    columns: dict[str, list[Any]] = {}
    try:
        for row in _rows(path):
            for name, value in row.items() if isinstance(row, dict) else [(ONLY_INPUT, row)]:
                columns.setdefault(name, []).append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON with an object of inputs for each sample: {error}") from None
    return columns


def _rows(path: Path) -> Iterator[Any]:
    """perf_analyzer's files have their rows under `data`."""
    text = path.read_text(encoding="utf-8-sig")
    try:
        whole = msgspec.json.decode(text)
    except msgspec.DecodeError:
        yield from msgspec.json.Decoder().decode_lines(text)
        return
    rows: Any = whole.get("data") if isinstance(whole, dict) else whole
    is_list_of_rows = isinstance(rows, list) and (rows is whole or all(isinstance(each, dict) for each in rows))
    yield from rows if is_list_of_rows else [whole]


def _convert(value: Any, tensor: Tensor) -> Sample:
    if isinstance(value, dict):  # perf_analyzer's form for a variable shape
        if "content" not in value:
            raise ValueError("it is an object with no content")
        array = np.reshape(value["content"], value.get("shape", -1))
    else:
        array = np.asarray(value)
    shape = _shape(array, tensor.shape)
    if tensor.datatype == "BYTES":
        if array.dtype.kind not in "SU":
            raise ValueError("the model takes text")
        texts = [each if isinstance(each, bytes) else each.encode() for each in array.ravel().tolist()]
        return Sample(shape, b"".join(len(each).to_bytes(4, "little") + each for each in texts))
    if array.dtype.kind not in "biuf" or tensor.datatype not in STRUCT_CODES:
        raise ValueError(f"its values are not numbers that {tensor.datatype} can hold")
    with np.errstate(all="ignore"):
        cast = array.astype(f"<{STRUCT_CODES[tensor.datatype]}")
    if not np.array_equal(*((np.isfinite(cast), np.isfinite(array)) if cast.dtype.kind == "f" else (cast, array))):
        raise ValueError(f"{tensor.datatype} cannot hold its values")
    return Sample(shape, (cast.ravel().view("<u2")[1::2] if tensor.datatype == "BF16" else cast).tobytes())


def _shape(array: np.ndarray, wanted: list[int]) -> list[int]:
    """A sample may be flat, or have a batch dimension of 1."""
    for shape in (array.shape, array.shape[1:] if array.shape[:1] == (1,) else array.shape):
        if array.size and len(shape) == len(wanted) and all(b in (-1, a) for a, b in zip(shape, wanted, strict=True)):
            return list(shape)
    if array.size and array.ndim <= 1 and wanted.count(-1) <= 1:
        return list(array.reshape(wanted).shape)
    raise ValueError(f"it has the shape {list(array.shape)}, and the model takes {wanted}")
