"""Gathers the GPU readings in one job's archives, by GPU and by process."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hrrd.analysis.gpu_idle.activity import Activity, joined, without_repeats
from hrrd.analysis.jobs import Member
from hrrd.archive.format.segment import Segment
from hrrd.archive.read.arrays import Readings
from hrrd.gpu_series import (
    ENGINE_BUSY,
    GROUP_ACTIVE,
    PROCESS_BUSY,
    PROCESS_MEMORY,
    RESOLUTION,
    SECOND_NS,
    SM_ACTIVE,
    SUSPENDED,
    TENSOR_ACTIVE,
)
from hrrd.records import Series

IN_USE = 0.01
_MAX_SERIES = 4096
_COMPUTE_ENGINE = re.compile(r"([cr]cs[0-9]+|sm|gpu)(-.*)?")
_COMPUTE_CLASSES = ("compute", "render", "sm", "gfx")
_DEVICE_REGIONS = ("vram", "local", "kfd-vram")
_COMPUTE, _OTHER = "compute", "other"


class Unit(NamedTuple):
    """What a rank can have to itself: a GPU, or one of its tiles, partitions or MIG instances."""

    pci_bdf: str
    tile: str = ""


class Resolution(NamedTuple):
    """How far from its true time a source can show a change of load, and which source that is."""

    ns: int = 0
    source: str = "counter"

    @property
    def lag_ns(self) -> int:
        """How late a reading may be. All but a percentage of unknown age lie on the span that they describe."""
        return self.ns if self.source == "percentage" else 0

    @property
    def is_nvml(self) -> bool:
        """Whether the source is NVML's, whose shares of processes are rougher than its figure for the device."""
        return self.source in ("samples", "gpm")


# The first archives have NVML's and amdgpu's percentages, stamped with the time at which they were read.
_UNDECLARED = Resolution(2 * SECOND_NS, "percentage")


@dataclass
class Holding:
    """What one process had of one unit: busy time by class of engines, and its most memory by region."""

    first_ns: int
    busy: dict[str, list[Readings]] = field(default_factory=lambda: defaultdict(list))
    memory: Counter[str] = field(default_factory=Counter)

    @property
    def is_rocm(self) -> bool:
        return "kfd-vram" in self.memory

    @property
    def busy_ns(self) -> int | None:
        """None where the driver does not count the time of its work."""
        if self.is_rocm or not self.busy:
            return None
        return sum(int(part.value.sum()) for parts in self.busy.values() for part in parts)

    @property
    def device_bytes(self) -> int:
        return sum(size for region, size in self.memory.items() if region.startswith(_DEVICE_REGIONS))


def compute_or_other(compute: Activity | None, other: Activity | None) -> Activity | None:
    """A busy decoder or copy engine must not hide an idle GPU, so those count only if nothing is computed."""
    if compute and other and compute.busy_ns <= IN_USE * compute.observed_ns < other.busy_ns:
        return other
    return compute or other


class Evidence:
    """The GPU readings in one job's archives. `refusal` says why a process's own could not be read."""

    def __init__(self, wanted: Collection[str] = ()) -> None:
        self._wanted = wanted
        self.holdings: dict[Member, dict[Unit, Holding]] = defaultdict(dict)
        self.refusal = ""
        self._device: dict[tuple[Unit, str], dict[str, list[Readings]]] = defaultdict(lambda: defaultdict(list))
        self._activities: dict[tuple[Unit, str], Activity | None] = {}
        self._resolutions: dict[Unit, Resolution] = {}

    def add(self, member: Member, segment: Segment, found: Mapping[Series, Readings]) -> None:
        """`found` are the segment's readings."""
        grouped = {dict(series.labels).get("pci_bdf") for series in found if series.name == GROUP_ACTIVE.name}
        for series in list(found)[:_MAX_SERIES]:
            labels = dict(series.labels)
            if (bdf := labels.get("pci_bdf")) and (not self._wanted or bdf in self._wanted):
                self._add(member, Unit(bdf, labels.get("tile", "")), series, found[series], bdf in grouped)
        for status in (*(s._asdict() for s in segment.head.process.sources), *(n.details for n in segment.notes)):
            if status.get("source") == "gpu:fdinfo" and status.get("state") == "failed":
                self.refusal = str(status.get("reason"))

    def _add(self, member: Member, unit: Unit, series: Series, readings: Readings, has_group: bool) -> None:
        labels = dict(series.labels)
        engine = labels.get("engine", "")
        if series.name == PROCESS_BUSY.name and labels.get("engine_class") != "kfd-sdma":
            self._holding(member, unit, readings).busy[labels.get("engine_class", "")].append(readings)
        elif series.name == PROCESS_MEMORY.name and readings.value.any():
            memory, region = self._holding(member, unit, readings).memory, labels.get("region", "")
            memory[region] = max(memory[region], int(readings.value.max()))
        elif series.name == SUSPENDED.name:
            spans = readings.span_ns * (readings.value > 0)
            self._keep(unit, SUSPENDED.name, "", Readings(readings.time_ns, spans, np.zeros_like(spans)))
        elif series.name == ENGINE_BUSY.name and _COMPUTE_ENGINE.fullmatch(engine):
            self._keep(unit, _COMPUTE, engine, readings)
        elif series.name == (GROUP_ACTIVE if has_group else ENGINE_BUSY).name and labels.get("group", "ALL") == "ALL":
            self._keep(unit, _OTHER, engine, readings)
        elif series.name in (SM_ACTIVE.name, TENSOR_ACTIVE.name):
            self._keep(unit, series.name, "", readings)
        elif series.name == RESOLUTION.name:  # it falls as hrrd gets to know the source
            resolution = Resolution(int(readings.value.min()), labels.get("source", ""))
            self._resolutions[unit] = min(resolution, self._resolutions.get(unit, resolution))

    def _holding(self, member: Member, unit: Unit, readings: Readings) -> Holding:
        first_ns = int((readings.time_ns - readings.span_ns).min())
        holding = self.holdings[member].setdefault(unit, Holding(first_ns))
        holding.first_ns = min(holding.first_ns, first_ns)
        return holding

    def _keep(self, unit: Unit, kind: str, engine: str, readings: Readings) -> None:
        parts = self._device[unit, kind][engine]
        parts.append(readings)
        if len(parts) > 256 or sum(len(part.value) for part in parts) > 2 * len(parts[0].value) + 10_000:
            parts[:] = [without_repeats(joined(parts))]

    @property
    def units(self) -> list[Unit]:
        """Those that have readings. A GPU with sub-devices is listed as those alone."""
        found = {unit for unit, kind in self._device if kind in (_COMPUTE, _OTHER)}
        found -= {Unit(unit.pci_bdf) for unit in found if unit.tile}
        return sorted(found, key=lambda unit: (unit.pci_bdf, len(unit.tile), unit.tile))

    def tiles_of(self, pci_bdf: str) -> list[Unit]:
        return [unit for unit in self.units if unit.pci_bdf == pci_bdf and unit.tile]

    def activity(self, unit: Unit, kind: str) -> Activity | None:
        """The busiest of a unit's series of one kind. A whole GPU's take in those of its sub-devices."""
        if (unit, kind) not in self._activities:
            units = [unit] if unit.tile else [unit, *self.tiles_of(unit.pci_bdf)]
            parts = [
                Activity.finest(joined(parts)) for u in units for parts in self._device.get((u, kind), {}).values()
            ]
            self._activities[unit, kind] = Activity.busiest(parts) if parts else None
        return self._activities[unit, kind]

    def device(self, unit: Unit) -> Activity | None:
        """How busy a unit was, for any process."""
        found = compute_or_other(self.activity(unit, _COMPUTE), self.activity(unit, _OTHER))
        suspended = self.activity(Unit(unit.pci_bdf), SUSPENDED.name)
        return found.filled_from(suspended) if found and suspended else found or suspended

    def resolution(self, unit: Unit) -> Resolution:
        if declared := self._resolutions.get(unit) or self._resolutions.get(Unit(unit.pci_bdf)):
            return declared
        return _UNDECLARED if self._device.get((unit, _COMPUTE), {}).keys() & {"sm", "gpu"} else Resolution()

    def holdings_of(self, members: Iterable[Member], unit: Unit) -> list[Holding]:
        return [held for member in members if (held := self.holdings.get(member, {}).get(unit))]

    def own(self, members: Iterable[Member], unit: Unit) -> Activity | None:
        """How busy these processes kept a unit: their busiest class of engines."""
        holdings = self.holdings_of(members, unit)
        if any(holding.is_rocm for holding in holdings):
            return None
        by_kind: dict[bool, list[Activity]] = defaultdict(list)
        for engine_class in {engine_class for holding in holdings for engine_class in holding.busy}:
            parts = [part for holding in holdings for part in holding.busy.get(engine_class, ())]
            by_kind[engine_class in _COMPUTE_CLASSES].append(Activity.of(joined(parts), add=True))
        return compute_or_other(*(Activity.busiest(by_kind[key]) if by_kind[key] else None for key in (True, False)))
