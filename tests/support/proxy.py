"""An HTTP proxy in threads. It tunnels and forwards only to loopback, and wants the login `ann` with `PASSWORD`."""

import base64
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

PASSWORD = "proxy-hunter2"
LOGIN = b"Basic " + base64.b64encode(f"ann:{PASSWORD}".encode())


@contextmanager
def proxy_server():
    """Yields its address, and the first line of each connection that it passed on."""
    seen = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError, ValueError):
                data = self.request.recv(2**16)
                method, place, _ = data.decode(errors="replace").split(" ", 2)
                if LOGIN not in data:
                    return self.request.sendall(b"HTTP/1.1 407 No\r\ncontent-length: 0\r\n\r\n")
                seen.append((method, place))
                url = urlsplit(f"//{place}" if method == "CONNECT" else place)
                with socket.create_connection(("127.0.0.1", url.port)) as server:
                    if method == "CONNECT":
                        self.request.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
                    else:
                        server.sendall(data.replace(f" http://{url.netloc}".encode(), b" "))
                    self.relay(server, f" http://{url.netloc}".encode())
            return None

        def relay(self, server, origin):
            for each in (server, self.request):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([server, self.request], [], [])[0]:
                    if not (data := source.recv(2**16)):
                        return
                    (self.request if source is server else server).sendall(data.replace(origin, b" "))

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.server_address[1]}", seen
        finally:
            listener.shutdown()
