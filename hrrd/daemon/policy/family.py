"""A process and its descendants, which are measured in one way, and the cgroup that could stand for them."""

from __future__ import annotations

import os
from typing import NamedTuple

from hrrd.capture.output.metadata import Describer
from hrrd.discovery.labels import own_cgroup
from hrrd.discovery.rules import Rule
from hrrd.host.cgroups import Cgroup, matches_glob, perf_path


class Family(NamedTuple):
    pids: list[int]
    threads: int
    rule: Rule | None
    uses_gpu: bool

    def cgroup(self, describer: Describer) -> Cgroup | None:
        """The one cgroup that holds the whole family, if it is the workload's own or a rule names it."""
        paths: set[str | None] = set()
        for pid in self.pids:
            if memberships := describer.procfs.cgroups(pid):
                describer.cgroups.borrow(pid, memberships)
                path = perf_path(memberships)
                is_named = self.rule and any(matches_glob(path, glob) for glob in self.rule.cgroup)
                paths.add(own_cgroup(path) or (path if is_named else None))
        only = paths.pop() if len(paths) == 1 else None
        cgroup = describer.cgroups.for_perf(only) if only else None
        return cgroup if cgroup and not holds_us(cgroup, describer) else None


def holds_us(cgroup: Cgroup, describer: Describer) -> bool:
    return cgroup.holds(perf_path(describer.procfs.cgroups(os.getpid())))
