"""Asks the GPU vendor's own tool, where it is installed, for figures to compare hrrd's with."""

from __future__ import annotations

import re
import shutil
import signal
import subprocess
from typing import NamedTuple

from hrrd.gpu.devices import Device
from hrrd.host.files import to_text

_NUMBER = r"([0-9]+(?:\.[0-9]+)?)"
_PATIENCE_S = 30


class VendorTool(NamedTuple):
    """A command, and a pattern for each of `busy_percent`, `memory_mib` and `celsius` that it prints.

    One that prints until it is interrupted has `run_s`, and `report_start` begins each of its reports.
    """

    command: str
    drivers: tuple[str, ...]
    patterns: dict[str, str]
    run_s: float = _PATIENCE_S
    report_start: str = "\0"

    @property
    def name(self) -> str:
        return self.command.split()[0]

    def ask(self, device: Device) -> dict[str, float]:
        """What it says of a GPU now; nothing if it fails."""
        words = [word.format(address=device.pci_bdf, card=device.node.name) for word in self.command.split()]
        with subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as tool:
            for ending, wait_s in ((signal.SIGINT, self.run_s), (signal.SIGKILL, _PATIENCE_S)):
                try:
                    return self.parse(to_text(tool.communicate(timeout=wait_s)[0]))
                except subprocess.TimeoutExpired:
                    tool.send_signal(ending)
        return {}

    def parse(self, text: str) -> dict[str, float]:
        """Of several engines, the busiest."""
        report = text.rpartition(self.report_start)[2]
        found = {figure: re.findall(pattern, report, re.MULTILINE) for figure, pattern in self.patterns.items()}
        return {figure: max(map(float, numbers)) for figure, numbers in found.items() if numbers}


def _column(place: int) -> str:
    return rf"^(?:[^,\n]*,){{{place}}} *{_NUMBER} *(?:,|$)"


TOOLS = (
    VendorTool(
        "nvidia-smi -i {address} --query-gpu=utilization.gpu,memory.used,temperature.gpu --format=csv,noheader,nounits",
        ("nvidia",),
        {"busy_percent": _column(0), "memory_mib": _column(1), "celsius": _column(2)},
    ),
    VendorTool(
        "amd-smi metric --gpu {address} --usage --mem-usage --temperature",
        ("amdgpu",),
        {
            "busy_percent": rf"\bGFX_ACTIVITY: {_NUMBER}",
            "memory_mib": rf"\bUSED_VRAM: {_NUMBER}",
            "celsius": rf"\bHOTSPOT: {_NUMBER}",
        },
    ),
    VendorTool(
        "intel_gpu_top -d drm:/dev/dri/{card} -J -s 1000",
        ("i915",),
        {"busy_percent": rf'"(?:Render/3D|Compute|\[unknown\])[/0-9]*": \{{\s*"busy": {_NUMBER}'},
        run_s=3.5,
        report_start='"period"',
    ),
    # Its utilisation is a mean over the engines, and so cannot be compared.
    VendorTool(
        "xpu-smi dump -d {address} -m 3,18 -n 1", ("xe", "i915"), {"celsius": _column(2), "memory_mib": _column(3)}
    ),
)


def find_tool(device: Device) -> VendorTool | None:
    return next((tool for tool in TOOLS if device.driver in tool.drivers and shutil.which(tool.name)), None)
