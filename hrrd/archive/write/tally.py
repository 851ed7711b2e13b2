"""The sums over all of a store's processes."""

from __future__ import annotations

import threading
import time

_REPORTED_FOR_S = 30.0


class StoreTally:
    """Counts what waits and what was lost. Any thread may use it."""

    def __init__(self) -> None:
        self.waiting_bytes = self.dropped_samples = self.failures = 0
        self._latest_loss: tuple[float, str] | None = None
        self._lock = threading.Lock()

    @property
    def recent_loss(self) -> str | None:
        """Why data was lost in the last half minute, if any was."""
        loss = self._latest_loss
        return loss[1] if loss and time.monotonic() - loss[0] < _REPORTED_FOR_S else None

    def add_waiting(self, size: int) -> None:
        with self._lock:
            self.waiting_bytes += size

    def add_loss(self, samples: int, reason: str) -> None:
        with self._lock:
            self.dropped_samples += samples
            self._latest_loss = (time.monotonic(), reason)

    def add_failure(self) -> None:
        with self._lock:
            self.failures += 1
