"""One process's time off the CPU: SWITCH records give each wait's length, and a sample at the switch its stack.

Unwinding is expensive, so a sample is only held until the wait's length shows whether the wait gets a row.
"""

from __future__ import annotations

import random
from collections.abc import Callable

from hrrd.capture.sources.stacks import PendingStack
from hrrd.capture.tasks.thread import ThreadState
from hrrd.perf.abi import Misc
from hrrd.records import NO_STACK, Thread, Wait

_RUNNING = 0
_SWITCH_OUT, _SWITCH_OUT_PREEMPT = int(Misc.SWITCH_OUT), int(Misc.SWITCH_OUT_PREEMPT)  # plain ints are quicker
_DIRECT_READ_PATIENCE_NS = 10**9
_LONGEST_STRETCHED_PERIOD_NS = 800_000_000  # under a round, so that a wait that goes on gets a row in each

Unwind = Callable[[ThreadState, bytes | memoryview], PendingStack | None]
_Row = tuple[int, int, Thread, PendingStack | None, int, bool]


class ThreadWaits:
    """One thread's present wait."""

    __slots__ = ("credit_ns", "has_known_start", "out_ns", "preempted", "sample", "stack", "written_ns")

    def __init__(self, asleep_since_ns: int, credit_ns: int) -> None:
        self.out_ns = asleep_since_ns
        """When it left the CPU or, without `has_known_start`, a time by which it had. 0 while it runs."""
        self.written_ns = asleep_since_ns
        """Of a long wait, the part up to this time is in rows already."""
        self.credit_ns = credit_ns
        """The time in short waits that no row stands for yet."""
        self.has_known_start = self.preempted = False
        self.sample: bytes | memoryview | None = None
        """The record that was written as it left, until it is unwound."""
        self.stack: PendingStack | None = None

    @property
    def is_asleep(self) -> bool:
        return self.out_ns != _RUNNING and not self.preempted


class ProcessWaits:
    """Turns a process's context switches into rows. Waits shorter than `period_ns` are sampled; 0 keeps each.

    With `is_read_directly`, a sleep that has no sample is given a moment to get its stack through `set_stack`.
    """

    def __init__(self, pid: int, period_ns: int, unwind: Unwind, *, is_read_directly: bool) -> None:
        self.weight_ns = self.stackless_ns = 0
        """What its rows of waits with a known start stand for, and those of them that have no stack."""
        self._pid, self._unwind, self._is_read_directly = pid, unwind, is_read_directly
        self._period_ns = self._helper_period_ns = period_ns
        self._known_since_ns = 0
        self._threads: dict[ThreadState, ThreadWaits] = {}
        self._with_views: list[ThreadWaits] = []
        self._rows: list[_Row] = []

    @property
    def awaits_stacks(self) -> bool:
        return bool(self._rows)

    def of(self, thread: ThreadState) -> ThreadWaits | None:
        return self._threads.get(thread)

    def stretch_period(self, factor: int) -> None:
        """Sample the waits of all threads but the main one more coarsely. That costs those most that wake most."""
        self._helper_period_ns = max(self._period_ns, min(factor * self._period_ns, _LONGEST_STRETCHED_PERIOD_NS))

    def start(self, thread: ThreadState, *, is_asleep: bool = False) -> ThreadWaits:
        since_ns = max(thread.start_ns, self._known_since_ns) if is_asleep else _RUNNING
        waits = self._threads[thread] = ThreadWaits(since_ns, int(random.random() * self._period_ns))
        return waits

    def on_sample(self, thread: ThreadState, record: bytes | memoryview) -> None:
        """Call `copy_samples` before the ring gets the record's room back."""
        waits = self._threads.get(thread) or self.start(thread)
        waits.sample = record
        self._with_views.append(waits)

    def copy_samples(self) -> None:
        while self._with_views:
            waits = self._with_views.pop()
            waits.sample = waits.sample and bytes(waits.sample)

    def set_stack(self, thread: ThreadState, stack: PendingStack) -> None:
        """For the rest of its present wait."""
        self._threads[thread].stack = stack

    def on_switch(self, thread: ThreadState, time_ns: int, misc: int) -> None:
        waits = self._threads.get(thread) or self.start(thread)
        if misc & _SWITCH_OUT:
            waits.out_ns = waits.written_ns = time_ns
            waits.preempted, waits.has_known_start = misc & _SWITCH_OUT_PREEMPT > 0, True
            return
        if waits.out_ns != _RUNNING:
            self._write(thread, waits, time_ns)
        waits.out_ns, waits.sample, waits.stack = _RUNNING, None, None

    def forget_who_waits(self, now_ns: int) -> None:
        """For when switches up to now were missed."""
        self._threads.clear()
        self._known_since_ns = now_ns

    def write_long_waits(self, now_ns: int, *, last: bool = False) -> None:
        """Make rows of what has passed so far of the waits that go on."""
        for thread, waits in list(self._threads.items()):
            if thread.exit_ns or thread.is_closed:
                del self._threads[thread]
            elif waits.out_ns != _RUNNING and now_ns - waits.written_ns > self._period_of(thread):
                is_due_a_read = self._is_read_directly and waits.is_asleep and not (waits.stack or waits.sample)
                if last or not is_due_a_read or now_ns - waits.out_ns >= _DIRECT_READ_PATIENCE_NS:
                    self._write(thread, waits, now_ns)

    def take(self, *, last: bool = False) -> list[Wait]:
        """The rows whose stacks are ready."""
        rows, self._rows, ready = self._rows, [], []
        for row in rows:
            time_ns, span_ns, who, pending, weight_ns, preempted = row
            stack = pending.stack if pending else NO_STACK
            if stack is None and not last:
                self._rows.append(row)
            else:
                ready.append(Wait(time_ns, span_ns, who, stack or NO_STACK, weight_ns, preempted))
        return ready

    def _period_of(self, thread: ThreadState) -> int:
        return self._period_ns if thread.thread.tid == self._pid else self._helper_period_ns

    def _write(self, thread: ThreadState, waits: ThreadWaits, time_ns: int) -> None:
        weight_ns = span_ns = time_ns - waits.written_ns
        waits.written_ns, period_ns = time_ns, self._period_of(thread)
        if span_ns <= 0:
            return
        if span_ns < period_ns:
            waits.credit_ns += span_ns
            if waits.credit_ns < period_ns:
                return
            # An uneven step keeps it from falling into line with a loop's rhythm.
            weight_ns = int((0.5 + random.random()) * period_ns)
            waits.credit_ns -= weight_ns
        if waits.sample:
            waits.stack, waits.sample = self._unwind(thread, waits.sample), None
        if waits.has_known_start:
            self.weight_ns += weight_ns
            self.stackless_ns += 0 if waits.stack else weight_ns
        self._rows.append((time_ns, span_ns, thread.thread, waits.stack, weight_ns, waits.preempted))
