"""One process's time off the CPU: SWITCH records give each wait's length, and a sample at the switch its stack.

Stacks are expensive, so under load only some waits get one. The others take the stack of a recent wait of the same
thread and of about the same length, or stay unknown.
"""

from __future__ import annotations

import random
from dataclasses import dataclass, field

from hrrd.capture.sources.stacks import PendingStack
from hrrd.capture.tasks.thread import ThreadState
from hrrd.perf.abi import Misc
from hrrd.records import Stack, Thread, Wait

_UNKNOWN = Stack(())
_RUNNING = 0
_Kind = tuple[int, bool]
_SWITCH_OUT, _SWITCH_OUT_PREEMPT = int(Misc.SWITCH_OUT), int(Misc.SWITCH_OUT_PREEMPT)  # plain ints are quicker


@dataclass(slots=True)
class _ThreadWaits:
    """One thread's present wait, and the stacks of its earlier ones."""

    out_ns: int
    """When it left the CPU, or _RUNNING."""
    written_ns: int
    """Of a long wait, the part up to this time is in rows already."""
    credit_ns: int
    """The time in short waits that no row stands for yet."""
    preempted: bool = False
    stack: PendingStack | None = None
    similar: dict[_Kind, PendingStack] = field(default_factory=dict)
    unused: set[_Kind] = field(default_factory=set)
    """The kinds whose stack no other wait has taken yet. A newer one would be unwound for nothing."""


class ProcessWaits:
    """Turns a process's context switches into rows. Waits shorter than `period_ns` are sampled; 0 keeps each."""

    def __init__(self, period_ns: int) -> None:
        self.seen = self.estimated = 0
        self._period_ns = period_ns
        self._threads: dict[ThreadState, _ThreadWaits] = {}
        self._rows: list[tuple[int, int, Thread, PendingStack | None, int, bool]] = []

    @property
    def awaits_stacks(self) -> bool:
        return bool(self._rows)

    def knows(self, thread: ThreadState) -> bool:
        return thread in self._threads

    def start(self, thread: ThreadState, *, is_asleep: bool = False) -> _ThreadWaits:
        since_ns = thread.start_ns if is_asleep else _RUNNING
        waits = self._threads[thread] = _ThreadWaits(since_ns, since_ns, self._jitter())
        return waits

    def on_stack(self, thread: ThreadState, stack: PendingStack) -> None:
        (self._threads.get(thread) or self.start(thread)).stack = stack

    def on_switch(self, thread: ThreadState, time_ns: int, misc: int) -> None:
        waits = self._threads.get(thread) or self.start(thread)
        if misc & _SWITCH_OUT:
            waits.out_ns = waits.written_ns = time_ns
            waits.preempted = misc & _SWITCH_OUT_PREEMPT > 0
            return
        if waits.out_ns != _RUNNING:
            self._write(thread, waits, time_ns, is_over=True)
        waits.out_ns, waits.stack = _RUNNING, None

    def forget_who_waits(self) -> None:
        """For when switches were missed."""
        for waits in self._threads.values():
            waits.out_ns, waits.stack = _RUNNING, None

    def take(self, now_ns: int, *, last: bool = False) -> list[Wait]:
        """The rows whose stacks are ready, with what has passed so far of the long waits."""
        for thread, waits in list(self._threads.items()):
            if thread.exit_ns or thread.is_closed:
                del self._threads[thread]
            elif waits.out_ns != _RUNNING and now_ns - waits.written_ns > self._period_ns:
                self._write(thread, waits, now_ns, is_over=False)
        rows, self._rows, ready = self._rows, [], []
        for row in rows:
            time_ns, span_ns, who, pending, weight_ns, preempted = row
            stack = pending.stack if pending else _UNKNOWN
            if stack is None and not last:
                self._rows.append(row)
            else:
                ready.append(Wait(time_ns, span_ns, who, stack or _UNKNOWN, weight_ns, preempted))
        return ready

    def _write(self, thread: ThreadState, waits: _ThreadWaits, time_ns: int, *, is_over: bool) -> None:
        kind = ((time_ns - waits.out_ns).bit_length() // 2, waits.preempted)  # lengths within a factor of four
        weight_ns = span_ns = time_ns - waits.written_ns
        waits.written_ns = time_ns
        if span_ns < self._period_ns:
            waits.credit_ns += span_ns
            if waits.credit_ns < self._period_ns:
                if waits.stack and kind not in waits.unused:
                    self._own_stack(waits, kind, is_over=is_over)
                return
            # An uneven step keeps it from falling into line with a loop's rhythm.
            weight_ns = self._period_ns // 2 + self._jitter()
            waits.credit_ns -= weight_ns
        self.seen += 1
        stack = self._own_stack(waits, kind, is_over=is_over)
        if stack is None and (stack := waits.similar.get(kind)):
            self.estimated += 1
            waits.unused.discard(kind)
        if span_ns > 0:
            self._rows.append((time_ns, span_ns, thread.thread, stack, weight_ns, waits.preempted))

    def _own_stack(self, waits: _ThreadWaits, kind: _Kind, *, is_over: bool) -> PendingStack | None:
        """The present wait's, which is then unwound, and kept for others of its kind."""
        if waits.stack and not waits.stack.request():
            waits.stack = None
        if waits.stack and is_over:
            waits.similar[kind] = waits.stack
            waits.unused.add(kind)
        return waits.stack

    def _jitter(self) -> int:
        return int(random.random() * self._period_ns)
