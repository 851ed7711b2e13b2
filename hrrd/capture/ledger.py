"""One thread's counter totals.

Three sources each give a lower bound, and the largest is the total, so it never falls:

- the exit records of inherited events, which are exact for a thread born during the capture;
- the thread's own meter, which is exact for a thread that was attached. A thread born later gets one
  once it has lived a while, and what it had used before comes from procfs;
- the values in its latest sample on each CPU.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from operator import add, sub

from hrrd.capture.descriptors import Descriptors
from hrrd.capture.meter import Meter
from hrrd.capture.plan import Plan
from hrrd.errors import PerfError
from hrrd.host.procfs import ThreadUsage
from hrrd.records import Counts, Thread

_METER_SHARE = 0.9


class Ledger:
    """`covered_ns` is the time from which the thread surely has every event, or None if it may lack some."""

    def __init__(self, thread: Thread, plan: Plan, start_ns: int, covered_ns: int | None) -> None:
        self.thread = thread
        self.start_ns = start_ns
        self.covered_ns = covered_ns
        self.exit_ns: int | None = None
        self.streams: dict[int, tuple[int, Sequence[int]]] = {}
        """For each CPU, the one leader whose samples are taken, and the values in its latest sample."""
        self._plan = plan
        self._zeros = [0] * len(plan.counters)
        self._totals = self._before_meter = self._origin = self._zeros
        self._meter: Meter | None = None
        self._final: dict[int, list[int]] = {}
        self._times = (0, 0)
        self._counted_until_ns = start_ns

    @property
    def has_meter(self) -> bool:
        return self._meter is not None

    def start_from(self, usage: ThreadUsage) -> None:
        """For a thread that is older than the capture: what it had used so far is not ours to count."""
        self._origin = self._from_procfs(usage)

    def note_usage(self, usage: ThreadUsage) -> None:
        self._before_meter = list(map(max, self._before_meter, map(sub, self._from_procfs(usage), self._origin)))

    def open_meter(self, descriptors: Descriptors, *, on_exec: bool = False) -> None:
        """Without room or permission for one, procfs goes on standing in for it."""
        needed = Meter.descriptors(self._plan)
        if self._meter is None and descriptors.has_room(needed, _METER_SHARE):
            with contextlib.suppress(PerfError):
                self._meter = Meter(self._plan, self.thread.tid, on_exec=on_exec)
                descriptors.take(needed)
                self._before_meter = list(map(max, self._before_meter, self._sampled()))

    def close(self, descriptors: Descriptors) -> None:
        if self._meter:
            self._meter.close()
            descriptors.give_back(Meter.descriptors(self._plan))
            self._meter = None

    def note_exit_record(self, cpu: int, values: dict[int, int], enabled_ns: int, running_ns: int) -> None:
        """A group is taken apart as its records are written, and a thread may have had two. So keep maxima."""
        final = self._final.setdefault(cpu, [*self._zeros, 0, 0])
        for at, value in (*values.items(), (-2, enabled_ns), (-1, running_ns)):
            final[at] = max(final[at], value)

    def take(self, now_ns: int) -> Counts | None:
        """What the totals have risen by since the last call, if anything."""
        bounds = [self._totals, self._sampled(), self._before_meter]
        times = self._times
        if self._meter:
            with contextlib.suppress(PerfError):
                bounds.append(list(map(add, self._before_meter, self._meter.read())))
                times = max(times, (self._meter.enabled_ns, self._meter.running_ns))
        if self._final:
            final, final_times = self._from_exit_records()
            bounds.append(final)
            times = max(times, final_times)
        totals = list(map(max, *bounds))
        end_ns = max(min(now_ns, self.exit_ns or now_ns), self._counted_until_ns)
        span_ns, self._counted_until_ns = end_ns - self._counted_until_ns, end_ns
        if totals == self._totals:
            return None
        enabled_ns, running_ns = times[0] - self._times[0], max(0, times[1] - self._times[1])
        counts = Counts(end_ns, span_ns, self.thread, enabled_ns, running_ns, list(map(sub, totals, self._totals)))
        self._totals, self._times = totals, times
        return counts

    def note_idle(self, now_ns: int) -> None:
        self._counted_until_ns = max(self._counted_until_ns, now_ns)

    def _sampled(self) -> list[int]:
        latest = [values for _, values in self.streams.values() if values]
        return [sum(column) for column in zip(self._zeros, *latest, strict=True)]

    def _from_exit_records(self) -> tuple[list[int], tuple[int, int]]:
        *values, _, running_ns = (sum(column) for column in zip(*self._final.values(), strict=True))
        if not self._plan.multiplexable:
            return values, (0, 0)
        # Each CPU's group is enabled for all of the thread's time, and runs only on its CPU. Every member
        # shares the hardware's turns, but the clock need not be scaled: it is that enabled time.
        enabled_ns = max(final[-2] for final in self._final.values())
        running_ns = min(running_ns, enabled_ns)
        scaled = [value * enabled_ns // running_ns if running_ns else 0 for value in values]
        for at, counter in enumerate(self._plan.counters):
            if self._meter and not counter.info.multiplexable:
                scaled[at] = values[at]  # the meter has these exactly, and an estimate must not outbid it
        scaled[self._plan.cpu_time_index] = max(values[self._plan.cpu_time_index], enabled_ns)
        return scaled, (enabled_ns, running_ns)

    def _from_procfs(self, usage: ThreadUsage) -> list[int]:
        known = {
            "task-clock": usage.cpu_ns or 0,
            "page-faults": usage.faults,
            "context-switches": usage.context_switches,
        }
        # procfs includes faults taken in kernel mode, so it overstates a user-only count. It is still
        # better than nothing where samples carry no values.
        trusted = [not c.info.user_only or not self._plan.group_reads for c in self._plan.counters]
        return [known.get(c.info.name, 0) * ok for c, ok in zip(self._plan.counters, trusted, strict=True)]
