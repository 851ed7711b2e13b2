"""A process's descendants, from parent pids: not every kernel has /proc/PID/task/TID/children."""

from __future__ import annotations

import os
from collections import defaultdict

from hrrd.host.procfs import Procfs, Stat


def descendants(procfs: Procfs, root: Stat) -> list[Stat]:
    """Parents before their children, and never ourselves or what we started."""
    children: dict[int, list[Stat]] = defaultdict(list)
    for pid in procfs.pids():
        if pid != os.getpid() and (stat := procfs.stat(pid)) and not stat.has_ended:
            children[stat.parent_pid].append(stat)
    found = [root]
    for parent in found:
        found += children.pop(parent.pid, [])
    return found[1:]
