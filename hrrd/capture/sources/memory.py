"""How a process lived: its resident memory, and its cgroup's memory, pressure and throttling."""

from __future__ import annotations

from dataclasses import dataclass, field

from hrrd.capture.tasks.process import CapturedProcess
from hrrd.host.cgroups import Cgroups, Gauges, host_oom_kills
from hrrd.host.procfs import Procfs
from hrrd.records import Reading, Series

RESIDENT = Series("process_resident", "gauge", "bytes")
_MEMORY_USED = Series("cgroup_memory_used", "gauge", "bytes")
_MEMORY_LIMIT = Series("cgroup_memory_limit", "gauge", "bytes")
_THROTTLED = Series("cgroup_throttled", "counter", "ns")
_CGROUP_EVERY_NS = 5 * 10**9
_IDLE_EVERY_NS = 60 * 10**9
_KILL_VALID_NS = 5 * 10**9


class CgroupWatch:
    """One cgroup's figures, read once for all the processes in it."""

    def __init__(self, gauges: Gauges) -> None:
        self.limit: int | None = None
        self.users = 0
        self._gauges = gauges
        self._folders = gauges.memory_folders()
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
            levels = {_MEMORY_LIMIT: limit, _MEMORY_USED: used, _THROTTLED: gauges.throttled_ns()}
            for (resource, kind), total in gauges.pressure_ns().items():
                levels[Series("cgroup_pressure", "counter", "ns", (("resource", resource), ("kind", kind)))] = total
            self._levels = {series: level for series, level in levels.items() if level is not None}
            self._look_for_kills(now_ns)
        return self._levels

    def claim_kill(self, exit_ns: int, now_ns: int) -> bool:
        """Whether the out-of-memory killer struck here about then, and no other has been taken for the victim."""
        self._look_for_kills(now_ns)
        self._unclaimed_kills = [seen_ns for seen_ns in self._unclaimed_kills if exit_ns - seen_ns < _KILL_VALID_NS]
        return bool(self._unclaimed_kills and self._unclaimed_kills.pop())

    def _count_kills(self) -> tuple[int | None, int | None]:
        """The cgroup's count, and the host's for when the cgroup has gone with its last process."""
        return self._gauges.oom_kills(self._folders[0]) if self._folders else None, host_oom_kills()

    def _look_for_kills(self, now_ns: int) -> None:
        before, self._kills = self._kills, self._count_kills()
        for old, new in zip(before, self._kills, strict=True):
            if old is not None and new is not None:
                self._unclaimed_kills = (self._unclaimed_kills + [now_ns] * min(new - old, 1000))[-1000:]
                return


@dataclass
class _State:
    watch: CgroupWatch
    cgroups: dict[str, str]
    resident_ns: int
    cgroup_ns: int = 0
    levels: dict[Series, int] = field(default_factory=dict)


class Vitals:
    """Memory is read every second in which the process ran, and its cgroup every five; both every minute otherwise."""

    def __init__(self, procfs: Procfs, cgroups: Cgroups) -> None:
        self._procfs, self._cgroups = procfs, cgroups
        self._states: dict[CapturedProcess, _State] = {}
        self._watches: dict[Gauges, CgroupWatch] = {}

    def watch_of(self, process: CapturedProcess) -> CgroupWatch | None:
        """A child too short-lived to be looked at is taken to be where its parent is."""
        state = self._states.get(process) or self._states.get(process.parent or process)
        return state.watch if state else None

    def read(self, process: CapturedProcess, now_ns: int, *, last: bool = False) -> None:
        state = self._states.get(process)
        if state is None or state.cgroups != process.cgroups:
            if not process.threads:
                return
            state = self._follow(process, state.resident_ns if state else process.start_ns)
        is_active = process.has_run or last or not state.cgroup_ns  # also at first sight, however idle it is
        if (is_active or now_ns - state.resident_ns >= _IDLE_EVERY_NS) and process.threads:
            tid = next((tid for tid, ledger in process.threads.items() if not ledger.exit_ns), process.pid)
            if resident := self._procfs.resident_bytes(process.pid, tid):
                process.resident_bytes = resident
                process.batch.readings.append(Reading(now_ns, max(0, now_ns - state.resident_ns), RESIDENT, resident))
            state.resident_ns = now_ns
        # Processes of one cgroup are due at the same moments, and so share one reading.
        every_ns = _CGROUP_EVERY_NS if is_active else _IDLE_EVERY_NS
        if last or not state.cgroup_ns or now_ns // every_ns != state.cgroup_ns // every_ns:
            self._read_cgroup(process, state, now_ns)

    def _read_cgroup(self, process: CapturedProcess, state: _State, now_ns: int) -> None:
        levels, span_ns = state.watch.levels(now_ns), max(0, now_ns - (state.cgroup_ns or process.start_ns))
        for series, level in levels.items():
            if series.kind == "gauge":
                process.batch.readings.append(Reading(now_ns, span_ns, series, level))
            elif series in state.levels:
                process.batch.readings.append(Reading(now_ns, span_ns, series, max(0, level - state.levels[series])))
        state.levels, state.cgroup_ns = levels, now_ns

    def _follow(self, process: CapturedProcess, resident_ns: int) -> _State:
        self.forget(process)
        gauges = self._cgroups.gauges(process.cgroups)
        watch = self._watches[gauges] = self._watches.get(gauges) or CgroupWatch(gauges)
        watch.users += 1
        state = self._states[process] = _State(watch, process.cgroups, resident_ns)
        return state

    def forget(self, process: CapturedProcess) -> None:
        if state := self._states.pop(process, None):
            state.watch.users -= 1
            if not state.watch.users:
                self._watches = {gauges: watch for gauges, watch in self._watches.items() if watch.users}
