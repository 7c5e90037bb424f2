"""A log of request bodies, for `--replay`. The bodies go to a temporary file, so memory holds only their positions."""

import hashlib
from array import array
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd
from msgspec import Raw
from numpy.typing import NDArray

from harness.errors import InputError
from harness.traffic.files.columns import LeftOut, plain
from harness.traffic.files.json_rows import Fields, decode_fields, json_rows, opening
from harness.traffic.files.limits import MAX_COLUMNS, Limits
from harness.traffic.files.table import Table
from harness.traffic.files.text import format_suffix
from harness.traffic.prompt_file import CHARACTERS_PER_TOKEN
from harness.traffic.rows import MAX_CLASSES, MAX_TOKENS, Bodies, RequestClass
from harness.traffic.schedule import Lengths
from harness.traffic.spool import SpoolWriter
from harness.traffic.trace import COLUMNS, FileRequests, read_times_s

API_OF_KEY = {"messages": "chat", "prompt": "completions", "input": "embeddings", "documents": "rerank"}
OWN_KEYS = {
    "responses": ("embeddings", {"max_output_tokens", "instructions", "tools", "stream", "reasoning", "text", "store"}),
    "messages": ("chat", {"system", "stop_sequences"}),
}
"""These APIs share their key in `API_OF_KEY` with another, and are told from it by keys that only they have."""
TIME_KEYS = [*map(plain, COLUMNS["time"]), "@timestamp", "ts", "starttime", "createdat", "requesttime", "receivedat"]
UNIT_OF_DIGITS = {13: "ms", 16: "us", 19: "ns"}
"""The unit of a Unix time with this many digits."""
MAX_BODY_BYTES = 64 * 2**20
MAX_DEPTH = 2
LONGEST_TIME = 100
ROLES = ("body", "time")

Place = tuple[str, ...]
"""The keys that lead to a value in a line."""


class _Line(NamedTuple):
    body: bytes
    api: str
    model: str | None
    output_tokens: int
    time: tuple[str, str] | None
    """The name of its time field, and the value."""
    left_out: list[str]


def read_log(
    path: Path, mapped: Mapping[str, str], unit: str | None, sets_model: bool, sets_output_tokens: bool
) -> tuple[FileRequests, NDArray[np.float64] | None]:
    """Return the requests, whose lengths are only estimates for a preview, and their times if the log has any.

    `mapped` may give the dotted path of the `body` or the `time` in each line. Any other key is left out.
    """
    if format_suffix(path) in (".csv", ".tsv"):
        raise InputError(f"{path} is a table, and --replay takes JSON Lines of request bodies: see --prompts and -p")
    writer = SpoolWriter()
    digest = hashlib.sha256()
    left_out = LeftOut()
    sizes_bytes = array("q")
    outputs = array("q")
    kinds = array("q")
    classes: dict[tuple[str, str | None], int] = {}
    times: dict[int, str] = {}
    time_key = None
    first_untimed = None
    with json_rows(Limits(path, MAX_BODY_BYTES), partial(_holds_body, mapped), left_out) as (rows, counted_in):
        where = f"{path}, {counted_in}"
        for number, text in rows:
            try:
                line = _parse(text, mapped, is_table=counted_in == "row")
            except (ValueError, RecursionError) as error:
                raise InputError(f"{where} {number}: {error}") from None
            digest.update(line.body)
            digest.update(b"\n")
            writer.add(line.body)
            left_out.update(line.left_out)
            sizes_bytes.append(len(line.body))
            outputs.append(line.output_tokens)
            kinds.append(classes.setdefault((line.api, None if sets_model else line.model), len(classes)))
            if len(classes) > MAX_CLASSES:
                raise InputError(f"{where} {number}: the log names over {MAX_CLASSES} models: give --model")
            if line.time:
                time_key = time_key or line.time[0]
                times[number] = line.time[1]
            else:
                first_untimed = first_untimed or number
            if time_key and first_untimed:
                raise InputError(f"{where} {first_untimed}: it has no {time_key}, and other lines have one")
    if not kinds:
        raise InputError(f"{path} holds no request")
    spool = writer.finish()
    estimates = (np.array(sizes_bytes) // CHARACTERS_PER_TOKEN).clip(1, MAX_TOKENS)
    lengths = Lengths(estimates, np.array(outputs), np.array(kinds), np.arange(len(kinds)))
    request_classes = []
    for api, model in classes:
        bodies = Bodies(spool, digest.hexdigest(), sets_model=not model, sets_output_tokens=sets_output_tokens)
        request_classes.append(RequestClass(f"{model} {api}" if model else api, model, bodies, api))
    times_s = _times_s(path, time_key, times, counted_in, unit) if time_key else None
    return FileRequests(lengths, request_classes, list(left_out)), times_s


def _holds_body(mapped: Mapping[str, str], fields: Fields) -> bool:
    try:
        _parse(msgspec.json.encode(fields), mapped, is_table=False)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(entry: bytes, mapped: Mapping[str, str], is_table: bool) -> _Line:
    """A row of a table has every column, so its nulls stand for fields that the request did not have."""
    try:
        fields = {key: value for key, value in decode_fields(entry).items() if not (is_table and value == Raw(b"null"))}
    except msgspec.DecodeError as error:
        raise ValueError(f"it is not a JSON object: {error}") from None
    if len(fields) > MAX_COLUMNS:
        raise ValueError(f"it is over the limit of {MAX_COLUMNS:,} keys")
    time_key = mapped.get("time") or next((key for key in fields if plain(key) in TIME_KEYS), None)
    time = _at(fields, time_key) if time_key else None
    if "time" in mapped and time is None:
        raise ValueError(f"it has no {time_key}")
    if "body" in mapped:
        place = tuple(mapped["body"].split("."))
        body = _as_fields(_at(fields, mapped["body"]))
    else:
        whole_line = {key: value for key, value in fields.items() if key != time_key}
        place, body = _nested_body(fields, MAX_DEPTH) or ((), whole_line)
    api = next((api for key, api in API_OF_KEY.items() if key in body), None)
    if not api:
        cause = f"no request body, which has {' or '.join(API_OF_KEY)}, is among its keys"
        fix = "give the body's place, as in --columns body=request.json"
        raise ValueError(f"{cause} {', '.join(list(fields)[:20])}: {fix}")
    api = next((own for own, (other, keys) in OWN_KEYS.items() if api == other and keys & body.keys()), api)
    api = "responses" if str(_value(fields.get("url"))).endswith("/responses") else api
    model = _value(body.get("model"))
    limit = _value(body.get("max_completion_tokens") or body.get("max_output_tokens") or body.get("max_tokens"))
    return _Line(
        msgspec.json.encode(body),
        api,
        model if isinstance(model, str) and model else None,
        min(limit, MAX_TOKENS) if isinstance(limit, int) else 1,
        (time_key, str(_value(time))[:LONGEST_TIME]) if time_key and time is not None else None,
        list(_keys_beside(fields, [".".join(place), time_key or ""])) if place else [],
    )


def _keys_beside(fields: Fields, used_paths: list[str], prefix: str = "") -> Iterator[str]:
    """Yield the dotted path of each key that is not on the way to a used one."""
    for key, value in fields.items():
        path = prefix + key
        if path in used_paths:
            continue
        if any(used.startswith(f"{path}.") for used in used_paths):
            yield from _keys_beside(_as_fields(value), used_paths, f"{path}.")
        else:
            yield path


def _nested_body(fields: Fields, depth: int) -> tuple[Place, Fields] | None:
    """Find a body under a key, as an object or as a string of JSON. What a body itself holds is not searched."""
    if "model" in fields and API_OF_KEY.keys() & fields and not {"body", "request"} & fields.keys():
        return None
    nested = {key: _as_fields(value) for key, value in fields.items() if key not in API_OF_KEY}
    bodies: dict[Place, Fields] = {
        (key,): inner
        for key, inner in nested.items()
        if "messages" in inner or ("model" in inner and API_OF_KEY.keys() & inner)
    }
    may_be_a_body = bool(API_OF_KEY.keys() & fields)
    if not bodies and not may_be_a_body:
        bodies = {(key,): inner for key, inner in nested.items() if API_OF_KEY.keys() & inner}
    if not bodies and not may_be_a_body and depth > 1:
        deeper = {key: _nested_body(inner, depth - 1) for key, inner in nested.items()}
        bodies = {(key, *found[0]): found[1] for key, found in deeper.items() if found}
    first = next(iter(bodies.items()), None)
    if first and any(each != first[1] for each in bodies.values()):
        raise ValueError("it holds several request bodies: name one, as in --columns body=request")
    return first


def _as_fields(value: Raw | None) -> Fields:
    """The fields of an object, or of a string of JSON that holds one. Anything else has none."""
    if value is None:
        return {}
    try:
        return decode_fields(_value(value) if opening(value) == b'"' else value)
    except msgspec.DecodeError:
        return {}


def _at(fields: Fields, path: str) -> Raw | None:
    key, _, rest = path.partition(".")
    if path in fields or not rest or key not in fields:
        return fields.get(path)
    return _at(_as_fields(fields[key]), rest)


def _value(value: Raw | None) -> Any:
    return None if value is None else msgspec.json.decode(value)


def _times_s(path: Path, name: str, times: Mapping[int, str], counted_in: str, unit: str | None) -> NDArray[np.float64]:
    cells = pd.DataFrame({"time": [value.strip() for value in times.values()]}, list(times), dtype=str)
    whole = cells.time.iloc[0].partition(".")[0]
    unix_unit = UNIT_OF_DIGITS.get(len(whole)) if whole.isdecimal() else None
    unit = unit or ("ms" if plain(name).endswith("ms") else unix_unit)
    return read_times_s(Table(path, cells, {"time": name}, counted_in, []), unit)
