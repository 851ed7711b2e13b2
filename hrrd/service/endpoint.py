"""The HTTP endpoint. Connections are few and short-lived, so idle or slow clients cannot crowd out a scrape."""

from __future__ import annotations

import contextlib
import logging
import socket
import socketserver
import sys
import threading
import time
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler

from hrrd.errors import HrrdError

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 32
DEADLINE_S = 10.0


class _Handler(MetricsHandler):
    server: Endpoint

    def do_GET(self) -> None:
        self.server.note_request(self.request)
        if urlsplit(self.path).path == "/metrics":
            self.registry = self.server.registry
            super().do_GET()
        else:
            self.send_error(404, explain="The metrics are at /metrics.")


class Endpoint(socketserver.ThreadingTCPServer):
    """Binds at once, so that a taken port is found before anything else starts; answers after `start`."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        self.registry = registry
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
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(1.0,), name="http", daemon=True).start()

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
            connection.shutdown(socket.SHUT_RDWR)
