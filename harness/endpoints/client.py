"""Untimed requests to a target: its models, health and telemetry."""

from contextlib import closing
from http.cookiejar import CookieJar, DefaultCookiePolicy
from time import monotonic

import httpx
import msgspec

from harness.apis.base import KindT, Response, redirection
from harness.apis.endpoint import Endpoint
from harness.errors import NoResponse

TIMEOUT_S = 10
MAX_RESPONSE_BYTES = 64 * 2**20


class ControlClient:
    """Like the generator, it ignores the environment's proxy and follows no redirect.

    It sends headers only to the target's own origins.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._clients: dict[str, httpx.Client] = {}

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def request(self, place: str, method: str = "GET", timeout_s: float = TIMEOUT_S, json: object = None) -> Response:
        """`place` is a URL, or a path on the target's origin."""
        deadline_s = monotonic() + timeout_s
        body = bytearray()
        try:
            url, headers = self._url_and_headers(place)
            client = self._client(url.scheme)
            request = client.build_request(method, url, headers=headers, timeout=timeout_s, json=json)
            with closing(client.send(request, stream=True)) as response:
                if response.has_redirect_location:
                    message = self.endpoint.redact(redirection(response.headers["location"]))
                    return Response(response.status_code, message.encode())
                for part in response.iter_bytes():
                    body += part
                    if len(body) > MAX_RESPONSE_BYTES or monotonic() > deadline_s:
                        raise NoResponse("its response does not end")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise NoResponse(self.endpoint.redact(str(error) or type(error).__name__)) from None
        return Response(response.status_code, self.endpoint.without_keys(bytes(body)))

    def read(self, place: str, kind: type[KindT], method: str = "GET", json: object = None) -> KindT | None:
        """Return the JSON response as `kind`, or None if there is no such response."""
        try:
            status, body = self.request(place, method, json=json)
            return msgspec.json.decode(body, type=kind, strict=False) if status == 200 else None
        except (NoResponse, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None

    def _url_and_headers(self, place: str) -> tuple[httpx.URL, dict[str, str]]:
        endpoint = self.endpoint
        if "://" not in place:
            return httpx.URL(endpoint.origin + endpoint.with_query(place)), endpoint.headers
        url = httpx.URL(place)
        origins = map(httpx.URL, endpoint.origins or [endpoint.origin])
        if not any((url.scheme, url.netloc) == (each.scheme, each.netloc) for each in origins):
            return url, {}
        if endpoint.origins:
            url = httpx.URL(endpoint.with_query(place))
        return url, endpoint.headers

    def _client(self, scheme: str) -> httpx.Client:
        if scheme not in self._clients:
            self._clients[scheme] = httpx.Client(
                verify=scheme == "https" and self.endpoint.tls_context(),
                proxy=self.endpoint.proxy,
                trust_env=False,
                # Cookies ignore ports, so one could leak a login to another origin.
                cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
                limits=httpx.Limits(keepalive_expiry=2),  # shorter than servers' own, so that none closes it mid-poll
            )
        return self._clients[scheme]
