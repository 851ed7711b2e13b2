"""What NVML tells of a GPU besides its engines and processes."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from hrrd.gpu.drivers.nvidia.handle import NvmlHandle
from hrrd.gpu.drivers.sensors import (
    LIMITS_EVERY_NS,
    ErrorSensor,
    Sensor,
    ShareSensor,
    ThrottleSensor,
    Values,
    ValueSensor,
    single_sensor,
)
from hrrd.gpu.nvml import NvmlError, NvmlNotOfferedError
from hrrd.gpu_series import (
    ENERGY,
    ERRORS,
    FABRIC_LINKS,
    FABRIC_TRAFFIC,
    FREQUENCY,
    FREQUENCY_LIMIT,
    MEMORY_ACTIVE,
    MEMORY_FREQUENCY,
    MEMORY_TOTAL,
    MEMORY_USED,
    PCIE_TRAFFIC,
    POWER,
    POWER_LIMIT,
    REMAPPED_ROWS,
    ROW_REMAPPING,
    TEMPERATURE,
    THROTTLE_TIME,
    XID_ERRORS,
)
from hrrd.records import Reading, Series

Fields = Mapping[int, tuple[Series, int]]
"""By the number of an NVML_FI_DEV_ field: its series, and the factor to that series' unit."""

_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_XID_EVENT = 8
_MAX_EVENTS = 256  # in one read
_LINK_COUNT_FIELD = 91
_PCIE_BYTES_FIELDS = {197: "tx", 198: "rx"}
# nvmlClocksEventReasons, without those that mean idle or configured rather than held down: its bit, and its field.
_THROTTLE_REASONS = {
    "power_cap": (0x04, 74),
    "hardware_slowdown": (0x08, None),
    "software_thermal": (0x20, 269),
    "hardware_thermal": (0x40, 270),
    "power_brake": (0x80, 271),
}


def nvml_sensors(gpu: NvmlHandle, pci_bdf: str, *, has_gpm: bool) -> Iterator[Sensor]:
    """All but memory and GPM, which a GPU in MIG mode has for each instance."""
    yield XidSensor(gpu, pci_bdf)

    def asked(series: Series, factor: int, *question: Any, every_ns: int = 0) -> Sensor:
        return single_sensor(series, lambda: gpu.ask(*question) * factor, every_ns)

    yield asked(FREQUENCY.series(pci_bdf, kind="actual"), 1, "ClockInfo", _SM_CLOCK)
    yield asked(TEMPERATURE.series(pci_bdf, sensor="gpu"), 1000, "Temperature", 0)
    seldom = partial(asked, every_ns=LIMITS_EVERY_NS)
    yield seldom(FREQUENCY_LIMIT.series(pci_bdf, kind="max"), 1, "MaxClockInfo", _SM_CLOCK)
    yield seldom(MEMORY_FREQUENCY.series(pci_bdf, kind="actual"), 1, "ClockInfo", _MEMORY_CLOCK)
    yield seldom(MEMORY_FREQUENCY.series(pci_bdf, kind="max"), 1, "MaxClockInfo", _MEMORY_CLOCK)
    yield seldom(POWER_LIMIT.series(pci_bdf, domain="card"), 1000, "EnforcedPowerLimit")
    if _is_offered(partial(gpu.ask, "TotalEnergyConsumption")):
        yield asked(ENERGY.series(pci_bdf, domain="card"), 1000, "TotalEnergyConsumption")
    else:
        yield asked(POWER.series(pci_bdf), 1000, "PowerUsage")
    if not has_gpm:
        accessed = MEMORY_ACTIVE.series(pci_bdf, measure="time")
        yield ShareSensor("memory_active", lambda: {accessed: gpu.ask("UtilizationRates").memory / 100})
    yield from _field_sensors(gpu, pci_bdf, has_gpm=has_gpm)


def _is_offered(call: Callable[[], object]) -> bool:
    try:
        call()
    except NvmlError as error:
        return not isinstance(error, NvmlNotOfferedError)
    return True


def _field_sensors(gpu: NvmlHandle, pci_bdf: str, *, has_gpm: bool) -> Iterator[Sensor]:
    def errors(kind: str, severity: str) -> tuple[Series, int]:
        return ERRORS.series(pci_bdf, kind=kind, severity=severity), 1

    reasons = {field: reason for reason, (_, field) in _THROTTLE_REASONS.items() if field}
    each_second: Fields = {
        82: (TEMPERATURE.series(pci_bdf, sensor="memory"), 1000),
        138: (FABRIC_TRAFFIC.series(pci_bdf, direction="tx"), 1024),
        139: (FABRIC_TRAFFIC.series(pci_bdf, direction="rx"), 1024),
        **{field: (THROTTLE_TIME.series(pci_bdf, reason=reason), 1) for field, reason in reasons.items()},
    }
    faults: Fields = {
        3: errors("ecc", "correctable"),
        4: errors("ecc", "uncorrectable"),
        38: errors("nvlink_crc", "correctable"),
        94: errors("pcie_replay", "correctable"),
        142: (REMAPPED_ROWS.series(pci_bdf, severity="correctable"), 1),
        143: (REMAPPED_ROWS.series(pci_bdf, severity="uncorrectable"), 1),
        144: (ROW_REMAPPING.series(pci_bdf, state="pending"), 1),
        145: (ROW_REMAPPING.series(pci_bdf, state="failed"), 1),
    }
    offered: dict[int, int] = {}
    with contextlib.suppress(NvmlError):
        offered = gpu.fields([*each_second, *faults, *_PCIE_BYTES_FIELDS, _LINK_COUNT_FIELD])
    if not offered.get(82):  # a GPU without that sensor may answer 0
        offered.pop(82, None)
    if fields := {number: each_second[number] for number in each_second.keys() & offered}:
        yield ValueSensor("fields", partial(_read_fields, gpu, fields))
    if fields := {number: faults[number] for number in faults.keys() & offered}:
        yield ErrorSensor("errors", partial(_read_fields, gpu, fields), LIMITS_EVERY_NS)
    if not has_gpm and _PCIE_BYTES_FIELDS.keys() <= offered.keys():
        yield ValueSensor("pcie_traffic", partial(_pcie_bytes, gpu, pci_bdf))
    if links := offered.get(_LINK_COUNT_FIELD):
        yield ValueSensor("fabric_links", partial(_link_states, gpu, pci_bdf, links), 3 * LIMITS_EVERY_NS)
    counted = {reason for field, reason in reasons.items() if field in offered}
    yield ThrottleSensor(pci_bdf, None, partial(_throttle_reasons, gpu), counted)


def _read_fields(gpu: NvmlHandle, fields: Fields) -> Values:
    return {fields[number][0]: value * fields[number][1] for number, value in gpu.fields(fields).items()}


def _pcie_bytes(gpu: NvmlHandle, pci_bdf: str) -> Values:
    """These counts "can be wrapped", at 32 bits several times a second. One above that has shown that it is wider."""
    counts = gpu.fields(_PCIE_BYTES_FIELDS)
    if max(counts.values(), default=0) < 2**32:
        return {}
    return {PCIE_TRAFFIC.series(pci_bdf, direction=_PCIE_BYTES_FIELDS[field]): n for field, n in counts.items()}


def _link_states(gpu: NvmlHandle, pci_bdf: str, links: int) -> Values:
    up = sum(bool(gpu.ask("NvLinkState", link)) for link in range(links))
    return {FABRIC_LINKS.series(pci_bdf, state="up"): up, FABRIC_LINKS.series(pci_bdf, state="down"): links - up}


def _throttle_reasons(gpu: NvmlHandle) -> list[str]:
    bits = gpu.ask("CurrentClocksThrottleReasons")
    active = [reason for reason, (bit, _) in _THROTTLE_REASONS.items() if bits & bit]
    return ["any", *active] if active else []


class MemorySensor(ValueSensor):
    """The memory of a GPU or of a MIG instance. `used_bytes` is the last figure."""

    def __init__(self, device: NvmlHandle, pci_bdf: str) -> None:
        super().__init__("memory" if device.instance is None else f"memory-{device.instance}", self._sizes)
        self._device = device
        self._used, self._total = (
            quantity.series(pci_bdf, region="vram", tile=device.instance) for quantity in (MEMORY_USED, MEMORY_TOTAL)
        )
        self.used_bytes = 0

    def _sizes(self) -> Values:
        try:
            memory = self._device.ask("MemoryInfo", self._device.nvml.pynvml.nvmlMemory_v2)
        except NvmlNotOfferedError:  # before driver 510, the driver's own reserve counts as used
            memory = self._device.ask("MemoryInfo")
        self.used_bytes = memory.used
        return {self._used: memory.used, self._total: memory.total}


class XidSensor(Sensor):
    """Counts the XID errors that the driver has queued for us since the last read."""

    wakes_device = False
    outlasts_failure = True

    def __init__(self, gpu: NvmlHandle, pci_bdf: str) -> None:
        super().__init__("xid")
        self._gpu, self._pci_bdf = gpu, pci_bdf
        self._events: Any = None

    def read(self, now_ns: int, span_ns: int) -> list[Reading]:
        gpu, xids = self._gpu, Counter[int]()
        if self._events is None:
            self._register()
        try:
            for _ in range(_MAX_EVENTS):
                xids[gpu.call("nvmlEventSetWait_v2", self._events, 0).eventData] += 1
        except NvmlError as error:
            if error.code != "TIMEOUT" and not xids:  # the XID with which a GPU is lost comes before the error
                raise
        counts = {XID_ERRORS.series(self._pci_bdf, xid=xid): count for xid, count in xids.items()}
        # This one starts at zero, so that Prometheus sees the first error as a rise.
        counts[ERRORS.series(self._pci_bdf, kind="xid")] = xids.total()
        return [Reading(now_ns, span_ns, series, count) for series, count in counts.items()]

    def _register(self) -> None:
        self._events = self._gpu.call("nvmlEventSetCreate")
        try:
            self._gpu.call("nvmlDeviceRegisterEvents", self._gpu.raw, _XID_EVENT, self._events)
        except NvmlError:
            self.close()
            raise

    def close(self) -> None:
        events, self._events = self._events, None
        if events is not None:
            with contextlib.suppress(NvmlError):
                self._gpu.call("nvmlEventSetFree", events)
