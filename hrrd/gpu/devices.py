"""Which GPUs sysfs shows. Nothing here touches a device."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from hrrd.host.files import SYS_ROOT, read_text

_NODE = re.compile(r"(card|renderD|accel)\d+")  # not the connectors, such as card1-DP-1
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_RENDERING_DRIVERS = ("i915", "xe", "amdgpu")


def list_folder(path: Path) -> list[str]:
    """The names in a folder, with numbers in numeric order; none if it cannot be listed."""
    try:
        return sorted(os.listdir(path), key=lambda name: (len(name), name))
    except OSError:
        return []


def numbered(path: Path, prefix: str) -> dict[int, Path]:
    """A folder's entries such as `gt0` and `gt1`, by number."""
    matches = (re.fullmatch(rf"{prefix}(\d+)", name) for name in list_folder(path))
    return {int(match[1]): path / match[0] for match in matches if match}


def inode(path: Path) -> int | None:
    """sysfs numbers each new folder afresh, so this tells a device from its successor of the same name."""
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


@dataclass(frozen=True)
class Device:
    """A GPU, for as long as one driver stays bound to it.

    `pci_bdf` is its PCI address or, for a GPU that is not on PCI, its name on its own bus.
    `physical_function` is the address of the card that an SR-IOV virtual function belongs to.
    `nvml_index` is set for a GPU that sysfs does not show.
    """

    pci_bdf: str
    driver: str
    pci_id: str | None
    physical_function: str | None
    path: Path = field(repr=False)
    node: Path = field(repr=False)
    node_inode: int | None = field(repr=False)
    device_numbers: frozenset[int] = field(repr=False, default=frozenset())
    nvml_index: int | None = field(repr=False, default=None)

    def is_present(self) -> bool:
        return inode(self.node) == self.node_inode

    def describe(self) -> dict[str, str | None]:
        return {
            "pci_bdf": self.pci_bdf,
            "driver": self.driver,
            "pci_id": self.pci_id,
            "physical_function": self.physical_function,
        }


def find_devices(sys_root: Path = SYS_ROOT) -> list[Device]:
    """Every GPU and accelerator that has a driver. Display-only chips, such as a server's BMC, are left out."""
    nodes: dict[str, list[tuple[Path, dict[str, str]]]] = {}
    for folder in (sys_root / "class/drm", sys_root / "class/accel"):
        for name in filter(_NODE.fullmatch, list_folder(folder)):
            facts = _identify(folder / name / "device")
            if "DRIVER" in facts:
                nodes.setdefault(facts["ADDRESS"], []).append((folder / name, facts))
    devices = {}
    for address, found in nodes.items():
        node, facts = found[0]
        if facts["DRIVER"] in _RENDERING_DRIVERS or any(not other.name.startswith("card") for other, _ in found):
            numbers = frozenset(number for other, _ in found if (number := _device_number(other)))
            devices[address] = _device(facts, node / "device", node, numbers)
    # NVIDIA's driver needs no DRM node, and usually has none on a server.
    nvidia = sys_root / "bus/pci/drivers/nvidia"
    for address in filter(_PCI_ADDRESS.fullmatch, list_folder(nvidia)):
        facts = _identify(nvidia / address) | {"DRIVER": "nvidia", "ADDRESS": address}
        devices[address] = _device(facts, nvidia / address, nvidia / address, frozenset())
    return [devices[address] for address in sorted(devices)]


def _identify(path: Path) -> dict[str, str]:
    lines = (line.partition("=") for line in (read_text(path / "uevent") or "").split("\n"))
    facts = {key: value for key, _, value in lines}
    if "DRIVER" not in facts and (path / "driver").is_symlink():
        facts["DRIVER"] = _target_name(path / "driver")
    facts["ADDRESS"] = facts.get("PCI_SLOT_NAME") or _target_name(path)
    return facts


def _target_name(link: Path) -> str:
    return os.path.basename(os.path.realpath(link))


def _device_number(node: Path) -> int | None:
    match = re.fullmatch(r"(\d{1,4}):(\d{1,7})", read_text(node / "dev") or "")
    return os.makedev(int(match[1]), int(match[2])) if match else None


def _device(facts: dict[str, str], path: Path, node: Path, numbers: frozenset[int]) -> Device:
    parent = _target_name(path / "physfn") if (path / "physfn").is_symlink() else None
    pci_id = facts.get("PCI_ID", "").lower() or None
    return Device(facts["ADDRESS"], facts["DRIVER"], pci_id, parent, path, node, inode(node), numbers)


def virtual_functions(device: Device) -> dict[int, str]:
    """The addresses of a card's SR-IOV functions, by the number that its PMU knows them by."""
    return {index + 1: _target_name(link) for index, link in numbered(device.path, "virtfn").items()}


def render_node(device: Device) -> str | None:
    """The card's render node, if /dev/dri has it. Its other node would make whoever opens it first its master."""
    for path in (f"/dev/dri/{name}" for name in list_folder(device.path / "drm") if name.startswith("renderD")):
        with contextlib.suppress(OSError):
            if os.stat(path).st_rdev in device.device_numbers:
                return path
    return None
