"""Queues stack copies for the worker process, in shared memory of a fixed size. It never makes the caller wait."""

from __future__ import annotations

import contextlib
import heapq
import mmap
import os
import queue
import resource
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from hrrd.host.costs import Cause, CostLedger
from hrrd.host.syscalls import memfd_create
from hrrd.host.threads import start_supervised
from hrrd.records import Stack, StackEnd
from hrrd.stacks.client.direct_reads import DirectRead, DirectReader, Sampler, ThreadCopy
from hrrd.stacks.client.maps import MappingTable
from hrrd.stacks.client.memory_reader import MemoryReader
from hrrd.stacks.client.sent_tables import SentTables
from hrrd.stacks.client.worker_process import UNWIND, WorkerError, WorkerProcess
from hrrd.stacks.protocol import END_MARKERS, USER, UnwindReply, UnwindRequest
from hrrd.stacks.python.resolver import Origin, PythonAnswer, PythonQuery

T = TypeVar("T")

_BLOCK_BYTES = 1 << 20
_BLOCKS = 16
_WARM_BLOCKS = 3
_SHRINK_AFTER_S = 5
_UNREADABLE = END_MARKERS[StackEnd.UNREADABLE]


@dataclass(slots=True)
class _Item(Generic[T]):
    """What is kept of a sample while the worker has its copy. `chain` is the kernel's."""

    token: T
    table: MappingTable
    chain: bytes
    origin: Origin | None
    is_patient: bool


@dataclass
class _Block(Generic[T]):
    """Stack copies that go to the worker in one request. `used` is a place in the shared memory, not a length."""

    number: int
    used: int
    started_s: float = field(default_factory=time.monotonic)
    is_given_up: bool = False
    """Only its patient items are then still wanted."""
    rows: list[tuple[int, int, int]] = field(default_factory=list)
    items: list[_Item[T]] = field(default_factory=list)
    chains: list[bytes] | None = None
    python: dict[int, PythonAnswer] = field(default_factory=dict)


class _DirectReads(NamedTuple):
    """Direct reads that are carried out together."""

    reads: Sequence[DirectRead]
    sampler: Sampler | None


def by_frame_pointers(table: MappingTable, chain: bytes, end: StackEnd) -> Stack:
    """The kernel's own chain, for a sample that is not unwound."""
    return table.stack(chain + (b"" if USER in chain else USER) + END_MARKERS[end])


class Unwinder(Generic[T]):
    """Has the worker process unwind stack copies, from a thread of its own.

    Each copy goes in with a token, and comes out once, with its stack and, now and then, the name that Python has for
    its thread. Unless some are given up, the order is kept.
    """

    def __init__(self, costs: CostLedger | None = None) -> None:
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]  # it holds for memory that is shared this way, too
        self._block_bytes = (
            _BLOCK_BYTES if limit < 0 else min(_BLOCK_BYTES, limit // _BLOCKS // mmap.PAGESIZE * mmap.PAGESIZE)
        )
        self._fd = -1
        self._free: list[int] = []
        if self._block_bytes:
            self._fd = memfd_create("hrrd-stacks")
            os.ftruncate(self._fd, _BLOCKS * self._block_bytes)
            self._memory = mmap.mmap(self._fd, 0)
            self._memory.madvise(mmap.MADV_DONTDUMP)
            self._free = list(range(_BLOCKS))
        self.worker = WorkerProcess(self._fd, costs or CostLedger())
        self._filling: _Block[T] | None = None
        self._under_way: deque[_Block[T]] = deque()
        self._crowded_s: float | None = None
        self._sent: queue.SimpleQueue[_Block[T] | _DirectReads | None] = queue.SimpleQueue()
        self._copies: queue.SimpleQueue[list[ThreadCopy]] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[_Block[T]] = queue.SimpleQueue()
        self._sent_tables = SentTables()
        start_supervised("unwind", self._run)

    @property
    def fullness(self) -> float:
        return len(self._under_way) / _BLOCKS

    @property
    def behind_s(self) -> float:
        """How long the oldest copy that the worker has been given has waited."""
        return time.monotonic() - self._under_way[0].started_s if self._under_way else 0

    def submit(
        self,
        token: T,
        table: MappingTable,
        chain: bytes,
        copy: bytes | memoryview,
        origin: Origin | None,
        is_patient: bool = False,
    ) -> bool:
        """`chain` is the kernel's. `copy` has the registers, one word more, and the stack. False if it is full.

        One that `is_patient` is never given up.
        """
        block = self._filling
        if block is None or block.used + len(copy) > (block.number + 1) * self._block_bytes:
            self._send()
            if not self._free or len(copy) > self._block_bytes:
                return False
            number = heapq.heappop(self._free)
            block = self._filling = _Block(number, number * self._block_bytes)
            if number >= _WARM_BLOCKS:
                self._crowded_s = time.monotonic()
        start = block.used
        block.used = end = start + len(copy)
        self._memory[start:end] = copy
        block.rows.append((table.serial, start >> 3, end >> 3))
        block.items.append(_Item(token, table, chain, origin, is_patient))
        return True

    def flush(self) -> None:
        """Send what has been submitted, without waiting for more. While the worker is busy, more can join it."""
        if not self._under_way:
            self._send()
            if self._crowded_s and not self._under_way and time.monotonic() - self._crowded_s > _SHRINK_AFTER_S:
                self._crowded_s = None
                self._memory.madvise(mmap.MADV_REMOVE)

    def _send(self) -> None:
        if self._filling:
            self._sent.put(self._filling)
            self._under_way.append(self._filling)
            self._filling = None

    def take(self, wait_s: float = 0) -> list[tuple[T, Stack, str | None]]:
        """What the worker has finished. With `wait_s`, all that was submitted, unless that takes longer."""
        stacks: list[tuple[T, Stack, str | None]] = []
        deadline_s = time.monotonic() + wait_s
        if wait_s:
            self._send()
        with contextlib.suppress(queue.Empty):
            while self._under_way:
                block = self._done.get(timeout=max(0, deadline_s - time.monotonic()))
                self._under_way.popleft()
                heapq.heappush(self._free, block.number)
                stacks += _stacks_of(block)
        return stacks

    def give_up(self, older_than_s: float) -> list[tuple[T, Stack]]:
        """The copies that have waited so long, each with the stack that the kernel's frame pointers give."""
        started_before_s, items = time.monotonic() - older_than_s, []
        for block in filter(None, (*self._under_way, self._filling)):
            if block.started_s < started_before_s and not block.is_given_up:
                block.is_given_up = True
                items += [item for item in block.items if not item.is_patient]
        if self._filling and self._filling.is_given_up:
            if any(item.is_patient for item in self._filling.items):
                self._send()
            else:
                heapq.heappush(self._free, self._filling.number)
                self._filling = None
        return [(item.token, by_frame_pointers(item.table, item.chain, StackEnd.CUT_SHORT)) for item in items]

    def read_directly(self, reads: Sequence[DirectRead], sampler: Sampler | None = None) -> None:
        """Start to read threads' stacks from their memory. `take_copies` will give a result for each, in order."""
        self._sent.put(_DirectReads(reads, sampler))

    def take_copies(self, wait_s: float = 0) -> list[ThreadCopy] | None:
        """The results of one call of `read_directly`, if they are there."""
        try:
            return self._copies.get(timeout=wait_s)
        except queue.Empty:
            return None

    def close(self) -> None:
        self._sent.put(None)
        self.worker.close()
        if self._fd >= 0:
            self._memory.close()
            os.close(self._fd)

    def _run(self) -> None:
        with contextlib.closing(MemoryReader()) as memory_reader:
            direct_reader = DirectReader(self._ask, memory_reader)
            while job := self._sent.get():
                before_ns = self._cpu_ns(memory_reader)
                if isinstance(job, _Block):
                    pids = [item.table.pid for item in job.items]
                    self._unwind(job, memory_reader)
                else:
                    pids = [read.table.pid for read in job.reads]
                    self._read(job, direct_reader)
                self.worker.costs.share_out(pids, Cause.STACKS, self._cpu_ns(memory_reader) - before_ns)

    def _cpu_ns(self, memory_reader: MemoryReader) -> int:
        return time.thread_time_ns() + self.worker.cpu_ns(UNWIND) + memory_reader.cpu_ns

    def _read(self, job: _DirectReads, direct_reader: DirectReader) -> None:
        copies = [*map(ThreadCopy, job.reads)]
        try:
            with contextlib.suppress(WorkerError):
                copies = direct_reader.read(*job)
        finally:
            self._copies.put(copies)

    def _unwind(self, block: _Block[T], memory_reader: MemoryReader) -> None:
        try:
            if not block.is_given_up or any(item.is_patient for item in block.items):
                with contextlib.suppress(WorkerError):
                    self._fill_in(block, memory_reader)
        finally:
            self._done.put(block)

    def _fill_in(self, block: _Block[T], memory_reader: MemoryReader) -> None:
        items = block.items
        request = UnwindRequest(block.rows, {}, frozenset(item.table.serial for item in items if item.origin))
        block.chains, samples, _ = self._ask([item.table for item in items], request)
        queries = {at: PythonQuery(origin, sample) for at, sample in samples.items() if (origin := items[at].origin)}
        if targets := {query.origin.target for query in queries.values()}:
            is_hurried = not self._sent.empty()
            answers = memory_reader.run(targets, lambda resolver: resolver.resolve(queries, is_hurried=is_hurried))
            block.python = answers or {}

    def _ask(self, tables: Sequence[MappingTable], request: UnwindRequest) -> UnwindReply:
        reply: UnwindReply = self.worker.ask(
            UNWIND, lambda process: request._replace(mapping_tables=self._sent_tables.news_for(process, tables))
        )
        return reply


def _stacks_of(block: _Block[T]) -> list[tuple[T, Stack, str | None]]:
    stacks: list[tuple[T, Stack, str | None]] = []
    for at, item in enumerate(block.items):
        if block.is_given_up and not item.is_patient:
            continue
        if block.chains is None:
            stacks.append((item.token, by_frame_pointers(item.table, item.chain, StackEnd.CUT_SHORT), None))
            continue
        unwound = block.chains[at]
        kernel_part, _, followed = item.chain.partition(USER)
        if unwound.endswith(_UNREADABLE):
            unwound = USER + _joined(unwound[8:-8], followed) + _UNREADABLE
        stack = item.table.stack(kernel_part + unwound)
        if answer := block.python.get(at):
            stack = item.table.with_python(stack, answer.insertions)
            if answer.is_guessed and stack.end is StackEnd.COMPLETE:
                stack = Stack(stack.frames, StackEnd.GUESSED)
        stacks.append((item.token, stack, answer and answer.thread_name))
    return stacks


def _joined(unwound: bytes, followed: bytes) -> bytes:
    """Where unwinding stopped at a binary that cannot be read, the kernel's frame pointers may go on."""
    for at in range(0, len(followed), 8):
        if followed[at : at + 8] == unwound[-8:]:
            return unwound + followed[at + 8 :]
    # They leave out the caller of a function without a frame, and then join the chain further up, if at all.
    return unwound + followed[8:] if followed[8:16] not in unwound else unwound
