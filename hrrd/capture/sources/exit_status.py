"""How a process ended. No perf record tells, so it is pieced together from what this kernel and our rights allow."""

from __future__ import annotations

import contextlib
import os
import signal

from hrrd.capture.events.fd_budget import FdBudget
from hrrd.capture.sources.memory import Vitals
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.host.exits import describe_status, status_by_pidfd, status_of_zombie
from hrrd.host.procfs import Procfs, process_cpu_ns
from hrrd.host.syscalls import pidfd_open

_PIDFD_SHARE = 0.9
_REAP_PATIENCE_NS = 1_500_000_000


class Endings:
    def __init__(self, procfs: Procfs, descriptors: FdBudget, vitals: Vitals) -> None:
        self._procfs, self._descriptors, self._vitals = procfs, descriptors, vitals
        self._pidfds: dict[CapturedProcess, int] = {}

    def watch(self, process: CapturedProcess) -> None:
        if process not in self._pidfds and self._descriptors.has_room(1, _PIDFD_SHARE):
            with contextlib.suppress(OSError, AttributeError):  # some builds of Python lack the call
                self._pidfds[process] = pidfd_open(process.pid)
                self._descriptors.take(1)

    def look_for_status(self, process: CapturedProcess, now_ns: int) -> bool:
        """For a process that has exited. False while it is worth waiting for its parent to collect it."""
        if process.exit_details:
            return True
        pidfd, is_zombie = self._pidfds.get(process), process_cpu_ns(process.pid) is not None
        status = status_of_zombie(self._procfs.root, process.pid, process.start_ticks) if is_zombie else None
        if status is None and pidfd is not None:
            status = status_by_pidfd(pidfd)
        if status is None and process.heard_exit and process.heard_exit[0] > process.last_exit_ns - _REAP_PATIENCE_NS:
            status = process.heard_exit[1]
        if status is not None:
            process.exit_details = describe_status(status)
        return status is not None or pidfd is None or not is_zombie or now_ns - process.last_exit_ns > _REAP_PATIENCE_NS

    def find_victims(self, exited: list[CapturedProcess], lingering: list[CapturedProcess], now_ns: int) -> None:
        """The kernel only counts its kills for each cgroup. Each goes to a process that has just ended there:
        one known to have had SIGKILL, or else the largest of those whose status is unknown.

        The `lingering` have exited too, but their end waits, as for their last samples.
        """
        suspects = [p for p in exited if not p.exit_details or p.exit_details.get("signal") == signal.SIGKILL]
        parents = {process.parent for process in (*suspects, *lingering)}
        for process in sorted(suspects, key=lambda p: (not p.exit_details, -(p.resident_bytes or 0))):
            watch = self._vitals.watch_of(process)
            if watch is None:
                continue
            # A small parent more likely ended because its child did.
            is_small = (process.resident_bytes or 0) < (watch.limit or 2**63) // 4
            if (process.exit_details or not is_small or process not in parents) and watch.claim_kill(
                process.last_exit_ns or now_ns, now_ns
            ):
                process.exit_details = process.exit_details | {"signal": signal.SIGKILL.value, "oom_kill": True}

    def forget(self, process: CapturedProcess) -> None:
        if (pidfd := self._pidfds.pop(process, None)) is not None:
            os.close(pidfd)
            self._descriptors.give_back(1)
