"""The kernel's DRM usage format (Documentation/gpu/drm-usage-stats.rst), for any driver. Text in, a record out."""

from __future__ import annotations

import re
from typing import NamedTuple

MAX_NAMES = 32  # engine classes, and memory regions, of one client

# Longer prefixes come first, since drm-engine- and drm-total- also match them.
_KEY = re.compile(
    r"drm-(engine-capacity|engine|total-cycles|cycles|total|shared|resident|purgeable|active|memory)-(\S{1,64})"
)
_VALUE = re.compile(r"([0-9]{1,20})\s*(\w*)")
_BYTES = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class EngineTime(NamedTuple):
    """A class of engines. A driver gives `busy_ns`, or `cycles` out of `total_cycles`, or both."""

    capacity: int
    busy_ns: int | None
    cycles: int | None
    total_cycles: int | None


class Fdinfo(NamedTuple):
    """What one descriptor's fdinfo says of its DRM client.

    `memory` holds bytes by region and then by kind: total, shared, resident, purgeable or active.
    """

    driver: str
    pci_bdf: str | None
    client_id: int | None
    engines: dict[str, EngineTime]
    memory: dict[str, dict[str, int]]


def parse_fdinfo(text: str) -> Fdinfo | None:
    """None for a file that is no DRM client. A line that makes no sense is skipped."""
    if "drm-driver:" not in text:
        return None
    fields = {key: value.strip() for key, _, value in (line.partition(":") for line in text.split("\n"))}
    if "drm-driver" not in fields:
        return None
    times: dict[str, dict[str, int]] = {}
    memory: dict[str, dict[str, int]] = {}
    for key, value in fields.items():
        if not ((named := _KEY.fullmatch(key)) and (number := _VALUE.fullmatch(value))):
            continue
        kind, name, amount, unit = named[1], named[2], int(number[1]), number[2]
        if "engine" in kind or "cycles" in kind:
            if unit in ("", "ns"):
                times.setdefault(name, {})[kind] = amount
        elif unit in _BYTES:
            # amdgpu's older drm-memory- is the resident size, and newer kernels print both.
            memory.setdefault(name, {})["resident" if kind == "memory" else kind] = amount * _BYTES[unit]
    engines = {
        name: EngineTime(got.get("engine-capacity") or 1, got.get("engine"), got.get("cycles"), got.get("total-cycles"))
        for name, got in list(times.items())[:MAX_NAMES]
        if "engine" in got or ("cycles" in got and "total-cycles" in got)
    }
    client_id = _VALUE.fullmatch(fields.get("drm-client-id", ""))
    return Fdinfo(
        driver=fields["drm-driver"],
        pci_bdf=fields.get("drm-pdev"),
        client_id=int(client_id[1]) if client_id else None,
        engines=engines,
        memory=dict(list(memory.items())[:MAX_NAMES]),
    )
