"""One process's time off the CPU: SWITCH records give each wait's length, and a sample at the switch its stack.

Stacks are dear, so under load only some waits get one. The others take the stack of the same thread's latest wait
of about the same length, or stay unknown.
"""

from __future__ import annotations

import random
from dataclasses import dataclass, field

from hrrd.capture.tasks.thread import ThreadState
from hrrd.records import Stack, Thread, Wait

_UNKNOWN = Stack(())


@dataclass(slots=True)
class Sighting:
    """A wait's stack, which is None while it is being unwound."""

    stack: Stack | None = None

    def give_up(self) -> None:
        self.stack = _UNKNOWN


@dataclass(slots=True)
class _State:
    """`out_ns` is 0 while the thread runs. Of a long wait, the part up to `written_ns` is in rows already."""

    out_ns: int = 0
    written_ns: int = 0
    preempted: bool = False
    sighting: Sighting | None = None
    credit_ns: int = 0
    similar: dict[int, Sighting] = field(default_factory=dict)


class Waits:
    """Waits shorter than `period_ns` are sampled by their length; 0 keeps each."""

    def __init__(self, period_ns: int) -> None:
        self.seen = self.estimated = 0
        self._period_ns = period_ns
        self._states: dict[ThreadState, _State] = {}
        self._rows: list[tuple[int, int, Thread, Sighting | None, int, bool]] = []

    @property
    def awaits_stacks(self) -> bool:
        return bool(self._rows)

    def knows(self, ledger: ThreadState) -> bool:
        return ledger in self._states

    def start(self, ledger: ThreadState, asleep_since_ns: int = 0) -> _State:
        state = self._states[ledger] = _State(asleep_since_ns, asleep_since_ns, credit_ns=self._jitter())
        return state

    def on_stack(self, ledger: ThreadState, sighting: Sighting) -> None:
        if sighting.stack is not _UNKNOWN:
            (self._states.get(ledger) or self.start(ledger)).sighting = sighting

    def on_out(self, ledger: ThreadState, time_ns: int, preempted: bool) -> None:
        state = self._states.get(ledger) or self.start(ledger)
        state.out_ns = state.written_ns = time_ns
        state.preempted = preempted

    def on_in(self, ledger: ThreadState, time_ns: int) -> None:
        state = self._states.get(ledger) or self.start(ledger)
        if state.out_ns:
            self._write(ledger, state, time_ns, is_over=True)
        state.out_ns, state.sighting = 0, None

    def forget(self) -> None:
        """Records were missed, so it is not known any more which threads wait."""
        for state in self._states.values():
            state.out_ns, state.sighting = 0, None

    def take(self, now_ns: int, *, last: bool = False) -> list[Wait]:
        """The rows whose stacks are ready, with what has passed so far of the long waits."""
        for ledger, state in list(self._states.items()):
            if ledger.exit_ns or ledger.is_closed:
                del self._states[ledger]
            elif state.out_ns and now_ns - state.written_ns > self._period_ns:
                self._write(ledger, state, now_ns, is_over=False)
        rows, self._rows, waits = self._rows, [], []
        for row in rows:
            time_ns, span_ns, thread, sighting, weight_ns, preempted = row
            if sighting and sighting.stack is None and not last:
                self._rows.append(row)
            else:
                stack = (sighting and sighting.stack) or _UNKNOWN
                waits.append(Wait(time_ns, span_ns, thread, stack, weight_ns, preempted))
        return waits

    def _write(self, ledger: ThreadState, state: _State, time_ns: int, *, is_over: bool) -> None:
        # Lengths within a factor of four are alike.
        kind, sighting = (time_ns - state.out_ns).bit_length() & ~1 | state.preempted, state.sighting
        if sighting and is_over:
            state.similar[kind] = sighting
        weight_ns = span_ns = time_ns - state.written_ns
        state.written_ns = time_ns
        if span_ns < self._period_ns:
            state.credit_ns += span_ns
            if state.credit_ns < self._period_ns:
                return
            # An uneven step keeps it from falling into line with a loop's rhythm.
            weight_ns = self._period_ns // 2 + self._jitter()
            state.credit_ns -= weight_ns
        self.seen += 1
        if sighting is None and (sighting := state.similar.get(kind)):
            self.estimated += 1
        if span_ns > 0:
            self._rows.append((time_ns, span_ns, ledger.thread, sighting, weight_ns, state.preempted))

    def _jitter(self) -> int:
        return int(random.random() * self._period_ns)
