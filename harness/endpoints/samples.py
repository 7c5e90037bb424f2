"""Reads a file of real values for a model's input tensors, and converts them to the types that the model takes."""

import hashlib
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from harness.apis.route import Sample, Tensor
from harness.apis.tensors import STRUCT_CODES
from harness.errors import InputError, unknown, unreadable
from harness.traffic.files.columns import LeftOut, left_out_warnings

MAX_BYTES = 64 * 2**20
MAX_SAMPLES = 1_000_000
MAX_JSON_VALUES = 8_000_000
MAX_CONTAINERS = 2_000_000
"""The lists and objects in JSON, or the texts in an array. Each takes far more memory than it does in the file."""
MAX_CONVERTED_BYTES = 4 * MAX_BYTES
ONLY_INPUT = ""
"""The name of a sample that names no input."""

Columns = Mapping[str, Sequence[Any] | np.ndarray]
"""The samples of each input, as arrays or nested lists."""


def sample_file_hash(path: Path) -> str:
    _check_size(path)
    return hashlib.sha256(path.read_bytes()).hexdigest()


def sample_warnings(name: str | None) -> list[str]:
    """Name the parts of a file of samples that are not sent. Only JSON can have any: an unknown input is an error."""
    if not name or not name.lower().endswith((".json", ".jsonl", ".ndjson")):
        return []
    left_out = LeftOut()
    _check_size(Path(name))
    _read_json(Path(name), left_out)
    return left_out_warnings(name, left_out)


def read_samples(path: Path) -> Columns:
    _check_size(path)
    columns = _read_arrays(path) if path.suffix.lower() in (".npy", ".npz") else _read_json(path, LeftOut())
    counts = set(map(len, columns.values()))
    if sum(map(len, columns.values())) > MAX_SAMPLES:
        raise _over_the_limit(path, f"{MAX_SAMPLES:,} samples")
    if len(counts) > 1:
        raise InputError(f"the inputs in {path} have from {min(counts)} to {max(counts)} samples: give each as many")
    if not any(counts):
        raise InputError(f"{path} holds no sample")
    return columns


def samples_for(tensors: Sequence[Tensor], columns: Columns, path: Path) -> dict[str, list[Sample]]:
    by_name = {each.name: each for each in tensors}
    samples: dict[str, list[Sample]] = {}
    size_bytes = 0
    for name, values in columns.items():
        if name == ONLY_INPUT and len(tensors) > 1:
            raise InputError(f"{path} names no input, and the model has {', '.join(by_name)}: save it as .npz or JSON")
        tensor = by_name.get(name or tensors[0].name)
        if not tensor:
            raise InputError(f"{path}: {unknown('input', name, by_name)}")
        converted = samples[tensor.name] = []
        for number, value in enumerate(values, 1):
            try:
                converted.append(_convert(value, tensor))
            except (ValueError, TypeError, OverflowError) as error:
                raise InputError(f"{path}, sample {number} of {tensor.name}: {error}") from None
            size_bytes += len(converted[-1].data)
            if size_bytes > MAX_CONVERTED_BYTES:
                raise _over_the_limit(path, f"{MAX_CONVERTED_BYTES // 2**20} MiB in the model's types")
    return samples


def _check_size(path: Path) -> None:
    try:
        with path.open("rb") as file:
            size = file.seek(0, 2)
    except OSError as error:
        raise unreadable(path, error) from None
    if size > MAX_BYTES:
        raise _over_the_limit(path, f"{MAX_BYTES // 2**20} MiB")


def _over_the_limit(path: Path, limit: str) -> InputError:
    return InputError(f"{path} is over the limit of {limit}: keep fewer samples")


def _read_arrays(path: Path) -> Columns:
    try:
        arrays = _load_arrays(path)
        if not all(isinstance(each, np.ndarray) and each.ndim and each.itemsize for each in arrays.values()):
            raise ValueError("it holds something else")
    except InputError:
        raise
    except (ValueError, TypeError, EOFError, MemoryError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} does not hold NumPy arrays of numbers or text, a row for each sample: {error}"
        ) from None
    if sum(each.size for each in arrays.values() if each.dtype.kind in "SU") > MAX_CONTAINERS:
        raise _over_the_limit(path, f"{MAX_CONTAINERS:,} texts")
    return arrays


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    loaded = np.load(path)
    if isinstance(loaded, np.ndarray):
        return {ONLY_INPUT: loaded}
    with loaded:
        if sum(each.file_size for each in loaded.zip.infolist()) > MAX_BYTES:
            raise _over_the_limit(path, f"{MAX_BYTES // 2**20} MiB, once unpacked")
        return {ONLY_INPUT if name == "arr_0" else name: loaded[name] for name in loaded}


def _read_json(path: Path, left_out: LeftOut) -> Columns:
    try:
        rows = _rows(path, left_out)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON with an object of inputs for each sample: {error}") from None
    columns: dict[str, list[Any]] = {}
    for row in rows:
        named = row if isinstance(row, dict) else {ONLY_INPUT: row}
        for name, value in named.items():
            columns.setdefault(name, []).append(value)
            if isinstance(value, dict):
                left_out.update(f"{name}.{key}" for key in value if key not in ("content", "shape"))
    counts = set(map(len, columns.values()))
    if len(counts) == 1 and counts != {len(rows)}:
        raise InputError(f"the samples in {path} name different inputs: give each sample all of them")
    return columns


def _rows(path: Path, left_out: LeftOut) -> list[Any]:
    """perf_analyzer's files have their rows under `data`."""
    text = path.read_text(encoding="utf-8-sig")
    if text.count(",") > MAX_JSON_VALUES or text.count("[") + text.count("{") > MAX_CONTAINERS:
        raise InputError(
            f"{path} is over the limit of {MAX_JSON_VALUES:,} values or {MAX_CONTAINERS:,} lists: save it as .npz"
        )
    try:
        whole = msgspec.json.decode(text)
    except msgspec.DecodeError:
        return msgspec.json.Decoder().decode_lines(text)
    if isinstance(whole, list):
        return whole
    rows = whole.get("data") if isinstance(whole, dict) else None
    if not isinstance(rows, list) or not all(isinstance(each, dict) for each in rows):
        return [whole]
    left_out.update(key for key in whole if key != "data")
    return rows


def _array_of(value: Any) -> np.ndarray:
    """Texts stay objects, since NumPy would pad each to the longest, and turn any numbers among them into texts."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    objects = np.array(value, dtype=object)
    return np.asarray(value) if set(map(type, objects.ravel())) <= {bool, int, float} else objects


def _convert(value: Any, tensor: Tensor) -> Sample:
    if isinstance(value, dict):  # perf_analyzer's form for a variable shape
        if "content" not in value:
            raise ValueError("it is an object with no content")
        array = _array_of(value["content"]).reshape(value.get("shape", -1))
    else:
        array = _array_of(value)
    if array.dtype == object and any(isinstance(each, list) for each in array.ravel()):
        raise ValueError("its lists differ in length or in depth")
    shape = _shape(array, tensor.shape)
    if tensor.datatype == "BYTES":
        if not all(isinstance(each, str | bytes) for each in array.flat):
            raise ValueError("the model takes text")
        texts = [each if isinstance(each, bytes) else each.encode() for each in array.ravel().tolist()]
        return Sample(shape, b"".join(len(each).to_bytes(4, "little") + each for each in texts))
    if array.dtype.kind not in "biuf" or tensor.datatype not in STRUCT_CODES:
        raise ValueError(f"its values are not numbers that {tensor.datatype} can hold")
    if array.size * np.dtype(STRUCT_CODES[tensor.datatype]).itemsize > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES // 2**20} MiB as {tensor.datatype}")
    with np.errstate(all="ignore"):
        cast = array.astype(f"<{STRUCT_CODES[tensor.datatype]}")
    if cast.dtype.kind == "f":
        fits = np.array_equal(np.isfinite(cast), np.isfinite(array))
    else:
        fits = np.array_equal(cast, array)
    if not fits:
        raise ValueError(f"{tensor.datatype} cannot hold its values")
    if tensor.datatype == "BF16":  # It is the upper half of a float32.
        return Sample(shape, cast.ravel().view("<u2")[1::2].tobytes())
    return Sample(shape, cast.tobytes())


def _shape(array: np.ndarray, wanted: list[int]) -> list[int]:
    """A sample may be flat, or have a batch dimension of 1."""
    unbatched = array.shape[1:] if array.shape[:1] == (1,) else array.shape
    for shape in (array.shape, unbatched):
        if array.size and len(shape) == len(wanted) and all(b in (-1, a) for a, b in zip(shape, wanted, strict=True)):
            return list(shape)
    if array.size and array.ndim <= 1 and wanted.count(-1) <= 1:
        return list(array.reshape(wanted).shape)
    raise ValueError(f"it has the shape {list(array.shape)}, and the model takes {wanted}")
