"""How a process lived: its resident memory, and its cgroup's memory, pressure and throttling."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field

from hrrd.capture.sources.base import Source
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.host.cgroups import Gauges, host_oom_kills
from hrrd.host.procfs import Procfs
from hrrd.host.system import System
from hrrd.records import (
    CGROUP_CPU_LIMIT,
    CGROUP_MEMORY_LIMIT,
    CGROUP_MEMORY_USED,
    CGROUP_THROTTLED,
    HOST_MEMORY_AVAILABLE,
    RESIDENT,
    RESIDENT_SHARED,
    Reading,
    Series,
)

_CGROUP_EVERY_NS = 5 * 10**9
_IDLE_EVERY_NS = 60 * 10**9
_KILL_VALID_NS = 5 * 10**9
_MAX_UNCLAIMED_KILLS = 1000


class CgroupReader:
    """Reads one cgroup's figures, once for all the processes in it, and notices its OOM kills."""

    def __init__(self, gauges: Gauges, procfs: Procfs) -> None:
        self.limit: int | None = None
        self._gauges, self._procfs = gauges, procfs
        self._folders, self._cpu_folders = gauges.memory_folders(), gauges.cpu_folders()
        self._throttled_ns: dict[str, int] = {}
        self._levels: dict[Series, int] = {}
        self._read_ns = 0
        self._kills = self._count_kills()
        self._unclaimed_kills: list[int] = []

    def levels(self, now_ns: int) -> dict[Series, int]:
        if now_ns != self._read_ns:
            gauges, self._read_ns = self._gauges, now_ns
            limits = [(limit, folder) for folder in self._folders if (limit := gauges.memory_limit(folder))]
            # The use that matters is that of the cgroup whose limit is the tightest.
            limit, folder = min(limits, default=(None, self._folders[0] if self._folders else None))
            used = gauges.memory_used(folder) if folder else None
            self.limit = limit if used is not None else self.limit
            levels = {CGROUP_MEMORY_LIMIT: limit, CGROUP_MEMORY_USED: used, **self._cpu_levels()}
            levels[HOST_MEMORY_AVAILABLE] = self._procfs.available_memory_bytes()
            for (resource, kind), total in gauges.pressure_ns().items():
                levels[Series("cgroup_pressure", "counter", "ns", (("resource", resource), ("kind", kind)))] = total
            self._levels = {series: level for series, level in levels.items() if level is not None}
            self._look_for_kills(now_ns)
        return self._levels

    def claim_oom_kill(self, exit_ns: int, now_ns: int) -> bool:
        """Whether the out-of-memory killer struck here about then, and no other has been taken for the victim."""
        self._look_for_kills(now_ns)
        self._unclaimed_kills = [seen_ns for seen_ns in self._unclaimed_kills if exit_ns - seen_ns < _KILL_VALID_NS]
        return bool(self._unclaimed_kills and self._unclaimed_kills.pop())

    def _cpu_levels(self) -> dict[Series, int | None]:
        """A quota is often a pod's or a job's, and its throttling is counted only where it is set."""
        gauges = self._gauges
        limits = {folder: limit for folder in self._cpu_folders if (limit := gauges.cpu_limit_millicores(folder))}
        for folder in limits or self._cpu_folders[:1]:
            if (throttled_ns := gauges.throttled_ns(folder)) is not None:
                self._throttled_ns[folder] = throttled_ns
        return {
            CGROUP_CPU_LIMIT: min(limits.values(), default=None),
            CGROUP_THROTTLED: sum(self._throttled_ns.values()) if self._throttled_ns else None,
        }

    def _count_kills(self) -> tuple[int | None, int | None]:
        """The cgroup's count, and the host's for when the cgroup has gone with its last process."""
        return self._gauges.oom_kills(self._folders[0]) if self._folders else None, host_oom_kills(self._procfs.root)

    def _look_for_kills(self, now_ns: int) -> None:
        before, self._kills = self._kills, self._count_kills()
        for old, new in zip(before, self._kills, strict=True):
            if old is not None and new is not None:
                self._unclaimed_kills += [now_ns] * min(new - old, _MAX_UNCLAIMED_KILLS)
                del self._unclaimed_kills[:-_MAX_UNCLAIMED_KILLS]
                return


@dataclass
class _MemoryState:
    """When a process and its cgroup were last read, and what they had then."""

    reader: CgroupReader
    cgroups: Mapping[str, str]
    resident_ns: int
    resident_bytes: int = 0
    cgroup_ns: int = 0
    levels: dict[Series, int] = field(default_factory=dict)


class MemorySource(Source):
    """Reads the resident memory of the processes that have a folder, and their cgroups' figures.

    Memory is read every second in which the process ran, and its shared part and its cgroup every five.
    Otherwise all are read every minute.
    """

    def __init__(self, system: System) -> None:
        self._procfs, self._cgroups = system.procfs, system.cgroups
        self._processes: dict[CapturedProcess, _MemoryState] = {}
        self._readers: weakref.WeakValueDictionary[Gauges, CgroupReader] = weakref.WeakValueDictionary()

    def resident_bytes_of(self, process: CapturedProcess) -> int:
        """0 if it was never read."""
        return self._processes[process].resident_bytes if process in self._processes else 0

    def cgroup_of(self, process: CapturedProcess) -> CgroupReader | None:
        """A child too short-lived to be looked at is taken to be where its parent is."""
        known = self._processes.get(process) or self._processes.get(process.parent or process)
        return known.reader if known else None

    def on_folder_opened(self, process: CapturedProcess, now_ns: int) -> None:
        self._follow(process, process.start_ns)
        self.collect(process, now_ns)

    def collect(self, process: CapturedProcess, now_ns: int) -> None:
        if (known := self._processes.get(process)) is None:
            return
        if known.cgroups != process.description.cgroups:
            known = self._follow(process, known.resident_ns, known.resident_bytes)
        is_first = not known.cgroup_ns
        is_active = process.clock.has_run or is_first
        if is_active or now_ns - known.resident_ns >= _IDLE_EVERY_NS:
            self._read_resident(process, known, now_ns)
        # Processes of one cgroup are due at the same moments, and so share one reading.
        every_ns = _CGROUP_EVERY_NS if is_active else _IDLE_EVERY_NS
        if is_first or now_ns // every_ns != known.cgroup_ns // every_ns:
            self._read_cgroup(process, known, now_ns)

    def finish(self, process: CapturedProcess, now_ns: int) -> None:
        if known := self._processes.get(process):
            if known.resident_ns != now_ns:
                self._read_resident(process, known, now_ns)
            if known.cgroup_ns != now_ns:
                self._read_cgroup(process, known, now_ns)

    def stop(self, process: CapturedProcess) -> None:
        self._processes.pop(process, None)

    def _follow(self, process: CapturedProcess, resident_ns: int, resident_bytes: int = 0) -> _MemoryState:
        cgroups = process.description.cgroups
        gauges = self._cgroups.gauges(cgroups)
        reader = self._readers[gauges] = self._readers.get(gauges) or CgroupReader(gauges, self._procfs)
        known = self._processes[process] = _MemoryState(reader, cgroups, resident_ns, resident_bytes)
        return known

    def _read_resident(self, process: CapturedProcess, known: _MemoryState, now_ns: int) -> None:
        if not process.threads:
            return
        tid = next((tid for tid, thread in process.threads.items() if not thread.exit_ns), process.pid)
        if resident := self._procfs.resident_bytes(process.pid, tid):
            known.resident_bytes = resident
            process.batch.readings.append(Reading(now_ns, max(0, now_ns - known.resident_ns), RESIDENT, resident))
        known.resident_ns = now_ns

    def _read_cgroup(self, process: CapturedProcess, known: _MemoryState, now_ns: int) -> None:
        levels, span_ns = known.reader.levels(now_ns), max(0, now_ns - (known.cgroup_ns or process.start_ns))
        if process.threads and (shared := self._procfs.shared_resident_bytes(process.pid)):
            process.batch.readings.append(Reading(now_ns, span_ns, RESIDENT_SHARED, shared))
        for series, level in levels.items():
            if series.kind == "gauge":
                process.batch.readings.append(Reading(now_ns, span_ns, series, level))
            elif series in known.levels:
                process.batch.readings.append(Reading(now_ns, span_ns, series, max(0, level - known.levels[series])))
        known.levels, known.cgroup_ns = levels, now_ns
