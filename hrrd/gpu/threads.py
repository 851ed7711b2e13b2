"""The threads on which GPUs are read."""

from __future__ import annotations

import threading
import time

from hrrd.host.faults import contain_faults
from hrrd.host.threads import start_thread


class PeriodicThread:
    """A thread that does one step at a steady rate, and at once when asked."""

    def __init__(self, name: str, interval_s: float) -> None:
        self._name = name
        self._interval_s = interval_s
        self._wake = threading.Event()
        self._request: threading.Event | None = None
        self._request_lock = threading.Lock()
        self.has_stopped = False
        self._thread: threading.Thread | None = None

    def step(self, forced: bool) -> None:
        raise NotImplementedError

    def next_interval_s(self) -> float:
        return self._interval_s

    def finish(self) -> None:
        """Runs on the thread, last of all."""

    def start(self) -> None:
        self._thread = start_thread(self._name, self._run)

    def request(self) -> threading.Event:
        """Ask for a step now. The event is set when one that began after this call has ended."""
        with self._request_lock:
            done = self._request = self._request or threading.Event()
        self._wake.set()
        return done

    def stop(self) -> None:
        self.has_stopped = True
        self._wake.set()

    def join(self, timeout_s: float) -> None:
        if self._thread:
            self._thread.join(max(timeout_s, 0))

    def _run(self) -> None:
        due = time.monotonic()
        try:
            while not self.has_stopped:
                with self._request_lock:
                    request, self._request = self._request, None
                with contain_faults(f"the thread {self._name}"):
                    self.step(request is not None)
                if request:
                    request.set()
                now = time.monotonic()
                if due <= now:  # missed steps are not made up
                    interval_s = self.next_interval_s()
                    due += interval_s * (1 + (now - due) // interval_s)
                self._wake.wait(due - now)
                self._wake.clear()
        finally:
            self.finish()
