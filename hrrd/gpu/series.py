"""Every quantity that is measured on a GPU. The archive and Prometheus both take their names from here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from hrrd.records import GPU_PROCESS_BUSY, GPU_PROCESS_MEMORY, Reading, Series

SECOND_NS = 1_000_000_000


class Quantity(NamedTuple):
    """One thing that is measured on a GPU, with its unit and meaning."""

    name: str
    kind: Literal["counter", "gauge"]
    unit: str
    meaning: str

    def series(self, pci_bdf: str, **labels: object) -> Series:
        """Labels that are None are left out."""
        pairs = ((key, str(value)) for key, value in labels.items() if value is not None)
        return Series(self.name, self.kind, self.unit, (("pci_bdf", pci_bdf), *pairs))


QUANTITIES = (
    ENGINE_BUSY := Quantity("gpu_engine_busy", "counter", "ns", "Time that an engine was busy, for any process."),
    GROUP_ACTIVE := Quantity(
        "gpu_group_active", "counter", "ns", "Active time of a sysman engine group; an aggregate is its busiest engine."
    ),
    FUNCTION_BUSY := Quantity(
        "gpu_function_busy", "counter", "ns", "Time scaled by how much of its allotment an SR-IOV function used."
    ),
    UNATTRIBUTED_BUSY := Quantity(
        "gpu_unattributed_busy", "counter", "ns", "Busy time of a class of engines that no watched process explains."
    ),
    PROCESS_BUSY := Quantity(
        GPU_PROCESS_BUSY, "counter", "ns", "Time that a class of engines worked for a process, summed over the class."
    ),
    PROCESS_MEMORY := Quantity(GPU_PROCESS_MEMORY, "gauge", "bytes", "GPU memory that a process has resident."),
    MEMORY_USED := Quantity("gpu_memory_used", "gauge", "bytes", "Memory in use on the device."),
    FREQUENCY := Quantity("gpu_frequency", "gauge", "MHz", "Actual or requested clock frequency."),
    SLEEP := Quantity("gpu_sleep", "counter", "ns", "Time that a GT spent in RC6 or C6."),
    THROTTLED := Quantity("gpu_throttled", "gauge", "", "1 while the clock is held down for this reason."),
    ENERGY := Quantity("gpu_energy", "counter", "uJ", "Energy used."),
    POWER := Quantity("gpu_power", "gauge", "uW", "Power drawn, on devices that do not count energy."),
    SUSPENDED := Quantity("gpu_suspended", "gauge", "", "1 while the device is runtime-suspended."),
    CORRECTIONS := Quantity(
        "gpu_corrections",
        "counter",
        "",
        "Busy counter readings that dipped, passed 100% or jumped, and were corrected.",
    ),
)


def merge(readings: Iterable[Reading]) -> list[Reading]:
    """Join each series' adjacent readings: counters add, gauges average. A hole stays a hole."""
    merged: list[Reading] = []
    places: dict[Series, int] = {}
    for reading in readings:
        place = places.get(reading.series)
        if place is None or merged[place].time_ns != reading.time_ns - reading.span_ns:
            places[reading.series] = len(merged)
            merged.append(reading)
            continue
        earlier = merged[place]
        span_ns = earlier.span_ns + reading.span_ns
        if reading.series.kind == "counter":
            value = earlier.value + reading.value
        else:
            value = round((earlier.value * earlier.span_ns + reading.value * reading.span_ns) / span_ns)
        merged[place] = Reading(reading.time_ns, span_ns, reading.series, value)
    return merged
