"""A log of request bodies, for `--replay`. The bodies go to a temporary file, so memory holds only their positions."""

import atexit
import hashlib
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd
from msgspec import Raw
from numpy.typing import NDArray

from harness.errors import InputError, unreadable
from harness.traffic.lengths import MAX_CLASSES
from harness.traffic.prompt_file import CHARACTERS_PER_TOKEN
from harness.traffic.rows import MAX_TOKENS, Bodies, RequestClass
from harness.traffic.schedule import Lengths
from harness.traffic.table import Table, format_suffix, json_entries, plain
from harness.traffic.trace import COLUMNS, read_times_s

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

Fields = dict[str, Raw]
_decode_fields = msgspec.json.Decoder(Fields).decode


@dataclass(frozen=True)
class Log:
    rows: Lengths
    """The lengths are only estimates, for a preview."""
    classes: list[RequestClass]
    times_s: NDArray[np.float64] | None


class _Line(NamedTuple):
    body: bytes
    api: str
    model: str | None
    output_tokens: int
    time: tuple[str, str] | None
    """The name of its time field, and the value."""


def read_log(
    path: Path, mapped: Mapping[str, str], unit: str | None, sets_model: bool, sets_output_tokens: bool
) -> Log:
    """`mapped` may give the dotted path of the `body` or the `time` in each line."""
    if format_suffix(path) in (".csv", ".tsv"):
        raise InputError(f"{path} is a table, and --replay takes JSON Lines of request bodies: see --prompts and -p")
    spool = NamedTemporaryFile(prefix="batchlens-replay-")  # noqa: SIM115  Generators read it until `bench` exits.
    atexit.register(spool.close)
    try:
        return _read(path, mapped, unit, spool, Bodies(spool.name, b"", "", sets_model, sets_output_tokens))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise unreadable(path, error) from None


def _read(path: Path, mapped: Mapping[str, str], unit: str | None, spool: IO[bytes], bodies: Bodies) -> Log:
    offsets, outputs, kinds, digest = array("q", [0]), array("q"), array("q"), hashlib.sha256()
    classes: dict[tuple[str, str | None], int] = {}
    times: dict[int, tuple[str, str]] = {}
    untimed = number = 0
    with json_entries(path) as (entries, counted_in):
        try:
            for number, entry in enumerate(entries, 1):
                if isinstance(entry, str) and entry.isspace():
                    continue
                line = _parse(entry, mapped, is_table=counted_in == "row")
                digest.update(line.body + b"\n")
                offsets.append(offsets[-1] + spool.write(line.body))
                outputs.append(line.output_tokens)
                kinds.append(classes.setdefault((line.api, None if bodies.sets_model else line.model), len(classes)))
                if len(classes) > MAX_CLASSES:
                    raise ValueError(f"the log names over {MAX_CLASSES} models: give --model")
                times |= {number: line.time} if line.time else {}
                untimed = untimed or number * (not line.time)
                if times and untimed:
                    number = untimed
                    raise ValueError(f"it has no {next(iter(times.values()))[0]}, and other lines have one")
        except UnicodeDecodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}{f', {counted_in} {number}' * bool(number)}: {error}") from None
    if not kinds:
        raise InputError(f"{path} holds no request")
    spool.flush()
    bodies = msgspec.structs.replace(bodies, offsets=offsets.tobytes(), sha256=digest.hexdigest())
    estimates = (np.diff(offsets) // CHARACTERS_PER_TOKEN).clip(1, MAX_TOKENS)
    return Log(
        Lengths(estimates, np.array(outputs), np.array(kinds), np.arange(len(kinds))),
        [
            RequestClass(
                " ".join(filter(None, [model, api])), model, msgspec.structs.replace(bodies, sets_model=not model), api
            )
            for api, model in classes
        ],
        _times_s(path, times, counted_in, unit) if times else None,
    )


def _parse(entry: str | Raw, mapped: Mapping[str, str], is_table: bool) -> _Line:
    """A row of a table has every column, so its nulls stand for fields that the request did not have."""
    try:
        fields = {
            key: value for key, value in _decode_fields(entry).items() if not (is_table and value == Raw(b"null"))
        }
    except msgspec.DecodeError as error:
        raise ValueError(f"it is not a JSON object: {error}") from None
    time_key = mapped.get("time") or next((key for key in fields if plain(key) in TIME_KEYS), None)
    time = _at(fields, time_key) if time_key else None
    if "time" in mapped and time is None:
        raise ValueError(f"it has no {time_key}")
    body = _as_fields(_at(fields, mapped["body"])) if "body" in mapped else _nested_body(fields, MAX_DEPTH)
    if body is None and "body" not in mapped:
        body = {key: value for key, value in fields.items() if key != time_key}
    if not body or not (api := next((api for key, api in API_OF_KEY.items() if key in body), None)):
        cause = (
            f"no request body, which has {' or '.join(API_OF_KEY)}, is among its keys {', '.join(list(fields)[:20])}"
        )
        raise ValueError(f"{cause}: give the body's place, as in --columns body=request.json")
    if len(encoded := msgspec.json.encode(body)) > MAX_BODY_BYTES:
        raise ValueError(f"its body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
    api = next((own for own, (other, keys) in OWN_KEYS.items() if api == other and keys & body.keys()), api)
    api = "responses" if str(_value(fields.get("url"))).endswith("/responses") else api
    model = _value(body.get("model"))
    limit = _value(body.get("max_completion_tokens") or body.get("max_output_tokens") or body.get("max_tokens"))
    return _Line(
        encoded,
        api,
        model if isinstance(model, str) and model else None,
        min(limit, MAX_TOKENS) if isinstance(limit, int) else 1,
        (time_key, str(_value(time))) if time_key and time is not None else None,
    )


def _nested_body(fields: Fields, depth: int) -> Fields | None:
    """Find a body under a key, as an object or as a string of JSON. What a body itself holds is not searched."""
    if "model" in fields and API_OF_KEY.keys() & fields and not {"body", "request"} & fields.keys():
        return None
    nested = [found for key in fields.keys() - API_OF_KEY.keys() if (found := _as_fields(fields[key]))]
    bodies = [each for each in nested if "messages" in each or ("model" in each and API_OF_KEY.keys() & each)]
    bodies = bodies or ([] if API_OF_KEY.keys() & fields else [each for each in nested if API_OF_KEY.keys() & each])
    if depth > 1 and not API_OF_KEY.keys() & fields:
        bodies = bodies or [found for each in nested if (found := _nested_body(each, depth - 1))]
    if any(each != bodies[0] for each in bodies):
        raise ValueError("it holds several request bodies: name one, as in --columns body=request")
    return next(iter(bodies), None)


def _as_fields(value: Raw | None) -> Fields | None:
    try:
        is_text = value is not None and bytes(memoryview(value)[:1]) == b'"'
        return None if value is None else _decode_fields(_value(value) if is_text else value)
    except msgspec.DecodeError:
        return None


def _at(fields: Fields, path: str) -> Raw | None:
    key, _, rest = path.partition(".")
    return fields.get(path) or (_at(inner, rest) if rest and (inner := _as_fields(fields.get(key))) else None)


def _value(value: Raw | None) -> Any:
    return None if value is None else msgspec.json.decode(value)


def _times_s(
    path: Path, times: Mapping[int, tuple[str, str]], counted_in: str, unit: str | None
) -> NDArray[np.float64]:
    name, first = next(iter(times.values()))
    cells = pd.DataFrame({"time": [value for _, value in times.values()]}, list(times))
    whole = first.partition(".")[0]
    unit = unit or ("ms" if plain(name).endswith("ms") else UNIT_OF_DIGITS.get(len(whole) * whole.isdecimal()))
    return read_times_s(Table(path, cells, {"time": name}, counted_in, []), unit)
