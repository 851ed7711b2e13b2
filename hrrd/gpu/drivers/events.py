"""Opening and reading the perf events of a GPU's PMU."""

from __future__ import annotations

import errno
import time
from collections import Counter

from hrrd.errors import PerfError
from hrrd.gpu.counters import BusyCounter
from hrrd.gpu.devices import inode
from hrrd.perf import Attr, Event, Pmu, ReadFormat
from hrrd.records import Reading, Series


def open_event(pmu: Pmu, terms: str, *, leader: Event | None = None, disabled: bool = False) -> Event:
    """The counters are device-wide, so one CPU is enough: on several they would be refused or counted twice."""
    attr = Attr(
        type=pmu.type,
        read_format=ReadFormat.GROUP | ReadFormat.TOTAL_TIME_ENABLED,
        disabled=disabled,
        **pmu.encode(terms),
    )
    return Event(attr, -1, pmu.cpus[0] if pmu.cpus else 0, leader=leader, name=f"{pmu.name}/{terms}/")


class EngineEvents:
    """Engines' events in one perf group, so that one read gives them all at one moment.

    Unlike `hrrd.perf.Group`, it goes on without an engine that is refused.
    """

    def __init__(self, pmu: Pmu, corrections: Counter[str]) -> None:
        self._pmu = pmu
        self._pmu_inode = inode(pmu.path)
        self._corrections = corrections
        self._events: list[Event] = []
        self._engines: list[tuple[Series, BusyCounter, int, int | None]] = []
        self._last: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self._engines)

    def add(self, series: Series, busy_terms: str, clock_terms: str | None = None) -> None:
        """Add an engine. Without `clock_terms`, its busy count is in nanoseconds."""
        first = len(self._events)
        try:
            for terms in filter(None, (busy_terms, clock_terms)):
                leader = self._events[0] if self._events else None
                self._events.append(open_event(self._pmu, terms, leader=leader, disabled=leader is None))
        except BaseException:
            self._close_from(first)
            raise
        counter = BusyCounter(self._corrections, is_client=False)
        self._engines.append((series, counter, first, first + 1 if clock_terms else None))

    def read(self) -> list[Reading]:
        """Usage since the last read. The first read starts the group, and gives nothing."""
        leader = self._events[0]
        if self._last is None:
            leader.enable()
        before_ns = time.monotonic_ns()
        count = leader.read()
        after_ns = time.monotonic_ns()
        values, enabled_ns = count.values, count.time_enabled or 0
        # The events of a PMU that was unregistered raise no error. They stand still, as an idle GPU's do.
        if len(values) != len(self._events) or inode(self._pmu.path) != self._pmu_inode:
            raise PerfError(errno.ENODEV, f"the PMU {self._pmu.name} is gone; its driver was unbound")
        # Waiting for the GIL blurs our own timestamps by milliseconds, so the kernel's places the read between them.
        time_ns = before_ns if self._last is None else self._last[0] + enabled_ns - self._last[1]
        time_ns = min(max(time_ns, before_ns), after_ns)
        self._last = (time_ns, enabled_ns)
        readings = []
        for series, counter, busy, clock in self._engines:
            if usage := counter.update(time_ns, values[busy], enabled_ns if clock is None else values[clock]):
                readings.append(Reading(time_ns, usage.observed_ns, series, usage.busy_ns))
        return readings

    def close(self) -> None:
        self._close_from(0)
        self._engines.clear()

    def _close_from(self, first: int) -> None:
        while len(self._events) > first:
            self._events.pop().close()
