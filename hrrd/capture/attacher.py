"""Attaches to running processes without missing a thread or counting one twice.

An event covers one thread and whatever it creates later, so attaching races with thread creation.
Threads are therefore listed again until none is left that was neither attached nor seen to be born
to a covered thread. A few then hold two groups; samples are taken from only one.
"""

from __future__ import annotations

import errno
import logging
from collections.abc import Callable, Iterable

from hrrd.capture.drain import Drainer
from hrrd.capture.strategies.base import Strategy, StrategyContext
from hrrd.capture.strategies.table import StrategyTable
from hrrd.capture.tasks.process import CapturedProcess, State
from hrrd.errors import PerfError
from hrrd.host.procfs import Stat

log = logging.getLogger(__name__)

FindDescendants = Callable[[Stat], Iterable[Stat]]

SETTLE_NS = 500_000_000
_SEARCHES_FOR_CHILDREN = 2  # a child may be forked while its parent is being attached
_MAX_SEARCHES_FOR_THREADS = 8
_DRAIN_EVERY_NS = 20_000_000


class Attacher:
    """Puts running processes into the table, and has their strategy cover each of their threads."""

    def __init__(self, context: StrategyContext, strategies: StrategyTable, drainer: Drainer) -> None:
        self._table, self._procfs, self._clock = context.table, context.system.procfs, context.system.clock
        self._strategies, self._drainer = strategies, drainer
        self._settling: dict[Strategy, int] = {}
        self._drained_ns = 0

    def attach(self, stat: Stat, strategy: Strategy, descendants: FindDescendants) -> CapturedProcess:
        """Cover a process and its descendants. Raises PerfError if the process itself is refused."""
        root = self._attach_one(stat, strategy)
        if strategy.plan.options.children:
            for _ in range(_SEARCHES_FOR_CHILDREN):
                self._drainer.drain()
                were_new = [self._attach_child(child, strategy) for child in descendants(stat)]
                if not any(were_new):
                    break
        self.begin_settling(strategy)
        return root

    def attach_before_exec(self, stat: Stat, strategy: Strategy) -> CapturedProcess:
        """Cover a child of ours, which has one thread and is waiting, from its exec on."""
        strategy.open_events(stat.pid, on_exec=True)
        process = self._table.add_running(stat, strategy.plan, self._clock.now_ns(), State.STARTING)
        self._strategies.join(process, strategy)
        strategy.cover_from_exec(process)
        return process

    def cover(self, process: CapturedProcess) -> None:
        """For a process in the table that has no events. Raises PerfError if none of its threads can be covered."""
        covered, refusal = self._cover_new_threads(process)
        if refusal and (not covered or process.plan.needs_every_thread):
            raise refusal
        if not covered:
            raise PerfError(errno.ESRCH, "it has exited")
        if refusal:
            self._table.skip_thread(process, self._clock.now_ns(), "are not captured", refusal.reason)
        # No record tells of what changed before the events were open.
        self._table.read_mappings(process, self._clock.now_ns())
        if (stat := self._procfs.stat(process.pid)) and stat.comm != process.comm:
            self._table.rename(process, stat.comm)

    def begin_settling(self, strategy: Strategy) -> None:
        """For a while, look again for threads that were being born while the family was attached."""
        if strategy.inherits:
            self._settle(strategy)
            self._settling[strategy] = self._clock.now_ns() + SETTLE_NS

    def settle(self) -> None:
        for strategy, until_ns in list(self._settling.items()):
            self._settle(strategy)
            if self._clock.now_ns() > until_ns:
                del self._settling[strategy]

    def _attach_child(self, child: Stat, strategy: Strategy) -> bool:
        """Gives whether it was new."""
        if child.pid in self._table.by_pid or self._table.by_pid.get(child.parent_pid) not in strategy.members:
            return False
        try:
            self._attach_one(child, strategy)
        except PerfError as error:
            log.log(logging.DEBUG if error.errno == errno.ESRCH else logging.WARNING, "%s", error)
        return True

    def _attach_one(self, stat: Stat, strategy: Strategy) -> CapturedProcess:
        process = self._table.add_running(stat, strategy.plan, self._clock.now_ns())
        self._strategies.join(process, strategy)
        try:
            self._table.read_mappings(process, process.start_ns)  # for the samples that are drained on the way
            self.cover(process)
        except PerfError as error:
            self._strategies.leave(process)
            self._table.end(process)
            raise PerfError(error.errno, f"cannot capture process {stat.pid} ({stat.comm}): {error.reason}") from None
        return process

    def _settle(self, strategy: Strategy) -> None:
        for _ in range(_MAX_SEARCHES_FOR_THREADS):
            self._drainer.drain()
            family = [] if strategy.is_closed else list(strategy.members)
            if not sum(self._cover_new_threads(process)[0] for process in family if process.threads):
                return

    def _cover_new_threads(self, process: CapturedProcess) -> tuple[int, PerfError | None]:
        """Gives the number of threads that were covered, and the kernel's reason if it refused any."""
        strategy, covered, refusal = self._strategies.of(process), 0, None
        for tid in self._procfs.tids(process.pid):
            known = process.threads.get(tid)
            if known and (known.covered_ns is not None or known.exit_ns is not None):
                continue
            try:
                if strategy.cover_thread(process, tid):
                    covered += 1
            except PerfError as error:
                refusal = refusal if error.errno == errno.ESRCH else error
            if self._clock.now_ns() - self._drained_ns > _DRAIN_EVERY_NS:
                self._drainer.drain()
                self._drained_ns = self._clock.now_ns()
        return covered, refusal
