"""Decides which readings go into which process's archive, and at what rate."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hrrd.gpu.devices import Device
from hrrd.gpu.processes.scanner import WatchedProcess
from hrrd.gpu_series import DETAILS, SECOND_NS, merge
from hrrd.records import Note, Reading, gap

MAX_PENDING_READINGS = 100_000
_DETAILS_EVERY_S = 10
_STALE_NS = 2 * SECOND_NS


@dataclass
class GpuUpdate:
    """What belongs in each watched process's archive, since the last update."""

    by_pid: dict[int, list[Reading]] = field(default_factory=dict)
    notes_by_pid: dict[int, list[Note]] = field(default_factory=dict)


class Tick(NamedTuple):
    """One reading of one device. `users` hold it open; `users_known` is False if the driver cannot tell us."""

    device: Device
    time_ns: int
    readings: list[Reading]
    own: dict[WatchedProcess, list[Reading]]
    users: set[WatchedProcess]
    users_known: bool
    busy: bool
    ends_second: bool

    @property
    def size(self) -> int:
        return 1 + len(self.readings) + sum(map(len, self.own.values()))


@dataclass
class _Period:
    """One device's readings since they were last merged, and the processes that have had them unmerged."""

    last_ns: int = 0
    seconds: int = 0
    readings: list[Reading] = field(default_factory=list)
    full_rate: set[WatchedProcess] = field(default_factory=set)


class _Merger:
    """Gives readings to a GPU's users at once, and to all other processes merged over so many seconds.

    A process that starts to use a GPU is given the whole of that period at full rate, and one that stops keeps
    that rate until the period ends. So its readings neither overlap nor leave a hole.
    """

    def __init__(self, seconds: int) -> None:
        self._seconds = seconds
        self.periods: dict[Device, _Period] = {}

    def add(
        self,
        update: GpuUpdate,
        tick: Tick,
        readings: list[Reading],
        users: set[WatchedProcess],
        watches: set[WatchedProcess],
    ) -> None:
        period = self.periods.setdefault(tick.device, _Period())
        _deliver(update, users - period.full_rate, period.readings)
        period.full_rate = (period.full_rate | users) & watches
        _deliver(update, period.full_rate, readings)
        period.readings += readings
        period.last_ns, period.seconds = tick.time_ns, period.seconds + tick.ends_second
        if period.seconds >= self._seconds:
            _deliver(update, watches - period.full_rate, merge(self.periods.pop(tick.device).readings))

    def end_early(self, update: GpuUpdate, now_ns: int, watches: set[WatchedProcess], *, release: bool) -> None:
        """For the processes that have ended, and for all on `release` or if a device has fallen silent."""
        ended = {watch for watch in watches if watch.until_ns is not None}
        for device, period in list(self.periods.items()):
            if release or now_ns - period.last_ns > _STALE_NS:
                _deliver(update, watches - period.full_rate, merge(self.periods.pop(device).readings))
            elif ended:
                _deliver(update, ended - period.full_rate, merge(period.readings))


class Router:
    """Sends each GPU's readings to the processes that use it, at full rate or merged.

    Devices' threads `put`; one other thread takes.
    """

    def __init__(self, interval_s: float) -> None:
        self._interval_ns = interval_s * SECOND_NS
        self._lock = threading.Lock()
        self._ticks: deque[Tick] = deque()
        self._pending = 0
        self._dropped: tuple[int, int] | None = None
        self._main, self._details = _Merger(1), _Merger(_DETAILS_EVERY_S)
        self._told: dict[WatchedProcess, tuple[Sequence[Device], str | None]] = {}

    def put(self, tick: Tick) -> None:
        with self._lock:
            self._ticks.append(tick)
            self._pending += tick.size
            while self._pending > MAX_PENDING_READINGS:
                oldest = self._ticks.popleft()
                self._pending -= oldest.size
                start_ns = self._dropped[0] if self._dropped else oldest.time_ns - int(self._interval_ns)
                self._dropped = (start_ns, oldest.time_ns)

    def is_empty(self) -> bool:
        return not (self._ticks or self._main.periods or self._details.periods or self._told)

    def take(
        self, now_ns: int, watches: Collection[WatchedProcess], devices: Sequence[Device], *, release: bool
    ) -> GpuUpdate:
        """`watches` includes those that ended since the last call. `release` ends the present second early."""
        with self._lock:
            ticks, self._ticks, self._pending = self._ticks, deque(), 0
            dropped, self._dropped = self._dropped, None
        update = GpuUpdate()
        # A process that came and went between two readings gains nothing from them.
        lasting = {w for w in watches if w.until_ns is None or w.until_ns - w.since_ns >= self._interval_ns}
        refused = {watch for watch in lasting if watch.refusal}
        always = {watch for watch in lasting if watch.full_rate}
        for tick in ticks:
            # Where use is unknown, the full rate is kept while there is something to see.
            unknown = refused if tick.users_known else lasting
            users = (tick.users & lasting) | always | (unknown if tick.busy else set())
            details = [reading for reading in tick.readings if reading.series.name in DETAILS]
            others = [reading for reading in tick.readings if reading.series.name not in DETAILS]
            self._main.add(update, tick, others, users, lasting)
            self._details.add(update, tick, details, (tick.users & lasting) | always, lasting)
            for watch in lasting.intersection(tick.own):
                update.by_pid.setdefault(watch.pid, []).extend(tick.own[watch])
        for merger in (self._main, self._details):
            merger.end_early(update, now_ns, lasting, release=release)
        self._add_notes(update, now_ns, lasting, devices, dropped)
        return update

    def _add_notes(
        self,
        update: GpuUpdate,
        now_ns: int,
        watches: Iterable[WatchedProcess],
        devices: Sequence[Device],
        dropped: tuple[int, int] | None,
    ) -> None:
        told = {}
        for watch in watches:
            known, refusal = self._told.get(watch, ((), None))
            time_ns, notes = watch.until_ns or now_ns, []
            if known is not devices:
                notes += [Note(time_ns, "gpu", device.describe()) for device in devices if device not in known]
            if (new_refusal := watch.refusal) != refusal:
                state = "failed" if new_refusal else "working"
                notes.append(
                    Note(time_ns, "source", {"source": "gpu:fdinfo", "state": state, "reason": new_refusal or ""})
                )
            if dropped and dropped[1] > watch.since_ns:
                notes.append(gap(max(dropped[0], watch.since_ns), dropped[1], "GPU readings were not taken in time"))
            if notes:
                update.notes_by_pid[watch.pid] = notes
            if watch.until_ns is None and devices:
                told[watch] = (devices, new_refusal)
        self._told = told


def _deliver(update: GpuUpdate, watches: Iterable[WatchedProcess], readings: list[Reading]) -> None:
    """Give each process the readings that overlap its life."""
    if not readings:
        return
    earliest_ns = min(reading.time_ns for reading in readings)
    for watch in watches:
        mine = readings
        if watch.since_ns >= earliest_ns or watch.until_ns is not None:
            end_ns = watch.until_ns or 2**63
            mine = [r for r in readings if r.time_ns > watch.since_ns and r.time_ns - r.span_ns < end_ns]
        if mine:
            update.by_pid.setdefault(watch.pid, []).extend(mine)
