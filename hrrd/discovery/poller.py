"""Finds the processes that are worth a new look, at little cost on a host with thousands."""

from __future__ import annotations

import os
from collections.abc import Container, Iterator

from hrrd.host.procfs import Procfs, Stat, process_cpu_ns

_FULL_LOOK_EVERY = 30


class Poller:
    """A process that has not run cannot have called exec or changed its name or user, so it is not read again.

    Only a move to another cgroup can happen to it, which is why each is still looked at now and then.
    """

    def __init__(self, procfs: Procfs) -> None:
        self._procfs = procfs
        self._cpu_ns: dict[int, int | None] = {}
        self._round = 0

    def poll(self, skip: Container[int]) -> Iterator[Stat]:
        """New processes first, newest first. Never kernel threads, ourselves or our workers."""
        self._round += 1
        before = self._cpu_ns
        self._cpu_ns = now = {pid: process_cpu_ns(pid) for pid in self._procfs.pids() if pid not in skip}
        new = [pid for pid in reversed(now) if pid not in before]
        known = [
            pid
            for pid in now
            if pid in before and (now[pid] != before[pid] or (pid + self._round) % _FULL_LOOK_EVERY == 0)
        ]
        own = os.getpid()
        for pid in new + known:
            stat = self._procfs.stat(pid)
            if stat and not stat.is_kernel_thread and not stat.has_ended and own not in (pid, stat.parent_pid):
                yield stat
