"""Make a target ready for load: start the reference server, or reach a URL, and settle its models."""

import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx
import msgspec
from msgspec import Struct

from harness.errors import InputError, TargetError
from harness.experiment.options import RequestOptions
from harness.experiment.processes import Child, Cores, started
from harness.experiment.target import ReferenceTarget, Target, UrlTarget
from harness.load.endpoint import Endpoint
from harness.load.plan import Route
from harness.traffic.rows import RequestClass
from targets.settings import Launch

START_TIMEOUT_S = 900
"""Time to download a model."""
HTTP_TIMEOUT_S = 10


class ListedModel(Struct):
    id: str
    root: str | None = None
    kind: str | None = None
    """Only the reference server says."""


class _Models(Struct):
    data: list[ListedModel]


def untimed_client(endpoint: Endpoint) -> httpx.Client:
    # Like the timed requests, it trusts the system's authorities and uses no proxy.
    verify = ssl.create_default_context() if endpoint.base_url.startswith("https:") else False
    limits = httpx.Limits(keepalive_expiry=2)  # before a server would drop the connection under a poll
    return httpx.Client(headers=endpoint.headers, timeout=HTTP_TIMEOUT_S, trust_env=False, verify=verify, limits=limits)


def endpoint_at(base_url: str, request: RequestOptions, with_headers: bool) -> Endpoint:
    return Endpoint(
        base_url=base_url,
        stream=request.stream,
        ignore_eos=request.ignore_eos,
        headers=request.headers if with_headers else {},
        extra_body=request.extra_body,
    )


def list_models(label: str, endpoint: Endpoint) -> list[ListedModel]:
    """Also shows that something answers. A server need not list its models."""
    try:
        with untimed_client(endpoint) as http:
            response = http.get(f"{endpoint.base_url}/models")
        return msgspec.json.decode(response.content, type=_Models).data
    except httpx.HTTPError as error:
        cause = endpoint.redact(str(error))
        raise TargetError(f"{label} does not answer: {cause}; check the URL, and that it is up") from None
    except (UnicodeDecodeError, msgspec.DecodeError):
        if response.status_code == 401:
            raise InputError(f"{label} answered 401: give its key, as --header 'Authorization: Bearer KEY'") from None
        return []


def routes_for(
    target: Target, listed: Sequence[ListedModel], classes: Sequence[RequestClass], request: RequestOptions
) -> list[Route]:
    """The model and API of each of a profile's length classes."""
    kinds = {model.id: model.kind for model in listed}
    names = ", ".join(list(kinds)[:20]) or "no model"
    is_url = isinstance(target, UrlTarget)
    default = (request.model if is_url else None) or (listed[0].id if len(listed) == 1 else None)
    api = request.api or (target.api if isinstance(target, UrlTarget) else None)
    routes = []
    for length_class, own, prompts in classes:
        if not (model := own or default):
            fix = "name one with --model" if is_url else "use a profile that names them, such as two-models"
            raise InputError(f"{target.label} lists {names}: {fix}")
        if not is_url and model not in kinds:
            raise InputError(
                f"the profile asks for the model {model}, and {target.label} has {names}: use a setup file"
            )
        routes.append(
            Route(length_class, model, api or ("embeddings" if kinds.get(model) == "encoder" else "chat"), prompts)
        )
    is_settled = api or is_url or all(kinds.values())  # the reference server tells its models' kinds once it is up
    if request.inputs_per_request > 1 and is_settled:
        if any(route.api == "chat" for route in routes):
            raise InputError(
                "a chat request has one input: with --inputs-per-request, give --api embeddings or completions"
            )
        if not is_url and any(route.api == "completions" for route in routes):
            raise InputError("the reference server takes several inputs only for embeddings: give --model tiny-encoder")
    return routes


@contextmanager
def reference_server(
    target: ReferenceTarget, cores: Cores, log_path: Path, tick: Callable[[], None]
) -> Iterator[tuple[str, Child]]:
    """Gives its base URL."""
    launch = Launch(target.setup, front_cpus=cores.front, engine_cpus=cores.engine, exit_with_stdin=True)
    with started(launch.command(), log_path) as server:
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while (line := server.read_line(0.25)) is None and time.monotonic() < deadline_s:
            tick()
        if not line:
            if line is not None and server.process.wait() == 2:
                raise InputError(f"{target.label}: {server.log_tail()[-1].removeprefix('error: ')}")
            raise TargetError("\n".join([f"{target.label} never came up; {log_path} ends:", *server.log_tail()]))
        yield f"{line.decode().strip()}/v1", server
