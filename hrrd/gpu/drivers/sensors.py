"""The slow-moving quantities: frequency, sleep, throttling, energy and memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from hrrd.gpu.devices import Device, list_folder
from hrrd.gpu.drivers.events import open_event
from hrrd.gpu.series import ENERGY, SECOND_NS, SLEEP, THROTTLED
from hrrd.host.files import read_bytes, read_text
from hrrd.perf import Pmu
from hrrd.records import Reading, Series

# These counters move in steps of a few milliseconds, so over a shorter time they give mostly rounding.
_MIN_SPAN_NS = SECOND_NS // 10


class Sensor:
    """One gauge or counter. A read may raise OSError, ValueError or HrrdError; that costs only this sensor."""

    wakes_device = True

    def __init__(self, series: Series, source: Callable[[], int], scale: float = 1) -> None:
        self.series = series
        self._source = source
        self._scale = scale
        self._last: tuple[int, int] | None = None

    def read(self, now_ns: int, span_ns: int) -> list[Reading]:
        """A gauge's level stands for the last `span_ns`. A counter's rise covers the time since its last read."""
        if self.series.kind == "counter":
            return self._rise(now_ns)
        value = round(self._source() * self._scale)
        return [Reading(now_ns, span_ns, self.series, value)] if value >= 0 else []

    def _rise(self, now_ns: int) -> list[Reading]:
        last = self._last
        if last and now_ns - last[0] < _MIN_SPAN_NS:
            return []
        value = round(self._source() * self._scale)
        self._last = (now_ns, value)
        if last is None or value < last[1]:  # it wrapped or was reset, at a value that we do not know
            return []
        span_ns, rise = now_ns - last[0], value - last[1]
        return [Reading(now_ns, span_ns, self.series, min(rise, span_ns) if self.series.name == SLEEP.name else rise)]

    def close(self) -> None:
        pass


def _number(path: Path) -> int:
    return int(read_bytes(path))


def file_sensor(series: Series, *paths: Path, scale: float = 1) -> Iterator[Sensor]:
    """A sensor for the first of these files that exists, if any does."""
    if path := next(filter(os.path.exists, paths), None):
        yield Sensor(series, lambda: _number(path), scale)


class EventSensor(Sensor):
    """A counter of a PMU."""

    wakes_device = False

    def __init__(self, series: Series, pmu: Pmu, event: str, scale: float = 1) -> None:
        self._event = open_event(pmu, event)
        super().__init__(series, lambda: self._event.read().values[0], scale)

    def close(self) -> None:
        self._event.close()


class MeanEventSensor(EventSensor):
    """A gauge that the PMU gives as its integral over seconds, as i915 does with frequencies."""

    def read(self, now_ns: int, span_ns: int) -> list[Reading]:
        return [rise._replace(value=round(rise.value * SECOND_NS / rise.span_ns)) for rise in self._rise(now_ns)]


class ThrottleSensor(Sensor):
    """Whether a GT is throttled at all, and each reason from the first time that it applies."""

    def __init__(self, device: Device, gt: int, status: Path, prefix: str) -> None:
        super().__init__(THROTTLED.series(device.pci_bdf, gt=gt, reason="any"), lambda: _number(status))
        self._reasons = {
            THROTTLED.series(device.pci_bdf, gt=gt, reason=name.removeprefix(prefix)): status.parent / name
            for name in list_folder(status.parent)
            if name.startswith(prefix) and name != status.name
        }
        self._seen: dict[Series, None] = {}

    def read(self, now_ns: int, span_ns: int) -> list[Reading]:
        throttled = bool(self._source())
        active = [series for series, path in self._reasons.items() if _number(path)] if throttled else []
        self._seen |= dict.fromkeys(active)
        levels = {self.series: throttled} | {series: series in active for series in self._seen}
        return [Reading(now_ns, span_ns, series, int(level)) for series, level in levels.items()]


def hwmon_folders(device: Device) -> list[Path]:
    return [device.path / "hwmon" / name for name in list_folder(device.path / "hwmon")]


def hwmon_energy(device: Device) -> Iterator[Sensor]:
    for folder in hwmon_folders(device):
        # i915 labels nothing, and gives each GT a folder of its own, named as in i915_gt0.
        unlabelled = (read_text(folder / "name") or "").partition("_")[2] or "card"
        for channel in ("energy1", "energy2"):
            domain = read_text(folder / f"{channel}_label") or (unlabelled if channel == "energy1" else "pkg")
            yield from file_sensor(ENERGY.series(device.pci_bdf, domain=domain), folder / f"{channel}_input")
