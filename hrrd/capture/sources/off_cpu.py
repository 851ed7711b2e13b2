"""Records where threads wait, and keeps the cost of that within bounds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from hrrd.capture.sources.base import Source
from hrrd.capture.sources.stacks import StackSource
from hrrd.capture.sources.waits import ProcessWaits
from hrrd.capture.strategies.base import Strategy
from hrrd.capture.strategies.table import StrategyTable
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.table import ProcessTable
from hrrd.host.procfs import Procfs
from hrrd.records import SourceStatus

SwitchHandler = Callable[[int, int], None]
"""Takes a SWITCH record's time and its `misc` field."""


class _SwitchLimit(NamedTuple):
    """The context switches a second that one family may make, and the pause that follows a second with more."""

    per_second: int
    pause_ns: int


_LIMITS = {"sampled": _SwitchLimit(5000, 10 * 10**9), "exact": _SwitchLimit(50_000, 10**9)}
_RECORDS_FOR_A_SWITCH = 2
_ASLEEP = "SDT"  # states in /proc/PID/stat
_NOTABLE_ESTIMATES = 0.05
_SOURCE = "waits"
_ESTIMATED = SourceStatus(
    _SOURCE, "absent", "stacks came too fast, so some waits have that of a similar wait of their thread"
)


@dataclass(slots=True)
class _SwitchCount:
    """A family's SWITCH records since a time. While its switches are not reported, that is when the pause began."""

    records: int = 0
    since_ns: int = 0


class OffCpuSource(Source):
    """Keeps each process's waits, and turns a family's SWITCH records off for a while when they come too fast."""

    def __init__(self, table: ProcessTable, strategies: StrategyTable, procfs: Procfs, stacks: StackSource) -> None:
        self._table, self._strategies, self._procfs, self._stacks = table, strategies, procfs, stacks
        self._waits: dict[CapturedProcess, ProcessWaits] = {}
        self._counts: dict[Strategy, _SwitchCount] = defaultdict(_SwitchCount)

    def switch_handler(self, strategy: Strategy, process: CapturedProcess | None, tid: int) -> SwitchHandler | None:
        """What to call for a thread's SWITCH records, until the process table changes. None if they are unwanted."""
        if not (process and (thread := process.threads.get(tid)) and strategy.events.reports_switches):
            return None
        count, waits = self._counts[strategy], self._waits.get(process) or self._new_waits(process)

        def on_switch(time_ns: int, misc: int) -> None:
            count.records += 1
            waits.on_switch(thread, time_ns, misc)

        return on_switch

    def on_unwanted_switch(self, strategy: Strategy) -> None:
        """Its record has cost as much as any other, so it counts against the limit."""
        self._counts[strategy].records += 1

    def on_switch_sample(
        self, strategy: Strategy, process: CapturedProcess, tid: int, time_ns: int, data: bytes | memoryview
    ) -> None:
        """The sample that is taken as a thread leaves the CPU."""
        thread = process.threads.get(tid)
        if not (thread and strategy.events.reports_switches):
            return
        if stack := self._stacks.stack_at_switch(process, thread, time_ns, data):
            (self._waits.get(process) or self._new_waits(process)).on_stack(thread, stack)

    def limit_rate(self, now_ns: int) -> None:
        """Call it after each drain."""
        for strategy, count in list(self._counts.items()):
            limit = _LIMITS[strategy.plan.options.waits]
            if strategy.is_closed:
                del self._counts[strategy]
            elif not strategy.events.reports_switches:
                if now_ns >= count.since_ns + limit.pause_ns:
                    strategy.events.enable_switches()
                    count.records, count.since_ns = 0, now_ns
            elif count.records > _RECORDS_FOR_A_SWITCH * limit.per_second:
                count.since_ns = now_ns
                self._pause(strategy, limit, now_ns)
            elif count.records and now_ns - count.since_ns > 10**9:
                count.records, count.since_ns = 0, now_ns

    def collect(self, process: CapturedProcess, now_ns: int) -> None:
        if process.plan.waits_problem:
            self._table.set_status(process, now_ns, SourceStatus(_SOURCE, "absent", process.plan.waits_problem))
        if not process.plan.follows_waits:
            return
        waits = self._waits.get(process) or self._new_waits(process)
        if self._strategies.of(process).events.reports_switches:
            for tid, thread in process.threads.items():
                if not waits.knows(thread) and not thread.exit_ns:  # it has not switched since it was attached
                    stat = self._procfs.stat(process.pid, tid)
                    waits.start(thread, is_asleep=stat is not None and stat.state in _ASLEEP)
        process.batch.waits += waits.take(now_ns)
        if waits.estimated > _NOTABLE_ESTIMATES * waits.seen and _SOURCE not in process.statuses:
            self._table.set_status(process, now_ns, _ESTIMATED)

    def is_pending(self, process: CapturedProcess) -> bool:
        return process in self._waits and self._waits[process].awaits_stacks

    def finish(self, process: CapturedProcess, now_ns: int) -> None:
        if waits := self._waits.pop(process, None):
            process.batch.waits += waits.take(now_ns, last=True)

    def stop(self, process: CapturedProcess) -> None:
        self._waits.pop(process, None)

    def on_records_lost(self, process: CapturedProcess) -> None:
        if waits := self._waits.get(process):
            waits.forget_who_waits()

    def _new_waits(self, process: CapturedProcess) -> ProcessWaits:
        waits = self._waits[process] = ProcessWaits(process.plan.wait_period_ns)
        return waits

    def _pause(self, strategy: Strategy, limit: _SwitchLimit, now_ns: int) -> None:
        strategy.events.disable_switches()
        reason = f"it switches more than {limit.per_second:,} times a second"
        status = SourceStatus(_SOURCE, "failed", f"{reason}, so its waits are recorded only part of the time")
        for process in strategy.members:
            self._table.set_status(process, now_ns, status)
            self.on_records_lost(process)
