"""A stand-in for Pyroscope and for a Collector, which keeps to their documented limits."""

import gzip
import socket
import subprocess
import threading
import time
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from hrrd.archive import open_archive
from tests.push import wire
from tests.support import wait_for

PUSH, OTLP = "/push.v1.PusherService/Push", "/v1development/profiles"
HOUR_NS = 3600 * 10**9


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        answer = self.server.answer(Request(self.path, {k.lower(): v for k, v in self.headers.items()}, body))
        if answer is None:
            self.close_connection = True
            return
        status, headers, text = answer
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(text)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass


class StandInStore(ThreadingHTTPServer):
    """`script` has the next answers, as (status, headers, body). `on_stored` is called before a good one is given.

    While `is_down`, it hangs up on every request. `faults` are the rules that requests broke.
    """

    daemon_threads = True

    def __init__(self, tls=None, max_age_ns=HOUR_NS):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests, self.profiles, self.faults, self.script = [], [], [], deque()
        self.is_down, self.on_stored, self.max_age_ns = False, lambda: None, max_age_ns
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        assert self.faults == []

    def handle_error(self, *_):
        """A pusher that is killed leaves a broken connection."""

    def answer(self, request):
        self.requests.append(request)
        if self.is_down:
            return None
        if self.script:
            return self.script.popleft()
        try:
            profiles = self._read(request)
        except Exception as error:
            self.faults.append(repr(error))
            return 400, {}, repr(error).encode()
        self.profiles += profiles
        self.on_stored()
        return 200, {}, b""

    def _read(self, request):
        if request.path.endswith(PUSH):
            assert request.headers["content-type"] == "application/proto"
            profiles, now_ns = list(wire.read_push(request.body)), time.time_ns()
            assert all(now_ns - self.max_age_ns < one.start_ns < now_ns + HOUR_NS // 6 for one in profiles), "its age"
            return profiles
        assert request.headers["content-type"] == "application/x-protobuf"
        assert request.headers["otlp-profiles-development-version"] == "1"
        return list(wire.read_otlp(request.body))

    def stacks(self, profile_type=wire.CPU):
        return sum((one.stacks for one in self.profiles if one.type == profile_type), Counter())

    def totals(self):
        """The nanoseconds on and off the CPU."""
        return tuple(sum(p.stacks.total() for p in self.profiles if p.type == t) for t in (wire.CPU, wire.OFF_CPU))


def archive_totals(path, **times):
    with open_archive(path) as archive:
        processes = archive.processes()
        on_cpu_ns = sum(int(process.samples(**times).weight.sum()) for process in processes)
        return on_cpu_ns, sum(int(process.waits(**times).weight_ns.sum()) for process in processes)


def pusher_of(daemon):
    words = ["pgrep", "-P", str(daemon.process.pid), "-x", "hrrd-push"]
    return int(wait_for(lambda: subprocess.run(words, capture_output=True).stdout, "the pusher"))


def closed_port():
    """A socket whose port refuses connections, and which nothing else can take meanwhile."""
    (holder := socket.socket()).bind(("127.0.0.1", 0))
    return holder
