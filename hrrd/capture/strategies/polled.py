"""Stands in for the kernel's records where nothing is inherited and no cgroup is followed.

Threads are found in procfs, and what came and went between two looks is taken from the process's own sums. With
the `threads` strategy, sampling events go to the threads that are seen to be busy.
"""

from __future__ import annotations

import errno
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import add, sub

from hrrd.capture.strategies.unattributed import SHORT_LIVED, SHORT_LIVED_THREADS, Remainder
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.thread import ThreadState
from hrrd.capture.tasks.tracker import Tracker
from hrrd.errors import PerfError
from hrrd.host.procfs import Procfs, Stat, process_cpu_ns
from hrrd.records import Thread

_BUSY_NS = 5_000_000  # between two looks
_IDLE_AFTER_NS = 10 * 10**9


@dataclass
class _Sums:
    """`beyond_totals` is what the process and its reaped children had used at the last look, less its totals."""

    threads: Remainder
    children: Remainder
    beyond_totals: list[int]
    ended_children: list[int]
    busy_at_ns: dict[ThreadState, int] = field(default_factory=dict)


class Polling:
    def __init__(self, tracker: Tracker, procfs: Procfs, on_skip: Callable[[CapturedProcess, str], None]) -> None:
        self._tracker, self._procfs, self._on_skip = tracker, procfs, on_skip
        self._sums: dict[CapturedProcess, _Sums] = {}
        self._exited: set[CapturedProcess] = set()

    def before_account(self, process: CapturedProcess, now_ns: int) -> Stat | None:
        """Bring the name and the list of threads up to date, if the process has run."""
        if process in self._sums and process_cpu_ns(process.pid) == process.cpu_ns and not process.has_run:
            return None
        stat = self._procfs.stat(process.pid)
        if stat is None or stat.has_ended or stat.start_ticks != process.start_ticks:
            for ledger in process.threads.values():
                ledger.exit_ns = ledger.exit_ns or now_ns
            return None
        if stat.comm != process.comm:
            process.comm = stat.comm
            process.needs_describing = process.needs_judging = True
            if main := process.threads.get(process.pid):
                main.thread.name = stat.comm
        tids = set(self._procfs.tids(process.pid))
        for tid in process.threads.keys() - tids:
            process.threads[tid].exit_ns = process.threads[tid].exit_ns or now_ns
        for tid in tids.difference(process.threads):
            process.meet_thread(tid, self._procfs, now_ns, None).start_ns = process.ran_at_ns
        return stat

    def after_account(self, process: CapturedProcess, stat: Stat, now_ns: int, *, last: bool) -> None:
        own = process.plan.from_procfs(process.cpu_ns, stat.faults)
        reaped = process.plan.from_procfs(stat.reaped_cpu_ns, stat.reaped_faults)
        if process not in self._sums:
            threads, children = Thread(-1, SHORT_LIVED_THREADS), Thread(0, SHORT_LIVED)
            self._sums[process] = _Sums(Remainder(threads, now_ns), Remainder(children, now_ns), own, [0] * len(own))
        sums = self._sums[process]
        sums.beyond_totals = list(map(sub, map(add, own, reaped), process.totals))
        known = [total * bool(place) for total, place in zip(process.totals, own, strict=True)]
        if counts := sums.threads.take(now_ns, own, known, last=last):
            process.batch.counts.append(counts)
        if counts := sums.children.take(now_ns, reaped, sums.ended_children, last=last):
            process.rollups.setdefault(SHORT_LIVED, counts.thread)
            process.batch.counts.append(counts)
        if process.plan.samples and not last:
            self._cover_busy(process, sums.busy_at_ns, now_ns)

    def note_exit(self, process: CapturedProcess) -> None:
        """A child's use will show in its parent's sums, but has been counted already."""
        sums, parent = self._sums.get(process), self._sums.get(process.parent) if process.parent else None
        if parent and process not in self._exited:
            self._exited.add(process)
            used = map(add, sums.beyond_totals, process.totals) if sums else process.totals
            parent.ended_children = list(map(add, parent.ended_children, used))

    def forget(self, process: CapturedProcess) -> None:
        self._sums.pop(process, None)
        self._exited.discard(process)

    def _cover_busy(self, process: CapturedProcess, busy_at_ns: dict[ThreadState, int], now_ns: int) -> None:
        busy = [ledger for ledger in process.threads.values() if ledger.recent_ns >= _BUSY_NS and not ledger.exit_ns]
        had_none = not busy_at_ns
        busy_at_ns.update((ledger, now_ns) for ledger in busy if ledger in busy_at_ns)
        waiting = sorted((ledger for ledger in busy if ledger not in busy_at_ns), key=lambda ledger: -ledger.recent_ns)
        for ledger, when_ns in list(busy_at_ns.items()):
            if ledger.exit_ns or (waiting and now_ns - when_ns > _IDLE_AFTER_NS):
                process.attachment.uncover(ledger.thread.tid)
                ledger.streams.clear()
                del busy_at_ns[ledger]
        if waiting and self._cover(process, waiting, busy_at_ns, now_ns):
            # No record has told what the threads without events mapped meanwhile, or of an exec.
            self._tracker.read_maps(process, now_ns, anew=had_none)

    def _cover(
        self, process: CapturedProcess, waiting: list[ThreadState], busy: dict[ThreadState, int], now_ns: int
    ) -> bool:
        attachment, before = process.attachment, len(busy)
        for ledger in waiting:
            try:
                if attachment.events + attachment.events_for_a_thread > attachment.max_events:
                    raise PerfError(errno.ENOSPC, f"its share of {attachment.max_events} kernel events is used up")
                attachment.cover(ledger.thread.tid)
                busy[ledger] = now_ns
            except PerfError as error:
                if error.errno != errno.ESRCH and not ledger.is_skipped:
                    ledger.is_skipped = True
                    self._on_skip(process, error.reason)
        return len(busy) > before
