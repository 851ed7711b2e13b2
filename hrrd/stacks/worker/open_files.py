"""Keeps a file open for as long as a process uses it, so that deleting or replacing it costs no names or rules.

The process pins the file's filesystem anyway. A pidfd tells when it has ended, and the file is let go at once.
"""

from __future__ import annotations

import contextlib
import os
import select
import threading
import time
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from hrrd.host.blocking_reads import BlockingReads
from hrrd.host.procfs import Procfs
from hrrd.host.syscalls import pidfd_open

T = TypeVar("T")

_LINGER_S = 2
_RECHECK_S, _FULL_RECHECK_S = 30, 600
_PATIENCE_S = 0.1


class _Held(NamedTuple):
    """A file that is kept open."""

    inode: int | None
    lingers: bool


class OpenFileCache(Generic[T]):
    """Keeps mapped files open while processes use them.

    Holds references; a file closes with its last one. `capacity` is the number of descriptors that it may use.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._procfs = capacity, Procfs(reads=BlockingReads(_PATIENCE_S))
        self._values: dict[Hashable, T] = {}
        self._users: dict[int, dict[Hashable, _Held]] = {}
        self._pids: dict[int, int] = {}
        self._checked: dict[int, tuple[int, int, int]] = {}
        self._lingering: dict[Hashable, float] = {}
        self._exits = select.epoll()
        self._lock = threading.Lock()
        self._recheck_s = time.monotonic() + _RECHECK_S

    def get(self, key: Hashable) -> T | None:
        return self._values.get(key)

    def is_held_for(self, pid: int, key: Hashable) -> bool:
        return key in self._users.get(pid, ())

    def hold(self, pid: int, key: Hashable, value: T, inode: int | None, *, lingers: bool) -> None:
        """With `inode`, only while the process maps it. What cannot be opened again `lingers` for its last samples."""
        with self._lock, contextlib.suppress(OSError):
            if len(self._values) + len(self._users) >= self._capacity:
                return
            if pid not in self._users:
                pidfd = pidfd_open(pid)
                self._users[pid], self._pids[pidfd] = {}, pid
                self._exits.register(pidfd, select.EPOLLIN)
            self._users[pid][key] = _Held(inode, lingers)
            self._values[key] = value

    def watch(self, until_closed: int) -> None:
        """Let files go as their processes end, until the other end of a pipe is closed."""
        self._exits.register(until_closed, 0)
        while True:
            ready = [fd for fd, _ in self._exits.poll(_LINGER_S)]
            if until_closed in ready:
                return
            if is_recheck_due := time.monotonic() > self._recheck_s:
                self._recheck()
            if ready or self._lingering or is_recheck_due:
                with self._lock:
                    self._release(ready)

    def _release(self, pidfds: list[int]) -> None:
        now_s = time.monotonic()
        for pidfd in pidfds:
            os.close(pidfd)
            ended = self._users.pop(self._pids.pop(pidfd))
            self._lingering |= {key: now_s + _LINGER_S for key, held in ended.items() if held.lingers}
        self._lingering = {key: until_s for key, until_s in self._lingering.items() if until_s > now_s}
        for key in set(self._values).difference(self._lingering, *self._users.values()):
            del self._values[key]

    def _recheck(self) -> None:
        """An exec or a dlclose ends a process's use of a file without a word."""
        self._recheck_s = time.monotonic() + _RECHECK_S
        before, self._checked = self._checked, {pid: self._state_of(pid) for pid in list(self._users)}
        for pid in [pid for pid, state in self._checked.items() if state != before.get(pid)]:
            with contextlib.suppress(OSError):
                mapped = {None, *(mapping.inode for mapping in self._procfs.executable_mappings(pid))}
                with self._lock:
                    self._users[pid] = {key: held for key, held in self._users[pid].items() if held.inode in mapped}

    def _state_of(self, pid: int) -> tuple[int, int, int]:
        """It changes with the mappings, and costs much less to read."""
        return self._procfs.code_bytes(pid), len(self._users[pid]), int(time.monotonic() // _FULL_RECHECK_S)
