"""Finds which descriptors of the watched processes are DRM clients, and on which GPU."""

from __future__ import annotations

import os
import stat
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hrrd.gpu.devices import Device
from hrrd.gpu.processes.fdinfo import parse_fdinfo
from hrrd.gpu.threads import PeriodicThread
from hrrd.gpu_series import SECOND_NS
from hrrd.host.files import to_text
from hrrd.host.privileges import Capability, Privileges
from hrrd.host.procfs import Procfs
from hrrd.host.threads import start_thread

MAX_DESCRIPTORS = 16384  # looked at in one process, lowest first
MAX_CLIENTS = 256  # DRM descriptors followed in one process
_MAX_FDINFO_BYTES = 16384
_MAX_BLOCKED_READS = 16
_PATIENCE_S = 0.25
_LONGEST_PERIOD_NS = 2 * SECOND_NS
_COST_FACTOR = 100  # settled processes are scanned so seldom that it takes at most 1% of a CPU
# These open a GPU on behalf of others and keep a copy of the descriptor, without ever submitting work.
BROKERS = ("systemd", "systemd-logind", "elogind", "elogind-daemon", "seatd")


@dataclass(eq=False, slots=True)
class WatchedProcess:
    """One process, from `watch` to `unwatch`. Compared by identity, since its pid may be used again.

    `descriptors` maps the fdinfo path of each DRM descriptor to its GPU. `refusal` says why they are unknown.
    """

    pid: int
    since_ns: int
    until_ns: int | None = None
    descriptors: dict[str, str] = field(default_factory=dict)
    refusal: str | None = None
    rank: tuple[bool, int, int] = (False, 0, 0)
    due_ns: int = 0
    cost_ns: int = 0
    full_rate: bool = False


class DrmOpener(NamedTuple):
    """A watched process that has a DRM client open, and where to read that client's usage."""

    watch: WatchedProcess
    fdinfo_path: str


def _link_path(fdinfo_path: str) -> str:
    folder, _, fd = fdinfo_path.rpartition("info/")
    return f"{folder}/{fd}"


def read_fdinfo(path: str) -> str:
    """Empty if the descriptor is closed. Only the start is read, since an epoll's can run to megabytes."""
    try:
        with open(path, "rb", buffering=0) as file:
            return to_text(file.read(_MAX_FDINFO_BYTES))
    except OSError:
        return ""


def links_to_gpu(fdinfo_path: str) -> bool | None:
    """Whether a descriptor is a DRM node, by its link, which touches no device. None if we may not look."""
    try:
        target = os.readlink(_link_path(fdinfo_path))
    except OSError:
        return None
    return "/dri/" in target or "/accel/" in target


class DrmScanner(PeriodicThread):
    """A new process is scanned often and an old one seldom, because programs open their GPUs early."""

    def __init__(self, watches: Mapping[int, WatchedProcess], proc_root: Path, devices: Sequence[Device]) -> None:
        super().__init__("hrrd-gpu-scan", 0.1)
        self._watches = watches
        self._procfs = Procfs(proc_root)
        self._blocked: dict[WatchedProcess, threading.Thread] = {}
        self.devices = devices
        self.openers: dict[str, list[DrmOpener]] = {}
        self.refusal: str | None = None

    def step(self, forced: bool) -> None:
        watches = list(self._watches.values())
        longest_ns = max(_LONGEST_PERIOD_NS, _COST_FACTOR * sum(watch.cost_ns for watch in watches))
        self._blocked = {watch: thread for watch, thread in self._blocked.items() if thread.is_alive()}
        now_ns = time.monotonic_ns()
        for watch in watches:
            if (forced or watch.due_ns <= now_ns) and watch not in self._blocked:
                started_ns = time.thread_time_ns()
                watch.cost_ns = 0
                self._scan(watch)
                watch.cost_ns += time.thread_time_ns() - started_ns
                watch.due_ns = now_ns + min(max((now_ns - watch.since_ns) // 4, 20 * watch.cost_ns), longest_ns)
        openers: dict[str, list[DrmOpener]] = {}
        for watch in sorted((watch for watch in watches if watch.descriptors), key=lambda watch: watch.rank):
            for path, pci_bdf in list(watch.descriptors.items()):
                openers.setdefault(pci_bdf, []).append(DrmOpener(watch, path))
        self.openers = openers
        self.refusal = next((watch.refusal for watch in watches if watch.refusal), None)

    def _scan(self, watch: WatchedProcess) -> None:
        try:
            paths = self._fdinfo_paths(watch.pid)
        except OSError as error:
            status = self._procfs.stat(watch.pid)
            gone = isinstance(error, FileNotFoundError | ProcessLookupError) or (status and status.has_ended)
            watch.descriptors = {}
            if not gone:
                watch.refusal = self._explain(error)
            return
        found: dict[str, str] = {}
        unidentified = []
        for path in paths:
            is_gpu = links_to_gpu(path)
            if is_gpu is False:
                continue
            if pci_bdf := (is_gpu and self._device_by_number(path)) or watch.descriptors.get(path):
                found[path] = pci_bdf
            else:
                unidentified.append(path)
        if found or unidentified:
            status = self._procfs.stat(watch.pid)
            watch.rank = (status.comm in BROKERS, status.start_ticks, watch.pid) if status else (False, 0, watch.pid)
        watch.descriptors, watch.refusal = dict(list(found.items())[:MAX_CLIENTS]), None
        if unidentified and len(self._blocked) < _MAX_BLOCKED_READS:
            # Only the fdinfo can tell what these are, and reading a hung GPU's must not stop the scan.
            thread = start_thread("hrrd-gpu-fdinfo", lambda: self._identify(watch, unidentified))
            thread.join(_PATIENCE_S)
            if thread.is_alive():
                self._blocked[watch] = thread

    def _fdinfo_paths(self, pid: int) -> list[str]:
        folder = f"{self._procfs.root}/{pid}/fdinfo"
        names = os.listdir(folder)
        # Once the main thread has exited, only the other threads still show the descriptors.
        if not names and (tid := next((tid for tid in self._procfs.tids(pid) if tid != pid), None)):
            folder = f"{self._procfs.root}/{pid}/task/{tid}/fdinfo"
            names = os.listdir(folder)
        return [f"{folder}/{name}" for name in names[:MAX_DESCRIPTORS]]

    def _device_by_number(self, fdinfo_path: str) -> str | None:
        """By number, because a container may know a node by another name."""
        try:
            node = os.stat(_link_path(fdinfo_path))
        except OSError:
            return None
        number = node.st_rdev if stat.S_ISCHR(node.st_mode) else None
        return next((device.pci_bdf for device in self.devices if number in device.device_numbers), None)

    def _identify(self, watch: WatchedProcess, paths: list[str]) -> None:
        for path in paths:
            info = parse_fdinfo(read_fdinfo(path))
            if info is None or len(watch.descriptors) >= MAX_CLIENTS:
                continue
            # A GPU that is not on PCI prints no address, and is known by its driver if it is the only one.
            matches = [device.pci_bdf for device in self.devices if device.driver == info.driver]
            if pci_bdf := info.pci_bdf or (matches[0] if len(matches) == 1 else None):
                watch.descriptors[path] = pci_bdf
        watch.cost_ns += time.thread_time_ns()

    def _explain(self, error: OSError) -> str:
        if not isinstance(error, PermissionError):
            cause = f"a process's fdinfo cannot be listed: {error.strerror}"
        elif Privileges.read(self._procfs.root).has(Capability.SYS_PTRACE):
            cause = (
                "a process's fdinfo is refused although CAP_SYS_PTRACE is held; grant CAP_DAC_READ_SEARCH too, "
                "and check for a user namespace, AppArmor or SELinux"
            )
        else:
            cause = (
                "reading the fdinfo of another user's process, or of a more privileged one, needs CAP_SYS_PTRACE; "
                "grant it with CAP_DAC_READ_SEARCH, or run as that user"
            )
        return f"{cause}. Only device-wide GPU figures are kept for that process"
