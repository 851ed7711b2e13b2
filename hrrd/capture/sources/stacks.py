"""Gives samples and waits their stacks, and the stacks' frames their names, with the help of the worker process."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hrrd.capture.rings.record_format import IP_BYTES, SAMPLE_BODY
from hrrd.capture.sources.base import Source
from hrrd.capture.sources.python import PythonSource
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.capture.tasks.thread import ThreadState
from hrrd.records import Stack, StackEnd, StackSample, Thread
from hrrd.stacks.client.maps import MappedFiles
from hrrd.stacks.client.namer import Namer
from hrrd.stacks.client.unwinder import Unwinder, by_frame_pointers
from hrrd.stacks.python.resolver import Origin
from hrrd.stacks.unwind.machines import NATIVE

REGS_ABI_64 = 2  # PERF_SAMPLE_REGS_ABI_64
read_word = struct.Struct("Q").unpack_from

_REGISTER_BYTES = 8 * len(NATIVE.sampled)
# How full the unwinder's queue is, and of how many samples one is then kept.
_THINNING = ((0.85, 16), (0.7, 4), (0.5, 2), (0.0, 1))
_CLOSE_PATIENCE_S = 20
_YOUNG_NS = 10 * 10**9
_new = tuple.__new__  # a third of the cost of a NamedTuple's own constructor


@dataclass(slots=True)
class PendingStack:
    """A wait's stack, which is None until it has been unwound. `submit` is what starts that, if it has yet to start."""

    stack: Stack | None = None
    submit: Callable[[], bool] | None = None

    def request(self) -> bool:
        """See to it that it is unwound. False if there is no room for that now, and then it never will be."""
        submit, self.submit = self.submit, None
        return submit is None or submit()


_PendingSample = tuple[CapturedProcess, int, Thread, int, Sequence[int]]


class _PendingWait(NamedTuple):
    """A stack at a switch, while it is being unwound."""

    thread: ThreadState
    pending: PendingStack


class StackSource(Source):
    """Owns the queues to the worker process. A sample whose stack must be unwound joins its batch when that is done."""

    def __init__(self, files: MappedFiles, python: PythonSource) -> None:
        self.keep_every = 1
        """While unwinding is behind, only one sample of so many should be added."""
        self._files, self._python = files, python
        self._unwinder: Unwinder[_PendingSample | _PendingWait] = Unwinder()
        self._namer = Namer(self._unwinder.worker)
        self._pending: dict[CapturedProcess, int] = {}
        self._was_round = False

    def add_sample(
        self,
        process: CapturedProcess,
        time_ns: int,
        thread: Thread,
        weight: int,
        deltas: Sequence[int],
        data: bytes | memoryview,
        offset: int,
    ) -> None:
        """`offset` is where the record's callchain starts."""
        plan, mappings = process.plan, process.maps.mappings
        if plan.unwinds:
            chain, copy = _chain_and_copy(data, offset)
            token, origin = (process, time_ns, thread, weight, deltas), self._origin(process, thread, time_ns)
            if copy and self._unwinder.submit(token, mappings, chain, copy, origin):
                self._pending[process] = self._pending.get(process, 0) + 1
                return
            stack = by_frame_pointers(mappings, chain, StackEnd.CUT_SHORT if copy else StackEnd.NOT_UNWOUND)
        else:
            # Without a callchain, the instruction pointer is a chain of one.
            chain = bytes((plan.has_callchains and data[offset + 8 :]) or data[IP_BYTES])
            stack = mappings.stacks.get(chain) or mappings.stack(chain)
        process.batch.samples.append(_new(StackSample, (time_ns, thread, stack, weight, deltas)))

    def stack_at_switch(
        self, process: CapturedProcess, thread: ThreadState, time_ns: int, data: bytes | memoryview
    ) -> PendingStack | None:
        """The stack with which a thread left the CPU. None if it cannot be unwound now: samples come first.

        Where waits are sampled most get no row, so their stacks are unwound only on request.
        """
        mappings = process.maps.mappings
        if not process.plan.unwinds:
            return PendingStack(mappings.stack(bytes(data[SAMPLE_BODY + 8 :]) or bytes(data[IP_BYTES])))
        pending, (chain, copy) = PendingStack(), _chain_and_copy(data, SAMPLE_BODY)
        token, origin = _PendingWait(thread, pending), self._origin(process, thread.thread, time_ns)
        if not copy or self.keep_every > 1:
            return None
        if process.plan.wait_period_ns:
            pending.submit = functools.partial(self._unwinder.submit, token, mappings, chain, bytes(copy), origin)
            return pending
        return pending if self._unwinder.submit(token, mappings, chain, copy, origin) else None

    def _origin(self, process: CapturedProcess, thread: Thread, time_ns: int) -> Origin | None:
        target = self._python.target(process)
        return _new(Origin, (target, thread.tid, time_ns)) if target else None

    def receive(self, wait_s: float = 0) -> None:
        """Hand over the stacks that have been unwound, and ask for the names of their new frames."""
        for token, stack, python_name in self._unwinder.take(wait_s):
            if isinstance(token, _PendingWait):
                token.pending.stack = stack
                if python_name:
                    token.thread.note_python_name(python_name)
                continue
            process, time_ns, thread, weight, deltas = token
            if python_name and (state := process.threads.get(thread.tid)):
                state.note_python_name(python_name)
            if left := self._pending.pop(process) - 1:
                self._pending[process] = left
            process.batch.samples.append(_new(StackSample, (time_ns, thread, stack, weight, deltas)))
        fullness = self._unwinder.fullness
        self.keep_every = next(every for level, every in _THINNING if fullness >= level)
        if unnamed := self._files.take_unnamed():
            self._namer.submit(unnamed)

    def send(self, now_ns: int, *, is_round: bool) -> None:
        """Call it at each step, to start the unwinding of what has been added.

        What is sent as a round starts comes too late for it, so it waits for the next step: one request costs much
        less than two. A young process does not wait, as it may end before its Python frames have been read.
        """
        can_wait, self._was_round = is_round and not self._was_round, is_round
        if not can_wait or any(now_ns - process.start_ns < _YOUNG_NS for process in self._pending):
            self._unwinder.flush()

    def is_pending(self, process: CapturedProcess) -> bool:
        return process in self._pending

    def flush(self, now_ns: int) -> None:
        self.receive(_CLOSE_PATIENCE_S)

    def close(self) -> None:
        self._namer.close()
        self._unwinder.close()


def _chain_and_copy(data: bytes | memoryview, offset: int) -> tuple[bytes, memoryview | None]:
    """The kernel's chain, and the registers with the used part of the stack. A 32-bit or exiting task has no copy."""
    end = offset + 8 + 8 * read_word(data, offset)[0]
    chain = bytes(data[offset + 8 : end]) or bytes(data[IP_BYTES])
    start = end + 8
    if read_word(data, end)[0] != REGS_ABI_64:
        return chain, None
    used = read_word(data, len(data) - 8)[0] & ~7 if read_word(data, start + _REGISTER_BYTES)[0] else 0
    return chain, memoryview(data)[start : start + _REGISTER_BYTES + 8 + used]
