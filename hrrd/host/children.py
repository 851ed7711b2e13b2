"""Helper programs that hrrd starts and later has to signal."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence

from hrrd.host.procfs import process_cpu_ns

_POLL_S = 0.01


class HelperProcess:
    """A helper program that starts with no signal blocked, in a process group that Ctrl-C does not reach.

    hrrd blocks the signals that it reads from a signalfd, and `subprocess` would pass that mask on. `fds` maps the
    child's descriptors to ours, in order; its other standard streams are /dev/null.
    """

    def __init__(self, command: Sequence[str], fds: Mapping[int, int]) -> None:
        copies = [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in fds.items()]
        nulls = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2) if fd not in fds]
        actions = [*copies, *nulls]
        self.pid = os.posix_spawn(
            command[0], list(command), os.environ, file_actions=actions, setpgroup=0, setsigmask=()
        )
        self._is_reaped = False

    def has_ended(self) -> bool:
        return self._reap(os.WNOHANG)

    def wait(self, timeout_s: float) -> bool:
        """Gives whether it has ended."""
        deadline_s = time.monotonic() + timeout_s
        while not self.has_ended() and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)
        return self._is_reaped

    def send_signal(self, number: int) -> None:
        if not self.has_ended():
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._reap(0)

    def _reap(self, flags: int) -> bool:
        try:
            self._is_reaped = self._is_reaped or os.waitpid(self.pid, flags)[0] != 0
        except ChildProcessError:  # SIGCHLD is ignored, so the kernel has reaped it
            self._is_reaped = True
        return self._is_reaped


def python_command(module: str, function: str, *arguments: str | int) -> list[str]:
    """Calls one of hrrd's functions in a new interpreter, which finds the same packages as this one and no others."""
    code = (
        "import os, sys; os.environ['OPENBLAS_NUM_THREADS'] = '1'; sys.path[:] = sys.argv[1:]; "
        f"from {module} import {function}; {function}(*{arguments!a})"
    )
    return [sys.executable, "-I", "-S", "-c", code, *map(os.path.abspath, sys.path)]


class UnchargedChildren:
    """The children whose CPU time the daemon's budget leaves out, so that their work never cuts a capture."""

    def __init__(self) -> None:
        self.pids: frozenset[int] = frozenset()
        self.ended_ns = 0
        self._lock = threading.Lock()

    def add(self, pid: int) -> None:
        with self._lock:
            self.pids |= {pid}

    def note_end(self, pid: int) -> None:
        """Call it before the child is reaped, while its clock can still be read."""
        with self._lock:
            self.ended_ns += process_cpu_ns(pid) or 0
            self.pids -= {pid}
