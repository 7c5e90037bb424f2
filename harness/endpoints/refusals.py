"""What to tell the user when a server refuses a request before the load."""

from collections.abc import Sequence

from harness.apis.endpoint import Endpoint
from harness.generator.faults import Fault
from harness.generator.reply import Reply

LENGTH_REFUSALS = (400, 413, 422)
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


def http_status(fault: Fault) -> int | None:
    """The status that an HTTP server gave, or would have given in place of a gRPC status."""
    code = fault.cause.removeprefix("http_")
    return int(code) if code.isdecimal() else HTTP_STATUSES.get(fault.cause)


def answer_of(fault: Fault, endpoint: Endpoint) -> str:
    message = endpoint.excerpt(fault.message).strip() or "no message"
    return f"{fault.cause.removeprefix('http_').replace('_', ' ')} ({message})"


def advice_on_access(status: int | None, endpoint: Endpoint) -> str | None:
    """For a refusal that any route of the server would give."""
    if status == 407:
        return "the proxy wants a login: give it as in --proxy http://user:password@proxy:3128"
    if status in (401, 403):
        return endpoint.key_advice
    return "bench follows no redirect, so give the URL that it leads to" if status in range(300, 400) else None


def advice_for(reply: Reply, endpoint: Endpoint, model: str, listed_models: Sequence[str]) -> str | None:
    """None if the fault is one that load can cause, such as overload, and so no reason to stop."""
    assert reply.fault
    status = http_status(reply.fault)
    if reply.is_out_of_credit or status == 402:
        return "the account's quota is used up, so every request would fail: add credit, or use another key"
    if not reply.hit_quota and (advice := advice_on_access(status, endpoint)):
        return advice
    if status in (400, 404, 422) and listed_models and model not in listed_models:
        return f"it lists {', '.join(listed_models[:20])}, so check --model"
    if status in (404, 405, 415, 501) or reply.fault.cause in ("malformed_reply", "empty_reply"):
        return "check the URL, --api and --model"
    if status == 413:
        return "raise the server's limit on a request's size, or send smaller inputs"
    if status not in LENGTH_REFUSALS:
        return None
    if field := next((each for each in OPTIONAL_FIELDS if each in reply.fault.message), None):
        return f"""to leave that field out, give --extra-body '{{"{field}": null}}'"""
    return "check --api, --model, --output-tokens and any fields that were added; null in --extra-body removes a field"
