"""The W3C `traceparent` header. It follows from the id in a request's record, so nothing more is stored."""

import hashlib

TRACEPARENT = "traceparent"


def trace_id(record_id: str) -> str:
    return _digits(record_id)[:32]


def traceparent(record_id: str) -> str:
    """It is marked as sampled, since nobody knows beforehand which requests will be slow."""
    digits = _digits(record_id)
    return f"00-{digits[:32]}-{digits[32:48]}-01"


def _digits(record_id: str) -> str:
    return hashlib.sha256(record_id.encode()).hexdigest()
