"""Decides which readings go into which process's archive, and at what rate."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hrrd.gpu.devices import Device
from hrrd.gpu.processes.scanner import WatchedProcess
from hrrd.gpu.series import SECOND_NS, merge
from hrrd.records import Note, Reading, gap

MAX_PENDING_READINGS = 100_000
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
class _Second:
    """One device's readings in the present second, and the processes that have had them unmerged."""

    last_ns: int = 0
    readings: list[Reading] = field(default_factory=list)
    full_rate: set[WatchedProcess] = field(default_factory=set)


class Router:
    """Sends each GPU's readings to the processes that use it, at full rate or merged.

    Devices' threads `put`; one other thread takes.

    A process that starts to use a GPU is given the whole of that second at full rate, and one that stops keeps
    that rate until the second ends. So its readings neither overlap nor leave a hole.
    """

    def __init__(self, interval_s: float) -> None:
        self._interval_ns = interval_s * SECOND_NS
        self._lock = threading.Lock()
        self._ticks: deque[Tick] = deque()
        self._pending = 0
        self._dropped: tuple[int, int] | None = None
        self._seconds: dict[Device, _Second] = {}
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
        return not (self._ticks or self._seconds or self._told)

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
        for tick in ticks:
            second = self._seconds.setdefault(tick.device, _Second())
            # Where use is unknown, detail is kept while there is some to see.
            unknown = refused if tick.users_known else lasting
            perhaps = unknown if tick.busy else set()
            newcomers = ((tick.users & lasting) | perhaps) - second.full_rate
            _deliver(update, newcomers, second.readings)
            second.full_rate = (second.full_rate | newcomers) & lasting
            _deliver(update, second.full_rate, tick.readings)
            second.readings += tick.readings
            second.last_ns = tick.time_ns
            for watch in lasting.intersection(tick.own):
                update.by_pid.setdefault(watch.pid, []).extend(tick.own[watch])
            if tick.ends_second:
                _deliver(update, lasting - second.full_rate, merge(self._seconds.pop(tick.device).readings))
        ended = {watch for watch in lasting if watch.until_ns is not None}
        for device, second in list(self._seconds.items()):
            if release or now_ns - second.last_ns > _STALE_NS:
                _deliver(update, lasting - second.full_rate, merge(self._seconds.pop(device).readings))
            elif ended:
                _deliver(update, ended - second.full_rate, merge(second.readings))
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
