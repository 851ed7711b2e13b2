"""Which CPUs exist. They need not be 0..n-1."""

from __future__ import annotations

import os
from pathlib import Path

from hrrd.host.files import SYS_ROOT, read_text


def parse_cpu_list(text: str) -> list[int]:
    """Expand the kernel's list format, as in `0-63,72-127`."""
    cpus: list[int] = []
    for part in filter(None, text.strip().split(",")):
        first, _, last = part.partition("-")
        cpus.extend(range(int(first), int(last or first) + 1))
    return cpus


def online_cpus(sys_root: Path = SYS_ROOT) -> list[int]:
    text = read_text(sys_root / "devices/system/cpu/online")
    return parse_cpu_list(text) if text else list(range(os.cpu_count() or 1))


def cpu_generations(sys_root: Path = SYS_ROOT) -> dict[int, int]:
    """A number for each online CPU that changes if it has been offline, however briefly: its topology is made anew."""
    generations = {}
    for cpu in online_cpus(sys_root):
        try:
            generations[cpu] = os.stat(f"{sys_root}/devices/system/cpu/cpu{cpu}/topology").st_ino
        except OSError:
            generations[cpu] = 0
    return generations
