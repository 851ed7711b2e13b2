"""The usual strategy: a group of events for each thread and CPU, which new threads and children inherit."""

from __future__ import annotations

from collections.abc import Collection

from hrrd.capture.events.exit_records import WITHOUT_EXIT_RECORDS
from hrrd.capture.events.plan import EventLayout, Plan
from hrrd.capture.strategies.base import COUNTERS_AFTER_NS, Strategy, StrategyContext, StrategyKind
from hrrd.capture.strategies.unattributed import SHORT_LIVED, SHORT_LIVED_THREADS, Unattributed
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.thread import ThreadState
from hrrd.host.cgroups import Cgroup
from hrrd.host.procfs import ThreadUsage
from hrrd.records import ROLLUP_TID, UNKNOWN_TID, Thread


class InheritedStrategy(Strategy):
    """Covers each thread that exists at the attach, and leaves it to the kernel to cover all that they start.

    On a kernel without exit records, a thread that ends before it has counters of its own leaves no totals. The
    family's events still add up to all that it used, so what those threads used is that sum less the members' totals.
    """

    inherits = True

    def __init__(self, plan: Plan, context: StrategyContext, cgroup: Cgroup | None = None) -> None:
        super().__init__(plan, context)
        self._unclaimed_samples = 0
        self._sum_is_too_high = False
        self._has_uncounted = False
        self._uncounted_pid: int | None = None
        """The one process whose threads ended uncounted. None if there were several, or it was a whole process."""
        self._unattributed = Unattributed.from_zero(context.system.clock.now_ns(), len(plan.counters))
        self._short_processes = Thread(ROLLUP_TID, SHORT_LIVED)
        self._short_threads = Thread(UNKNOWN_TID, SHORT_LIVED_THREADS)

    def claims(self, pid: int) -> bool:
        return not self.is_closed  # it has our events, so its FORK record was lost

    def event_count(self) -> int:
        threads = sum([len(process.threads) for process in self.members])
        return max(self.events.open_count, threads * self.events.count_for_a_target)

    def open_events(self, tid: int, *, on_exec: bool = False) -> None:
        self.events.open_on_thread(self, tid, on_exec=on_exec)

    def note_counted_twice(self) -> None:
        self._sum_is_too_high = True

    def note_unclaimed_sample(self) -> None:
        if not self.is_closed:
            self._unclaimed_samples += 1  # of a process that came and went while records were being lost

    def note_final_usage(self, thread: ThreadState, usage: ThreadUsage) -> None:
        """Its exit records, or the family's sum, have that already."""

    def needs_estimate(self, thread: ThreadState) -> bool:
        return thread.lacks_last_counts

    def take_lost(self) -> int:
        unclaimed, self._unclaimed_samples = self._unclaimed_samples, 0
        return super().take_lost() + unclaimed

    def step(self, now_ns: int) -> None:
        """Where exit records cannot be relied on, new threads get their counters sooner than in the next round."""
        if not self.births or self.plan.has_one_exit_record:
            return
        for process in self.members:
            for thread in process.threads.values():
                is_wanting = thread.is_unread and not thread.has_counters and thread.exit_ns is None
                if is_wanting and now_ns - thread.start_ns >= COUNTERS_AFTER_NS and self._take_read():
                    self._catch_up(process, thread, now_ns)

    def retire(self, process: CapturedProcess, tid: int, now_ns: int) -> None:
        if process.threads[tid].lacks_last_counts:
            self._table.set_status(process, now_ns, WITHOUT_EXIT_RECORDS)
            is_the_only_one = not self._has_uncounted or self._uncounted_pid == process.pid
            self._uncounted_pid = process.pid if is_the_only_one and tid != process.pid else None
            self._has_uncounted = True
        super().retire(process, tid, now_ns)

    def after_accounting(self, now_ns: int, ending: Collection[CapturedProcess]) -> None:
        """What ended uncounted goes to the process whose threads it was or, failing that, under the eldest."""
        if not self.plan.loses_exits or not self.members:
            return
        self._sum_is_too_high |= any(process.is_ignored or process.detached_ns for process in self.members)
        if not self._has_uncounted or self._sum_is_too_high or (whole := self.events.read_totals()) is None:
            return
        owner = next((process for process in self.members if process.pid == self._uncounted_pid), None)
        process, thread = (owner, self._short_threads) if owner else (next(iter(self.members)), self._short_processes)
        last = all(member in ending for member in self.members)
        if counts := self._unattributed.take(thread, now_ns, whole, self._totals, last=last):
            self._table.set_status(process, now_ns, WITHOUT_EXIT_RECORDS)
            process.batch.counts.append(counts)


_LAYOUT = EventLayout("fallback", inherit=True, counts_in_groups=True, sees_switches=True)
FALLBACK = StrategyKind(InheritedStrategy, _LAYOUT)
GROUP_READ = StrategyKind(InheritedStrategy, _LAYOUT._replace(name="group-read", sample_read=True))
