"""The sensors that Intel's and AMD's drivers offer through hwmon."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hrrd.gpu.devices import Device, list_folder
from hrrd.gpu.drivers.sensors import LIMITS_EVERY_NS, Sensor, Values, ValueSensor, file_sensor, part_name, read_number
from hrrd.gpu_series import ENERGY, POWER_LIMIT, TEMPERATURE
from hrrd.host.files import read_text
from hrrd.records import Series


def hwmon_folders(device: Device) -> list[Path]:
    return [device.path / "hwmon" / name for name in list_folder(device.path / "hwmon")]


def hwmon_sensors(device: Device) -> Iterator[Sensor]:
    """Energy, power limits and temperatures."""
    pci_bdf = device.pci_bdf
    for folder in hwmon_folders(device):
        # i915 labels nothing, and gives each GT a folder of its own, named as in i915_gt0.
        gt = (read_text(folder / "name") or "").partition("_")[2]
        for channel, unlabelled in ((1, gt or "card"), (2, "pkg")):
            domain = read_text(folder / f"energy{channel}_label") or unlabelled
            yield from _unless_zero(ENERGY.series(pci_bdf, domain=domain), [folder / f"energy{channel}_input"])
            if channel == 1 or device.driver == "xe":  # amdgpu's second limit is that of short bursts
                limits = [folder / f"power{channel}_{name}" for name in ("max", "cap")]
                yield from _unless_zero(POWER_LIMIT.series(pci_bdf, domain=unlabelled), limits, LIMITS_EVERY_NS)
        for path in sorted(folder.glob("temp*_input")):
            sensor = read_text(folder / path.name.replace("input", "label")) or gt or "gpu"
            if not sensor.startswith("vram_ch"):  # a dozen channels, for which `vram` stands
                yield from file_sensor(TEMPERATURE.series(pci_bdf, sensor=sensor), path)


def _unless_zero(series: Series, paths: list[Path], every_ns: int = 0) -> Iterator[Sensor]:
    """A limit of 0 is switched off, and an energy of 0 is a read that failed (xe_hwmon_energy_get)."""
    if present := [path for path in paths if path.exists()]:
        yield ValueSensor(part_name(series), partial(_first_above_zero, series, present), every_ns)


def _first_above_zero(series: Series, paths: list[Path]) -> Values:
    return next(({series: value} for value in map(read_number, paths) if value), {})
