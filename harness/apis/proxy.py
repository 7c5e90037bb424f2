"""An HTTP proxy. Plain HTTP requests are handed to it, and TLS and gRPC go through a tunnel."""

from base64 import b64encode
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from harness.errors import InputError

MAX_HEAD_BYTES = 2**16


class Proxy(NamedTuple):
    address: tuple[str, int]
    headers: dict[str, str]
    """These hold its password, if it has one."""

    @classmethod
    def at(cls, url: str) -> "Proxy":
        """The error leaves out the URL, which may hold a password."""
        try:
            parts = urlsplit(url)
            address = parts.hostname or "", parts.port or 80
        except ValueError:
            parts = None
        if not parts or parts.scheme != "http" or not address[0] or parts.path.strip("/") or parts.query:
            raise InputError(
                "the proxy must be an http:// URL, like http://proxy:3128 or http://user:password@proxy:3128"
            )
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        headers = {"proxy-authorization": f"Basic {b64encode(login.encode()).decode()}"} if parts.username else {}
        return cls(address, headers)

    def tunnel_request(self, host: str, port: int) -> bytes:
        place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        lines = [f"CONNECT {place} HTTP/1.1", f"host: {place}"]
        lines += [f"{name}: {value}" for name, value in self.headers.items()]
        return "\r\n".join([*lines, "", ""]).encode()


def after_tunnel_reply(received: bytes, is_closed: bool) -> bytes | None:
    """Return what followed the proxy's consent, or None if its reply is not whole yet. Raises if it refused."""
    head, separator, rest = received.partition(b"\r\n\r\n")
    if not (separator or is_closed or len(received) > MAX_HEAD_BYTES):
        return None
    status = head.partition(b"\r\n")[0].partition(b" ")[2].decode(errors="replace")
    if not (separator and status.startswith("2")):
        raise OSError(f"the proxy refused a tunnel: {status[:100] or 'it gave no reply'}")
    return rest
