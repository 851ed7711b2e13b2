"""A process's descendants, from parent pids: not every kernel has /proc/PID/task/TID/children."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable

from hrrd.host.procfs import Procfs, Stat


def descendants(procfs: Procfs, root: Stat) -> list[Stat]:
    """Found by reading every process's parent."""
    children: dict[int, list[Stat]] = defaultdict(list)
    for stat in filter(None, map(procfs.stat, procfs.pids())):
        children[stat.parent_pid].append(stat)
    return walk_descendants(root, lambda pid: children.pop(pid, []))


def walk_descendants(root: Stat, children_of: Callable[[int], Iterable[Stat]]) -> list[Stat]:
    """The living ones, parents before their children, and never ourselves or what we started."""
    found = [root]
    for parent in found:
        found += [child for child in children_of(parent.pid) if child.pid != os.getpid() and not child.has_ended]
    return found[1:]
