"""Make a target ready for load: start the reference server, or find the model behind a URL."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import msgspec
from msgspec import Struct

from harness.errors import InputError, TargetError
from harness.experiment.options import RequestOptions
from harness.experiment.processes import Child, Cores, started
from harness.experiment.target import ReferenceTarget, UrlTarget
from harness.load.plan import Endpoint
from targets.settings import Launch

START_TIMEOUT_S = 300
HTTP_TIMEOUT_S = 10


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


def untimed_client(headers: dict[str, str]) -> httpx.Client:
    # No proxy, as for the timed requests; and no idle connection for a server to drop under a poll.
    verify = httpx.create_ssl_context()
    limits = httpx.Limits(keepalive_expiry=2)
    return httpx.Client(headers=headers, timeout=HTTP_TIMEOUT_S, trust_env=False, verify=verify, limits=limits)


def reach(target: UrlTarget, request: RequestOptions) -> Endpoint:
    """Check that something answers, and settle the model."""
    endpoint = _endpoint(target.base_url, request.model or "", request, request.headers)
    try:
        with untimed_client(request.headers) as http:
            response = http.get(f"{target.base_url}/models")
    except httpx.HTTPError as error:
        cause = endpoint.redact(str(error))
        raise TargetError(f"{target.label} does not answer: {cause}; check the URL, and that it is up") from None
    if request.model:
        return endpoint
    if response.status_code in (401, 403):
        raise InputError(f"{target.label} answered {response.status_code}: give --header 'Authorization: Bearer KEY'")
    try:
        models = [model.id for model in msgspec.json.decode(response.content, type=_Models).data]
    except (UnicodeDecodeError, msgspec.DecodeError):
        models = []
    if len(models) != 1:
        listed = f"lists {', '.join(models[:20])}" if models else f"lists no model (HTTP {response.status_code})"
        raise InputError(f"{target.base_url}/models {listed}: name one with --model")
    return msgspec.structs.replace(endpoint, model=models[0])


@contextmanager
def reference_server(
    target: ReferenceTarget, request: RequestOptions, cores: Cores, log_path: Path, tick: Callable[[], None]
) -> Iterator[tuple[Endpoint, Child]]:
    launch = Launch(target.deployment, front_cpus=cores.front, engine_cpus=cores.engine, exit_with_stdin=True)
    with started(launch.command(), log_path) as server:
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while (line := server.read_line(0.25)) is None and time.monotonic() < deadline_s:
            tick()
        if not line:
            if line is not None and server.process.wait() == 2:
                raise InputError(f"{target.label}: {server.log_tail()[-1].removeprefix('error: ')}")
            raise TargetError("\n".join([f"{target.label} never came up; {log_path} ends:", *server.log_tail()]))
        yield _endpoint(f"{line.decode().strip()}/v1", target.deployment.common.model, request, {}), server


def _endpoint(base_url: str, model: str, request: RequestOptions, headers: dict[str, str]) -> Endpoint:
    return Endpoint(
        base_url=base_url,
        model=model,
        api=request.api,
        stream=request.stream,
        ignore_eos=request.ignore_eos,
        headers=headers,
        extra_body=request.extra_body,
    )
