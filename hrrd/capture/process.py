"""One captured process: its threads, its mappings, and what it has done since the last batch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from operator import add

from hrrd.archive.outlet import Outlet
from hrrd.capture.attachment import Attachment
from hrrd.capture.descriptors import Descriptors
from hrrd.capture.ledger import Ledger
from hrrd.host.procfs import Procfs, process_cpu_ns
from hrrd.records import Batch, Counts, Note, SourceStatus, Thread
from hrrd.stacks.maps import AddressSpace

EXIT_GRACE_NS = 50_000_000  # a thread's final values follow its EXIT record, and it may be preempted between
_METER_AFTER_NS = 200_000_000


@dataclass(eq=False)
class CapturedProcess:
    """`parent` is None for a process that was attached or launched, as against one that a captured process forked."""

    pid: int
    parent_pid: int
    start_ticks: int
    comm: str
    attachment: Attachment
    maps: AddressSpace
    start_ns: int
    parent: CapturedProcess | None = None
    threads: dict[int, Ledger] = field(default_factory=dict)
    batch: Batch = field(default_factory=Batch)
    sources: dict[str, SourceStatus] = field(default_factory=dict)
    uid: int | None = None
    labels: dict[str, str] = field(default_factory=dict)
    workload: str = ""
    outlet: Outlet | None = None
    rollups: dict[str, Thread] = field(default_factory=dict)
    rolled_up: Counter[str] = field(default_factory=Counter)
    end: Note | None = None
    exit_details: dict[str, int] = field(default_factory=dict)
    last_exit_ns: int = 0
    exec_ns: int = 0
    needs_describing: bool = True
    samples: int = 0
    lost: int = 0
    children_cpu_ns: int = 0
    pmu_has_run: bool = False
    _cpu_ns: int | None = None

    def __post_init__(self) -> None:
        self.plan = self.attachment.plan
        self.totals = [0] * len(self.plan.counters)

    def add_thread(self, tid: int, name: str, start_ns: int, covered_ns: int | None) -> Ledger:
        ledger = self.threads[tid] = Ledger(Thread(tid, name), self.plan, start_ns, covered_ns)
        return ledger

    def retire(self, tid: int, now_ns: int, descriptors: Descriptors) -> None:
        """Take a thread's last counts and forget it."""
        ledger = self.threads.pop(tid)
        self.last_exit_ns = max(self.last_exit_ns, ledger.exit_ns or now_ns)
        self._count(ledger.take(now_ns))
        ledger.close(descriptors)

    def set_source(self, time_ns: int, status: SourceStatus) -> None:
        if self.sources.get(status.source, SourceStatus(status.source, "working")) != status:
            self.sources[status.source] = status
            self.batch.notes.append(Note(time_ns, "source", status._asdict()))
            self.needs_describing = True

    def account(self, now_ns: int, procfs: Procfs, descriptors: Descriptors, *, last: bool = False) -> None:
        """Bring the totals up to date, and retire the threads that have exited."""
        cpu_ns = process_cpu_ns(self.pid)
        has_run, self._cpu_ns = cpu_ns != self._cpu_ns or last, cpu_ns
        for tid, ledger in list(self.threads.items()):
            if ledger.exit_ns is None and cpu_ns is None:
                ledger.exit_ns = now_ns  # its EXIT record was lost, or is still on its way
            if ledger.exit_ns is not None:
                if last or ledger.exit_ns + EXIT_GRACE_NS < now_ns:
                    self.retire(tid, now_ns, descriptors)
            elif not ledger.has_meter and not last and now_ns - ledger.start_ns < _METER_AFTER_NS:
                self._cpu_ns = None  # too young to be worth a meter; come back even if the process sleeps
            elif has_run:
                if not ledger.has_meter:
                    self._catch_up(ledger, now_ns, procfs, None if last else descriptors)
                self._count(ledger.take(now_ns))
            else:
                ledger.note_idle(now_ns)

    def _catch_up(self, ledger: Ledger, now_ns: int, procfs: Procfs, descriptors: Descriptors | None) -> None:
        usage = procfs.thread_usage(self.pid, ledger.thread.tid)
        if usage is None:
            ledger.exit_ns = now_ns
            return
        ledger.note_usage(usage)
        if descriptors:
            ledger.open_meter(descriptors)

    def _count(self, counts: Counts | None) -> None:
        if counts:
            self.batch.counts.append(counts)
            self.totals = list(map(add, self.totals, counts.deltas))
            self.pmu_has_run |= counts.running_ns > 0
