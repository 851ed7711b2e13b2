"""The thread that reads one GPU."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from hrrd.gpu.derived import EngineLayout, UnattributedBusy
from hrrd.gpu.device_state import REMOVED, DeviceState
from hrrd.gpu.devices import Device
from hrrd.gpu.drivers.amd.driver import Amdgpu
from hrrd.gpu.drivers.base import WORKING, Driver, DriverSettings, DriverState
from hrrd.gpu.drivers.i915 import I915
from hrrd.gpu.drivers.nvidia.driver import Nvidia
from hrrd.gpu.drivers.power import PowerGate
from hrrd.gpu.drivers.xe import Xe
from hrrd.gpu.processes.clients import Client, ClientTable
from hrrd.gpu.processes.readings import ProcessReadings
from hrrd.gpu.processes.scanner import DrmOpener, WatchedProcess
from hrrd.gpu.routing import Tick
from hrrd.gpu.threads import PeriodicThread
from hrrd.gpu_series import CORRECTIONS, ENGINE_BUSY, SECOND_NS, SLEEP, SUSPENDED, merge
from hrrd.records import Reading

DRIVERS: dict[str, type[Driver]] = {"i915": I915, "xe": Xe, "amdgpu": Amdgpu, "nvidia": Nvidia}
_LONGEST_REFRESH_NS = 10 * SECOND_NS
_BUSY_SHARE = 0.01  # of an engine, above which the device counts as in use
_AWAKE_SHARE = 0.05  # the same for time out of C6, which our own reads add a little to


class GpuSampler(PeriodicThread):
    """Reads one GPU on a thread of its own: its engines and clients at every step, and all the rest once a second."""

    def __init__(
        self,
        device: Device,
        settings: DriverSettings,
        watches: Mapping[int, WatchedProcess],
        openers: Callable[[], Sequence[DrmOpener]],
        publish: Callable[[Tick], None],
    ) -> None:
        super().__init__(f"hrrd-gpu-{device.pci_bdf}", settings.interval_s)
        self.device = device
        self._watches, self._openers, self._publish = watches, openers, publish
        self._driver = DRIVERS.get(device.driver, Driver)(device, settings)
        self._started_ns = self._second_ns = self._engines_ns = time.monotonic_ns()
        self._second_is_due_ns = self._refresh_is_due_ns = 0
        self._gate = PowerGate(device, self._started_ns)
        self._client_table = ClientTable(device, self._driver.corrections, self._driver.costs)
        self._process_readings = ProcessReadings(device.pci_bdf, settings.interval_s)
        self._remainder = UnattributedBusy(device.pci_bdf)
        self._held: set[DrmOpener] = set()
        self._slow_readings: list[Reading] = []
        self._drm_clients: list[Client] = []
        self._layout = EngineLayout(device.pci_bdf, [])
        self.device_state = DeviceState(device)

    def step(self, forced: bool) -> None:
        self.device_state.begin_read(now_ns := time.monotonic_ns())
        try:
            if self.device.is_present():
                self._read(now_ns, forced)
            else:
                self._note_removed()
        except Exception as error:  # an odd driver must cost its own figures, with the cause, and no more
            reason = f"reading the device failed: {type(error).__name__}: {error}"
            self.device_state.post_trouble(DriverState("failed", reason))
        self.device_state.end_read()

    def _note_removed(self) -> None:
        self.device_state.post_trouble(REMOVED)
        self.stop()

    def next_interval_s(self) -> float:
        return self._interval_s if self._driver.needs_every_step else 1

    def finish(self) -> None:
        self._driver.close()

    def _read(self, now_ns: int, forced: bool) -> None:
        driver, gate = self._driver, self._gate
        slow = forced or now_ns >= self._second_is_due_ns
        openers = [opener for opener in self._openers() if opener.watch.until_ns is None]
        self._prepare(now_ns, openers, slow=slow, forced=forced)

        counted = driver.read_engines(time.monotonic_ns(), gate, slow=slow)
        if driver.engines != self._layout.engines:
            self._layout = EngineLayout(self.device.pci_bdf, driver.engines)
        by_engine = self._layout.by_engine(counted)
        now_ns = time.monotonic_ns()
        clients = self._read_clients(now_ns, openers, slow=slow, forced=forced)
        own = self._process_readings.busy(now_ns, clients)
        self._remainder.add(self._layout.engines, by_engine, clients)

        readings, seldom = self._by_rate(counted, self._layout.group_readings(by_engine, driver.problems))
        if slow:
            span_ns, self._second_ns = now_ns - self._second_ns, now_ns
            self._second_is_due_ns = now_ns + SECOND_NS - int(self._interval_s * SECOND_NS / 2)
            readings += self._read_slow(now_ns, span_ns)
            for pid, memory in self._process_readings.memory(now_ns, span_ns, clients).items():
                own.setdefault(pid, []).extend(memory)
        if self._shows_use(counted, own.values(), readings):
            gate.note_use(now_ns)
        if counted:
            self._engines_ns = now_ns

        if not self.device.is_present():  # what was just read may be the frozen counters of a dead device
            self._note_removed()
            return
        by_watch = {watch: mine for pid, mine in own.items() if (watch := self._watch_of(pid, now_ns))}
        self.device_state.post_readings([*readings, *seldom], by_watch, slow=slow, suspended=bool(gate.suspended))
        self.device_state.post_state(driver, self._process_health(), self._layout, clients)
        self._slow_readings += seldom
        if slow:
            readings += merge(self._slow_readings)
            self._slow_readings = []
        users = {opener.watch for opener in openers}
        users.update(filter(None, (self._watch_of(client.pid, now_ns) for client in clients)))
        busy = any(reading.value for reading in counted)
        self._publish(Tick(self.device, now_ns, readings, by_watch, users, driver.knows_users, busy, slow))

    def _by_rate(self, counted: list[Reading], groups: list[Reading]) -> tuple[list[Reading], list[Reading]]:
        """Those that are archived at full rate, and the others. Of the groups, all but ALL would repeat the engines."""
        whole = next(iter(self._layout.groups.values()), None)
        fast: list[Reading] = []
        seldom: list[Reading] = []
        for reading in (*counted, *groups):
            (fast if reading.series.name == ENGINE_BUSY.name or reading.series is whole else seldom).append(reading)
        return fast, seldom

    def _process_health(self) -> DriverState:
        driver = self._driver
        is_silent = driver.has_fdinfo and self._client_table.found_silent_client and driver.process_health == WORKING
        return DriverState("absent", driver.why_fdinfo_is_silent) if is_silent else driver.process_health

    def _prepare(self, now_ns: int, openers: list[DrmOpener], *, slow: bool, forced: bool) -> None:
        if not self._held.issuperset(openers):  # a process that has just opened the GPU is about to use it
            self._gate.note_use(now_ns)
        self._held = set(openers)
        self._gate.update(now_ns, slow=slow, forced=forced)
        if slow and now_ns >= self._refresh_is_due_ns:
            self._refresh_is_due_ns = now_ns + min(now_ns - self._started_ns, _LONGEST_REFRESH_NS)
            self._driver.refresh(self._gate)
        self._driver.prepare(now_ns, self._gate)

    @property
    def named_pids(self) -> set[int]:
        return self._driver.named_pids

    def _read_clients(self, now_ns: int, openers: list[DrmOpener], *, slow: bool, forced: bool) -> list[Client]:
        """Those that were not read in this step stay as they were last seen, with no `latest` usage."""
        driver = self._driver
        if not driver.has_fdinfo:
            self._drm_clients = []
        elif self._gate.may_touch or not driver.fdinfo_wakes_device:
            self._drm_clients = self._client_table.read(now_ns, openers, slow=slow, forced=forced)
        else:
            holding = {opener.watch.pid for opener in openers}
            self._drm_clients = [client.unread() for client in self._drm_clients if client.pid in holding]
        return driver.read_processes(now_ns, self._watches, self._drm_clients, slow=slow)

    def _watch_of(self, pid: int, read_ns: int) -> WatchedProcess | None:
        watch = self._watches.get(pid)
        return watch if watch and watch.since_ns <= read_ns else None

    def _read_slow(self, now_ns: int, span_ns: int) -> list[Reading]:
        pci_bdf, corrections = self.device.pci_bdf, self._driver.corrections
        readings = self._driver.read_sensors(time.monotonic_ns(), span_ns, self._gate) + self._remainder.take()
        readings += [Reading(now_ns, span_ns, series, ns) for series, ns in self._driver.resolutions().items()]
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
