"""What to tell the user when a server refuses a request before the load."""

from collections.abc import Sequence

from harness.apis.endpoint import Endpoint
from harness.generator.reply import Reply

NOT_THIS_API = ("malformed_reply", "empty_reply", "http_404", "http_405", "http_415", "http_501")
LENGTH_REFUSALS = ("http_400", "http_413", "http_422")
OPTIONAL_FIELDS = ("stream_options", "ignore_eos", "store")
"""The fields that `bench` adds, and that a request works without."""
HTTP_STATUSES = {
    "grpc_invalid_argument": 400,
    "grpc_unauthenticated": 401,
    "grpc_permission_denied": 403,
    "grpc_not_found": 404,
    "grpc_message_too_large": 413,
    "grpc_unimplemented": 501,
    "grpc_unavailable": 503,
}


def http_cause(cause: str) -> str:
    """The cause that an HTTP server would have given for a gRPC status. Any other cause stays as it is."""
    return f"http_{HTTP_STATUSES[cause]}" if cause in HTTP_STATUSES else cause


def answer_of(reply: Reply, endpoint: Endpoint) -> str:
    assert reply.fault
    message = endpoint.excerpt(reply.fault.message).strip() or "no message"
    return f"{reply.fault.cause.removeprefix('http_').replace('_', ' ')} ({message})"


def advice_on_access(cause: str, endpoint: Endpoint) -> str | None:
    """For a refusal that any route of the server would give."""
    if cause == "http_407":
        return "the proxy wants a login: give it as in --proxy http://user:password@proxy:3128"
    if cause in ("http_401", "http_403"):
        return endpoint.key_advice
    return "bench follows no redirect, so give the URL that it leads to" if cause.startswith("http_3") else None


def advice_for(reply: Reply, endpoint: Endpoint, model: str, listed_models: Sequence[str]) -> str | None:
    """None if the fault is one that load can cause, such as overload, and so no reason to stop."""
    assert reply.fault
    cause, message = http_cause(reply.fault.cause), reply.fault.message
    if reply.is_out_of_credit or cause == "http_402":
        return "the account's quota is used up, so every request would fail: add credit, or use another key"
    advice = None if reply.hit_quota else advice_on_access(cause, endpoint)
    if advice:
        return advice
    if cause in ("http_400", "http_404", "http_422") and listed_models and model not in listed_models:
        return f"it lists {', '.join(listed_models[:20])}, so check --model"
    if cause in NOT_THIS_API:
        return "check the URL, --api and --model"
    if cause == "http_413":
        return "raise the server's limit on a request's size, or send smaller inputs"
    if cause not in LENGTH_REFUSALS:
        return None
    if field := next((each for each in OPTIONAL_FIELDS if each in message), None):
        return f"""to leave that field out, give --extra-body '{{"{field}": null}}'"""
    return "check --api, --model, --output-tokens and any fields that were added; null in --extra-body removes a field"
