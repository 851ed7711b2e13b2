"""A process and its descendants, which are measured in one way, and the cgroup that could stand for them."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import NamedTuple

from hrrd.capture.interfaces import BUSY_NS, CapturedProcess
from hrrd.discovery.labels import own_cgroup
from hrrd.discovery.rules import Rule
from hrrd.host.cgroups import Cgroup, matches_glob, perf_path
from hrrd.host.system import System
from hrrd.policy.cuts import FamilyCuts


class Family(NamedTuple):
    """What the choice of a strategy depends on. `rule` is the one by which the family is captured."""

    pids: list[int]
    threads: int
    rule: Rule | None
    uses_gpu: bool
    cuts: FamilyCuts
    needs_waits: bool
    """Whether it uses a GPU, has a rank or runs PyTorch. Why such a job is slow cannot be told without its waits."""
    busy_threads: int = 0

    @classmethod
    def of(cls, processes: Collection[CapturedProcess], rule: Rule | None, cuts: FamilyCuts) -> Family:
        threads = sum(len(process.threads) for process in processes)
        pids, uses_gpu = [process.pid for process in processes], any(process.uses_gpu for process in processes)
        running = (process for process in processes if process.clock.has_run)
        busy = sum(thread.recent_ns >= BUSY_NS for process in running for thread in process.threads.values())
        return cls(pids, threads, rule, uses_gpu, cuts, uses_gpu or any(map(_is_training, processes)), busy)

    def cgroup(self, system: System) -> Cgroup | None:
        """The one cgroup that holds the whole family, if it is the workload's own or a rule names it."""
        paths: set[str | None] = set()
        for pid in self.pids:
            if memberships := system.procfs.cgroups(pid):
                system.cgroups.borrow(pid, memberships)
                path = perf_path(memberships)
                is_named = self.rule and any(matches_glob(path, glob) for glob in self.rule.cgroup)
                paths.add(own_cgroup(path) or (path if is_named else None))
        only = paths.pop() if len(paths) == 1 else None
        cgroup = system.cgroups.for_perf(only) if only else None
        return cgroup if cgroup and not holds_us(cgroup, system) else None


def _is_training(process: CapturedProcess) -> bool:
    if process.is_ignored:
        return False
    is_python = process.description.script is not None
    return "rank" in process.description.labels or (is_python and process.maps.has_file("/libtorch_cpu.so"))


def holds_us(cgroup: Cgroup, system: System) -> bool:
    return cgroup.holds(perf_path(system.procfs.cgroups(os.getpid())))
