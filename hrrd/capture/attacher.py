"""Attaches to running processes without missing a thread or counting one twice.

An event covers one thread and whatever it creates later, so attaching races with thread creation.
Threads are therefore listed again until none is left that was neither attached nor seen to be born
to a covered thread. A few then hold two groups; the tracker takes samples from only one.
"""

from __future__ import annotations

import errno
import logging
import time
from collections.abc import Callable, Iterable

from hrrd.capture.events.event_set import Attachment
from hrrd.capture.events.fd_budget import FdBudget
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.thread import METER_SHARE
from hrrd.capture.tasks.tracker import Tracker
from hrrd.errors import PerfError
from hrrd.host.procfs import Procfs, Stat, ticks_at
from hrrd.records import SourceStatus

log = logging.getLogger(__name__)

FindDescendants = Callable[[Stat], Iterable[Stat]]

_MAX_ROUNDS = 8
_SETTLE_NS = 500_000_000
_DRAIN_EVERY_NS = 20_000_000


class Attacher:
    def __init__(self, tracker: Tracker, procfs: Procfs, descriptors: FdBudget, drain: Callable[[], object]) -> None:
        self.skipped_threads = 0
        self._tracker, self._procfs, self._descriptors, self._drain = tracker, procfs, descriptors, drain
        self._settling: dict[Attachment, int] = {}
        self._drained_ns = 0

    def attach(self, stat: Stat, attachment: Attachment, descendants: FindDescendants) -> CapturedProcess:
        """Cover a process and its descendants. Raises PerfError if the process itself is refused."""
        root = self._adopt(stat, attachment)
        for _ in range(
            2 * attachment.plan.options.children
        ):  # a child may be forked while its parent is being attached
            self._drain()
            if not sum(self._adopt_child(child, attachment) for child in descendants(stat)):
                break
        self.begin_settling(attachment)
        return root

    def begin_settling(self, attachment: Attachment) -> None:
        if attachment.plan.inherits:
            self._settle(attachment)
            self._settling[attachment] = time.monotonic_ns() + _SETTLE_NS

    def _adopt_child(self, child: Stat, attachment: Attachment) -> bool:
        parent = self._tracker.processes.get(child.parent_pid)
        if child.pid in self._tracker.processes or parent is None or parent.attachment is not attachment:
            return False
        try:
            self._adopt(child, attachment)
        except PerfError as error:
            log.log(logging.DEBUG if error.errno == errno.ESRCH else logging.WARNING, "%s", error)
        return True

    def attach_before_exec(self, stat: Stat, attachment: Attachment) -> CapturedProcess:
        """Cover a child of ours, which has one thread and is waiting, from its exec on."""
        attachment.cover(stat.pid, on_exec=True)
        process = self._tracker.adopt(stat, attachment, time.monotonic_ns())
        process.is_before_exec = True
        ledger = process.add_thread(stat.pid, stat.comm, process.start_ns, 0)
        if not process.plan.options.until_exec:
            ledger.open_meter(self._descriptors, on_exec=True)
        elif usage := self._procfs.thread_usage(stat.pid, stat.pid):
            ledger.start_from(usage)  # an event cannot both start at an exec and end at one; see `open_meters`
        return process

    def reattach(self, process: CapturedProcess) -> None:
        """For a process that lives on without events, as after the exec of a set-uid program."""
        self._cover_new_threads(process, strict=True)
        self._tracker.read_maps(process, time.monotonic_ns())

    def settle(self) -> None:
        """Look once more for threads that were being born while their family was attached."""
        for attachment, until_ns in list(self._settling.items()):
            self._settle(attachment)
            if time.monotonic_ns() > until_ns:
                del self._settling[attachment]

    def _adopt(self, stat: Stat, attachment: Attachment) -> CapturedProcess:
        process = self._tracker.adopt(stat, attachment, time.monotonic_ns())
        process.parent = self._tracker.processes.get(stat.parent_pid)
        process.claim = process.parent.claim if process.parent else None
        try:
            self._tracker.read_maps(process, process.start_ns)  # for the samples that are drained on the way
            self.reattach(process)
        except PerfError as error:
            self._tracker.forget(process)
            raise PerfError(error.errno, f"cannot capture process {stat.pid} ({stat.comm}): {error.reason}") from None
        return process

    def _settle(self, attachment: Attachment) -> None:
        for _ in range(_MAX_ROUNDS):
            self._drain()
            family = [] if attachment.is_closed else list(attachment.members)
            if not sum(self._cover_new_threads(process, strict=False) for process in family if process.threads):
                return

    def _cover_new_threads(self, process: CapturedProcess, *, strict: bool) -> int:
        """Gives the number of threads that were attached. With `strict`, to attach none is an error."""
        attached = 0
        problem = PerfError(errno.ESRCH, "it has exited")
        for tid in self._procfs.tids(process.pid):
            known = process.threads.get(tid)
            if known and (known.covered_ns is not None or known.exit_ns is not None):
                continue
            try:
                attached += self._cover(process, tid)
            except PerfError as error:
                problem = problem if error.errno == errno.ESRCH else error
            if time.monotonic_ns() - self._drained_ns > _DRAIN_EVERY_NS:
                self._drain()
                self._drained_ns = time.monotonic_ns()
        is_refused = problem.errno != errno.ESRCH
        if strict and (not attached or (is_refused and process.plan.is_watch)):
            raise problem
        if strict and is_refused:
            self.skip(process, problem.reason, "are not captured")
        return attached

    def _cover(self, process: CapturedProcess, tid: int) -> bool:
        stat, usage = self._procfs.stat(process.pid, tid), self._procfs.thread_usage(process.pid, tid)
        if stat is None or usage is None or stat.is_exiting:
            return False
        start_ns = time.monotonic_ns()
        try:
            if process.plan.inherits:
                process.attachment.cover(tid)
        except PerfError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise
            self.skip(process, error.reason)
        if (ledger := process.threads.get(tid)) is None:
            ledger = process.add_thread(tid, stat.comm, start_ns, None)
            # Where no record tells of births, a child is found late, and yet all its life was ours to count.
            parent = process.parent if process.plan.is_polled and process.cpu_ns is None else None
            is_older = not parent or stat.start_ticks <= ticks_at(parent.start_ns)
        else:
            process.attachment.counts_others |= process.plan.inherits  # it may have inherited a group as well
            is_older = False
        if is_older:
            ledger.start_from(usage)
            ledger.open_meter(self._descriptors)
        elif not ledger.has_meter:
            ledger.note_usage(usage)
            process.open_late_meter(ledger, self._procfs, self._descriptors)
        if (
            not ledger.has_meter
            and process.plan.strategy == "threads"
            and not self._descriptors.has_room(16, METER_SHARE)
        ):
            self.skip(process, self._descriptors.problem, "are read only from procfs, once a second")
        ledger.covered_ns = time.monotonic_ns()
        return True

    def skip(self, process: CapturedProcess, why: str, what: str = "are counted but not sampled") -> None:
        status = SourceStatus("threads", "failed", f"some threads {what}: {why}")
        if process.sources.get(status.source) != status:
            log.warning("In process %d, %s", process.pid, status.reason)
        self.skipped_threads += 1
        process.set_source(time.monotonic_ns(), status)
