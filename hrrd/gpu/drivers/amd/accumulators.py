"""Readings from the rise of the accumulators in `gpu_metrics`, to which the firmware adds once a millisecond."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from hrrd.gpu.drivers.amd.gpu_metrics import Table
from hrrd.gpu.drivers.sensors import (
    MIN_SPAN_NS,
    ErrorSensor,
    NotOfferedError,
    Sensor,
    ThrottleSensor,
    Values,
    ValueSensor,
)
from hrrd.gpu_series import (
    ENERGY,
    ERRORS,
    FABRIC_LINKS,
    FABRIC_TRAFFIC,
    MEMORY_ACTIVE,
    PCIE_TRAFFIC,
    THROTTLE_TIME,
    THROTTLED,
)
from hrrd.records import Reading, Series

_TICK_NS = 1_000_000
_ENERGY_UNIT_UJ = 1e6 / 2**16
_RESIDENCIES = {
    "ppt_residency_acc": "power_cap",
    "socket_thm_residency_acc": "socket_thermal",
    "hbm_thm_residency_acc": "memory_thermal",
    "vr_thm_residency_acc": "vr_thermal",
    "prochot_residency_acc": "prochot",
}
# The ranges of SMU_THROTTLER_ bits in amdgpu_smu.h.
_THROTTLERS = {"power_cap": 0xFFFF, "current_cap": 0xFFFF << 16, "thermal": 0xFFFF << 32, "other": 0xFF << 56}


def has_counted(table: Table, name: str) -> bool:
    """Firmware that lacks an accumulator may leave it at zero."""
    return name in table and any(table[name].values)


class Rise:
    """What the accumulators have gained between two tables. `ticks` is how often the firmware has added to them."""

    def __init__(self, earlier: Table, later: Table) -> None:
        self._earlier, self._later = earlier, later
        is_counted = has_counted(later, "accumulation_counter")
        elapsed = self.of("accumulation_counter" if is_counted else "system_clock_counter")
        self.ticks = sum(elapsed) / (1 if is_counted else _TICK_NS)
        self.stands_still = elapsed == [0]

    def of(self, name: str) -> list[int]:
        """Nothing where the field is missing, or has fallen back, as at a reset."""
        earlier, later = self._earlier.get(name), self._later.get(name)
        if earlier is None or later is None or len(earlier.values) != len(later.values):
            return []
        # Version 1.9 gives 64 bits to some counts that the firmware keeps in 32.
        bits = 32 if name == "accumulation_counter" or name in _RESIDENCIES else later.bits
        rises = [(new - old) % (1 << bits) for old, new in zip(earlier.values, later.values, strict=True)]
        return rises if max(rises) < 1 << (bits - 1) else []

    def share(self, percents: Sequence[int]) -> float | None:
        """The mean of what accumulators of percentages have gained, from 0 to 1. None if that cannot be right."""
        if not (percents and self.ticks):
            return None
        share = sum(percents) / len(percents) / self.ticks / 100
        return min(share, 1) if share < 1.5 + 2 / self.ticks else None


class BusyAccumulators:
    """The busy time of the whole GPU, which is the first of `series`, and of each partition."""

    def __init__(self, series: Sequence[Series]) -> None:
        self._series = series
        self._last: tuple[int, Table] | None = None

    def read(self, now_ns: int, table: Table) -> list[Reading]:
        last, self._last = self._last, (now_ns, table)
        if last is None:
            return []
        rise = Rise(last[1], table)
        if rise.stands_still or now_ns <= last[0]:
            self._last = last
            return []
        shares = [rise.share(rise.of("gfx_activity_acc"))]
        if partitions := len(self._series) - 1:
            of_dies = rise.of("gfx_busy_acc")
            each = len(of_dies) // partitions
            shares += [rise.share(of_dies[place * each : (place + 1) * each]) for place in range(partitions)]
        span_ns = now_ns - last[0]
        pairs = zip(self._series, shares, strict=True)
        return [
            Reading(now_ns, span_ns, series, round(share * span_ns)) for series, share in pairs if share is not None
        ]


def metrics_sensors(pci_bdf: str, latest: Callable[[], Table]) -> Iterator[Sensor]:
    """`latest` gives the table of this step, so these cost the device nothing."""
    table = latest()
    if has_counted(table, "gfx_activity_acc"):  # on a Radeon, the energy has another unit or none
        yield _AccumulatorSensor(pci_bdf, latest)
    if "pcie_replay_count_acc" in table:
        replays = ERRORS.series(pci_bdf, kind="pcie_replay", severity="correctable")
        yield ErrorSensor("errors-pcie_replay", lambda: {replays: _first(latest(), "pcie_replay_count_acc")})
    if "xgmi_link_status" in table:
        yield ValueSensor("fabric_links", lambda: _link_states(pci_bdf, latest()))
    if "indep_throttle_status" in table:
        yield ThrottleSensor(pci_bdf, None, lambda: _throttlers(_first(latest(), "indep_throttle_status")))


def _first(table: Table, name: str) -> int:
    if name not in table:
        raise NotOfferedError(f"gpu_metrics no longer has {name}")
    return table[name].values[0]


def _link_states(pci_bdf: str, table: Table) -> Values:
    states = table["xgmi_link_status"].values if "xgmi_link_status" in table else []
    return {FABRIC_LINKS.series(pci_bdf, state=state): states.count(n) for n, state in enumerate(("down", "up"))}


def _throttlers(bits: int) -> list[str]:
    return ["any", *(reason for reason, mask in _THROTTLERS.items() if bits & mask)] if bits else []


class _AccumulatorSensor(Sensor):
    """Energy, traffic, the memory's activity and throttle time, on an Instinct."""

    def __init__(self, pci_bdf: str, latest: Callable[[], Table]) -> None:
        super().__init__("accumulators")
        self._pci_bdf, self._latest = pci_bdf, latest
        self._earlier: tuple[int, Table] | None = None

    def read(self, now_ns: int, span_ns: int) -> list[Reading]:
        earlier, table = self._earlier, self._latest()
        if earlier and now_ns - earlier[0] < MIN_SPAN_NS:
            return []
        self._earlier = (now_ns, table)
        if earlier is None or not (rise := Rise(earlier[1], table)).ticks:
            return []
        span_ns = now_ns - earlier[0]
        values = self._amounts(rise, table) | self._times(rise, span_ns)
        return [Reading(now_ns, span_ns, series, round(value)) for series, value in values.items()]

    def _amounts(self, rise: Rise, table: Table) -> dict[Series, float]:
        pci_bdf = self._pci_bdf
        amounts = {
            "energy_accumulator": (ENERGY.series(pci_bdf, domain="card"), _ENERGY_UNIT_UJ),
            # The kernel's header says GB/s. AMD SMI says Mb/s, and only that fits the figures that users publish.
            "pcie_bandwidth_acc": (PCIE_TRAFFIC.series(pci_bdf, direction="both"), 1e6 / 8 / 1000),
            "xgmi_read_data_acc": (FABRIC_TRAFFIC.series(pci_bdf, direction="rx"), 1024),
            "xgmi_write_data_acc": (FABRIC_TRAFFIC.series(pci_bdf, direction="tx"), 1024),
        }
        return {
            series: sum(rises) * factor
            for name, (series, factor) in amounts.items()
            if has_counted(table, name) and (rises := rise.of(name))
        }

    def _times(self, rise: Rise, span_ns: int) -> dict[Series, float]:
        pci_bdf, values = self._pci_bdf, {}
        if (share := rise.share(rise.of("mem_activity_acc"))) is not None:
            values[MEMORY_ACTIVE.series(pci_bdf, measure="bandwidth")] = share * span_ns
        throttled = {reason: ticks[0] for name, reason in _RESIDENCIES.items() if (ticks := rise.of(name))}
        for reason, count in ({"any": max(throttled.values())} | throttled).items() if throttled else ():
            values[THROTTLE_TIME.series(pci_bdf, reason=reason)] = min(count / rise.ticks, 1) * span_ns
            values[THROTTLED.series(pci_bdf, reason=reason)] = count > 0
        return values
