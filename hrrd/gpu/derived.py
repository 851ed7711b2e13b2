"""The readings that are worked out from the engines': sysman groups, and the unattributed remainder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from hrrd.gpu.engines import Engine, Handle, busy_series, handles_of
from hrrd.gpu.processes.clients import Client
from hrrd.gpu_series import GROUP_ACTIVE, SECOND_NS, UNATTRIBUTED_BUSY
from hrrd.records import Reading, Series

ByEngine = Mapping[str, list[Reading]]


class EngineLayout:
    """One device's engines and groups, with the series of each."""

    def __init__(self, pci_bdf: str, engines: Sequence[Engine]) -> None:
        self.engines = list(engines)
        self.busy = {engine.name: busy_series(pci_bdf, engine) for engine in engines}
        self.groups: dict[Handle, Series] = {
            handle: GROUP_ACTIVE.series(pci_bdf, group=handle.group.name, engine=handle.engine, tile=handle.tile)
            for handle in handles_of(engines)
        }
        self._names = {series: name for name, series in self.busy.items()}
        self._latest: dict[str, list[Reading]] = {}

    def by_engine(self, readings: Iterable[Reading]) -> ByEngine:
        found: dict[str, list[Reading]] = {}
        for reading in readings:
            if name := self._names.get(reading.series):
                found.setdefault(name, []).append(reading)
        return found

    def group_readings(self, by_engine: ByEngine, failing: Container[str]) -> list[Reading]:
        """Each group is as active as its busiest engine. A mean would show one saturated engine of nine as 11%.

        Sampled engines are read at different times, so a group keeps the times of its first engine that works.
        """
        self._latest |= by_engine
        readings = []
        for handle, series in self.groups.items():
            names = [name for name in handle.engines if name in self._latest and name not in failing]
            for time_ns, span_ns, _, _ in by_engine.get(names[0], ()) if names else ():
                nearest = [_nearest(self._latest[name], time_ns) for name in names]
                values = (r.value * span_ns // r.span_ns for r in nearest if abs(r.time_ns - time_ns) <= 2 * SECOND_NS)
                readings.append(Reading(time_ns, span_ns, series, max(values)))
        return readings


def _nearest(readings: list[Reading], time_ns: int) -> Reading:
    return readings[0] if len(readings) == 1 else min(readings, key=lambda reading: abs(reading.time_ns - time_ns))


class UnattributedBusy:
    """Engine time that no watched client explains: the kernel's own, other processes', and closed clients'."""

    def __init__(self, pci_bdf: str) -> None:
        self._pci_bdf = pci_bdf
        self._balance: Counter[str] = Counter()
        self._largest_lump_ns: Counter[str] = Counter()
        self._covered: dict[str, tuple[int, int, int]] = {}

    def add(self, engines: Sequence[Engine], by_engine: ByEngine, clients: Iterable[Client]) -> None:
        classes: dict[str, list[list[Reading]]] = {}
        for engine in engines:
            if engine.engine_class != "gpu":  # amdgpu's one figure matches none of its clients' classes
                classes.setdefault(engine.engine_class, []).append(by_engine.get(engine.name, []))
        for engine_class, members in classes.items():
            if all(members):  # or the class's total is unknown
                self._balance[engine_class] += sum(reading.value for readings in members for reading in readings)
                span_ns = self._covered.get(engine_class, (0, 0, 0))[1] + sum(r.span_ns for r in members[0])
                self._covered[engine_class] = (members[0][-1].time_ns, span_ns, len(members))
        for client in clients:
            for engine_class, used in client.engines.items():
                if used.latest and engine_class in self._covered:
                    self._balance[engine_class] -= used.latest.busy_ns
                    lump_ns = used.latest.busy_ns - used.latest.observed_ns * used.capacity
                    self._largest_lump_ns[engine_class] = max(self._largest_lump_ns[engine_class], lump_ns)

    def take(self) -> list[Reading]:
        readings = []
        for engine_class, (time_ns, span_ns, capacity) in self._covered.items():
            series = UNATTRIBUTED_BUSY.series(self._pci_bdf, engine_class=engine_class, capacity=capacity)
            balance = self._balance[engine_class]
            readings.append(Reading(time_ns, span_ns, series, min(max(balance, 0), span_ns * capacity)))
            # A client's time comes a moment or a lump later. Forgetting what that overdraws would bias the remainder.
            self._balance[engine_class] = min(max(balance, -SECOND_NS // 10 - self._largest_lump_ns[engine_class]), 0)
        self._covered = {}
        return readings
