"""Intel's i915 driver, upstream and out of tree. Its PMU names every counter, and open events cost no power."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import partial

from hrrd.errors import HrrdError
from hrrd.gpu.devices import list_folder, numbered
from hrrd.gpu.drivers.events import EngineEvents
from hrrd.gpu.drivers.intel import IntelDriver, pmu_name
from hrrd.gpu.drivers.power import PowerGate
from hrrd.gpu.drivers.sensors import EventSensor, MeanEventSensor, Sensor, ThrottleSensor, file_sensor
from hrrd.gpu.engines import INTEL_CLASSES, Engine
from hrrd.gpu.series import FREQUENCY, SLEEP
from hrrd.perf import Pmu

_ENGINE = re.compile(r"([a-z]+)(\d+)")  # which leaves out the out-of-tree driver's render-group and the like
_GT_EVENT = re.compile(r"(?:(actual|requested)-frequency|rc6-residency)(?:-gt(\d+))?")


def _engines(names: Iterable[str]) -> list[Engine]:
    order = {prefix: place for place, prefix in enumerate(INTEL_CLASSES)}
    matches = filter(None, map(_ENGINE.fullmatch, names))
    ordered = sorted(matches, key=lambda match: (order.get(match[1], len(order)), match[1], int(match[2])))
    return [Engine(match[0], INTEL_CLASSES.get(match[1], match[1])) for match in ordered]


class I915(IntelDriver):
    """Reads one GPU that is bound to i915."""

    def refresh(self, gate: PowerGate) -> None:
        if not self._groups:
            self._open_engines()
        super().refresh(gate)

    def _open_engines(self) -> None:
        listed = list_folder(self.device.node / "engine")
        pmu = self.find_pmu("i915 has one since Linux 4.16")
        if pmu is None:
            self.engines = _engines(listed)
            return
        offered = {event.removesuffix("-busy") for event in pmu.events() if event.endswith("-busy")}
        engines = _engines({*listed, *offered})
        group = EngineEvents(pmu, self.corrections)
        failures = {}
        for engine in engines:
            if engine.name not in offered:
                failures[engine.name] = f"the PMU {pmu.name} has no event {engine.name}-busy"
                continue
            try:
                group.add(self.busy_series(engine), f"{engine.name}-busy")
            except HrrdError as error:
                failures[engine.name] = str(error)
        self.adopt(group, engines, failures)

    def find_sensors(self) -> Iterator[Sensor]:
        """The PMU's are preferred: they are means, not moments, and never wake the device."""
        pci_bdf, card = self.device.pci_bdf, self.device.node
        if pmu := Pmu.find(pmu_name(self.device), self.settings.sys_root):
            for match in filter(None, map(_GT_EVENT.fullmatch, pmu.events())):
                kind, gt = match[1], int(match[2] or 0)
                series = FREQUENCY.series(pci_bdf, gt=gt, kind=kind) if kind else SLEEP.series(pci_bdf, gt=gt)
                create = partial(MeanEventSensor if kind else EventSensor, series, pmu, match[0])
                yield from self.open_sensor(series, create)
        for gt, folder in numbered(card / "gt", "gt").items():
            yield from file_sensor(FREQUENCY.series(pci_bdf, gt=gt, kind="actual"), folder / "rps_act_freq_mhz")
            requested = (folder / "punit_req_freq_mhz", folder / "rps_cur_freq_mhz")
            yield from file_sensor(FREQUENCY.series(pci_bdf, gt=gt, kind="requested"), *requested)
            yield from file_sensor(SLEEP.series(pci_bdf, gt=gt), folder / "rc6_residency_ms", scale=1_000_000)
            if (folder / "throttle_reason_status").exists():
                yield ThrottleSensor(self.device, gt, folder / "throttle_reason_status", "throttle_reason_")
        # Older kernels have no folder for each GT.
        yield from file_sensor(FREQUENCY.series(pci_bdf, gt=0, kind="actual"), card / "gt_act_freq_mhz")
        yield from file_sensor(FREQUENCY.series(pci_bdf, gt=0, kind="requested"), card / "gt_cur_freq_mhz")
        yield from file_sensor(SLEEP.series(pci_bdf, gt=0), card / "power/rc6_residency_ms", scale=1_000_000)
        yield from super().find_sensors()
