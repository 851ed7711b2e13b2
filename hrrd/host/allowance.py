"""A token bucket, for work that may come in bursts but must stay under a rate."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable


class Allowance:
    """Grows by `rate` each second, up to `burst`. Work is charged when it is done, so what is left can be a debt."""

    def __init__(self, rate: float, burst: float, now_s: Callable[[], float] = time.monotonic) -> None:
        self._rate, self._burst, self._now_s = rate, burst, now_s
        self._left, self._updated_s = burst, now_s()
        self._lock = threading.Lock()

    @property
    def left(self) -> float:
        return self.spend(0)

    @property
    def debt_s(self) -> float:
        """How long it will take until something is left again."""
        return max(0, -self.left / self._rate)

    def spend(self, amount: float) -> float:
        """Gives what is left."""
        with self._lock:
            now_s = self._now_s()
            self._left = min(self._burst, self._left + (now_s - self._updated_s) * self._rate) - amount
            self._updated_s = now_s
            return self._left

    def set_rate(self, rate: float) -> None:
        self.spend(0)
        self._rate = rate
