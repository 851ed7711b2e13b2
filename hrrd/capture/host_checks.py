"""Trials of what a capture could do on this host, for `doctor` and for the daemon's start. None opens a capture."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from pathlib import Path

from hrrd.capture.events.exit_records import WITHOUT_EXIT_RECORDS
from hrrd.capture.rings.ring_set import RingSet
from hrrd.capture.sources.py_spy import find_py_spy
from hrrd.capture.sources.python import TRAMPOLINES
from hrrd.host.cpus import online_cpus
from hrrd.host.privileges import Capability, Privileges
from hrrd.host.procfs import Procfs

__all__ = ["TRAMPOLINES", "WITHOUT_EXIT_RECORDS", "find_py_spy", "kernel_hides_mappings", "try_rings"]

# prctl(PR_SET_DUMPABLE, 0)
_UNDUMPABLE = "import ctypes, sys; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); print(flush=True); sys.stdin.read()"


def kernel_hides_mappings() -> bool:
    """Tried on a child of ours that is not dumpable, which the kernel guards as it does another user's process."""
    if Privileges.read().has(Capability.SYS_PTRACE):
        return False
    command = [sys.executable, "-I", "-S", "-c", _UNDUMPABLE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout
        child.stdout.readline()
        try:
            Procfs().executable_mappings(child.pid)
        except PermissionError:
            return True
    return False


def try_rings(sys_root: Path) -> str | None:
    """Why the rings would be smaller than is usual. Raises PerfError if there can be none."""
    with contextlib.closing(RingSet()) as rings:
        rings.open(online_cpus(sys_root), for_waits=True)
        return rings.shortage
