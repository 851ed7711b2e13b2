"""How a process ended. No perf record tells, so it is pieced together from what this kernel and our rights allow."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Collection

from hrrd.capture.events.fd_budget import PIDFD_SHARE, FdBudget
from hrrd.capture.sources.base import Source
from hrrd.capture.sources.memory import MemorySource
from hrrd.capture.strategies.table import StrategyTable
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.table import ProcessTable
from hrrd.discovery.netlink import Netlink
from hrrd.host.exits import describe_status, status_by_pidfd, status_of_zombie
from hrrd.host.procfs import Procfs
from hrrd.host.syscalls import pidfd_open

_REAP_PATIENCE_NS = 1_500_000_000
_SMALL_SHARE_OF_LIMIT = 0.25


class ExitStatusSource(Source):
    """Finds the details of a process's `end` note: from its zombie, a pidfd, netlink, or its cgroup's OOM kills."""

    def __init__(
        self,
        table: ProcessTable,
        strategies: StrategyTable,
        procfs: Procfs,
        fds: FdBudget,
        memory: MemorySource,
        netlink: Netlink | None,
    ) -> None:
        self._table, self._strategies, self._procfs, self._fds = table, strategies, procfs, fds
        self._memory, self._netlink = memory, netlink
        self._pidfds: dict[CapturedProcess, int] = {}
        self._from_netlink: dict[CapturedProcess, tuple[int, int]] = {}
        """When netlink last told of a thread's exit, and its wait status."""
        self._details: dict[CapturedProcess, dict[str, int]] = {}

    def details_of(self, process: CapturedProcess) -> dict[str, int]:
        return self._details.get(process, {})

    def set_details(self, process: CapturedProcess, details: dict[str, int]) -> None:
        self._details[process] = details

    def on_folder_opened(self, process: CapturedProcess, now_ns: int) -> None:
        if process not in self._pidfds and self._fds.has_room(1, PIDFD_SHARE):
            with contextlib.suppress(OSError):
                self._pidfds[process] = pidfd_open(process.pid)
                self._fds.take(1)

    def step(self, now_ns: int) -> None:
        if self._netlink is None:
            return
        for ended in self._netlink.take_exits():
            if process := self._table.by_pid.get(ended.pid):
                self._from_netlink[process] = (now_ns, ended.status)
                if ended.usage and (thread := process.threads.get(ended.tid)):
                    self._strategies.of(process).note_final_usage(thread, ended.usage)

    def flush(self, now_ns: int) -> None:
        self.step(now_ns)

    def stop(self, process: CapturedProcess) -> None:
        self._from_netlink.pop(process, None)
        self._details.pop(process, None)
        if (pidfd := self._pidfds.pop(process, None)) is not None:
            os.close(pidfd)
            self._fds.give_back(1)

    def look_for_status(self, process: CapturedProcess, now_ns: int) -> bool:
        """For a process that has exited. False while it is worth waiting for its parent to reap it."""
        if process in self._details:
            return True
        pidfd, is_zombie = self._pidfds.get(process), self._procfs.cpu_ns(process.pid) is not None
        status = status_of_zombie(self._procfs.root, process.pid, process.start_ticks) if is_zombie else None
        if status is None and pidfd is not None:
            status = status_by_pidfd(pidfd)
        if status is None and process in self._from_netlink:
            heard_ns, heard_status = self._from_netlink[process]
            status = heard_status if heard_ns > process.last_exit_ns - _REAP_PATIENCE_NS else None
        if status is not None:
            self._details[process] = describe_status(status)
            return True
        pidfd_will_tell = pidfd is not None and is_zombie
        return not pidfd_will_tell or now_ns - process.last_exit_ns > _REAP_PATIENCE_NS

    def find_oom_victims(
        self, exited: Collection[CapturedProcess], lingering: Collection[CapturedProcess], now_ns: int
    ) -> None:
        """The kernel only counts its OOM kills for each cgroup. Each goes to a process that has just ended there:
        one known to have had SIGKILL, or else the largest of those whose status is unknown.

        The `lingering` have exited too, but their end waits, as for their last samples.
        """
        killed = [process for process in exited if self.details_of(process).get("signal") == signal.SIGKILL]
        unknown = [process for process in exited if process not in self._details]
        parents = {process.parent for process in (*killed, *unknown, *lingering)}
        for suspects in (killed, unknown):
            for process in sorted(suspects, key=self._memory.resident_bytes_of, reverse=True):
                if (cgroup := self._memory.cgroup_of(process)) is None:
                    continue
                is_large = (
                    cgroup.limit and self._memory.resident_bytes_of(process) >= _SMALL_SHARE_OF_LIMIT * cgroup.limit
                )
                if suspects is unknown and process in parents and not is_large:
                    continue  # a small parent more likely ended because its child did
                if cgroup.claim_oom_kill(process.last_exit_ns or now_ns, now_ns):
                    victim = {"signal": signal.SIGKILL.value, "oom_kill": True}
                    self._details[process] = self.details_of(process) | victim
