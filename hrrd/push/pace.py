"""A pusher's clock and all its waiting: for its CPU budget, for the store, and for the word to stop."""

from __future__ import annotations

import select
import time
from collections.abc import Sequence

from hrrd.host.allowance import Allowance

LAST_SENDING_S = 5
_BURST_S = 15  # so much of the budget can be saved up, as the daemon allows itself


class StoppedError(Exception):
    """The pusher was told to stop, and cannot finish without waiting."""


class Pace:
    """Tells the time and waits. The pusher is to stop once any of `stop_fds` can be read."""

    def __init__(self, stop_fds: Sequence[int] = (), cpu_share: float | None = None) -> None:
        self._stop_fds, self._stop_by_s = stop_fds, float("inf")
        self._cpu = Allowance(cpu_share, cpu_share * _BURST_S, self.now_s) if cpu_share else None
        self._charged_s = self.cpu_s()

    def now_s(self) -> float:
        return time.monotonic()

    def wall_ns(self) -> int:
        return time.time_ns()

    def cpu_s(self) -> float:
        return time.process_time()

    @property
    def is_stopping(self) -> bool:
        return self._stop_by_s < float("inf")

    def sleep(self, seconds: float) -> None:
        """It ends early at the word to stop."""
        if not self.is_stopping and self._is_told_to_stop_within(max(0, seconds)):
            self._stop_by_s = self.now_s() + LAST_SENDING_S

    def wait(self, seconds: float) -> None:
        """For a pause that may not be cut short. Raises StoppedError."""
        self.sleep(seconds)
        if self.is_stopping:
            raise StoppedError

    def rest(self, seconds: float = 0) -> None:
        """Pause for at least as long as the CPU budget asks. A pusher that is stopping hurries on."""
        if self._cpu:
            used_s = self.cpu_s()
            self._cpu.spend(used_s - self._charged_s)
            self._charged_s, seconds = used_s, max(seconds, self._cpu.debt_s)
        self.sleep(seconds)

    def check(self) -> None:
        """Call it where stopping repeats nothing. Raises StoppedError."""
        self.rest()
        if self.now_s() > self._stop_by_s:
            raise StoppedError

    def _is_told_to_stop_within(self, seconds: float) -> bool:
        return bool(select.select(self._stop_fds, [], [], seconds)[0])
