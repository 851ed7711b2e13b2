"""One thread's counter totals.

Three sources each give a lower bound, and the largest is the total, so it never falls:

- the exit records (PERF_RECORD_READ) of inherited events, which are exact for a thread born during the capture;
- the thread's own counters, which are exact for a thread that was attached. A thread born later gets them
  once it has lived a while, and what it had used before comes from procfs;
- the values in its latest sample on each CPU (PERF_SAMPLE_READ).

Cgroup events leave no exit records, nor do some kernels. There a thread that ends unread has only its samples'
weights, an estimate.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import add, sub
from typing import NamedTuple

from hrrd.capture.events.fd_budget import THREAD_COUNTERS_SHARE, FdBudget
from hrrd.capture.events.plan import Plan
from hrrd.capture.events.thread_counters import ThreadCounters
from hrrd.errors import PerfError
from hrrd.host.procfs import ThreadUsage
from hrrd.host.system import System
from hrrd.records import Counts, Thread

SINCE_BIRTH = 0
"""The `covered_ns` of a thread that has had every event all its life."""

_QUIET_NS = 200_000
_FASTEST_EVENT_NS = 50
_PROCFS_TRIES = 3
_PROMPT_READ_NS = 2_000_000


@dataclass(slots=True)
class SampleHistory:
    """What a thread's samples have said so far. The sample decoder writes it."""

    latest: dict[int, tuple[int, Sequence[int]]] = field(default_factory=dict)
    """For each CPU, the id of the one group leader whose samples are taken, and the values in its latest sample."""
    weight: int = 0
    skipped: int = 0
    """The samples that were thinned out since the last that was kept."""
    skipped_weight: int = 0


class _ExitValues(NamedTuple):
    """What a thread's exit records say, for one CPU or for all."""

    values: list[int]
    enabled_ns: int
    running_ns: int


class ThreadState:
    """Follows one thread of a captured process, and works out its counter totals.

    `covered_ns` is the time from which the thread surely has every event, or None if it may lack some.
    """

    def __init__(self, thread: Thread, plan: Plan, start_ns: int, covered_ns: int | None) -> None:
        self.thread = thread
        self.comm = thread.name
        """The kernel's name for it, which its children inherit."""
        self._has_own_name = False
        self.start_ns = start_ns
        self.covered_ns = covered_ns
        self.exit_ns: int | None = None
        self.samples = SampleHistory()
        self.recent_ns = 0
        """The CPU time that the last `take` found."""
        self.is_unread = True
        """Whether procfs has never been asked about it."""
        self.is_unseen = self._has_a_past = False
        """Whether only its tid is known so far, and whether it is then older than the capture."""
        self.is_quiet = self.is_closed = False
        self.has_impossible_counts = False
        self._plan = plan
        self._zeros = [0] * len(plan.counters)
        self._totals = self._before_counters = self._before_capture = self._zeros
        self._counters: ThreadCounters | None = None
        self._counters_came_too_late = False
        self._at_exit: dict[int, _ExitValues] = {}
        self._times = (0, 0)
        self._switches: int | None = None
        self._counted_until_ns = start_ns

    @property
    def cpu_ns(self) -> int:
        """Its CPU time during the capture, as of the last `take`."""
        return self._totals[self._plan.cpu_time_index]

    @property
    def counted_until_ns(self) -> int:
        """The time at which `cpu_ns` was last known to be right."""
        return self._counted_until_ns

    @property
    def is_busy(self) -> bool:
        """Whether the last `take` found that it had run for more than a moment."""
        return self.recent_ns >= _QUIET_NS

    @property
    def has_counters(self) -> bool:
        return self._counters is not None

    @property
    def lacks_last_counts(self) -> bool:
        """Whether it has ended with neither an exit record nor counters of its own to tell its totals."""
        is_uncounted = not self._counters or self._counters_came_too_late
        return self._plan.loses_exits and self.exit_ns is not None and is_uncounted

    def rename(self, name: str) -> None:
        """The thread has told the kernel a name."""
        self.thread.name = self.comm = name
        self._has_own_name = True

    def note_python_name(self, name: str) -> None:
        """It counts unless the thread has chosen another since its birth."""
        if not self._has_own_name:
            self.thread.name = name

    def change_tid(self, tid: int) -> None:
        self.thread = Thread(tid, self.thread.name)

    def note_born(self, time_ns: int) -> None:
        """For a thread that was found late."""
        self.start_ns = time_ns

    def note_unseen(self, *, has_a_past: bool) -> None:
        """There was no time to read it as it was found."""
        self.is_unseen, self._has_a_past = True, has_a_past

    def note_seen(self, name: str, usage: ThreadUsage) -> None:
        self.is_unseen, self.thread.name, self.comm = False, name, name
        if self._has_a_past:
            self.start_from(usage)

    def take_switches(self, total: int) -> int:
        """By how much procfs's count of its context switches has risen. The first call only starts the count."""
        before, self._switches = self._switches, total
        return 0 if before is None else total - before

    def note_covered(self, time_ns: int) -> None:
        self.covered_ns = time_ns

    def note_exit(self, time_ns: int) -> None:
        self.exit_ns = self.exit_ns or time_ns

    def note_idle(self, now_ns: int) -> None:
        self._counted_until_ns = max(self._counted_until_ns, now_ns)

    def note_exit_record(self, cpu: int, values: dict[int, int], enabled_ns: int, running_ns: int) -> None:
        """A group is taken apart as its records are written, and a thread may have had two. So keep maxima."""
        old = self._at_exit.get(cpu) or _ExitValues(self._zeros, 0, 0)
        largest = [max(value, values.get(index, 0)) for index, value in enumerate(old.values)]
        self._at_exit[cpu] = _ExitValues(largest, max(old.enabled_ns, enabled_ns), max(old.running_ns, running_ns))

    def start_from(self, usage: ThreadUsage) -> None:
        """For a thread that is older than the capture: what it had used so far is not ours to count."""
        self._before_capture = self._plan.from_procfs(*usage)
        self.is_unread = False

    def note_usage(self, usage: ThreadUsage) -> None:
        """Its counters are read after procfs was, so what is left of the usage is a lower bound too."""
        if self.is_unseen and self._has_a_past:
            return
        with contextlib.suppress(PerfError):
            during_capture = map(sub, self._plan.from_procfs(*usage), self._before_capture)
            uncounted = map(sub, during_capture, self._counters.read() if self._counters else self._zeros)
            self._before_counters = list(map(max, self._before_counters, uncounted))
        self.is_unread = False

    def open_counters(self, fds: FdBudget, *, on_exec: bool = False) -> None:
        """Without room or permission for them, procfs goes on taking their place."""
        needed = ThreadCounters.fds_needed(self._plan)
        if self._counters is None and needed and fds.has_room(needed, THREAD_COUNTERS_SHARE):
            with contextlib.suppress(PerfError):
                self._counters = ThreadCounters(self._plan, self.thread.tid, on_exec=on_exec)
                fds.take(needed)
                self._before_counters = list(map(max, self._before_counters, self._sampled()))

    def open_counters_late(self, pid: int, system: System, fds: FdBudget) -> None:
        """For a thread that has been read from procfs so far. It runs on while its counters are being opened.

        What it does between our reading of procfs and of the counters is missed, so a slow reading is repeated.
        """
        self.open_counters(fds)
        if not self._counters:
            return
        for _ in range(_PROCFS_TRIES):
            start_ns = system.clock.now_ns()
            if (usage := system.procfs.thread_usage(pid, self.thread.tid)) is None:
                self._counters_came_too_late = True
                return
            self.note_usage(usage)
            if system.clock.now_ns() - start_ns < _PROMPT_READ_NS:
                return

    def close(self, fds: FdBudget) -> None:
        self.is_closed = True
        if self._counters:
            self._counters.close()
            fds.give_back(ThreadCounters.fds_needed(self._plan))
            self._counters = None

    def take(self, now_ns: int, *, may_estimate: bool = False) -> Counts | None:
        """What the totals have risen by since the last call, if anything.

        With `may_estimate`, the samples' weights are taken as a fourth bound on the counter that triggers them.
        """
        bounds = [self._totals, self._sampled(), self._before_counters]
        times = self._times
        if self._counters:
            with contextlib.suppress(PerfError):
                bounds.append(list(map(add, self._before_counters, self._counters.read())))
                times = max(times, (self._counters.enabled_ns, self._counters.running_ns))
        if self._at_exit:
            at_exit = self._sum_exit_records()
            if self._plan.sample_read or self._are_own(at_exit.values, now_ns):
                bounds.append(at_exit.values)
                times = max(times, (at_exit.enabled_ns, at_exit.running_ns))
        if may_estimate:
            bounds.append([self.samples.weight, *self._zeros[1:]])
        totals = list(map(max, *bounds))
        self.recent_ns = totals[self._plan.cpu_time_index] - self._totals[self._plan.cpu_time_index]
        self.is_quiet = not self.is_busy
        end_ns = max(min(now_ns, self.exit_ns or now_ns), self._counted_until_ns)
        span_ns, self._counted_until_ns = end_ns - self._counted_until_ns, end_ns
        if totals == self._totals:
            return None
        enabled_ns, running_ns = times[0] - self._times[0], max(0, times[1] - self._times[1])
        counts = Counts(end_ns, span_ns, self.thread, enabled_ns, running_ns, list(map(sub, totals, self._totals)))
        self._totals, self._times = totals, times
        return counts

    def _sampled(self) -> list[int]:
        latest = [values for _, values in self.samples.latest.values() if values]
        return [sum(column) for column in zip(self._zeros, *latest, strict=True)]

    def _sum_exit_records(self) -> _ExitValues:
        by_cpu = self._at_exit.values()
        values = [sum(column) for column in zip(*(record.values for record in by_cpu), strict=True)]
        if not self._plan.grouped_hardware:
            return _ExitValues(values, 0, 0)
        # Each CPU's group is enabled for all of the thread's time, and runs only on its CPU. Every member
        # shares the hardware's turns, but the clock need not be scaled: it is that enabled time.
        enabled_ns = max(record.enabled_ns for record in by_cpu)
        running_ns = min(sum(record.running_ns for record in by_cpu), enabled_ns)
        scaled = [value * enabled_ns // running_ns if running_ns else 0 for value in values]
        for index, counter in enumerate(self._plan.counters):
            if self._counters and not counter.info.multiplexable:
                scaled[index] = values[index]  # its own counters have these exactly, and an estimate must not win
        scaled[self._plan.cpu_time_index] = max(values[self._plan.cpu_time_index], enabled_ns)
        return _ExitValues(scaled, enabled_ns, running_ns)

    def _are_own(self, at_exit: list[int], now_ns: int) -> bool:
        """Whether the values in the exit records can be believed to be this thread's.

        Without PERF_SAMPLE_READ the kernel swaps related threads' events at a context switch, and swaps the counts
        back in the order of its lists (kernel/events/core.c, perf_event_sync_stat). Another profiler's inherited
        events can upset that order, until the thread's own counters end the swapping. So those and procfs come
        first, and otherwise the values must be possible.
        """
        counters = self._plan.counters
        procfs_has_all = all(self._plan.from_procfs(1, 1, 1))
        if self._counters and procfs_has_all:
            return False
        cpu_ns, life_ns = at_exit[self._plan.cpu_time_index], (self.exit_ns or now_ns) - self.start_ns
        software_counts = [
            value
            for value, counter in zip(at_exit, counters, strict=True)
            if not counter.info.multiplexable and not counter.info.is_time
        ]
        ran_longer_than_it_lived = cpu_ns > 2 * life_ns + 10**8
        counted_too_fast = max(software_counts, default=0) * _FASTEST_EVENT_NS > cpu_ns + 10**5
        self.has_impossible_counts = ran_longer_than_it_lived or counted_too_fast
        return not self.has_impossible_counts
