"""Takes one sample of each of some running threads, whose registers nothing else shows."""

from __future__ import annotations

import contextlib
import errno
import mmap
import select
import time
from collections.abc import Iterator, Sequence

from hrrd.errors import PerfError
from hrrd.perf import Event, RecordType, Ring, SampleType, parse_event
from hrrd.records import CPU_TIME
from hrrd.stacks.client.sample_fields import chain_and_copy
from hrrd.stacks.unwind.machines import NATIVE

_PERIOD_NS = 50_000
_STACK_BYTES = 60 << 10
_RING_PAGES = max(1, (64 << 10) // mmap.PAGESIZE)
_AT_ONCE = 32
_PATIENCE_S = 0.15
_HEADER_BYTES = 8


class ThreadSampler:
    """Samples running threads once each. `problem` says why the kernel refused, if it did."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self._attr = parse_event(CPU_TIME).attr(
            disabled=1,
            sample_period=_PERIOD_NS,
            wakeup_events=1,
            sample_type=SampleType.CALLCHAIN | SampleType.REGS_USER | SampleType.STACK_USER,
            sample_regs_user=NATIVE.perf_mask,
            sample_stack_user=_STACK_BYTES,
        )

    def sample(self, tids: Sequence[int]) -> Iterator[tuple[int, bytes, bytes]]:
        """The tid, the callchain and the copy. A thread that gets no CPU for a while is left out."""
        for first in range(0, len(tids), _AT_ONCE):
            with contextlib.ExitStack() as opened:
                rings, poller = {}, select.poll()
                for tid in tids[first : first + _AT_ONCE]:
                    try:
                        event = opened.enter_context(self._open(tid))
                        rings[event.fileno()] = tid, opened.enter_context(Ring(event, _RING_PAGES))
                        poller.register(event, select.POLLIN)
                    except PerfError as error:
                        self.problem = self.problem if error.errno == errno.ESRCH else error.reason
                for _, ring in rings.values():
                    ring.event.refresh(1)
                deadline_s = time.monotonic() + _PATIENCE_S
                while rings and (ready := poller.poll(1000 * max(0, deadline_s - time.monotonic()))):
                    for fd, _ in ready:
                        poller.unregister(fd)
                        tid, ring = rings.pop(fd)
                        yield from _first_sample(tid, ring.read())

    def _open(self, tid: int) -> Event:
        try:
            return Event(self._attr, tid)
        except PerfError as error:
            if error.errno not in (errno.EACCES, errno.EPERM):
                raise
            return Event(self._attr.replace(exclude_kernel=1, exclude_hv=1, exclude_callchain_kernel=1), tid)


def _first_sample(tid: int, records: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    if int.from_bytes(records[:4], "little") == RecordType.SAMPLE:
        chain, copy = chain_and_copy(records[: int.from_bytes(records[6:8], "little")], _HEADER_BYTES)
        if copy:
            yield tid, chain, bytes(copy)
