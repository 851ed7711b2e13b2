"""Cgroups of a test's own."""

import contextlib
import os
import signal
from pathlib import Path
from typing import NamedTuple

from hrrd.host.cgroups import UNIFIED, Cgroups, perf_path
from hrrd.host.procfs import Procfs
from tests.support import IN_GUEST, require, wait_for


class OwnCgroup(NamedTuple):
    path: str
    folders: list[Path]

    @property
    def enter(self):
        """The prefix that runs a command inside."""
        joins = " && ".join(f"echo $$ > {folder}/cgroup.procs" for folder in self.folders)
        return ["sh", "-c", f'{joins} && exec "$@"', "sh"]

    def take(self, pid):
        for folder in self.folders:
            (folder / "cgroup.procs").write_text(str(pid))


def _is_removed(folder):
    with contextlib.suppress(OSError):
        for pid in (folder / "cgroup.procs").read_text().split():
            os.kill(int(pid), signal.SIGKILL)
        folder.rmdir()
    return not folder.exists()


@contextlib.contextmanager
def own_cgroup(name=None, memory_limit=None, cpu_limit=None):
    """A new cgroup in the hierarchy that perf uses and, for a limit, in that controller's. `cpu_limit` is in CPUs."""
    assert not memory_limit or IN_GUEST, "a memory limit can wake the out-of-memory killer; mark the test guest_only"
    name = name or f"hrrd-test-{os.urandom(5).hex()}"
    mounts, ours = Cgroups(Procfs()), Procfs().cgroups(os.getpid())
    controllers = [
        "perf_event" if "perf_event" in ours else UNIFIED,
        *["cpu"] * bool(cpu_limit and "cpu" in ours),
        *["memory"] * bool(memory_limit and "memory" in ours),
    ]
    parents = [mounts.folder(controller, ours.get(controller, "/")) for controller in controllers]
    require(all(parent and os.access(parent, os.W_OK) for parent in parents), "cannot make cgroups")
    folders = [Path(parent, name) for parent in parents]
    try:
        for folder in folders:
            folder.mkdir()
        if memory_limit:
            _limit_memory(folders[-1], memory_limit)
        if cpu_limit:
            _limit_cpu(folders[-1], round(cpu_limit * 100_000))
        yield OwnCgroup(f"{perf_path(ours).rstrip('/')}/{name}", folders)
    finally:
        for folder in folders:
            wait_for(lambda folder=folder: _is_removed(folder), "the cgroup to empty")


def _limit_memory(folder, limit):
    with contextlib.suppress(OSError):
        (folder.parent / "cgroup.subtree_control").write_text("+memory")
    limits = {"memory.max": limit, "memory.swap.max": 0, "memory.limit_in_bytes": limit, "memory.swappiness": 0}
    require(any((folder / name).exists() for name in limits), "the memory controller is not delegated")
    for name, value in limits.items():
        if (folder / name).exists():
            (folder / name).write_text(str(value))


def _limit_cpu(folder, quota_us):
    with contextlib.suppress(OSError):
        (folder.parent / "cgroup.subtree_control").write_text("+cpu")
    files = [folder / name for name in ("cpu.max", "cpu.cfs_quota_us") if (folder / name).exists()]
    require(files, "the cpu controller is not delegated")
    files[0].write_text(str(quota_us))
