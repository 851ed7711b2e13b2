"""The thread that reads one GPU, and the totals that it keeps."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from hrrd.gpu.amdgpu import Amdgpu
from hrrd.gpu.clients import Client, Ledger
from hrrd.gpu.counters import Usage
from hrrd.gpu.derived import Layout, Remainder, process_busy, process_memory
from hrrd.gpu.devices import Device
from hrrd.gpu.driver import WORKING, Driver, Health, Settings, part_name
from hrrd.gpu.i915 import I915
from hrrd.gpu.nvidia import Nvidia
from hrrd.gpu.power import PowerGate
from hrrd.gpu.routing import Tick
from hrrd.gpu.scanner import Holder, Watch
from hrrd.gpu.series import CORRECTIONS, FUNCTION_BUSY, SECOND_NS, SLEEP, SUSPENDED, merge
from hrrd.gpu.snapshot import EngineStats, Gpu, GroupStats, Total
from hrrd.gpu.threads import Worker
from hrrd.gpu.xe import Xe
from hrrd.records import Reading, Series, SourceStatus

DRIVERS: dict[str, type[Driver]] = {"i915": I915, "xe": Xe, "amdgpu": Amdgpu, "nvidia": Nvidia}
BLOCKED_AFTER_NS = 3 * SECOND_NS
REMOVED = Health("failed", "the device was removed, or its driver was unbound")
_BLOCKED = Health("failed", "a read of the device has blocked, so its figures are unknown; see the kernel's log")
_SILENT = Health("absent", "this kernel's driver prints no engine time in fdinfo; a newer kernel may")
_STARTING = Health("absent", "the first reading has not finished")
_LONGEST_REFRESH_NS = 10 * SECOND_NS
_BUSY_SHARE = 0.01  # of an engine, above which the device counts as in use
_AWAKE_SHARE = 0.05  # the same for time out of C6, which our own reads add a little to


def source_name(pci_bdf: str, *part: str) -> str:
    return ":".join(["gpu", pci_bdf, *part])


def _accumulate(totals: dict[Series, Total], readings: Iterable[Reading]) -> None:
    for _, span_ns, series, value in readings:
        before, observed_ns = totals.get(series, (0, 0))
        totals[series] = Total(value + before * (series.kind == "counter"), observed_ns + span_ns)


def _counters(totals: Mapping[Series, Total]) -> dict[Series, Total]:
    return {series: total for series, total in totals.items() if series.kind == "counter"}


class Sampler(Worker):
    """Engines and clients are read at every step, and all the rest once a second.

    The lock guards only what is published, and is never held over a read.
    """

    def __init__(
        self,
        device: Device,
        settings: Settings,
        watches: Mapping[int, Watch],
        holders: Callable[[], Sequence[Holder]],
        publish: Callable[[Tick], None],
    ) -> None:
        super().__init__(f"hrrd-gpu-{device.pci_bdf}", settings.interval_s)
        self.device = device
        self._watches, self._holders, self._publish = watches, holders, publish
        self._driver = DRIVERS.get(device.driver, Driver)(device, settings)
        self._started_ns = self._second_ns = self._engines_ns = time.monotonic_ns()
        self._second_is_due_ns = self._refresh_is_due_ns = 0
        self._gate = PowerGate(device, self._started_ns)
        self._ledger = Ledger(device, self._driver.corrections)
        self._remainder = Remainder(device.pci_bdf)
        self._held: set[Holder] = set()
        self._slow_readings: list[Reading] = []
        self._drm_clients: list[Client] = []
        self._other_clients: list[Client] = []
        self._reading_since_ns: int | None = None
        self._lock = threading.Lock()
        self._layout = Layout(device.pci_bdf, [])
        self._trouble: Health | None = _STARTING
        self._health = self._process_health = _STARTING
        self._problems: dict[str, str] = {}
        self._pause: str | None = None
        self._clients: list[Client] = []
        self._totals: dict[Series, Total] = {}
        self._process_totals: dict[Watch, dict[Series, Total]] = {}

    def step(self, forced: bool) -> None:
        self._reading_since_ns = now_ns = time.monotonic_ns()
        try:
            if self.device.is_present():
                self._read(now_ns, forced)
            else:
                self._trouble = REMOVED
        except Exception as error:  # an odd driver must cost its own figures, with the cause, and no more
            self._trouble = Health("failed", f"reading the device failed: {type(error).__name__}: {error}")
        if self._trouble == REMOVED:
            self.stop()
        self._reading_since_ns = None

    def finish(self) -> None:
        self._driver.close()

    def _read(self, now_ns: int, forced: bool) -> None:
        driver, gate, pci_bdf = self._driver, self._gate, self.device.pci_bdf
        slow = forced or now_ns >= self._second_is_due_ns
        holders = [holder for holder in self._holders() if holder.watch.until_ns is None]
        if not self._held.issuperset(holders):
            gate.note_use(now_ns)
        self._held = set(holders)
        gate.update(now_ns, slow=slow, forced=forced)
        if now_ns >= self._refresh_is_due_ns and slow:
            self._refresh_is_due_ns = now_ns + min(now_ns - self._started_ns, _LONGEST_REFRESH_NS)
            driver.refresh(gate)

        counted = driver.read_engines(time.monotonic_ns(), gate)
        layout = self._layout if driver.engines == self._layout.engines else Layout(pci_bdf, driver.engines)
        by_engine = layout.by_engine(counted)
        now_ns = time.monotonic_ns()
        fresh: list[Client] = []
        if gate.may_touch or not driver.fdinfo_wakes_device:
            self._drm_clients = self._ledger.read(now_ns, holders, verify=slow)
            fresh += self._drm_clients
        else:
            holding = {holder.watch.pid for holder in holders}
            self._drm_clients = [client for client in self._drm_clients if client.pid in holding]
        if slow:
            self._other_clients = driver.read_processes(now_ns, self._watches, gate)
            fresh += self._other_clients
        clients = self._drm_clients + self._other_clients
        own = process_busy(pci_bdf, now_ns, fresh)
        self._remainder.add(layout.engines, by_engine, fresh)

        # Only ALL, the first group, is archived at full rate: the others would repeat the engines.
        groups = layout.group_readings(by_engine)
        readings = [*by_engine.values(), *groups[:1]]
        seldom = [*groups[1:], *(reading for reading in counted if reading.series.name == FUNCTION_BUSY.name)]
        self._slow_readings += seldom
        if slow:
            span_ns, self._second_ns = now_ns - self._second_ns, now_ns
            self._second_is_due_ns = now_ns + SECOND_NS - int(self._interval_s * SECOND_NS / 2)
            readings += self._read_slow(now_ns, span_ns)
            for pid, memory in process_memory(pci_bdf, now_ns, span_ns, clients).items():
                own.setdefault(pid, []).extend(memory)
        if self._shows_use(counted, own.values(), readings):
            gate.note_use(now_ns)
        if counted:
            self._engines_ns = now_ns

        if not self.device.is_present():  # what was just read may be the frozen counters of a dead device
            self._trouble = REMOVED
            return
        by_watch = {watch: mine for pid, mine in own.items() if (watch := self._watch_of(pid, now_ns))}
        self._update_totals(layout, clients, [*readings, *seldom], by_watch, slow=slow)
        if slow:
            readings += merge(self._slow_readings)
            self._slow_readings = []
        users = {holder.watch for holder in holders}
        users.update(filter(None, (self._watch_of(client.pid, now_ns) for client in self._other_clients)))
        busy = any(reading.value for reading in by_engine.values())
        known = driver.process_health == WORKING
        self._publish(Tick(self.device, now_ns, readings, by_watch, users, known, busy, slow))

    def _watch_of(self, pid: int, read_ns: int) -> Watch | None:
        watch = self._watches.get(pid)
        return watch if watch and watch.since_ns <= read_ns else None

    def _read_slow(self, now_ns: int, span_ns: int) -> list[Reading]:
        pci_bdf, corrections = self.device.pci_bdf, self._driver.corrections
        readings = self._driver.read_sensors(time.monotonic_ns(), span_ns, self._gate) + self._remainder.take()
        if self._gate.suspended is not None:
            readings.append(Reading(now_ns, span_ns, SUSPENDED.series(pci_bdf), int(self._gate.suspended)))
        for kind, count in corrections.items():
            readings.append(Reading(now_ns, span_ns, CORRECTIONS.series(pci_bdf, kind=kind), count))
            corrections[kind] = 0
        return readings

    def _shows_use(self, counted: list[Reading], own: Iterable[list[Reading]], others: list[Reading]) -> bool:
        busy = [*counted, *(reading for mine in own for reading in mine if reading.series.kind == "counter")]
        if any(reading.value > reading.span_ns * _BUSY_SHARE for reading in busy):
            return True
        # Open Xe events keep the GT out of C6, so sleep says something only about time without them.
        sleep = (r for r in others if r.series.name == SLEEP.name and r.time_ns - r.span_ns > self._engines_ns)
        return not counted and any(reading.value < reading.span_ns * (1 - _AWAKE_SHARE) for reading in sleep)

    def _update_totals(
        self,
        layout: Layout,
        clients: list[Client],
        readings: list[Reading],
        own: Mapping[Watch, list[Reading]],
        *,
        slow: bool,
    ) -> None:
        driver = self._driver
        with self._lock:
            self._layout, self._clients, self._trouble = layout, clients, None
            self._health, self._problems, self._pause = driver.health, dict(driver.problems), driver.pause
            silent = self._ledger.found_silent_client and driver.process_health == WORKING
            self._process_health = _SILENT if silent else driver.process_health
            if slow:  # a gauge that is not read again must not linger
                if self._gate.suspended:
                    self._totals = _counters(self._totals)
                watched = (item for item in self._process_totals.items() if item[0].until_ns is None)
                self._process_totals = {watch: _counters(totals) for watch, totals in watched}
            _accumulate(self._totals, readings)
            for watch, mine in own.items():
                _accumulate(self._process_totals.setdefault(watch, {}), mine)

    def _present_trouble(self) -> Health | None:
        since_ns = self._reading_since_ns
        return _BLOCKED if since_ns and time.monotonic_ns() - since_ns > BLOCKED_AFTER_NS else self._trouble

    def statuses(self) -> list[SourceStatus]:
        pci_bdf = self.device.pci_bdf
        with self._lock:
            if trouble := self._present_trouble():
                return [SourceStatus(source_name(pci_bdf), *trouble)]
            # When all engines fail, the device's own status has the reason.
            covered = () if self._health == WORKING else self._layout.busy
            return [
                SourceStatus(source_name(pci_bdf), *self._health),
                SourceStatus(source_name(pci_bdf, "processes"), *self._process_health),
                *(
                    SourceStatus(source_name(pci_bdf, part), "failed", reason)
                    for part, reason in self._problems.items()
                    if part not in covered
                ),
            ]

    def snapshot(self) -> Gpu:
        name = source_name(self.device.pci_bdf)
        with self._lock:
            layout = self._layout
            if trouble := self._present_trouble():
                engines = [EngineStats(engine, None, trouble.reason) for engine in layout.engines]
                return Gpu(self.device, SourceStatus(name, *trouble), engines)
            failures = {engine: self._problems.get(engine) or self._health.reason for engine in layout.busy}
            # A counter that can no longer be read must vanish: left standing, it would say idle.
            hidden = {layout.busy[engine] for engine, failure in failures.items() if failure}
            hidden |= {series for handle, series in layout.groups.items() if all(map(failures.get, handle.engines))}
            totals = {
                series: total
                for series, total in self._totals.items()
                if series not in hidden
                and part_name(series) not in self._problems
                and (self._health == WORKING or not series.name.endswith("_busy"))
            }

            def usage(series: Series) -> Usage | None:
                return Usage(*totals[series]) if series in totals else None

            return Gpu(
                self.device,
                SourceStatus(name, *self._health),
                [EngineStats(e, usage(layout.busy[e.name]), failures[e.name] or self._pause) for e in layout.engines],
                [GroupStats(handle, usage(series)) for handle, series in layout.groups.items()],
                self._clients,
                totals,
                {watch.pid: dict(mine) for watch, mine in self._process_totals.items() if watch.until_ns is None},
            )
