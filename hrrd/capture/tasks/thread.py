"""One thread's counter totals.

Three sources each give a lower bound, and the largest is the total, so it never falls:

- the exit records of inherited events, which are exact for a thread born during the capture;
- the thread's own meter, which is exact for a thread that was attached. A thread born later gets one
  once it has lived a while, and what it had used before comes from procfs;
- the values in its latest sample on each CPU.

Cgroup events leave no exit records, nor do some kernels. There a thread that ends unread has only its samples'
weights, an estimate.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from operator import add, sub

from hrrd.capture.events.fd_budget import FdBudget
from hrrd.capture.events.plan import Plan
from hrrd.capture.events.thread_counters import ThreadCounters
from hrrd.errors import PerfError
from hrrd.host.procfs import ThreadUsage
from hrrd.records import Counts, Thread

METER_SHARE = 0.6  # procfs can stand in for a meter, but nothing for sampling events
_QUIET_NS = 200_000
_FASTEST_EVENT_NS = 50


class ThreadState:
    """`covered_ns` is the time from which the thread surely has every event, or None if it may lack some."""

    def __init__(self, thread: Thread, plan: Plan, start_ns: int, covered_ns: int | None) -> None:
        self.thread = thread
        self.start_ns = start_ns
        self.covered_ns = covered_ns
        self.exit_ns: int | None = None
        self.streams: dict[int, tuple[int, Sequence[int]]] = {}
        """For each CPU, the one leader whose samples are taken, and the values in its latest sample."""
        self.weight = 0
        self.passed_over = self.owed = 0
        """The samples that were thinned out since the last that was kept, and their weight."""
        self.recent_ns = 0
        """The CPU time that the last `take` found."""
        self.is_unread = True
        self.is_quiet = self.is_skipped = self.is_doubtful = self.is_closed = False
        self.meter_came_too_late = False
        """Whether it ended before procfs could tell what it had used up to its meter's start."""
        self._plan = plan
        self._zeros = [0] * len(plan.counters)
        self._totals = self._before_meter = self._origin = self._zeros
        self._meter: ThreadCounters | None = None
        self._final: dict[int, list[int]] = {}
        self._times = (0, 0)
        self._counted_until_ns = start_ns

    @property
    def has_meter(self) -> bool:
        return self._meter is not None

    @property
    def lacks_last_counts(self) -> bool:
        return self._plan.loses_exits and self.exit_ns is not None and (not self._meter or self.meter_came_too_late)

    def start_from(self, usage: ThreadUsage) -> None:
        """For a thread that is older than the capture: what it had used so far is not ours to count."""
        self._origin = self._plan.from_procfs(*usage)
        self.is_unread = False

    def note_usage(self, usage: ThreadUsage) -> None:
        """A meter is read after procfs was, so what is left of the usage is a lower bound too."""
        with contextlib.suppress(PerfError):
            unmetered = map(sub, self._since_origin(usage), self._meter.read() if self._meter else self._zeros)
            self._before_meter = list(map(max, self._before_meter, unmetered))
        self.is_unread = False

    def note_final_usage(self, usage: ThreadUsage) -> None:
        """From taskstats, at the thread's exit."""
        if self._meter is None:
            self.note_usage(usage)

    def _since_origin(self, usage: ThreadUsage) -> list[int]:
        return list(map(sub, self._plan.from_procfs(*usage), self._origin))

    def open_meter(self, descriptors: FdBudget, *, on_exec: bool = False) -> None:
        """Without room or permission for one, procfs goes on standing in for it."""
        needed = ThreadCounters.descriptors(self._plan)
        if self._meter is None and needed and descriptors.has_room(needed, METER_SHARE):
            with contextlib.suppress(PerfError):
                self._meter = ThreadCounters(self._plan, self.thread.tid, on_exec=on_exec)
                descriptors.take(needed)
                self._before_meter = list(map(max, self._before_meter, self._sampled()))

    def close(self, descriptors: FdBudget) -> None:
        self.is_closed = True
        if self._meter:
            self._meter.close()
            descriptors.give_back(ThreadCounters.descriptors(self._plan))
            self._meter = None

    def note_exit_record(self, cpu: int, values: dict[int, int], enabled_ns: int, running_ns: int) -> None:
        """A group is taken apart as its records are written, and a thread may have had two. So keep maxima."""
        final = self._final.setdefault(cpu, [*self._zeros, 0, 0])
        for at, value in (*values.items(), (-2, enabled_ns), (-1, running_ns)):
            final[at] = max(final[at], value)

    def take(self, now_ns: int, *, final: bool = False) -> Counts | None:
        """What the totals have risen by since the last call, if anything."""
        bounds = [self._totals, self._sampled(), self._before_meter]
        times = self._times
        if self._meter:
            with contextlib.suppress(PerfError):
                bounds.append(list(map(add, self._before_meter, self._meter.read())))
                times = max(times, (self._meter.enabled_ns, self._meter.running_ns))
        if self._final:
            at_exit, exit_times = self._from_exit_records()
            if self._plan.group_reads or self._are_own(at_exit, now_ns):
                bounds.append(at_exit)
                times = max(times, exit_times)
        if final and ((self.is_unread and self._plan.strategy == "cgroup") or self.lacks_last_counts):
            bounds.append([self.weight, *self._zeros[1:]])
        totals = list(map(max, *bounds))
        self.recent_ns = totals[self._plan.cpu_time_index] - self._totals[self._plan.cpu_time_index]
        self.is_quiet = self.recent_ns < _QUIET_NS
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

    def _are_own(self, at_exit: list[int], now_ns: int) -> bool:
        """Without group reads the kernel swaps related threads' events at a switch, and swaps the counts back in
        the order of its lists. Another profiler's inherited events can upset that order, until a meter ends the
        swapping. So a meter and procfs come first, and otherwise the counts must be possible."""
        known = self._plan.from_procfs(1, 1, 1)
        if self._meter and all(known):
            return False
        cpu_ns = at_exit[self._plan.cpu_time_index]
        rare = [n for at, n in enumerate(at_exit) if at not in self._plan.multiplexable and not self._is_time(at)]
        life_ns = (self.exit_ns or now_ns) - self.start_ns
        self.is_doubtful = cpu_ns > 2 * life_ns + 10**8 or max(rare, default=0) * _FASTEST_EVENT_NS > cpu_ns + 10**5
        return not self.is_doubtful

    def _is_time(self, at: int) -> bool:
        return self._plan.counters[at].info.is_time
