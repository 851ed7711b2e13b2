"""Runs the daemon's policies at their times."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from hrrd.capture.planner import Planner
from hrrd.capture.recorder import Recorder
from hrrd.config.settings import Settings
from hrrd.errors import HrrdError
from hrrd.gpu.processes.users import GpuUsers
from hrrd.host.children import UnchargedChildren
from hrrd.host.faults import contain_faults
from hrrd.host.procfs import Stat
from hrrd.host.system import System
from hrrd.policy.admission import Admission
from hrrd.policy.memory import MemoryGuard
from hrrd.policy.rules import RulePolicy
from hrrd.policy.strategy import StrategyPolicy
from hrrd.policy.throttle import CpuThrottle

_POLL_S = 0.9
_POLLING_SHARE_OF_MAX_CPU = 0.05  # for the main thread's part, which is about half
_LONGEST_BETWEEN_POLLS_S = 10
_RETRY_PERF_S = 15


class PolicyRunner:
    """Makes the policies that act on a recorder, and gives each its turn. `rules` is the recorder's own policy."""

    def __init__(
        self,
        system: System,
        recorder: Recorder,
        rules: RulePolicy,
        planner: Planner,
        gpu_users: GpuUsers,
        settings: Settings,
        uncharged: UnchargedChildren,
    ) -> None:
        self.throttle = CpuThrottle(system, settings.max_cpu, uncharged)
        self.strategies = StrategyPolicy(system, recorder, rules, planner, settings)
        self.memory = MemoryGuard(system, recorder, self.strategies, settings)
        self.admission = Admission(system, recorder, rules, self.strategies, gpu_users, self.memory, settings)
        self._clock, self._recorder, self._rules, self._planner = system.clock, recorder, rules, planner
        self._settings = settings
        self._turn_s = self._poll_s = 0.0
        self._overflows = 0
        self._retry_s = system.clock.now_s() + _RETRY_PERF_S

    def configure(self, settings: Settings, named: Iterable[Stat]) -> None:
        """`named` are the processes that the settings give by pid."""
        self._settings = settings
        self._rules.configure(settings, named)
        self.strategies.configure(settings)
        self.admission.configure(settings)
        self.throttle.set_budget(settings.max_cpu)
        self.memory.configure(settings)

    def turn(self, *, now: bool = False) -> bool:
        """Call it after each step of the recorder. Gives whether it did all, as it does about once a second."""
        if is_due := now or self._clock.now_s() >= self._turn_s:
            self._turn_s = self._clock.now_s() + _POLL_S
        with contain_faults("the choice of strategies"):
            self._keep_budgets(is_due=is_due)
        with contain_faults("the search for processes"):
            if now or (is_due and self._clock.now_s() >= self._poll_s):
                self._poll()
            self.admission.admit()
        return is_due

    def _poll(self) -> None:
        """On a host with very many active processes, they are looked at less often."""
        start_s, before_s = self._clock.now_s(), self._clock.thread_cpu_s()
        self.admission.poll()
        rest_s = (self._clock.thread_cpu_s() - before_s) / (self._settings.max_cpu * _POLLING_SHARE_OF_MAX_CPU)
        self._poll_s = start_s + min(rest_s, _LONGEST_BETWEEN_POLLS_S)

    def _keep_budgets(self, *, is_due: bool) -> None:
        workers, overflows = self.admission.poller.workers(), self._recorder.counts().overflows
        has_overflowed, self._overflows = overflows > self._overflows, overflows
        has_changed = self.throttle.update(self.strategies.take_use(), workers, has_overflowed=has_overflowed)
        has_changed |= self.strategies.limit_slowdown()
        if is_due or has_changed:
            self._retry_perf()
            self.strategies.review(now=has_changed)
            self.memory.update(workers)

    def _retry_perf(self) -> None:
        """A refusal may have been lifted, as by a sysctl."""
        if self._planner.refusal and self._clock.now_s() >= self._retry_s:
            self._retry_s = self._clock.now_s() + _RETRY_PERF_S
            with contextlib.suppress(HrrdError):
                self._planner.check(self._settings.capture)
