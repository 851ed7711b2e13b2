"""The machine as the capture engine and the daemon's policies see it. Tests give them a made-up one."""

from __future__ import annotations

import time
from pathlib import Path

from hrrd.host.blocking_reads import BlockingReads
from hrrd.host.cgroups import Cgroups
from hrrd.host.cpus import cpu_generations
from hrrd.host.files import SYS_ROOT
from hrrd.host.procfs import Procfs

_PATIENCE_S, _DEADLINE_S = 0.04, 0.25  # for a read that a process can block


class Clock:
    """Tells the time, on CLOCK_MONOTONIC."""

    def now_ns(self) -> int:
        return time.monotonic_ns()

    def now_s(self) -> float:
        return self.now_ns() / 1e9

    def thread_cpu_ns(self) -> int:
        """The calling thread's CPU time, for measuring what a piece of work costs."""
        return time.thread_time_ns()

    def thread_cpu_s(self) -> float:
        return self.thread_cpu_ns() / 1e9


class System:
    """Holds the clock, procfs, the cgroups and the list of CPUs, so that they can be passed as one parameter."""

    def __init__(self, clock: Clock | None = None, procfs: Procfs | None = None, sys_root: Path = SYS_ROOT) -> None:
        self.clock, self.sys_root = clock or Clock(), sys_root
        self.procfs = procfs or Procfs(reads=BlockingReads(_PATIENCE_S, _DEADLINE_S))
        self.cgroups = Cgroups(self.procfs)

    def cpus(self) -> dict[int, int]:
        """Each online CPU, with a number that changes if it has been offline."""
        return cpu_generations(self.sys_root)
