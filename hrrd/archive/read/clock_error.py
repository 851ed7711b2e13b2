"""How far the wall-clock times of a process may be from true time."""

from __future__ import annotations

from hrrd.archive.format.head import wall_offset_ns
from hrrd.archive.format.summary import Summary
from hrrd.host.procfs import Procfs
from hrrd.host.wall_clock import max_clock_error_ns


def clock_error_ns(summary: Summary) -> int | None:
    """What its pack says or, on the host that recorded it, the kernel's bound now plus any step of the clock since.

    The recorder does not ask for it, because systemd's ProtectClock refuses even a call that only reads.
    """
    if summary.clock_error_ns is not None or summary.process.id.boot_id != Procfs().boot_id():
        return summary.clock_error_ns
    error_ns = max_clock_error_ns()
    return None if error_ns is None else error_ns + abs(wall_offset_ns() - summary.wall_offset_ns)
