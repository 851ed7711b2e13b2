"""What i915 and Xe share: a PMU of engine events, and some sensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from hrrd.errors import HrrdError, PerfError
from hrrd.gpu.devices import Device, list_folder
from hrrd.gpu.drivers.base import WORKING, Driver, DriverSettings, DriverState
from hrrd.gpu.drivers.events import EngineEvents
from hrrd.gpu.drivers.hwmon import hwmon_sensors
from hrrd.gpu.drivers.intel_memory import query_memory
from hrrd.gpu.drivers.power import PowerGate
from hrrd.gpu.drivers.sensors import (
    LIMITS_EVERY_NS,
    EventSensor,
    Sensor,
    ThrottleSensor,
    ValueSensor,
    file_sensor,
    part_name,
    read_number,
)
from hrrd.gpu.engines import Engine
from hrrd.gpu_series import ENERGY, FREQUENCY_LIMIT
from hrrd.perf import Pmu
from hrrd.records import Reading, Series

INTEGRATED_ADDRESS = "0000:00:02.0"


def pmu_name(device: Device) -> str:
    """The name is all that ties a PMU to its card."""
    if device.driver == "i915" and device.pci_bdf == INTEGRATED_ADDRESS:
        return "i915"
    return f"{device.driver}_{device.pci_bdf.replace(':', '_')}"


class IntelDriver(Driver):
    """The base of the drivers that read engines from an Intel PMU."""

    def __init__(self, device: Device, settings: DriverSettings) -> None:
        super().__init__(device, settings)
        self._groups: list[EngineEvents] = []

    def find_pmu(self, advice: str) -> Pmu | None:
        pmu = Pmu.find(pmu_name(self.device), self.settings.sys_root)
        if pmu is None and (parent := self.device.physical_function):
            self.health = DriverState("absent", f"an SR-IOV virtual function has no PMU; its card is {parent}")
        elif pmu is None:
            self.health = DriverState("absent", f"sysfs has no PMU named {pmu_name(self.device)}; {advice}")
        return pmu

    def adopt(self, group: EngineEvents, engines: list[Engine], failures: dict[str, str]) -> None:
        """Take over the outcome of opening the engines."""
        for engine in self.engines:
            self.problems.pop(engine.name, None)
        self.engines = engines
        self.problems |= {name: DriverState("failed", reason) for name, reason in failures.items()}
        if group:
            self._groups.append(group)
            self.health = WORKING
        elif failures:
            self.health = DriverState("failed", next(iter(failures.values())))
        else:
            self.health = DriverState("absent", f"the PMU {pmu_name(self.device)} offers no engine")

    def read_engines(self, now_ns: int, gate: PowerGate, *, slow: bool) -> list[Reading]:
        if not self._groups:
            return []
        try:
            with self.costs.timed("engine events"):
                return [reading for group in self._groups for reading in group.read()]
        except PerfError as error:
            self.close_engines()
            self.health = DriverState("failed", str(error))
            return []

    def open_sensor(self, series: Series, create: Callable[[], Sensor]) -> Iterator[Sensor]:
        """A sensor that holds an event, unless its series has one already or the event is refused."""
        name = part_name(series)
        if not isinstance(self._sensors.get(name), EventSensor):
            try:
                yield create()
            except (HrrdError, ValueError) as error:
                # If the engines were refused too, they tell of it; if sysfs stands in, nothing is missing.
                if self.health == WORKING and name not in self._sensors:
                    self.problems[name] = DriverState("failed", str(error))

    def frequency_limits(self, gt: int, folder: Path, **names: str) -> Iterator[Sensor]:
        """`names` has the file of each kind of limit."""
        for kind, name in names.items():
            series = FREQUENCY_LIMIT.series(self.device.pci_bdf, gt=gt, kind=kind)
            yield from file_sensor(series, folder / name, every_ns=LIMITS_EVERY_NS)

    def throttling(self, gt: int, status: Path, prefix: str) -> Iterator[Sensor]:
        """Beside `status` is a file for each reason, whose name starts with `prefix`."""
        names = [name for name in list_folder(status.parent) if name.startswith(prefix) and name != status.name]

        def reasons() -> list[str]:
            if not read_number(status):
                return []
            return ["any", *(name.removeprefix(prefix) for name in names if read_number(status.parent / name))]

        if status.exists():
            yield ThrottleSensor(self.device.pci_bdf, gt, reasons)

    def find_sensors(self) -> Iterator[Sensor]:
        yield from hwmon_sensors(self.device)
        yield from super().find_sensors()
        if self.device.pci_bdf != INTEGRATED_ADDRESS:
            yield ValueSensor("memory", partial(query_memory, self.device), LIMITS_EVERY_NS)
        rapl = Pmu.find("power", self.settings.sys_root) if self.device.pci_bdf == INTEGRATED_ADDRESS else None
        if rapl and "energy-gpu" in rapl.events():
            series = ENERGY.series(self.device.pci_bdf, domain="gpu")
            yield from self.open_sensor(
                series, lambda: EventSensor(series, rapl, "energy-gpu", rapl.scale("energy-gpu") * 1e6)
            )

    def close_engines(self) -> None:
        while self._groups:
            self._groups.pop().close()

    def close(self) -> None:
        self.close_engines()
        super().close()
