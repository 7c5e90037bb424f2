"""What a first reply shows of a router: which one it is, and the header in which it names the replica."""

import re
import socket
from collections.abc import Mapping
from functools import cache

from msgspec.structs import replace

from harness.apis.endpoint import Endpoint
from harness.apis.replica_names import is_address, last_replica_in
from harness.endpoints.client import ControlClient
from harness.errors import InputError, NoResponse
from harness.servers.routers import Router, known_routers, usual_replica_headers

MAX_LISTED_HEADERS = 30


def recognise_router(headers: Mapping[bytes, bytes], client: ControlClient) -> Router | None:
    """One router may be built on another, or stand behind it. The one that chooses among models' replicas wins."""

    @cache
    def text_at(path: str) -> str:
        try:
            return client.request(path).body.decode(errors="replace")
        except NoResponse:
            return ""

    texts = {name.decode(errors="replace"): value.decode(errors="replace") for name, value in headers.items()}
    for router in sorted(known_routers().values(), key=lambda each: each.is_general):
        if not any(name in texts and re.search(pattern, texts[name]) for name, pattern in router.signs.items()):
            continue
        if all(re.search(pattern, text_at(path)) for path, pattern in router.routes.items()):
            return router
    return None


def has_several_servers(endpoint: Endpoint) -> bool:
    """Whether the host's name stands for several."""
    if endpoint.proxy:
        return False
    try:
        listed = socket.getaddrinfo(*endpoint.address, type=socket.SOCK_STREAM)
    except OSError:
        return False
    addresses = {(family, address) for family, *_, address in listed}
    return len(addresses) > len({family for family, _ in addresses})


def with_replica_header(label: str, endpoint: Endpoint, headers: Mapping[bytes, bytes]) -> Endpoint:
    """`headers` are those of a reply that succeeded."""
    given = endpoint.replica_header
    candidates = [given] if given else usual_replica_headers()
    found = next((name for name in candidates if headers.get(name.encode())), None)
    if given and not found:
        names = b", ".join(list(headers)[:MAX_LISTED_HEADERS]).decode(errors="replace")
        cause = f"a first reply of {label} has no header {given}, only {endpoint.excerpt(names)}"
        raise InputError(f"{cause}: have the router add it, or leave out --replica-header")
    if not found:
        return endpoint
    has_addresses = is_address(last_replica_in(headers[found.encode()]))
    return replace(endpoint, replica_header=found, replicas_are_addresses=has_addresses)
