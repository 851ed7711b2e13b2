"""A thread that works on a disk, and so can hang with it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from hrrd.host.faults import contain_faults
from hrrd.host.threads import start_supervised, thread_state

HUNG_AFTER_S = 3.0
CLOSE_PATIENCE_S = 8.0


class DiskThread:
    """Runs a supervised loop, and tells others whether the disk holds it up. One other thread may ask."""

    def __init__(self, name: str, loop: Callable[[], None]) -> None:
        self._name, self._loop = name, loop
        self._step_started_s: float | None = None
        self._cpu_clock = 0
        self._last_seen = (0, 0.0)
        self._is_awaited = False

    def start(self) -> None:
        self._thread = start_supervised(self._name, self._run)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """For the loop, around each piece of work that uses the disk."""
        self._step_started_s = time.monotonic()
        try:
            yield
        finally:
            self._step_started_s = None

    def is_hung(self, for_s: float | None = None) -> bool:
        """Whether a step is that old, and asleep in the kernel.

        A thread that waits for a CPU is in state R, and one that waits for the interpreter wakes every 5 ms.
        """
        started_s, now_s = self._step_started_s, time.monotonic()
        if started_s is None:
            return False
        try:
            cpu_ns = time.clock_gettime_ns(self._cpu_clock)
        except OSError:  # it has just ended
            return False
        if cpu_ns != self._last_seen[0]:
            self._last_seen = (cpu_ns, now_s)
        wanted_s = HUNG_AFTER_S if for_s is None else for_s
        if now_s - started_s < wanted_s:
            return False
        state = thread_state(self._thread)
        return state == "D" or (state != "R" and now_s - self._last_seen[1] >= wanted_s / 4)

    def join(self) -> bool:
        """Wait for a loop that has been told to end. False if it hangs, and is left behind."""
        self._is_awaited = True
        while self._thread.is_alive():
            if self.is_hung(CLOSE_PATIENCE_S):
                return False
            self._thread.join(0.1)
        return True

    def _run(self) -> None:
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        if self._is_awaited:  # a fault that comes back must not keep the program from ending
            with contain_faults(f"the thread {self._name}"):
                self._loop()
        else:
            self._loop()
