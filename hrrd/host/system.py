"""The machine as the capture engine and the daemon's policies see it. Tests give them a made-up one."""

from __future__ import annotations

import time
from pathlib import Path

from hrrd.host.cgroups import Cgroups
from hrrd.host.cpus import cpu_generations
from hrrd.host.files import SYS_ROOT
from hrrd.host.procfs import Procfs


class Clock:
    """Tells the time, on CLOCK_MONOTONIC."""

    def now_ns(self) -> int:
        return time.monotonic_ns()

    def now_s(self) -> float:
        return self.now_ns() / 1e9

    def thread_cpu_s(self) -> float:
        """The calling thread's CPU time, for measuring what a piece of work costs."""
        return time.thread_time()


class System:
    """Holds the clock, procfs, the cgroups and the list of CPUs, so that they can be passed as one parameter."""

    def __init__(self, clock: Clock | None = None, procfs: Procfs | None = None, sys_root: Path = SYS_ROOT) -> None:
        self.clock, self.procfs, self.sys_root = clock or Clock(), procfs or Procfs(), sys_root
        self.cgroups = Cgroups(self.procfs.root)

    def cpus(self) -> dict[int, int]:
        """Each online CPU, with a number that changes if it has been offline."""
        return cpu_generations(self.sys_root)
