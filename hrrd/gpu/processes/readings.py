"""Turns what one GPU's clients have used into the readings of their processes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from hrrd.gpu.counters import LUMP_FACTOR, Usage
from hrrd.gpu.processes.clients import Client
from hrrd.gpu_series import PROCESS_BUSY, PROCESS_MEMORY, SECOND_NS
from hrrd.records import Reading, Series

_FIRST_HOLD_NS = 3 * SECOND_NS
_SMOOTH_AFTER_RISES = 3


class _BusyTimeline:
    """Places the rises of one process's busy count in time.

    A count that stands still may mean idle, or a context that has not been switched out yet. So that time is held
    back until the count moves or too long has passed, unless the count has shown that it moves at every read.
    """

    def __init__(self, series: Series, capacity: int, start_ns: int, interval_ns: int) -> None:
        self._series, self._capacity, self._interval_ns = series, capacity, interval_ns
        self._covered_ns = self._read_ns = self._moved_ns = start_ns
        self._hold_ns = _FIRST_HOLD_NS
        self._has_lumps = False
        self._rises_in_a_row = 0

    def add(self, now_ns: int, busy_ns: int) -> list[Reading]:
        was_moving, since_read_ns, self._read_ns = self._rises_in_a_row > 0, now_ns - self._read_ns, now_ns
        if not busy_ns:
            self._rises_in_a_row = 0
            is_idle = now_ns - self._moved_ns > self._hold_ns
            return self._idle_until(now_ns - self._hold_ns * self._has_lumps) if is_idle else []
        self._rises_in_a_row += 1
        span_ns = since_read_ns
        if not was_moving:
            # The work has just ended or is still going on, so it lies at the end of the time without movement.
            is_lump = busy_ns > LUMP_FACTOR * since_read_ns * self._capacity
            span_ns = min(since_read_ns, 2 * self._interval_ns)
            if is_lump or self._covered_ns < now_ns - span_ns:
                span_ns = min(max(span_ns, busy_ns), now_ns - self._moved_ns)
            if is_lump:
                self._has_lumps, self._hold_ns = True, max(self._hold_ns, _FIRST_HOLD_NS, 2 * span_ns)
            if 0 < now_ns - span_ns - self._covered_ns < self._interval_ns * 0.99:  # an error of the reads' timing
                span_ns = now_ns - self._covered_ns
        elif self._rises_in_a_row >= _SMOOTH_AFTER_RISES and not self._has_lumps:
            self._hold_ns = 0
        # A lump that is longer than the hold overlaps readings of zero, which keeps both its place and its total.
        readings = self._idle_until(now_ns - span_ns)
        self._covered_ns = self._moved_ns = now_ns
        return [*readings, Reading(now_ns, span_ns, self._series, min(busy_ns, span_ns * self._capacity))]

    def close(self) -> list[Reading]:
        return [] if self._has_lumps else self._idle_until(self._read_ns)

    def _idle_until(self, time_ns: int) -> list[Reading]:
        span_ns = time_ns - self._covered_ns
        self._covered_ns = max(self._covered_ns, time_ns)
        return [Reading(time_ns, span_ns, self._series, 0)] if span_ns > 0 else []


class ProcessReadings:
    """The busy time and the memory of each process on one GPU, summed over its clients."""

    def __init__(self, pci_bdf: str, interval_s: float) -> None:
        self._pci_bdf, self._interval_ns = pci_bdf, int(interval_s * SECOND_NS)
        self._timelines: dict[tuple[int, str, int], _BusyTimeline] = {}

    def busy(self, now_ns: int, clients: Iterable[Client]) -> dict[int, list[Reading]]:
        readings: dict[int, list[Reading]] = defaultdict(list)
        rises: dict[tuple[int, str, int], list[Usage]] = defaultdict(list)
        for client in clients:
            for engine_class, (_, capacity, _, latest, _) in client.engines.items():
                if client.measured_ns is None:
                    rises[client.pid, engine_class, capacity] += [latest] if latest else []
                elif latest:
                    series = self._series(engine_class, capacity, client.tile)
                    readings[client.pid].append(Reading(client.measured_ns, latest.observed_ns, series, latest.busy_ns))
        for key in self._timelines.keys() - rises.keys():
            readings[key[0]] += self._timelines.pop(key).close()
        for key, usages in rises.items():
            pid, engine_class, capacity = key
            if usages and key not in self._timelines:
                start_ns = now_ns - max(usage.observed_ns for usage in usages)
                self._timelines[key] = _BusyTimeline(
                    self._series(engine_class, capacity), capacity, start_ns, self._interval_ns
                )
            if usages:
                readings[pid] += self._timelines[key].add(now_ns, sum(usage.busy_ns for usage in usages))
        return {pid: mine for pid, mine in readings.items() if mine}

    def _series(self, engine_class: str, capacity: int, tile: int | None = None) -> Series:
        return PROCESS_BUSY.series(self._pci_bdf, engine_class=engine_class, capacity=capacity, tile=tile)

    def memory(self, now_ns: int, span_ns: int, clients: Iterable[Client]) -> dict[int, list[Reading]]:
        sums: Counter[tuple[int, str, int | None]] = Counter()
        for client in clients:
            for region, kinds in client.memory.items():
                if (size := kinds.get("resident", kinds.get("total"))) is not None:
                    sums[client.pid, region, client.tile] += size
        readings: dict[int, list[Reading]] = defaultdict(list)
        for (pid, region, tile), size in sums.items():
            series = PROCESS_MEMORY.series(self._pci_bdf, region=region, tile=tile)
            readings[pid].append(Reading(now_ns, span_ns, series, min(size, 2**63 - 1)))
        return readings
