"""One small request before the load, so that a wrong key, model or path gives one clear error."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from harness.apis.base import ListedModel
from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.endpoints.blocking import exchange
from harness.errors import InputError
from harness.generator.jobs import LoadPlan, Share
from harness.generator.reply import Reply
from harness.generator.requests import Requests
from harness.settings import Plan
from harness.traffic.rows import Texts, as_text
from harness.traffic.timing import Timing

PROMPT_TOKENS, OUTPUT_TOKENS = 8, 16
LONGEST_WAIT_S = 30
NOT_THIS_API = ("malformed_reply", "empty_reply", "http_405", "http_415", "http_501")
HTTP_STATUSES = {
    "grpc_invalid_argument": 400,
    "grpc_unauthenticated": 401,
    "grpc_permission_denied": 403,
    "grpc_not_found": 404,
    "grpc_unimplemented": 501,
    "grpc_unavailable": 503,
}


def send_first_request(
    label: str, endpoint: Endpoint, route: Route, listed: Sequence[ListedModel], plan: Plan
) -> Reply:
    """Raise `InputError` if the reply shows a mistake. A fault that load can cause, such as a 503, is not one."""
    # The request is small, but a server may insist on the user's own prompts.
    own = route.prompts
    shortest = (
        replace(own, prompts=[min(own.prompts, key=lambda each: len(as_text(each)))])
        if isinstance(own, Texts)
        else None
    )
    output_tokens = min(plan.output_tokens, OUTPUT_TOKENS) if isinstance(plan.output_tokens, int) else OUTPUT_TOKENS
    reply = send_one(endpoint, replace(route, prompts=shortest), output_tokens, plan)
    if not (fault := reply.fault):
        return reply
    known, cause = [model.id for model in listed], http_cause(fault.cause)
    if cause in ("http_401", "http_403"):
        fix = endpoint.key_advice
    elif cause in ("http_400", "http_404", "http_422") and known and route.model not in known:
        fix = f"it lists {', '.join(known[:20])}, so check --model"
    elif cause in NOT_THIS_API or cause.startswith(("http_404", "http_3")):
        fix = "check the URL, --api and --model"
    elif cause in ("http_400", "http_413", "http_422"):
        fix = "check --api, --model, and any fields that were added"
    else:
        return reply
    message = endpoint.excerpt(fault.message).strip() or "no message"
    answer = fault.cause.removeprefix("http_").replace("_", " ")
    raise InputError(
        f"{label} answered a first request to {route.path.partition('?')[0]} with {answer} ({message}): {fix}"
    )


def send_one(endpoint: Endpoint, route: Route, output_tokens: int, plan: Plan) -> Reply:
    """The request is built and parsed by the same code as the timed requests."""
    inputs, timeout_s = plan.inputs_per_request, min(plan.timeout_s, LONGEST_WAIT_S)
    if isinstance(least := endpoint.extra_body.get("min_tokens"), int):
        output_tokens = max(output_tokens, least)
    load_plan = LoadPlan(
        endpoint=endpoint,
        trial_id="preflight",
        routes=[route],
        timing=Timing(0, 0, 0),
        timeout_s=timeout_s,
        inputs_per_request=inputs,
    )
    [(_, request)] = Requests(load_plan).scheduled([[(0, PROMPT_TOKENS, output_tokens, 0, 0, 1)] * inputs], Share())
    reply = request.new_reply()
    with suppress(OSError):
        exchange(endpoint, request.payload, reply, timeout_s)
    return reply


def http_cause(cause: str) -> str:
    """The cause that an HTTP server would have given for a gRPC status. Any other cause stays as it is."""
    return f"http_{HTTP_STATUSES[cause]}" if cause in HTTP_STATUSES else cause
