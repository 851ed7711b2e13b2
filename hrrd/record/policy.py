"""Gives a recording the daemon's choice of strategies, for where inherited events would cost too much."""

from __future__ import annotations

import contextlib
import functools

from hrrd.archive.retention.policy import Budget
from hrrd.capture.interfaces import CapturedProcess
from hrrd.capture.planner import Planner
from hrrd.capture.recorder import Recorder
from hrrd.config.capture import CaptureOptions
from hrrd.config.settings import Settings
from hrrd.discovery.family import children, descendants
from hrrd.discovery.rules import CaptureReason
from hrrd.errors import PerfError
from hrrd.host.procfs import Stat
from hrrd.host.system import System
from hrrd.policy.rules import RulePolicy
from hrrd.policy.strategy import StrategyPolicy


class RecordingPolicy:
    """Chooses and changes the strategy of one family, and finds its new children where no record tells of them."""

    def __init__(
        self, system: System, recorder: Recorder, planner: Planner, options: CaptureOptions, max_slowdown: float | None
    ) -> None:
        settings = Settings("", options, (), (), (), {}, (), Budget(), max_slowdown=max_slowdown)
        rules = RulePolicy(system, settings)
        self._policy = StrategyPolicy(system, recorder, rules, planner, settings, keeps_detail=True)
        self._procfs, self._recorder = system.procfs, recorder
        self._round_ns = recorder.round_ns

    def attach(self, stat: Stat) -> CapturedProcess:
        """Raises PerfError."""
        find = functools.partial(descendants, self._procfs)
        return self._policy.attach(stat, CaptureReason("pid", stat.pid), find, uses_gpu=False)

    def attach_before_exec(self, stat: Stat) -> CapturedProcess:
        return self._policy.attach_before_exec(stat)

    def turn(self) -> None:
        """Call it after each step. A pool of threads can outgrow its events in a moment."""
        recorder = self._recorder
        strategies = {*map(recorder.strategy_of, recorder.processes.values())}
        is_outgrown = any(each.inherits and each.event_count() > each.max_events for each in strategies)
        self._policy.review(now=self._policy.limit_slowdown() or is_outgrown)
        if self._round_ns != recorder.round_ns:
            self._round_ns = recorder.round_ns
            self._attach_children()

    def _attach_children(self) -> None:
        recorder, find = self._recorder, functools.partial(descendants, self._procfs)
        for process in list(recorder.processes.values()):
            strategy = recorder.strategy_of(process)
            if strategy.has_task_records or not process.clock.has_run or not process.threads:
                continue
            for child in children(self._procfs, process.pid):
                if child.pid not in recorder.processes:
                    with contextlib.suppress(PerfError):  # it has ended; its parent's sums have its time
                        recorder.attach(child, strategy, find)
