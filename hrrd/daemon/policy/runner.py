"""Runs the daemon's policies at their times."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from hrrd.capture.planner import Planner
from hrrd.capture.recorder import Recorder
from hrrd.config.settings import Settings
from hrrd.daemon.policy.admission import Admission
from hrrd.daemon.policy.rules import RulePolicy
from hrrd.daemon.policy.strategy import StrategyPolicy
from hrrd.daemon.policy.throttle import CpuThrottle
from hrrd.errors import HrrdError
from hrrd.gpu.processes.users import GpuUsers
from hrrd.host.procfs import Stat
from hrrd.host.system import System

_POLL_S = 0.9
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
    ) -> None:
        self.throttle = CpuThrottle(system)
        self.strategies = StrategyPolicy(system, recorder, rules, planner, self.throttle, settings)
        self.admission = Admission(system, recorder, rules, self.strategies, gpu_users, settings)
        self._clock, self._recorder, self._rules, self._planner = system.clock, recorder, rules, planner
        self._settings = settings
        self._poll_s = 0.0
        self._retry_s = system.clock.now_s() + _RETRY_PERF_S

    def configure(self, settings: Settings, named: Iterable[Stat]) -> None:
        """`named` are the processes that the settings give by pid."""
        self._settings = settings
        self._rules.configure(settings, named)
        self.strategies.configure(settings)
        self.admission.configure(settings)

    def turn(self, *, now: bool = False) -> bool:
        """Call it after each step of the recorder. Gives whether it did all, as it does about once a second."""
        if is_due := now or self._clock.now_s() >= self._poll_s:
            self._poll_s = self._clock.now_s() + _POLL_S
            self.admission.poll()
        self.admission.admit()
        if is_due:
            self._retry_perf()
            workers, records = self.admission.poller.workers(), self._recorder.counts().records
            self.strategies.review(now=self.throttle.update(self._settings.max_cpu, workers, records))
        return is_due

    def _retry_perf(self) -> None:
        """A refusal may have been lifted, as by a sysctl."""
        if self._planner.refusal and self._clock.now_s() >= self._retry_s:
            self._retry_s = self._clock.now_s() + _RETRY_PERF_S
            with contextlib.suppress(HrrdError):
                self._planner.check(self._settings.capture)
