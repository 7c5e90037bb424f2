"""Parsers for the values of settings. Each takes the flag's name, for its error messages, and the value."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec

from harness.errors import InputError, unknown
from harness.traffic.spread import TimeSpread, counts_in, fields_in
from targets.settings import parse_keys

UNITS_S = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600}
MAX_TIME_S = 86_400
MASTER_PORT = 5557
MAX_IMAGE_SIDE = 4096
LIMITED = ("ttft", "latency")


def seconds(flag: str, given: str | float, zero_allowed: bool = False) -> float:
    text = given if isinstance(given, str) else f"{given:.15f}".rstrip("0")
    found = re.fullmatch(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*([A-Za-z]*)\s*", text)
    if not found:
        raise InputError(f"{flag} {text!r} is not a time: write 10, 10s, 500ms or 2m")
    unit = found[2].lower()
    if unit not in UNITS_S:
        raise unknown(f"unit in {flag}", found[2], filter(None, UNITS_S))
    value_s = float(found[1]) * UNITS_S[unit]
    if value_s > MAX_TIME_S or not (value_s or zero_allowed):
        raise InputError(f"{flag} {text} is out of range: it must be above 0 and at most 24h")
    return value_s


def seconds_or_zero(flag: str, given: str | float) -> float:
    return seconds(flag, given, zero_allowed=True)


def counts(flag: str, given: int | str) -> int | str:
    """A count, or the text of a spread. The text is kept, since a results folder stores it as the flag's value."""
    try:
        found = counts_in(given)
        return found if isinstance(found, int) else str(given).replace(" ", "")
    except msgspec.ValidationError as error:
        cause = f"{flag} is not valid: {str(error).replace('`', '').lower()}"
        raise InputError(f"{cause}. Write 128, a range like 64-256, or a median and sigma like 128~0.5") from None


def times(flag: str, given: str | float) -> float | str:
    """A time in seconds, or the text of a spread of times."""
    found = times_in(flag, given)
    return found if isinstance(found, float) else str(given).replace(" ", "")


def times_in(flag: str, given: str | float) -> float | TimeSpread:
    fields = fields_in(given) if isinstance(given, str) else None
    if not fields:
        return seconds_or_zero(flag, given)
    try:
        parsed = {key: text if key == "sigma" else seconds_or_zero(flag, text) for key, text in fields.items()}
        return msgspec.convert(parsed, TimeSpread, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{flag} {given} is not valid: {error}. Write 2s, 1-5s, or 2s~0.5") from None


def limits(flag: str, given: str | float) -> float | str:
    """A limit on the latency in seconds, or else one way of writing the limits, so that equal ones compare equal."""
    limits_s = limits_in(flag, given)
    if "ttft" not in limits_s:
        return limits_s["latency"]
    return ",".join(f"{name}={limits_s[name]:g}s" for name in LIMITED if name in limits_s)


def limits_in(flag: str, given: str | float) -> dict[str, float]:
    """The seconds for each of `LIMITED` that has a limit. A time alone is for the latency."""
    limits_s = {}
    parts: Sequence[str | float] = given.split(",") if isinstance(given, str) else [given]
    for part in parts:
        name, equals, time = str(part).rpartition("=")
        name = name.strip().lower() if equals else "latency"
        if name not in LIMITED or name in limits_s:
            raise InputError(f"{flag} {given!r} is not valid: write 30s, ttft=5s, or ttft=5s,latency=30s")
        limits_s[name] = seconds(flag, time if equals else part)
    return limits_s


def image_size(flag: str, text: str) -> str:
    found = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:[xX×]\s*([0-9]{1,5}))?\s*", text)
    if not found or not all(0 < int(side) <= MAX_IMAGE_SIDE for side in found.groups(found[1])):
        raise InputError(f"{flag} {text!r} is not a size: write WIDTHxHEIGHT, like 512x512, up to {MAX_IMAGE_SIDE}")
    return "x".join(str(int(side)) for side in found.groups(found[1]))


def header_name(flag: str, text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text):
        raise InputError(f"{flag} {text!r} is not the name of a header: write one like X-Session-ID")
    return text


def strings(flag: str, given: list[str] | str) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def key_values(flag: str, text: str) -> dict[str, str]:
    return parse_keys(text)


def positive(flag: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise InputError(f"{flag} {value:g} is out of range: it must be a finite number above 0")
    return value


def headers(flag: str, given: list[str] | str) -> dict[str, str]:
    from harness.apis.endpoint import check_header  # it loads ssl, which must wait for gevent in the generator

    split = (text.partition(":") for text in strings(flag, given))
    return {name.strip(): check_header(name.strip() if colon else "", value) for name, colon, value in split}


def host_and_port(flag: str, text: str) -> tuple[str, int]:
    found = re.fullmatch(r"([\w.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?", text, re.ASCII)
    if not found or not 0 < int(found[2] or MASTER_PORT) < 2**16:
        raise InputError(f"{flag} {text!r} is not an address: write HOST or HOST:PORT, like 10.0.0.5:{MASTER_PORT}")
    return found[1], int(found[2] or MASTER_PORT)


def http_url(flag: str, text: str) -> str:
    """The error does not repeat the text, which may hold a password."""
    try:
        parts = urlsplit(text)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not text.isprintable() or " " in text:
        raise InputError(f"{flag} is not an HTTP URL: write one like http://localhost:4318")
    return text


def json_object(flag: str, given: str | dict[str, Any]) -> dict[str, Any]:
    try:
        text = given if isinstance(given, str) else msgspec.json.encode(given)
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, TypeError) as error:
        raise InputError(f"""{flag} must be a JSON object, like '{{"temperature": 0}}': {error}""") from None


def span(time_s: float) -> str:
    """A length of time, for a message."""
    return f"{time_s:.0f} s" if time_s < 180 else f"{time_s / 60:.0f} min"


def as_flag_value(time_s: float) -> str:
    """A time that `seconds` would accept, rounded up."""
    return f"{math.ceil(time_s / 10) * 10}s" if time_s < 180 else f"{math.ceil(time_s / 60)}m"


def in_series(items: Iterable[str]) -> str:
    """Join the distinct items as in "a, b and c"."""
    distinct = list(dict.fromkeys(items))
    if len(distinct) < 2:
        return "".join(distinct)
    return f"{', '.join(distinct[:-1])} and {distinct[-1]}"
