"""What tracefs tells of a tracepoint: its id, which differs between kernels, and where its fields are."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from hrrd.host.files import read_bytes
from hrrd.host.privileges import Capability, Privileges
from hrrd.host.syscalls import mount_detached

_MOUNT_POINTS = ("kernel/tracing", "kernel/debug/tracing")
_ID = re.compile(rb"^ID: (\d+)$", re.MULTILINE)
_FIELD = re.compile(rb" (\w+);\soffset:(\d+);\ssize:(\d+);")


class Tracepoint(NamedTuple):
    """What it takes to open a tracepoint and decode it. `fields` gives the place of each in a sample's raw data."""

    id: int
    fields: dict[str, slice]


def find_tracepoint(name: str, sys_root: Path) -> Tracepoint:
    """`name` is such as `signal/signal_deliver`. Raises PermissionError, or FileNotFoundError without tracefs."""
    text = _read(f"events/{name}/format", sys_root)
    if (found := _ID.search(text)) is None:
        raise FileNotFoundError(name)
    fields = {field.decode(): slice(int(at), int(at) + int(size)) for field, at, size in _FIELD.findall(text)}
    return Tracepoint(int(found[1]), fields)


def _read(path: str, sys_root: Path) -> bytes:
    errors = []
    for mount_point in _MOUNT_POINTS:
        try:
            return read_bytes(sys_root / mount_point / path)
        except OSError as error:
            errors.append(error)
    if not Privileges.read().has(Capability.SYS_ADMIN):  # a seccomp filter may kill whoever tries without it
        raise errors[0]
    try:
        mount = mount_detached("tracefs")
    except OSError:
        raise errors[0] from None
    try:
        return read_bytes(f"/proc/self/fd/{mount}/{path}")
    finally:
        os.close(mount)
