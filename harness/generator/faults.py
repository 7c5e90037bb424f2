"""What an error means: overload, a limit that the service set for this client, or neither."""

import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from harness.apis.base import Headers
from harness.apis.placeholders import as_string

OVERLOAD_CODES = (429, 503, 529, "429", "503", "529", "overloaded_error")

_OVERLOAD = re.compile(r"(?i)overload|queue|capacity|\bbusy")
_RATE_LIMIT = re.compile(r"(?i)rate.?limit|quota|per (second|min|hour|day)")
_OUT_OF_CREDIT = re.compile(r"(?i)insufficient.(quota|balance|credit|funds)|billing_hard_limit|credit balance")


class Fault(NamedTuple):
    cause: str
    message: str


def message_of(error: Any) -> str:
    if isinstance(error, dict):
        return as_string(error.get("message") or error)
    return as_string(error)


def is_overload(error: Any) -> bool:
    """Whether an error inside a reply reports overload. Many servers shed a request after answering it with a 200."""
    kinds = (error.get("code"), error.get("type")) if isinstance(error, Mapping) else ()
    return any(kind in OVERLOAD_CODES for kind in kinds) or "overloaded" in message_of(error).lower()


def is_out_of_credit(error: Any) -> bool:
    """Whether the account has used up its quota, which no wait restores."""
    return bool(_OUT_OF_CREDIT.search(as_string(error)))


def is_quota(error: Any, status: int | None, headers: Headers) -> bool:
    """Whether a request was refused by a limit on this client, which says nothing of how busy the server is."""
    text = as_string(error)
    if status == 402 or is_out_of_credit(text):
        return True
    if status not in (200, 403, 429) or _OVERLOAD.search(text):
        return False
    names_a_limit = any(name == b"retry-after" or b"ratelimit" in name for name in headers)
    return bool(_RATE_LIMIT.search(text)) or (status == 429 and names_a_limit)


def retry_after_s(headers: Headers, now_unix_s: float) -> float | None:
    """How long the server asked the client to wait. The header holds a number of seconds, or a date."""
    with suppress(KeyError, ValueError):
        return max(0, float(headers[b"retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers[b"retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers[b"retry-after"].decode()).timestamp() - now_unix_s)
    return None
