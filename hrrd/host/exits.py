"""The exit status of a process that is not our child."""

from __future__ import annotations

import fcntl
import os
import struct
from pathlib import Path

from hrrd.host.files import read_bytes

_PIDFD_INFO = struct.Struct("Q52xi")  # struct pidfd_info: the mask, and the exit code
_PIDFD_GET_INFO = 0xC000FF0B | _PIDFD_INFO.size << 16
_PIDFD_INFO_EXIT = 8


def describe_status(status: int) -> dict[str, int]:
    """A wait status as the details of an `end` note."""
    return {"signal": os.WTERMSIG(status)} if os.WIFSIGNALED(status) else {"exit_code": os.WEXITSTATUS(status)}


def status_by_pidfd(pidfd: int) -> int | None:
    """Since Linux 6.15 a pidfd that was opened in time tells the status, once the parent has collected it."""
    info = bytearray(_PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    try:
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
    except OSError:
        return None
    mask, status = _PIDFD_INFO.unpack(info)
    return status if mask & _PIDFD_INFO_EXIT else None


def status_of_zombie(proc_root: Path, pid: int, start_ticks: int) -> int | None:
    try:
        fields = read_bytes(f"{proc_root}/{pid}/stat").rpartition(b") ")[2].split()
    except OSError:
        return None
    if len(fields) < 50 or fields[0] != b"Z" or int(fields[19]) != start_ticks:
        return None
    # Those who may not trace the process read 0 as its status, and as its wchan flag too.
    return int(fields[49]) if int(fields[49]) or int(fields[32]) else None
