"""Counting-only events on one thread.

An inherited event can be read only as the sum over a whole family, and leaves an exit record only for
threads that inherited it. So a thread's own total, while it lives, needs events of its own.
"""

from __future__ import annotations

from collections import defaultdict

from hrrd.capture.events.plan import Plan
from hrrd.errors import PerfError
from hrrd.perf import EventSpec, Group, Scaler


def _layout(plan: Plan) -> list[tuple[bool, list[tuple[int, EventSpec]]]]:
    """Software events in one group, so that multiplexing never touches them, and one group for each PMU.

    An exec that removes events takes their group apart, so those stand alone. A thread has too few breakpoints to
    spend a second one on each.
    """
    layout = defaultdict(list)
    for index, counter in enumerate(plan.counters):
        if counter.is_breakpoint:
            continue
        is_alone = plan.options.until_exec and not counter.info.multiplexable
        for spec in counter.variants:
            layout[counter.info.multiplexable, spec.cpus, index if is_alone else None].append((index, spec))
    return [(key[0], members) for key, members in layout.items()]


class ThreadCounters:
    """Counts one thread alone, with events that are not inherited and take no samples."""

    def __init__(self, plan: Plan, tid: int, *, on_exec: bool = False) -> None:
        self.enabled_ns = self.running_ns = 0
        self._plan = plan
        self._scalers = {at: Scaler() for at in plan.multiplexable}
        self._groups: list[tuple[bool, list[int], Group]] = []
        until_exec = plan.options.until_exec
        try:
            for multiplexable, members in _layout(plan):
                specs = [spec for _, spec in members]
                group = Group(specs, tid, disabled=on_exec, enable_on_exec=on_exec, remove_on_exec=until_exec)
                self._groups.append((multiplexable, [at for at, _ in members], group))
        except PerfError:
            self.close()
            raise

    @staticmethod
    def fds_needed(plan: Plan) -> int:
        if not plan.layout.stays_open:
            return 0
        return sum(len(counter.variants) for counter in plan.counters if not counter.is_breakpoint)

    def read(self) -> list[int]:
        """Each counter's total since it was opened. It still reads after the thread has exited."""
        values = [0] * len(self._plan.counters)
        enabled_ns = running_ns = 0
        for multiplexable, indexes, group in self._groups:
            result = group.read()
            for at, count in zip(indexes, result.counts, strict=False):
                values[at] += count.value
            if multiplexable:
                # On a hybrid CPU a PMU stands still while the thread is on the other kind of core. That is
                # no multiplexing, so the times are added up before anything is scaled.
                enabled_ns = max(enabled_ns, result.time_enabled or 0)
                running_ns += result.time_running or 0
        self.enabled_ns, self.running_ns = enabled_ns, min(running_ns, enabled_ns)
        for at, scaler in self._scalers.items():
            values[at] = scaler.update(values[at], self.enabled_ns, self.running_ns) or 0
        return values

    def close(self) -> None:
        for _, _, group in self._groups:
            group.close()
