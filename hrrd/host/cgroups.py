"""Cgroups: where one is in the filesystem, and what it says of memory, pressure and throttling."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hrrd.host.files import PROC_ROOT, read_int, read_text
from hrrd.host.procfs import Procfs

UNIFIED = ""
Memberships = Mapping[str, str]
"""A process's path in each hierarchy, by controller; `UNIFIED` is version 2's."""

_NO_LIMIT = 2**62  # version 1 spells "none" as a number near 2^63


class Cgroup(NamedTuple):
    """A cgroup that perf events can be opened on. `inode` tells it from a later one of the same path."""

    path: str
    folder: str
    inode: int

    def exists(self) -> bool:
        return _inode(self.folder) == self.inode

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.path}/")


def _inode(folder: str | None) -> int | None:
    try:
        return os.stat(f"{folder}/cgroup.procs").st_ino if folder else None
    except OSError:
        return None


def main_path(memberships: Memberships) -> str:
    """The path that says what a process belongs to: the unified hierarchy's or, where that is unused, another's."""
    paths = (memberships.get(name, "/") for name in (UNIFIED, "name=systemd", "perf_event"))
    slurm = (path for path in memberships.values() if path.startswith("/slurm"))  # it stays in slurmd's unit
    return next((path for path in (*slurm, *paths) if path != "/"), "/")


def perf_path(memberships: Memberships) -> str:
    return memberships.get("perf_event") or memberships.get(UNIFIED, "/")


def matches_glob(path: str, glob: str) -> bool:
    """A pattern covers the cgroups below those that it matches."""
    return fnmatch.fnmatchcase(path, glob.rstrip("/")) or fnmatch.fnmatchcase(path, glob.rstrip("/") + "/*")


def _mounts(mountinfo: str) -> Iterator[tuple[list[str], str, str]]:
    """Each cgroup mount's controllers, the path of the cgroup at its top, and its place."""
    for line in (read_text(mountinfo) or "").split("\n"):
        place, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        if len(filesystem) == 3 and filesystem[0] in ("cgroup", "cgroup2"):
            root, mount_point = (re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), p) for p in place[3:5])
            yield filesystem[2].split(",") if filesystem[0] == "cgroup" else [UNIFIED], root.rstrip("/"), mount_point


class Cgroups:
    """Finds the folders of cgroups, and reads their gauges."""

    def __init__(self, procfs: Procfs) -> None:
        self._procfs = procfs
        self._mounts = list(_mounts(f"{procfs.root}/self/mountinfo"))
        self._borrowed: dict[str, int] = {}
        self._perf = "perf_event" if any("perf_event" in mount[0] for mount in self._mounts) else UNIFIED

    def borrow(self, pid: int, memberships: Memberships) -> None:
        """In a container we see only our own cgroup. Another container's can be had through its own mount."""
        path = memberships.get(UNIFIED)
        if path is None or self.folder(UNIFIED, path):
            return
        for controllers, root, mount_point in _mounts(f"{self._procfs.root}/{pid}/mountinfo"):
            if controllers == [UNIFIED] and f"{path}/".startswith(f"{root}/") and root not in self._borrowed:
                with contextlib.suppress(OSError):
                    place, flags = f"{self._procfs.root}/{pid}/root{mount_point}", os.O_PATH | os.O_DIRECTORY
                    self._borrowed[root] = self._procfs.call_with_deadline(pid, "root", partial(os.open, place, flags))
                    self._mounts.append((controllers, root, f"/proc/self/fd/{self._borrowed[root]}"))

    def return_unused(self, paths: Iterable[str]) -> None:
        """Let go of the borrowed mounts that hold none of these cgroups."""
        if self._borrowed:
            wanted = [f"{path}/" for path in paths]
            for root in [root for root in self._borrowed if not any(p.startswith(f"{root}/") for p in wanted)]:
                self._mounts.remove(([UNIFIED], root, f"/proc/self/fd/{self._borrowed[root]}"))
                os.close(self._borrowed.pop(root))

    def folder(self, controller: str, path: str) -> str | None:
        """None for a cgroup that no mount shows, as those outside a container's own."""
        for controllers, root, mount_point in self._mounts:
            below = path[len(root) :].rstrip("/")
            if controller in controllers and f"{path}/".startswith(f"{root}/") and not below.startswith("/.."):
                return mount_point + below
        return None

    def for_perf(self, path: str) -> Cgroup | None:
        folder = self.folder(self._perf, path)
        inode = _inode(folder)
        return Cgroup(path, folder, inode) if folder and inode and path.strip("/.") else None

    def matching(self, glob: str) -> Iterator[Cgroup]:
        """The topmost cgroups that a pattern matches, never the root. Only its own part of the tree is walked."""
        literal = re.split(r"[*?\[]", glob.rstrip("/"))[0]
        pending = [literal.rpartition("/")[0]]
        while pending:
            parent = pending.pop()
            for path in (f"{parent}/{name}" for name in _subfolders(self.folder(self._perf, parent))):
                if matches_glob(path, glob):
                    yield from filter(None, [self.for_perf(path)])
                elif path.startswith(literal) and literal != glob.rstrip("/"):
                    pending.append(path)

    def own_memory_limit(self) -> int | None:
        """The tightest that holds for hrrd itself, such as its unit's MemoryMax."""
        gauges = self.gauges(self._procfs.cgroups(os.getpid()))
        return min(filter(None, map(gauges.memory_limit, gauges.memory_folders())), default=None)

    def gauges(self, memberships: Memberships) -> Gauges:
        def of(controller: str) -> str | None:
            name = controller if controller in memberships else UNIFIED
            return self.folder(name, memberships[name]) if name in memberships else None

        # The root's pressure is the whole host's, and still what a process there lives with.
        return Gauges(of("memory"), of("cpu"), of(UNIFIED), "memory" in memberships)


def _subfolders(folder: str | None) -> list[str]:
    try:
        return [entry.name for entry in os.scandir(folder) if entry.is_dir()] if folder else []
    except OSError:
        return []


def _keyed(path: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in (read_text(path) or "").split("\n"))
    return {key: int(value) for key, _, value in pairs if value.isdecimal()}


class Gauges(NamedTuple):
    """The folders that hold one process's cgroup figures. What a kernel does not offer is None or left out."""

    memory: str | None
    cpu: str | None
    pressure: str | None
    memory_is_v1: bool

    def memory_folders(self) -> list[str]:
        """Its own and those above it, as far as they account for memory."""
        return [folder for folder in _upwards(self.memory) if self.memory_used(folder) is not None]

    def memory_used(self, folder: str) -> int | None:
        return read_int(f"{folder}/{'memory.usage_in_bytes' if self.memory_is_v1 else 'memory.current'}")

    def memory_limit(self, folder: str) -> int | None:
        limit = read_int(f"{folder}/{'memory.limit_in_bytes' if self.memory_is_v1 else 'memory.max'}")
        return limit if limit is not None and limit < _NO_LIMIT else None

    def oom_kills(self, folder: str) -> int | None:
        return _keyed(f"{folder}/{'memory.oom_control' if self.memory_is_v1 else 'memory.events'}").get("oom_kill")

    def cpu_folders(self) -> list[str]:
        """Its own and those above it."""
        return list(_upwards(self.cpu))

    def cpu_limit_millicores(self, folder: str) -> int | None:
        words = (read_text(f"{folder}/cpu.max") or "").split() or [
            read_text(f"{folder}/cpu.cfs_{name}_us") or "" for name in ("quota", "period")
        ]
        return 1000 * int(words[0]) // int(words[1]) if all(map(str.isdecimal, words)) else None

    def throttled_ns(self, folder: str) -> int | None:
        """Summed over the CPUs on which it had tasks waiting."""
        figures = _keyed(f"{folder}/cpu.stat")
        return figures["throttled_usec"] * 1000 if "throttled_usec" in figures else figures.get("throttled_time")

    def pressure_ns(self) -> dict[tuple[str, str], int]:
        """The time for which some tasks, or all, were stalled on each resource."""
        return {
            (resource, line[:4]): int(line.rpartition("=")[2]) * 1000
            for resource in ("cpu", "memory", "io")
            if self.pressure
            for line in (read_text(f"{self.pressure}/{resource}.pressure") or "").splitlines()
        }


def _upwards(folder: str | None) -> Iterator[str]:
    while folder and os.path.exists(f"{folder}/cgroup.procs"):
        yield folder
        folder = os.path.dirname(folder)


def host_oom_kills(proc_root: Path = PROC_ROOT) -> int | None:
    return _keyed(f"{proc_root}/vmstat").get("oom_kill")
