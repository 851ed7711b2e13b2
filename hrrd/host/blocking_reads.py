"""Makes calls that another process can block for ever, on threads that can be left behind."""

from __future__ import annotations

import errno
import queue
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from hrrd.host.threads import start_thread, thread_state

T = TypeVar("T")

MAX_BLOCKED, MAX_BLOCKED_FOR_AN_OWNER = 96, 32
_IMPATIENT_FOR_S, _LEAST_PATIENCE_S = 5, 0.04


class BlockedError(OSError):
    """A read was given up, or not tried because an earlier one like it has not returned."""

    def __init__(self) -> None:
        super().__init__(errno.ETIMEDOUT, "the read blocked")


class _CallThread:
    """Makes one call after another, until it is given None. `key` is what the present call depends on."""

    def __init__(self) -> None:
        self.key: Hashable = None
        self.calls: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self.results: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        self.thread = start_thread("reads", self._run)
        self._clock = time.pthread_getcpuclockid(self.thread.ident or 0)

    def cpu_ns(self) -> int:
        return time.clock_gettime_ns(self._clock)

    def _run(self) -> None:
        while call := self.calls.get():
            try:
                self.results.put((call(), None))
            except Exception as error:
                self.results.put((None, error))
            del call


class BlockingReads:
    """Waits for a call only while it gets on. Any thread may use it.

    A call is given up when it has slept for `patience_s` on end, or is in uninterruptible sleep after `deadline_s`.
    One that only waits for a CPU, or for the interpreter, never is. Until it returns, its key is blocked.
    One that blocks seldom comes alone, so for a moment the next ones get less patience.
    """

    def __init__(self, patience_s: float, deadline_s: float = float("inf")) -> None:
        self._patience_s, self._deadline_s = patience_s, deadline_s
        self._idle: list[_CallThread] = []
        self._busy: dict[threading.Thread, _CallThread] = {}
        self._blocked: dict[_CallThread, Hashable] = {}
        """With the owner of each."""
        self._lock = threading.Lock()
        self._impatient_until_s = 0.0

    @property
    def blocked_count(self) -> int:
        return len(self._still_blocked())

    def call(self, key: Hashable, read: Callable[[], T], owner: Callable[[], Hashable] | None = None) -> T:
        """Raises BlockedError, or what `read` raises. An owner, such as a user, has a share of the blocked threads."""
        if self._blocked:
            self._refuse_if_blocked(key, owner)
        with self._lock:
            caller = self._idle.pop() if self._idle else _CallThread()
        caller.key, self._busy[caller.thread] = key, caller
        caller.calls.put(read)
        outcome = self._wait(caller)
        del self._busy[caller.thread]
        if outcome is None:
            caller.calls.put(None)
            whose, self._impatient_until_s = owner and owner(), time.monotonic() + _IMPATIENT_FOR_S
            with self._lock:
                self._blocked[caller] = whose
            raise BlockedError
        self._idle.append(caller)
        try:
            if outcome[1]:
                raise outcome[1]
            return cast("T", outcome[0])
        finally:
            del outcome  # or the error and this frame would keep each other, and all their callers' variables, alive

    def depend_on(self, key: Hashable) -> None:
        """For a call that goes from one key to the next. Raises BlockedError, also if the call has been given up."""
        if (caller := self._busy.get(threading.current_thread())) is None:
            raise BlockedError
        if self._blocked:
            self._refuse_if_blocked(key, None)
        caller.key = key

    def close(self) -> None:
        while self._idle:
            self._idle.pop().calls.put(None)

    def __del__(self) -> None:
        self.close()

    def _still_blocked(self) -> dict[_CallThread, Hashable]:
        with self._lock:
            self._blocked = {caller: owner for caller, owner in self._blocked.items() if caller.thread.is_alive()}
            return self._blocked.copy()

    def _refuse_if_blocked(self, key: Hashable, owner: Callable[[], Hashable] | None) -> None:
        blocked = self._still_blocked()
        if key is not None and (len(blocked) >= MAX_BLOCKED or any(caller.key == key for caller in blocked)):
            raise BlockedError
        may_be_over = owner and len(blocked) >= MAX_BLOCKED_FOR_AN_OWNER
        if may_be_over and owner and list(blocked.values()).count(owner()) >= MAX_BLOCKED_FOR_AN_OWNER:
            raise BlockedError

    def _wait(self, caller: _CallThread) -> tuple[Any, Exception | None] | None:
        started_s, cpu_ns, still_for = time.monotonic(), None, 0
        patience_s = self._patience_s
        if started_s < self._impatient_until_s:
            patience_s = min(patience_s, max(_LEAST_PATIENCE_S, patience_s / 10))
        while True:
            try:
                return caller.results.get(timeout=patience_s / 2)
            except queue.Empty:
                state, before_ns, cpu_ns = thread_state(caller.thread), cpu_ns, caller.cpu_ns()
            still_for = still_for + 1 if cpu_ns == before_ns and state != "R" else 0
            is_late = state == "D" and time.monotonic() - started_s > self._deadline_s
            if (still_for >= 2 or is_late) and caller.results.empty():
                return None
