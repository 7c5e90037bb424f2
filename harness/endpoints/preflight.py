"""One small request before the load, so that a wrong key, model or path is one clear message."""

import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from time import monotonic
from urllib.parse import urlsplit

from msgspec.structs import replace

from harness.apis.route import Route
from harness.endpoints.client import ControlClient
from harness.endpoints.discovery import ListedModel, find_routes, key_advice
from harness.endpoints.metrics import Metrics, find_metrics
from harness.endpoints.spec import Spec
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.generator.jobs import LoadPlan, Share
from harness.generator.reply import Fault, Reply
from harness.generator.requests import prepare
from harness.options import Options
from harness.servers.catalog import read_metrics_table
from harness.traffic.rows import RequestClass, Texts, as_text
from harness.traffic.timing import Timing

PROMPT_TOKENS, OUTPUT_TOKENS = 8, 16
LONGEST_WAIT_S = 30
NOT_THIS_API = ("malformed_reply", "empty_reply", "http_405", "http_415", "http_501")


def preflight(label: str, client: ControlClient, route: Route, listed: Sequence[ListedModel], options: Options) -> None:
    """A fault that load could cause, such as a 503 or a timeout, is left for the run to count."""
    if not (fault := _send_one(client, route, options)):
        return
    known = [model.id for model in listed]
    if fault.cause in ("http_401", "http_403"):
        fix = key_advice(client)
    elif fault.cause in ("http_400", "http_404", "http_422") and known and route.model not in known:
        fix = f"it lists {', '.join(known[:20])}, so check --model"
    elif fault.cause in NOT_THIS_API or fault.cause.startswith(("http_404", "http_3")):
        fix = "check the URL, --api and --model"
    elif fault.cause in ("http_400", "http_413", "http_422"):
        fix = "check --api, --model, and any fields that were added"
    else:
        return
    message = client.endpoint.excerpt(fault.message).strip() or "no message"
    answer = fault.cause.removeprefix("http_").replace("_", " ")
    raise InputError(
        f"{label} answered a first request to {route.path.partition('?')[0]} with {answer} ({message}): {fix}"
    )


def _send_one(client: ControlClient, route: Route, options: Options) -> Fault | None:
    """By the same code that makes and reads the timed requests."""
    endpoint, url = client.endpoint, urlsplit(client.endpoint.origin)
    inputs, timeout_s = options.request.inputs_per_request, min(options.timeout_s, LONGEST_WAIT_S)
    # Small, but like the load where a server may insist: the user's own prompts, and no fewer tokens than min_tokens.
    own, least = route.prompts, endpoint.extra_body.get("min_tokens")
    shortest = (
        replace(own, prompts=[min(own.prompts, key=lambda each: len(as_text(each)))])
        if isinstance(own, Texts)
        else None
    )
    output_tokens = max(
        min(options.lengths.output_tokens or OUTPUT_TOKENS, OUTPUT_TOKENS), least if isinstance(least, int) else 1
    )
    plan = LoadPlan(
        endpoint=endpoint,
        trial_id="preflight",
        routes=[replace(route, prompts=shortest)],
        timing=Timing(0, 0, 0),
        timeout_s=timeout_s,
        inputs_per_request=inputs,
    )
    [(_, request)] = prepare(plan, [[(0, PROMPT_TOKENS, output_tokens, 0, 0)] * inputs], Share())
    reply, deadline_s = Reply(request.protocol), monotonic() + timeout_s
    with suppress(OSError), ExitStack() as stack:
        connection = stack.enter_context(socket.create_connection(endpoint.address, timeout_s))
        if url.scheme == "https":
            connection = stack.enter_context(
                endpoint.tls_context().wrap_socket(connection, server_hostname=url.hostname)
            )
        connection.sendall(request.payload)
        while not reply.ended and monotonic() < deadline_s:
            reply.feed(connection.recv(65_536), 0)
    return reply.fault


def check_server(
    target: Target, spec: Spec, client: ControlClient, classes: Sequence[RequestClass], options: Options
) -> Metrics | None:
    """The first request comes before the metrics, as some servers have none until then."""
    routes, listed = find_routes(target, spec, client, classes, options.request.inputs_per_request)
    location, by_model = spec.location, {route.model: route for route in routes}.values()
    for route in by_model:
        preflight(target.label, client, route, listed, options)
    usual = "/monitoring/prometheus/metrics" if location.api == "tf-serving" else "/metrics"
    guesses = list(dict.fromkeys([location.root.rstrip("/") + usual, usual]))
    stats_paths = [
        f"{location.model_path(each.api, each.model)}/stats" for each in by_model if each.api.startswith("kserve")
    ]
    own_table = read_metrics_table(Path(spec.metrics_table)) if spec.metrics_table else None
    return find_metrics(client, spec.metrics_urls, guesses, stats_paths, own_table)
