"""The readings that are worked out from others: sysman groups, processes' sums, and the unattributed remainder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from hrrd.gpu.engines import Engine, Handle, handles_of
from hrrd.gpu.processes.clients import Client
from hrrd.gpu.series import (
    ENGINE_BUSY,
    GROUP_ACTIVE,
    PROCESS_BUSY,
    PROCESS_MEMORY,
    SECOND_NS,
    UNATTRIBUTED_BUSY,
)
from hrrd.records import Reading, Series


class EngineLayout:
    """One device's engines and groups, with the series of each."""

    def __init__(self, pci_bdf: str, engines: Sequence[Engine]) -> None:
        self.engines = list(engines)
        self.busy = {engine.name: ENGINE_BUSY.series(pci_bdf, engine=engine.name) for engine in engines}
        self.groups: dict[Handle, Series] = {
            handle: GROUP_ACTIVE.series(pci_bdf, group=handle.group.name, engine=handle.engine, tile=handle.tile)
            for handle in handles_of(engines)
        }

    def by_engine(self, readings: Iterable[Reading]) -> dict[str, Reading]:
        by_series = {reading.series: reading for reading in readings}
        return {name: by_series[series] for name, series in self.busy.items() if series in by_series}

    def group_readings(self, by_engine: Mapping[str, Reading]) -> list[Reading]:
        """Each group is as active as its busiest engine. A mean would show one saturated engine of nine as 11%."""
        readings = []
        for handle, series in self.groups.items():
            if members := [by_engine[name] for name in handle.engines if name in by_engine]:
                span_ns = min(member.span_ns for member in members)
                value = max(member.value * span_ns // member.span_ns for member in members)
                readings.append(Reading(members[0].time_ns, span_ns, series, value))
        return readings


def process_busy(pci_bdf: str, now_ns: int, clients: Iterable[Client]) -> dict[int, list[Reading]]:
    """The latest busy time of each process, summed over its clients."""
    sums: dict[tuple[int, str, int], tuple[int, int]] = {}
    for client in clients:
        for engine_class, engine in client.engines.items():
            if engine.latest:
                key = (client.pid, engine_class, engine.capacity)
                busy_ns, span_ns = sums.get(key, (0, 0))
                sums[key] = (busy_ns + engine.latest.busy_ns, max(span_ns, engine.latest.observed_ns))
    readings: dict[int, list[Reading]] = {}
    for (pid, engine_class, capacity), (busy_ns, span_ns) in sums.items():
        series = PROCESS_BUSY.series(pci_bdf, engine_class=engine_class, capacity=capacity)
        readings.setdefault(pid, []).append(Reading(now_ns, span_ns, series, min(busy_ns, span_ns * capacity)))
    return readings


def process_memory(pci_bdf: str, now_ns: int, span_ns: int, clients: Iterable[Client]) -> dict[int, list[Reading]]:
    sums: Counter[tuple[int, str]] = Counter()
    for client in clients:
        for region, kinds in client.memory.items():
            if (size := kinds.get("resident", kinds.get("total"))) is not None:
                sums[client.pid, region] += size
    readings: dict[int, list[Reading]] = {}
    for (pid, region), size in sums.items():
        series = PROCESS_MEMORY.series(pci_bdf, region=region)
        readings.setdefault(pid, []).append(Reading(now_ns, span_ns, series, min(size, 2**63 - 1)))
    return readings


class UnattributedBusy:
    """Engine time that no watched client explains: the kernel's own, other processes', and closed clients'."""

    def __init__(self, pci_bdf: str) -> None:
        self._pci_bdf = pci_bdf
        self._balance: Counter[str] = Counter()
        self._covered: dict[str, tuple[int, int, int]] = {}

    def add(self, engines: Sequence[Engine], by_engine: Mapping[str, Reading], clients: Iterable[Client]) -> None:
        classes: dict[str, list[Reading | None]] = {}
        for engine in engines:
            if engine.engine_class != "gpu":  # amdgpu's one figure matches none of its clients' classes
                classes.setdefault(engine.engine_class, []).append(by_engine.get(engine.name))
        for engine_class, members in classes.items():
            if len(readings := list(filter(None, members))) == len(members):  # or the class's total is unknown
                self._balance[engine_class] += sum(reading.value for reading in readings)
                span_ns = self._covered.get(engine_class, (0, 0, 0))[1] + readings[0].span_ns
                self._covered[engine_class] = (readings[0].time_ns, span_ns, len(members))
        for client in clients:
            for engine_class, used in client.engines.items():
                if used.latest and engine_class in self._covered:
                    self._balance[engine_class] -= used.latest.busy_ns

    def take(self) -> list[Reading]:
        readings = []
        for engine_class, (time_ns, span_ns, capacity) in self._covered.items():
            series = UNATTRIBUTED_BUSY.series(self._pci_bdf, engine_class=engine_class, capacity=capacity)
            balance = self._balance[engine_class]
            readings.append(Reading(time_ns, span_ns, series, min(max(balance, 0), span_ns * capacity)))
            # Clients are read a moment after the engines. Forgetting what that overdraws would bias the remainder.
            self._balance[engine_class] = min(max(balance, -SECOND_NS // 10), 0)
        self._covered = {}
        return readings
