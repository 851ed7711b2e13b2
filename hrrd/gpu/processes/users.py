"""Finds which processes use a GPU, by the best means that our rights allow."""

from __future__ import annotations

import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable

from hrrd.gpu.processes.scanner import BROKERS, MAX_DESCRIPTORS, read_fdinfo
from hrrd.gpu.threads import PeriodicThread
from hrrd.host.blocking_reads import BlockedError
from hrrd.host.procfs import Procfs
from hrrd.host.threads import start_thread
from hrrd.records import SourceStatus

# Not /dev/dri/card*, which display servers and their brokers hold.
_NODE = re.compile(r"/dev/(dri/renderD\d+|accel/accel\d+|kfd|nvidia-uvm|nvidia\d+)( \(deleted\))?$")
_MAPPED = re.compile(
    rb" (/dev/(dri/\w+|accel/\w+|kfd|nvidia-uvm|nvidia\d+)|anon_inode:i915\.gem|/i915 \(deleted\))$", re.M
)
_RUNTIMES = re.compile(rb"/(libze_intel_gpu|libigdrcl|iHD_drv_video|i965_drv_video|libhsa-runtime64|libcuda)\.so")
_COST_FACTOR = 200  # a process is looked at so seldom that it takes at most 0.5% of a CPU
_PATIENCE_S = 0.25
_MAX_BLOCKED = 16
_MAX_ROUNDS_BEHIND = 200


class GpuUsers(PeriodicThread):
    """Finds out whether processes use a GPU, on a thread of its own, as a hung GPU or a busy process can block a look.

    `named` gives the pids that the drivers themselves list, and `mapped_paths` what is known of the mappings that
    procfs hides.
    """

    def __init__(
        self,
        procfs: Procfs,
        has_gpus: Callable[[], bool],
        named: Callable[[], set[int]],
        mapped_paths: Callable[[int], bytes],
    ) -> None:
        super().__init__("hrrd-gpu-users", 3600)
        self.uninspected: set[int] = set()
        self._procfs, self._has_gpus, self._named, self._mapped_paths = procfs, has_gpus, named, mapped_paths
        self._users: dict[int, int] = {}
        self._asked: deque[set[int]] = deque(maxlen=_MAX_ROUNDS_BEHIND)
        self._postponed: set[int] = set()
        self._news: list[int] = []
        self._not_before_s: dict[int, float] = {}
        self._blocked: dict[int, Callable[[], bool]] = {}

    def consider(self, pids: Iterable[int]) -> None:
        """Look soon at processes that are new or have run. On a host without a GPU, none is looked at."""
        if self._has_gpus():
            self._asked.append(set(pids))
            self.request()

    def has(self, pid: int) -> bool:
        stat = self._procfs.stat(pid) if pid in self._users else None
        return stat is not None and stat.start_ticks == self._users.get(pid)

    def take_news(self) -> list[int]:
        return [self._news.pop() for _ in range(len(self._news))]

    def statuses(self) -> list[SourceStatus]:
        if not self._has_gpus():
            return []
        reason = "some processes' descriptors and mappings are hidden, so their use of a GPU may be missed; "
        reason += "grant CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
        return [SourceStatus("gpu:discovery", *(("failed", reason) if self.uninspected else ("working", "")))]

    def step(self, forced: bool) -> None:
        asked, self._postponed = self._postponed.union(*(self._asked.popleft() for _ in range(len(self._asked)))), set()
        self._forget_dead()
        named, now_s = self._named() if forced else set(), time.monotonic()
        for pid in sorted(asked | named, reverse=True):
            if self.has(pid):
                continue
            if pid not in named and now_s < self._not_before_s.get(pid, 0):
                self._postponed.add(pid)
                continue
            started_s = time.thread_time()
            stat = self._procfs.stat(pid)
            verdict = pid in named or self._inspect(pid)
            self._not_before_s[pid] = now_s + (time.thread_time() - started_s) * _COST_FACTOR * max(1, len(asked) / 4)
            if stat and verdict is None:
                self.uninspected.add(pid)
            else:
                self.uninspected.discard(pid)
            if stat and verdict:
                self._users[pid] = stat.start_ticks
                self._news.append(pid)

    def _forget_dead(self) -> None:
        for pid in [pid for pid in self._not_before_s if self._procfs.cpu_ns(pid) is None]:
            del self._not_before_s[pid]
            self._users.pop(pid, None)
            self.uninspected.discard(pid)

    def _inspect(self, pid: int) -> bool | None:
        """None if there is no telling."""
        for means in (self._by_links, self._by_fdinfo, self._by_mappings):
            try:
                return means(f"{self._procfs.root}/{pid}", pid)
            except PermissionError:
                continue
            except BlockedError:
                self._postponed.add(pid)
                return False
            except OSError:
                return False
        return True if _RUNTIMES.search(self._mapped_paths(pid)) else None

    def _by_links(self, folder: str, pid: int) -> bool:
        for name in os.listdir(f"{folder}/fd")[:MAX_DESCRIPTORS]:
            try:
                if _NODE.search(os.readlink(f"{folder}/fd/{name}")):
                    return True
            except FileNotFoundError:
                continue
        return False

    def _by_fdinfo(self, folder: str, pid: int) -> bool:
        names, found = os.listdir(f"{folder}/fdinfo")[:MAX_DESCRIPTORS], []
        self._blocked = {pid: is_alive for pid, is_alive in self._blocked.items() if is_alive()}
        if pid not in self._blocked and len(self._blocked) < _MAX_BLOCKED:
            reads = ("drm-driver:" in read_fdinfo(f"{folder}/fdinfo/{name}") for name in names)
            thread = start_thread("hrrd-gpu-fdinfo", lambda: found.append(any(reads)))
            thread.join(_PATIENCE_S)
            self._blocked[pid] = thread.is_alive
        stat = self._procfs.stat(pid) if any(found) else None
        return bool(stat and stat.comm not in BROKERS) or self._by_mappings(folder, pid)

    def _by_mappings(self, folder: str, pid: int) -> bool:
        return _MAPPED.search(self._procfs.read_memory_file(pid, "maps")) is not None
