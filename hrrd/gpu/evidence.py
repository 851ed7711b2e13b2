"""What a GPU's driver offers, word for word, for a bug report. It holds nothing about any other process."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from hrrd.gpu.devices import Device, list_folder, render_node
from hrrd.gpu.drivers.intel import pmu_name
from hrrd.host.files import read_bytes, read_text, to_text
from hrrd.host.threads import start_thread
from hrrd.perf import Pmu

_TIMEOUT_S = 5.0
_MAX_FILES = 512
# Only these are read. Other files hold serial numbers, or do something when they are read.
_NODE_FILES = (
    "prelim_uapi_version",
    "lmem_*_bytes",
    "engine/*/class",
    "gt_*_freq_mhz",
    "gt/gt*/*_freq_mhz",
    "gt/gt*/rc6_*",
    "gt/gt*/throttle_*",
)
_DEVICE_FILES = (
    "sriov_numvfs",
    "*_link_speed",
    "*_link_width",
    "*_busy_percent",
    "current_compute_partition",
    "pp_dpm_?clk",
    "mem_info_*_used",
    "mem_info_*_total",
    "hwmon/*/name",
    "hwmon/*/energy*",
    "hwmon/*/power1_average",
    "hwmon/*/power1_input",
    "hwmon/*/power?_max",
    "hwmon/*/power?_cap",
    "hwmon/*/temp*_input",
    "hwmon/*/temp*_label",
    "hwmon/*/freq?_input",
    "tile*/gt*/engines/*/job_timeout_max",
    "tile*/gt*/freq0/*_freq",
    "tile*/gt*/freq0/throttle/*",
    "tile*/gt*/gtidle/*",
)
_POWER_FILES = ("power/runtime_status", "power/control", "power/autosuspend_delay_ms")


def gather_evidence(device: Device, proc_root: Path, sys_root: Path) -> dict[str, Any]:
    """`incomplete` says why something was left out."""
    evidence: dict[str, Any] = {"pmu": None, "files": {}, "fdinfo": None, "incomplete": "a read of the device blocked"}

    def gather() -> None:
        if pmu := Pmu.find(pmu_name(device), sys_root):
            evidence["pmu"] = {
                "name": pmu.name,
                "type": pmu.type,
                "cpumask": read_text(pmu.path / "cpumask"),
                "format": {name: read_text(pmu.path / "format" / name) for name in pmu.formats()},
                "events": {name: read_text(pmu.path / "events" / name) for name in list_folder(pmu.path / "events")},
            }
        _read_files(evidence["files"], device.path, "device/", _POWER_FILES)
        if evidence["files"].get("device/power/runtime_status") == "suspended":
            evidence["incomplete"] = "the device is suspended; run this again while it is in use"
            return
        _read_files(evidence["files"], device.node, "", _NODE_FILES)
        _read_files(evidence["files"], device.path, "device/", _DEVICE_FILES)
        with contextlib.suppress(OSError):
            evidence["files"]["device/gpu_metrics"] = read_bytes(device.path / "gpu_metrics").hex()
        evidence["fdinfo"], evidence["incomplete"] = _own_fdinfo(device, proc_root)

    start_thread("hrrd-gpu-evidence", gather).join(_TIMEOUT_S)
    return evidence | {"files": dict(evidence["files"])}


def _read_files(files: dict[str, str], folder: Path, prefix: str, patterns: tuple[str, ...]) -> None:
    for path in [path for pattern in patterns for path in sorted(folder.glob(pattern))][:_MAX_FILES]:
        try:
            text = to_text(read_bytes(path)).strip()[:200]
        except OSError as error:
            text = f"unreadable: {error.strerror}"
        files[f"{prefix}{path.relative_to(folder)}"] = text


def _own_fdinfo(device: Device, proc_root: Path) -> tuple[dict[str, str] | None, str | None]:
    """The keys of a client that we open ourselves."""
    if device.driver == "nvidia":
        return None, None
    if (path := render_node(device)) is None:
        return None, "fdinfo keys were not seen, since the device has no render node in /dev/dri"
    try:
        with open(path, "rb", buffering=0) as node:
            text = read_text(proc_root / f"self/fdinfo/{node.fileno()}") or ""
    except OSError as error:
        return None, f"fdinfo keys were not seen, since {path} cannot be opened: {error.strerror}"
    lines = (line.partition(":") for line in text.split("\n"))
    return {key: value.strip() for key, _, value in lines if key.startswith(("drm-", "amd-"))}, None
