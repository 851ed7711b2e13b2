"""Labels a family of living processes from one look at each, for a command that does not follow them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from hrrd.discovery.labels import cgroup_labels
from hrrd.discovery.launch import LaunchFacts, listed_variables, read_launch
from hrrd.discovery.launch_tree import LaunchTree
from hrrd.host.blocking_reads import BlockingReads
from hrrd.host.cgroups import main_path
from hrrd.host.live_environment import LiveEnvironment
from hrrd.host.procfs import Procfs, Stat

_PATIENCE_S, _DEADLINE_S = 0.1, 0.5


def family_labels(family: Iterable[Stat]) -> dict[int, dict[str, str]]:
    """By pid. A process that blocks the reads gets its parent's rank. Spawned ranks are not guessed."""
    procfs = Procfs(reads=BlockingReads(_PATIENCE_S, _DEADLINE_S))
    tree: LaunchTree[int] = LaunchTree()
    boot_id, of_cgroups = procfs.boot_id(), {}
    for stat in sorted(family, key=lambda stat: (stat.start_ticks, stat.pid)):
        pid, launch, later = stat.pid, LaunchFacts(), {}
        with contextlib.suppress(OSError):
            launch = read_launch(procfs, pid, boot_id)
            if launch.may_have_other_variables:
                found = procfs.call_with_deadline(pid, "mmap lock", LiveEnvironment(procfs, pid).read)
                later = listed_variables(found[1] if found else ())
        of_cgroups[pid] = cgroup_labels(main_path(procfs.cgroups(pid)))
        tree.put(pid, stat.parent_pid, launch, later, {})
    return {pid: tree.labels(pid) | labels for pid, labels in of_cgroups.items()}
