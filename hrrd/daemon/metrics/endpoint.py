"""The HTTP endpoint. Connections are few and short-lived, so idle or slow clients cannot crowd out a scrape."""

from __future__ import annotations

import contextlib
import gzip
import io
import ipaddress
import logging
import re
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

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder, gzip_accepted

from hrrd.config.destination import unusable_pem
from hrrd.errors import HrrdError
from hrrd.host.allowance import Allowance
from hrrd.host.threads import start_supervised

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 32
MAX_REQUEST_BYTES = 8 << 10
DEADLINE_S = 10.0
_BURST_S = 2.0
_ACCEPT_S = 0.0002  # what the listening thread spends on a connection
_OLDEST_ANSWER_S = 5
_LONGEST_PAUSE_S = 0.1
_TOO_LARGE = (
    b"HTTP/1.0 431 Request Header Fields Too Large\r\nContent-Type: text/plain\r\n\r\n"
    b"A request's line and headers may take at most %d bytes.\n" % MAX_REQUEST_BYTES
)

Headers = list[tuple[str, str]]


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
        raise unusable_pem(what, error) from None
    return context


class _Handler(BaseHTTPRequestHandler):
    """Answers one HTTP request."""

    server: Endpoint

    def handle(self) -> None:
        """http.server would take 6 MB of headers, and needs quadratic time for some."""
        head, line = b"", None
        while line not in (b"", b"\n", b"\r\n") and len(head) <= MAX_REQUEST_BYTES:
            head += (line := self.rfile.readline(MAX_REQUEST_BYTES + 1 - len(head)))
        if len(head) > MAX_REQUEST_BYTES:
            self.wfile.write(_TOO_LARGE)
            return
        self.rfile.close()
        self.rfile = io.BytesIO(head)
        self.handle_one_request()

    def do_GET(self) -> None:
        self.server.note_request(self.request)
        route = re.sub(r"^https?://[^/]*|[?#].*", "", self.path)
        if route == "/metrics":
            status, (headers, body) = 200, self._render()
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

    def _render(self) -> tuple[Headers, bytes]:
        compress = gzip_accepted(self.headers.get("Accept-Encoding", ""))
        content_type, body = self.server.render(self.request, self.headers.get("Accept", ""), compress=compress)
        return [("Content-Type", content_type), *([("Content-Encoding", "gzip")] if compress else [])], body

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
        self._rendering = threading.Lock()  # more at once would only take the interpreter from the drain
        self._repeated: dict[bool, tuple[float, tuple[str, bytes]]] = {}
        """The answer that is given past the allowance, compressed or not, with its time."""
        self._for_rendering, self._for_requests = Allowance(1, _BURST_S), Allowance(1, _BURST_S)
        self._this_request = threading.local()
        self._thread_slots = threading.BoundedSemaphore(2 * MAX_CONNECTIONS)  # one that was cut takes a moment to end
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
        time.sleep(min(_LONGEST_PAUSE_S, self._for_requests.debt_s))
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
        start_supervised("http", lambda: self.serve_forever(1.0))

    def limit_cpu(self, share: float) -> None:
        """Past half of it a scrape gets the last answer again, and past the other half connections wait."""
        for allowance in (self._for_rendering, self._for_requests):
            allowance.set_rate(share / 2)

    def render(self, connection: socket.socket, accept: str, *, compress: bool) -> tuple[str, bytes]:
        """The metrics, with their content type. Past the allowance that is plain text, which all scrapers take."""
        with self._rendering:
            if not self.is_open(connection):
                raise ConnectionAbortedError
            if self._for_rendering.left > 0:
                self._repeated.clear()  # a counter must never seem to fall
                return self._render_anew(accept, compress=compress)
            rendered_s, answer = self._repeated.get(compress, (0, None))
            if answer is None or time.monotonic() - rendered_s >= _OLDEST_ANSWER_S:
                self._repeated[compress] = (time.monotonic(), answer := self._render_anew("", compress=compress))
            return answer

    def _render_anew(self, accept: str, *, compress: bool) -> tuple[str, bytes]:
        start_s, (encode, content_type) = time.thread_time(), choose_encoder(accept)
        body = gzip.compress(encode(self.registry), 1) if compress else encode(self.registry)
        self._this_request.rendering_s = time.thread_time() - start_s
        self._for_rendering.spend(self._this_request.rendering_s)
        return content_type, body

    def note_request(self, connection: socket.socket) -> None:
        with self._lock:
            if connection in self._connections:
                self._connections[connection] = (True, self._connections[connection][1])

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            if len(self._connections) >= MAX_CONNECTIONS:  # drop the oldest that has not even asked
                self._cut(min(self._connections, key=self._connections.__getitem__))
            self._connections[request] = (False, time.monotonic())
        self._thread_slots.acquire()
        try:
            super().process_request(request, client_address)
        except RuntimeError:  # no thread could be started
            self._thread_slots.release()
            self.shutdown_request(request)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        self._this_request.rendering_s = 0
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._thread_slots.release()
            self._for_requests.spend(_ACCEPT_S + time.thread_time() - self._this_request.rendering_s)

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
