"""The HTTP endpoint. Connections are few and short-lived, so idle or slow clients cannot crowd out a scrape."""

from __future__ import annotations

import contextlib
import gzip
import ipaddress
import logging
import select
import socket
import socketserver
import ssl
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder, gzip_accepted

from hrrd.errors import HrrdError, UsageError
from hrrd.host.threads import start_thread

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 32
DEADLINE_S = 10.0


def tls_context(certificate: str | None, key: str | None, client_ca: str | None) -> ssl.SSLContext | None:
    if certificate is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    what = f"the certificate {certificate} with the key {key or 'in it'}"
    try:
        context.load_cert_chain(certificate, key, password="")  # or OpenSSL would prompt for one
        if client_ca:
            what, context.verify_mode = f"the authorities in {client_ca}", ssl.CERT_REQUIRED
            context.load_verify_locations(client_ca)
    except OSError as error:
        reason = "they must be PEM, match and have no passphrase" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(f"cannot load {what}: {reason}") from None
    return context


class _Handler(BaseHTTPRequestHandler):
    """Answers one HTTP request."""

    server: Endpoint

    def do_GET(self) -> None:
        self.server.note_request(self.request)
        route = urlsplit(self.path).path
        if route == "/metrics":
            with self.server.rendering:  # more at once would only take the interpreter from the drain
                status, headers, body = self._render()
        elif route == "/healthz":
            status, body = self.server.check_health()
            headers = [("Content-Type", "application/json")]
        else:
            status, headers, body = 404, [("Content-Type", "text/plain")], b"The routes are /metrics and /healthz.\n"
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", str(len(body)))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _render(self) -> tuple[int, list[tuple[str, str]], bytes]:
        if not self.server.is_open(self.request):
            raise ConnectionAbortedError
        encode, content_type = choose_encoder(self.headers.get("Accept", ""))
        headers, body = [("Content-Type", content_type)], encode(self.server.registry)
        if gzip_accepted(self.headers.get("Accept-Encoding", "")):
            return 200, [*headers, ("Content-Encoding", "gzip")], gzip.compress(body, 1)
        return 200, headers, body

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not worth a line each."""


class Endpoint(socketserver.ThreadingTCPServer):
    """Binds at once, so that a taken port is found before anything else starts; answers after `start`."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256

    def __init__(
        self, host: str, port: int, registry: CollectorRegistry, check_health: Callable[[], tuple[int, bytes]]
    ) -> None:
        self.registry, self.check_health = registry, check_health
        self._tls: ssl.SSLContext | None = None
        self.rendering = threading.Lock()
        self._lock = threading.Lock()
        self._connections: dict[socket.socket, tuple[bool, float]] = {}
        try:
            self.address_family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            super().__init__(address, _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise HrrdError(f"cannot listen on {host}:{port}: {reason}; choose another with --listen") from None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"{'https' if self._tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    def get_request(self) -> tuple[socket.socket, Any]:
        """The handshake is left to the connection's own thread, where the deadline applies to it too."""
        connection, address = super().get_request()
        if self._tls:
            connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, address

    def is_open(self, connection: socket.socket) -> bool:
        """False once it has been cut, or the client has reset it."""
        poller = select.poll()
        poller.register(connection, 0)
        return connection in self._connections and not poller.poll(0)

    def set_tls(self, context: ssl.SSLContext | None) -> None:
        """For the connections that come from now on."""
        self._tls = context

    def start(self) -> None:
        start_thread("http", lambda: self.serve_forever(1.0))

    def note_request(self, connection: socket.socket) -> None:
        with self._lock:
            if connection in self._connections:
                self._connections[connection] = (True, self._connections[connection][1])

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            if len(self._connections) >= MAX_CONNECTIONS:  # drop the oldest that has not even asked
                self._cut(min(self._connections, key=self._connections.__getitem__))
            self._connections[request] = (False, time.monotonic())
        super().process_request(request, client_address)

    def service_actions(self) -> None:
        with self._lock:
            for connection, (_, opened_s) in list(self._connections.items()):
                if time.monotonic() - opened_s > DEADLINE_S:
                    self._cut(connection)

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._connections.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that goes away is not worth a line in the log."""
        if not isinstance(sys.exc_info()[1], OSError):
            log.exception("A request failed")

    def _cut(self, connection: socket.socket) -> None:
        del self._connections[connection]
        with contextlib.suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath TLS, which another thread is using
