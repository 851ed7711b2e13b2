"""One captured process: its threads, its mappings, and what it has done since the last batch."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field
from operator import add

from hrrd.archive.write.process_queue import ProcessQueue
from hrrd.capture.events.event_set import Attachment
from hrrd.capture.events.exit_records import WITHOUT_EXIT_RECORDS
from hrrd.capture.events.fd_budget import FdBudget
from hrrd.capture.sources.waits import Waits
from hrrd.capture.tasks.thread import ThreadState
from hrrd.discovery.rules import CaptureReason
from hrrd.host.procfs import TICK_NS, Procfs, process_cpu_ns, ticks_at
from hrrd.records import Batch, Counts, Note, SourceStatus, Thread
from hrrd.stacks.client.maps import AddressSpace

EXIT_GRACE_NS = 50_000_000  # a thread's final values follow its EXIT record, and it may be preempted between
_METER_AFTER_NS = 100_000_000
_LATE_METER_TRIES, _PROMPT_NS = 3, 2_000_000
_READ_ALL_EVERY_NS = 10 * 10**9
_YOUNG_TICKS = 10**9 // TICK_NS


@dataclass(eq=False)
class CapturedProcess:
    """`parent` is None for a process that was attached or launched, as against one that a captured process forked.

    One that `is_ignored` has inherited events but is not wanted; it is followed only for its descendants' sake.
    """

    pid: int
    parent_pid: int
    start_ticks: int
    comm: str
    attachment: Attachment
    maps: AddressSpace
    start_ns: int
    parent: CapturedProcess | None = None
    threads: dict[int, ThreadState] = field(default_factory=dict)
    batch: Batch = field(default_factory=Batch)
    sources: dict[str, SourceStatus] = field(default_factory=dict)
    uid: int | None = None
    cgroups: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    workload: str = ""
    claim: CaptureReason | None = None
    outlet: ProcessQueue | None = None
    rollups: dict[str, Thread] = field(default_factory=dict)
    rolled_up: Counter[str] = field(default_factory=Counter)
    end: Note | None = None
    exit_details: dict[str, int] = field(default_factory=dict)
    heard_exit: tuple[int, int] | None = None
    """When netlink last told of a thread's exit, and its status."""
    last_exit_ns: int = 0
    exec_ns: int = 0
    is_before_exec: bool = False
    detached_ns: int = 0
    """With `until_exec`, when its capture ended."""
    is_past_exec: bool = False
    """With `until_exec`, that it is the next program or a descendant of that, and so is never wanted."""
    awaited: int = 0
    """How many of its samples are still with a worker."""
    waits: Waits | None = None
    needs_describing: bool = True
    needs_judging: bool = True
    is_ignored: bool = False
    uses_gpu: bool = False
    resident_bytes: int | None = None
    has_run: bool = True
    """Whether it used the CPU between the last two calls of `account`."""
    ran_at_ns: int = 0
    cpu_ns: int | None = None
    """Its CPU clock, which counts from its birth, when it was last seen alive."""
    _unread_ns: int = 0
    _all_read_ns: int = 0
    _has_unread: bool = True

    def __post_init__(self) -> None:
        self.ran_at_ns = self.start_ns
        self.join(self.attachment)

    @property
    def is_leaving(self) -> bool:
        return all(ledger.exit_ns for ledger in self.threads.values())

    def join(self, attachment: Attachment) -> None:
        """Become a member of an attachment. `totals` counts from here."""
        self.attachment.members.pop(self, None)
        self.attachment.counts_others |= self.attachment is not attachment
        self.attachment, self.plan = attachment, attachment.plan
        attachment.members[self] = None
        self.totals = [0] * len(self.plan.counters)
        self.waits = Waits(self.plan.wait_period_ns) if self.plan.follows_waits else None

    def add_thread(self, tid: int, name: str, start_ns: int, covered_ns: int | None) -> ThreadState:
        ledger = self.threads[tid] = ThreadState(Thread(tid, name), self.plan, start_ns, covered_ns)
        return ledger

    def meet_thread(self, tid: int, procfs: Procfs, now_ns: int, covered_ns: int | None) -> ThreadState:
        """A thread whose birth no record told of. It counts from then, unless that was long before the capture."""
        stat = procfs.stat(self.pid, tid)
        ledger = self.add_thread(tid, stat.comm if stat else self.comm, now_ns, covered_ns)
        is_older = stat and stat.start_ticks < ticks_at(self.start_ns) - _YOUNG_TICKS
        if is_older and (usage := procfs.thread_usage(self.pid, tid)):
            ledger.start_from(usage)
        return ledger

    def retire(self, tid: int, now_ns: int, descriptors: FdBudget) -> None:
        """Take a thread's last counts and forget it."""
        ledger = self.threads.pop(tid)
        self.last_exit_ns = max(self.last_exit_ns, ledger.exit_ns or now_ns)
        self.count(ledger.take(now_ns, final=True))
        if ledger.lacks_last_counts:
            self.set_source(now_ns, WITHOUT_EXIT_RECORDS)
            if len(self.attachment.unmetered_in) < 2:
                self.attachment.unmetered_in.add(self.pid if tid != self.pid else 0)
        ledger.close(descriptors)
        if ledger.is_doubtful:
            reason = "the kernel mixed another profiler's counts into some short threads', which are left out"
            self.set_source(now_ns, SourceStatus("thread totals", "failed", reason))

    def set_source(self, time_ns: int, status: SourceStatus) -> None:
        if self.sources.get(status.source, SourceStatus(status.source, "working")) != status:
            self.sources[status.source] = status
            self.batch.notes.append(Note(time_ns, "source", status._asdict()))
            self.needs_describing = True

    def account(self, now_ns: int, procfs: Procfs, descriptors: FdBudget, *, last: bool = False) -> None:
        """Bring the totals up to date, and retire the threads that have exited.

        Threads that were quiet last time are read only if the others leave part of the process's time unexplained.
        """
        cpu_ns = process_cpu_ns(self.pid)
        self.has_run = cpu_ns != self.cpu_ns
        ran_ns = (cpu_ns or 0) - (self.cpu_ns or 0)
        if cpu_ns is not None and self.has_run:
            self.cpu_ns, self.ran_at_ns = cpu_ns, now_ns
        should_read, self._has_unread = self.has_run or self._has_unread or last, False
        before_ns, quiet = self.totals[self.plan.cpu_time_index], []
        for tid, ledger in list(self.threads.items()):
            if ledger.exit_ns is None and cpu_ns is None:
                ledger.exit_ns = now_ns  # its EXIT record was lost, or is still on its way
            if ledger.exit_ns is not None:
                if last or self.plan.is_polled or ledger.exit_ns + EXIT_GRACE_NS < now_ns:
                    self.retire(tid, now_ns, descriptors)
            elif not should_read or self.is_ignored:
                ledger.note_idle(now_ns)
            elif not ledger.has_meter and not last and now_ns - ledger.start_ns < _METER_AFTER_NS:
                self._has_unread = True  # too young to be worth a meter; come back even if the process sleeps
            elif ledger.is_quiet:
                quiet.append(ledger)
            else:
                self._read(ledger, now_ns, procfs, None if last else descriptors)
        self._unread_ns += ran_ns - (self.totals[self.plan.cpu_time_index] - before_ns)
        if last or self._unread_ns >= ran_ns // 50 or not ran_ns or now_ns - self._all_read_ns > _READ_ALL_EVERY_NS:
            self._unread_ns, self._all_read_ns = 0, now_ns
            for ledger in quiet:
                self._read(ledger, now_ns, procfs, None if last else descriptors)
        elif quiet:
            self._has_unread = True

    def give_meters(self, now_ns: int, procfs: Procfs, descriptors: FdBudget) -> None:
        """Sooner than `account` would, for where exit records cannot be relied on."""
        for ledger in self.threads.values():
            is_wanting = ledger.is_unread and not ledger.has_meter and ledger.exit_ns is None
            if is_wanting and now_ns - ledger.start_ns >= _METER_AFTER_NS:
                self._catch_up(ledger, now_ns, procfs, descriptors)

    def open_meters(self, now_ns: int, procfs: Procfs, descriptors: FdBudget) -> None:
        for ledger in self.threads.values():
            if not ledger.has_meter and ledger.exit_ns is None:
                self._catch_up(ledger, now_ns, procfs, descriptors)

    def _read(self, ledger: ThreadState, now_ns: int, procfs: Procfs, descriptors: FdBudget | None) -> None:
        if not ledger.has_meter:
            self._catch_up(ledger, now_ns, procfs, descriptors)
        self.count(ledger.take(now_ns))

    def _catch_up(self, ledger: ThreadState, now_ns: int, procfs: Procfs, descriptors: FdBudget | None) -> None:
        usage = procfs.thread_usage(self.pid, ledger.thread.tid)
        if usage is None:
            ledger.exit_ns = now_ns
            return
        ledger.note_usage(usage)
        if descriptors:
            self.open_late_meter(ledger, procfs, descriptors)

    def open_late_meter(self, ledger: ThreadState, procfs: Procfs, descriptors: FdBudget) -> None:
        """For a thread that procfs has stood in for so far. It runs on while the meter is being opened.

        What it does between our reading of procfs and of the meter is missed, so a slow reading is repeated.
        """
        ledger.open_meter(descriptors)
        if not ledger.has_meter:
            return
        for _ in range(_LATE_METER_TRIES):
            start_ns = time.monotonic_ns()
            if (usage := procfs.thread_usage(self.pid, ledger.thread.tid)) is None:
                ledger.meter_came_too_late = True
                return
            ledger.note_usage(usage)
            if time.monotonic_ns() - start_ns < _PROMPT_NS:
                return

    def count(self, counts: Counts | None) -> None:
        if counts:
            self.batch.counts.append(counts)
            self.totals = list(map(add, self.totals, counts.deltas))
            self.attachment.totals = list(map(add, self.attachment.totals, counts.deltas))
