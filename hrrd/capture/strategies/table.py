"""The kinds of strategy that there are, and the strategies that are in use."""

from __future__ import annotations

from collections import Counter, defaultdict

from hrrd.capture.events.plan import Plan
from hrrd.capture.strategies.base import Strategy, StrategyContext
from hrrd.capture.strategies.cgroup import CGROUP
from hrrd.capture.strategies.inherited import FALLBACK, GROUP_READ
from hrrd.capture.strategies.part_time import PART_TIME
from hrrd.capture.strategies.polled import COUNTING, PROCFS, THREADS
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.host.cgroups import Cgroup
from hrrd.host.costs import Cause
from hrrd.host.faults import contain_faults

KINDS = {kind.layout.name: kind for kind in (GROUP_READ, FALLBACK, CGROUP, THREADS, PART_TIME, COUNTING, PROCFS)}
_REMEMBER_ENDED_NS = 5 * 10**9  # their frames may be named after they have gone


class StrategyTable:
    """Holds the strategies that are in use, and knows which of them covers each process."""

    def __init__(self, context: StrategyContext) -> None:
        self.all: list[Strategy] = []
        self._context = context
        self._costs_ns: dict[Strategy, Counter[Cause]] = defaultdict(Counter)
        self._timers_ns: dict[Strategy, int] = {}
        self._by_process: dict[CapturedProcess, Strategy] = {}
        self._ended: dict[int, tuple[Strategy, int]] = {}
        """By pid, with the time of its end."""

    def create(self, plan: Plan, cgroup: Cgroup | None) -> Strategy:
        """Raises PerfError."""
        self.all.append(strategy := KINDS[plan.strategy].implementation(plan, self._context, cgroup))
        if not plan.layout.stays_open:
            self._timers_ns[strategy] = 0
        return strategy

    def run_timers(self) -> int | None:
        """Gives when the next one is due."""
        clock = self._context.system.clock
        for strategy, due_ns in list(self._timers_ns.items()):
            if strategy.is_closed:
                del self._timers_ns[strategy]
            elif due_ns <= (now_ns := clock.now_ns()):
                self._timers_ns[strategy] = now_ns + 10**9  # should it fail
                start_ns = clock.thread_cpu_ns()
                with contain_faults("a family's timer"):
                    self._timers_ns[strategy] = strategy.on_timer(now_ns)
                self._costs_ns[strategy][Cause.SAMPLES] += clock.thread_cpu_ns() - start_ns
        return min(self._timers_ns.values(), default=None)

    def of(self, process: CapturedProcess) -> Strategy:
        return self._by_process[process]

    def of_each(self, processes: list[CapturedProcess]) -> list[Strategy]:
        """Theirs, and those that need a round for their own sake."""
        theirs = {self._by_process[process] for process in processes}
        return [each for each in self.all if each in theirs or each.pseudo_process or not each.members]

    def pseudo_process_of(self, process: CapturedProcess) -> CapturedProcess | None:
        strategy = self._by_process.get(process)
        return strategy.pseudo_process if strategy else None

    def join(self, process: CapturedProcess, strategy: Strategy) -> None:
        """For a new process, or one whose threads have all been retired."""
        if old := self._by_process.get(process):
            old.remove(process)
            old.note_counted_twice()
        self._context.table.set_plan(process, strategy.plan)
        strategy.add(process)
        self._by_process[process] = strategy

    def leave(self, process: CapturedProcess) -> None:
        """The threads that it still has are closed unread."""
        for thread in process.threads.values():
            thread.close(self._context.registry.fds)
        (strategy := self._by_process.pop(process)).remove(process)
        self._ended[process.pid] = (strategy, self._context.system.clock.now_ns())

    def assign_costs(self) -> None:
        """Pass what each pid has been charged on to its family."""
        for (pid, cause), cpu_ns in self._context.costs.take().items():
            if process := self._context.table.by_pid.get(pid):
                self._costs_ns[self.of(process)][cause] += cpu_ns
            elif pid in self._ended:
                self._costs_ns[self._ended[pid][0]][cause] += cpu_ns

    def take_costs_ns(self) -> dict[Strategy, Counter[Cause]]:
        costs_ns, self._costs_ns = self._costs_ns, defaultdict(Counter)
        return costs_ns

    def drop_finished(self) -> None:
        self.all = [strategy for strategy in self.all if strategy.members or not strategy.is_closed]
        for strategy in [strategy for strategy in self._costs_ns if strategy.is_closed]:
            del self._costs_ns[strategy]
        since_ns = self._context.system.clock.now_ns() - _REMEMBER_ENDED_NS
        self._ended = {pid: ended for pid, ended in self._ended.items() if ended[1] > since_ns}
