"""The kinds of sensor through which a GPU's slow-moving quantities are read."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from hrrd.errors import HrrdError
from hrrd.gpu.drivers.events import open_event
from hrrd.gpu_series import EARLIER_ERRORS, SECOND_NS, THROTTLE_TIME, THROTTLED
from hrrd.host.files import read_bytes
from hrrd.perf import Pmu
from hrrd.records import Reading, Series

Values = Mapping[Series, float]

LIMITS_EVERY_NS = 10 * SECOND_NS
ERRORS_EVERY_NS = 30 * SECOND_NS
# These counters move in steps of a few milliseconds, so over a shorter time they give mostly rounding.
MIN_SPAN_NS = SECOND_NS // 10


class NotOfferedError(HrrdError):
    """This GPU, or this version of its driver, does not have what was asked for."""


def part_name(series: Series) -> str:
    """A short name for a series within its device, such as `frequency-0-actual`."""
    return "-".join([series.name.removeprefix("gpu_"), *(value for _, value in series.labels[1:])])


class Sensor:
    """Reads some of a GPU's slow-moving series, with one look at the device.

    A read may raise OSError, ValueError or HrrdError; that costs only this sensor.
    """

    wakes_device = True
    outlasts_failure = False
    """Whether its totals are still worth showing when it can no longer be read."""

    def __init__(self, name: str) -> None:
        self.name = name

    def is_due(self, now_ns: int) -> bool:
        return True

    def read(self, now_ns: int, span_ns: int) -> list[Reading]:
        raise NotImplementedError

    def close(self) -> None:
        pass


class ValueSensor(Sensor):
    """Makes readings of what `source` gives: the levels of gauges, and the running totals of counters.

    One that is costly or seldom changes is read ever more rarely, down to `every_ns`.
    """

    def __init__(self, name: str, source: Callable[[], Values], every_ns: int = 0) -> None:
        super().__init__(name)
        self._source = source
        self._every_ns = every_ns
        self._first_ns = self._read_ns = 0
        self._last: dict[Series, tuple[int, int]] = {}

    def is_due(self, now_ns: int) -> bool:
        return now_ns - self._read_ns >= min(self._every_ns, self._read_ns - self._first_ns)

    def read(self, now_ns: int, span_ns: int) -> list[Reading]:
        """A gauge's level stands for the last `span_ns`. A counter's rise covers the time since its last read."""
        if self._every_ns and self._first_ns:
            span_ns = min(now_ns - self._read_ns, self._every_ns + span_ns)
        self._first_ns, self._read_ns = self._first_ns or now_ns, now_ns
        readings = []
        for series, value in self._source().items():
            if series.kind == "counter":
                readings += self._count(series, now_ns, span_ns, value)
            elif value >= 0:
                readings.append(Reading(now_ns, span_ns, series, round(value)))
        return readings

    def _count(self, series: Series, now_ns: int, span_ns: int, value: float) -> list[Reading]:
        last, total = self._last.get(series), round(value)
        if last and now_ns - last[0] < MIN_SPAN_NS:
            return []
        self._last[series] = (now_ns, total)
        if last is None or total < last[1]:  # it wrapped or was reset, at a value that we do not know
            return []
        span_ns, rise = now_ns - last[0], total - last[1]
        return [Reading(now_ns, span_ns, series, min(rise, span_ns) if series.unit == "ns" else rise)]


def single_sensor(series: Series, source: Callable[[], float], every_ns: int = 0) -> Sensor:
    return ValueSensor(part_name(series), lambda: {series: source()}, every_ns)


def read_number(path: Path) -> int:
    return int(read_bytes(path))


def file_sensor(series: Series, *paths: Path, scale: float = 1, every_ns: int = 0) -> Iterator[Sensor]:
    """A sensor for the first of these files that exists, if any does."""
    if path := next(filter(os.path.exists, paths), None):
        yield single_sensor(series, lambda: read_number(path) * scale, every_ns)


class ShareSensor(ValueSensor):
    """Estimates counters of time from shares of the moment, which `source` gives from 0 to 1."""

    def _count(self, series: Series, now_ns: int, span_ns: int, value: float) -> list[Reading]:
        return [Reading(now_ns, span_ns, series, round(span_ns * min(max(value, 0), 1)))]


class ThrottleSensor(ShareSensor):
    """Whether a GPU is throttled at all, and each reason from the first time that it applies.

    `reasons` gives those that apply now, `any` among them. The time is estimated for all that are not `counted`.
    """

    def __init__(
        self, pci_bdf: str, gt: int | None, reasons: Callable[[], Collection[str]], counted: Collection[str] = ()
    ) -> None:
        super().__init__(part_name(THROTTLED.series(pci_bdf, gt=gt, reason="any")), self._levels)
        self._pci_bdf, self._gt, self._reasons, self._counted = pci_bdf, gt, reasons, counted
        self._seen = {"any": None}

    def _levels(self) -> Values:
        active = self._reasons()
        self._seen |= dict.fromkeys(active)
        return {
            quantity.series(self._pci_bdf, gt=self._gt, reason=reason): reason in active
            for reason in self._seen
            for quantity in ((THROTTLED,) if reason in self._counted else (THROTTLED, THROTTLE_TIME))
        }


class ErrorSensor(ValueSensor):
    """Counts errors, and keeps in view those that the driver had counted before, which no rise would show."""

    def __init__(self, name: str, source: Callable[[], Values], every_ns: int = 0) -> None:
        super().__init__(name, source, every_ns)
        self._earlier: dict[Series, int] = {}

    def _count(self, series: Series, now_ns: int, span_ns: int, value: float) -> list[Reading]:
        readings = super()._count(series, now_ns, span_ns, value)
        if earlier := self._earlier.setdefault(series, round(value)):
            gauge = series._replace(name=EARLIER_ERRORS.name, kind=EARLIER_ERRORS.kind)
            readings.append(Reading(now_ns, span_ns, gauge, earlier))
        return readings


class EventSensor(ValueSensor):
    """A counter of a PMU."""

    wakes_device = False

    def __init__(self, series: Series, pmu: Pmu, event: str, scale: float = 1) -> None:
        self._event = open_event(pmu, event)
        super().__init__(part_name(series), lambda: {series: self._event.read().values[0] * scale})

    def close(self) -> None:
        self._event.close()


class MeanEventSensor(EventSensor):
    """A gauge that the PMU gives as its integral over seconds, as i915 does with frequencies."""

    def read(self, now_ns: int, span_ns: int) -> list[Reading]:
        [(series, integral)] = self._source().items()
        rises = self._count(series, now_ns, span_ns, integral)
        return [rise._replace(value=round(rise.value * SECOND_NS / rise.span_ns)) for rise in rises]
