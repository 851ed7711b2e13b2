"""A process's descendants."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable

from hrrd.host.procfs import Procfs, Stat


def children(procfs: Procfs, pid: int) -> list[Stat]:
    """The living ones. On a kernel that does not list them, it takes a look at every process."""
    pids = procfs.children(pid) if procfs.lists_children else procfs.pids()
    return [stat for stat in map(procfs.stat, pids) if stat and stat.parent_pid == pid and not stat.has_ended]


def descendants(procfs: Procfs, root: Stat) -> list[Stat]:
    if procfs.lists_children:
        return walk_descendants(root, lambda pid: children(procfs, pid))
    by_parent: dict[int, list[Stat]] = defaultdict(list)
    for stat in filter(None, map(procfs.stat, procfs.pids())):
        by_parent[stat.parent_pid].append(stat)
    return walk_descendants(root, lambda pid: by_parent.pop(pid, []))


def walk_descendants(root: Stat, children_of: Callable[[int], Iterable[Stat]]) -> list[Stat]:
    """The living ones, parents before their children, and never ourselves or what we started."""
    found = [root]
    for parent in found:
        found += [child for child in children_of(parent.pid) if child.pid != os.getpid() and not child.has_ended]
    return found[1:]
