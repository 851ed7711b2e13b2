"""Keeps samples coming when the PMU has no room for the hardware counters that go with them."""

from __future__ import annotations

from dataclasses import replace

from hrrd.capture.events.plan import Plan
from hrrd.capture.strategies.base import PMU_SHORTAGE, Strategy
from hrrd.capture.strategies.inherited import FALLBACK

_RETRY_AFTER_NS = 600 * 10**9


def without_values(plan: Plan, why: str) -> Plan:
    """The plan whose samples need no hardware counter but their trigger. Threads' own counters still give totals."""
    layout = FALLBACK.layout if plan.layout.inherit else plan.layout
    return replace(plan, layout=layout, hardware_problem=f"samples hold no counter values, because {why}")


def _without_hardware(plan: Plan) -> Plan:
    plan, trigger = without_values(plan, PMU_SHORTAGE), plan.counters[0]
    if not trigger.info.multiplexable:
        return plan
    clock, options = plan.counters[plan.cpu_time_index], replace(plan.options, period=None)
    counters = [clock, *(counter for counter in plan.counters if counter is not clock)]
    problem = f"{clock.info.name} triggers the samples instead of {trigger.info.name}, because {PMU_SHORTAGE}"
    period = 10**9 // options.frequency_hz
    return replace(plan, options=options, counters=counters, period=period, hardware_problem=problem)


class HardwareFallback:
    """Says which strategies need another plan: those that lack counters now, and those that long have not."""

    def __init__(self) -> None:
        self._usual: dict[Strategy, tuple[Plan, int]] = {}
        """For each strategy whose samples do without hardware counters: the plan that it had, and until when."""

    def next_plan(self, strategy: Strategy, now_ns: int) -> Plan | None:
        if strategy.multiplexed_ns and strategy.plan.grouped_hardware:
            return _without_hardware(strategy.plan)
        if strategy not in self._usual:
            return None
        plan, left_ns = self._usual[strategy]
        return plan if now_ns - max(strategy.multiplexed_ns, left_ns) >= _RETRY_AFTER_NS else None

    def note_reopened(self, old: Strategy, new: Strategy, now_ns: int) -> None:
        usual = self._usual.get(old) or (old.plan, now_ns)
        self._usual = {strategy: each for strategy, each in self._usual.items() if not strategy.is_closed}
        if usual[0].grouped_hardware and not new.plan.grouped_hardware:
            self._usual[new] = usual
