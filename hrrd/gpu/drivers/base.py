"""What the modules for the drivers have in common. As it stands, `Driver` serves a GPU that has only fdinfo."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from hrrd.errors import HrrdError
from hrrd.gpu.devices import Device
from hrrd.gpu.drivers.power import PowerGate
from hrrd.gpu.drivers.sensors import Sensor
from hrrd.gpu.engines import Engine
from hrrd.gpu.processes.clients import Client
from hrrd.gpu.series import ENGINE_BUSY, SECOND_NS
from hrrd.records import Reading, Series

_INITIAL_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO
_LONGEST_SAMPLE_NS = 2 * SECOND_NS


class DriverSettings(NamedTuple):
    """What every driver needs to know of the monitor's configuration."""

    interval_s: float
    proc_root: Path
    sys_root: Path
    hold_xe: bool


class DriverState(NamedTuple):
    """Whether a GPU's engines are being read, and why not."""

    state: Literal["working", "absent", "failed"]
    reason: str = ""


WORKING = DriverState("working")
ASLEEP = DriverState("absent", "the device is suspended, and hrrd does not wake it")


def part_name(series: Series) -> str:
    """A short name for a series within its device, such as `frequency-0-actual`."""
    return "-".join([series.name.removeprefix("gpu_"), *(value for _, value in series.labels[1:])])


class Driver:
    """One GPU's sources. Every method runs on that GPU's own thread, and may block.

    `health` is that of the engines as a whole. `problems` names each engine or sensor that fails by itself,
    and `pause` says why engines that work are not being read just now.
    """

    fdinfo_wakes_device = False

    def __init__(self, device: Device, settings: DriverSettings) -> None:
        self.device = device
        self.settings = settings
        self.corrections: Counter[str] = Counter()
        self.engines: list[Engine] = []
        self.health = DriverState("absent", f"the {device.driver} driver has no device-wide engine counters")
        self.process_health = WORKING
        self.named_pids: set[int] = set()
        """Every process that the driver itself lists as a user, watched or not."""
        self.problems: dict[str, str] = {}
        self.pause: str | None = None
        self._sensors: dict[Series, Sensor] = {}
        self._sampled_ns: dict[Series, int] = {}

    def refresh(self, gate: PowerGate) -> None:
        """Look again for what was missing: a driver registers its parts one by one, and a sysctl can change."""
        for sensor in self.find_sensors():
            if sensor.series not in self._sensors or not sensor.wakes_device:
                self._sensors[sensor.series] = sensor

    def find_sensors(self) -> Iterator[Sensor]:
        return iter(())

    def read_engines(self, now_ns: int, gate: PowerGate) -> list[Reading]:
        return []

    def read_sensors(self, now_ns: int, span_ns: int, gate: PowerGate) -> list[Reading]:
        readings = []
        for series, sensor in self._sensors.items():
            if gate.may_touch or not sensor.wakes_device:
                try:
                    readings += sensor.read(now_ns, span_ns)
                    self.problems.pop(part_name(series), None)
                except (OSError, ValueError, HrrdError) as error:
                    self.problems[part_name(series)] = f"cannot read it: {error}"
        return readings

    def read_processes(self, now_ns: int, pids: Collection[int], gate: PowerGate) -> list[Client]:
        """Once a second: the clients that fdinfo does not show."""
        return []

    def close(self) -> None:
        for sensor in self._sensors.values():
            sensor.close()

    def busy_series(self, engine: Engine) -> Series:
        return ENGINE_BUSY.series(self.device.pci_bdf, engine=engine.name)

    def sampled_busy(self, engine: Engine, now_ns: int, percent: int) -> list[Reading]:
        """Let a momentary percentage stand for the time since the last one, unless that was long ago."""
        series = self.busy_series(engine)
        span_ns = now_ns - self._sampled_ns.get(series, now_ns)
        self._sampled_ns[series] = now_ns
        if not 0 < span_ns <= max(_LONGEST_SAMPLE_NS, 2 * self.settings.interval_s * SECOND_NS):
            span_ns = min(span_ns, SECOND_NS // 10)
        return [Reading(now_ns, span_ns, series, span_ns * min(max(percent, 0), 100) // 100)] if span_ns else []

    def host_pid_problem(self, source: str) -> DriverState | None:
        """Why the pids of a source that speaks in the host's pids cannot be trusted here, if they cannot."""
        try:
            if os.readlink(self.settings.proc_root / "self/ns/pid") == _INITIAL_PID_NAMESPACE:
                return None
        except OSError:  # a kernel without pid namespaces
            return None
        return DriverState(
            "absent",
            f"{source} names processes by their pids on the host, and hrrd is in another pid namespace; share the "
            "host's (Docker: --pid=host; Kubernetes: hostPID). Its figures are kept only for the whole device",
        )
