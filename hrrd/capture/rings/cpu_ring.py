"""A ring that many events share, and that is read on even if the kernel stops announcing its records.

The kernel expects one CPU to write a ring, so it updates `rb->nest` and `rb->head` without a lock
(kernel/events/ring_buffer.c, perf_output_get_handle and __perf_output_begin). But a thread that exits writes its exit
records to every CPU's ring (kernel/events/core.c, sync_child_event). When two writers meet, `rb->nest` can stay above
zero for good. Records are then still written, but `data_head` never moves again and nothing is reported as lost until
the ring is full. The two can also be given the same place, and leave a corrupt record whose size is wrong. The next
record must then be searched for.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import struct
import time
import weakref
from collections import deque

from hrrd.capture.rings.record_format import SAMPLE, SAMPLE_BODY, RawRecord
from hrrd.errors import PerfError
from hrrd.perf import Event, RecordType, Ring

WRITE_NS = 10_000_000
"""A record that is this old is taken to be whole."""
LARGEST_RECORD = 1 << 16
_SMALLEST_RECORD = 32
_SHORT_SEARCH = 512
COPY_BELOW = 2048
_LONGEST_STALL_NS = 2 * 10**9
_KINDS = frozenset(kind.value for kind in RecordType)
_header = struct.Struct("I2xH").unpack_from
_word = struct.Struct("Q").unpack_from


class CpuRing(Ring):
    """One CPU's ring, for events with the common sample type. `stalled_ns` is when a stall was noticed, or 0."""

    def __init__(self, event: Event, pages: int) -> None:
        super().__init__(event, pages)
        self.stalled_ns = 0
        self._opened_ns = time.monotonic_ns() - 10**9
        self._searched_from = self._tail
        self._writers: weakref.WeakSet[Event] = weakref.WeakSet()
        self._consumed: deque[tuple[int, int]] = deque()
        """Over the last lap, some values of the tail, and when it had them."""

    def connect(self, event: Event) -> None:
        event.redirect(self.event)
        self._writers.add(event)

    def waiting(self, now_ns: int) -> int:
        """How many bytes of whole records follow `position`."""
        length = max(0, self.peek()[1])
        if not self.stalled_ns:
            # To search costs too much for every drain, so it is done once wherever the head comes to rest.
            reach = 0
            if not length and self._searched_from != self._tail and self._consumed[-1][1] < now_ns - 2 * WRITE_NS:
                self._searched_from, reach = self._tail, _SHORT_SEARCH
            if not self._end_of_next(length, now_ns, reach) or self.peek()[1] > length:
                return length
            self.stalled_ns = now_ns
        while end := self._end_of_next(length, now_ns, LARGEST_RECORD):
            length = end
        return length

    def has_unannounced(self) -> bool:
        """Whether a record follows `position` that may be too young to be read."""
        return bool(self.stalled_ns or self._end_of_next(0, time.monotonic_ns() + 10**9, _SHORT_SEARCH))

    def cut(self, records: list[RawRecord], cpu: int, offset: int, length: int) -> bool:
        """Add the records in a stretch, which may wrap round the end. False if a corrupt one was passed over."""
        sample, append, area, ring_size = SAMPLE, records.append, self._data, self.size
        start, latest_ns = self._tail + offset, time.monotonic_ns() + 10**9
        is_whole, end, good_end = True, start + length, -1
        while start < end:
            kind, size = _header(area, at := start % ring_size)
            smallest = SAMPLE_BODY if kind == sample else _SMALLEST_RECORD
            if kind in _KINDS and smallest <= size <= end - start and not size & 7:
                data: bytes | memoryview = area[at : at + size]
                if at + size > ring_size:
                    data = b"".join((data, area[: at + size - ring_size]))
                elif size < COPY_BELOW:
                    data = bytes(data)
                if self._opened_ns < (time_ns := _word(data, 32 if kind == sample else size - 16)[0]) < latest_ns:
                    append((time_ns, cpu, kind, data))
                    good_end = start = start + size
                    continue
            elif start == good_end:  # the size that led here was wrong
                records.pop()
            is_whole, start = False, start + 8
        return is_whole

    def consume(self, length: int) -> None:
        super().consume(length)
        marks = self._consumed
        if len(marks) > 1 and self._tail - marks[-2][0] < self.size // 16:
            marks.pop()
        marks.append((self._tail, time.monotonic_ns()))
        while marks[0][0] <= self._tail - self.size:
            marks.popleft()

    def _end_of_next(self, offset: int, now_ns: int, reach: int) -> int:
        """Where the next unannounced record ends, or 0. It may start up to `reach` bytes on, past a corrupt one."""
        if size := self._new_record_size(offset, now_ns):
            return offset + size
        if not reach or self._new_record_size(offset, now_ns + 10**9):  # sound, but perhaps not yet whole
            return 0
        claimed: int = _header(self._data, (self._tail + offset) % self.size)[1] & ~7
        for start in (*range(offset + 8, offset + min(reach, self.size - offset), 8), offset + claimed):
            if size := self._new_record_size(start, now_ns):
                return start + size
        return 0

    def _new_record_size(self, offset: int, now_ns: int) -> int:
        """0 unless a record starts there that is newer than what was read from that place a lap ago."""
        start, area = self._tail + offset, self._data
        kind, size = _header(area, start % self.size)
        if kind not in _KINDS or size < _SMALLEST_RECORD or size % 8 or offset + size >= self.size:
            return 0
        time_ns = _word(area, (start + (32 if kind == SAMPLE else size - 16)) % self.size)[0]
        laps = (ns for at, ns in self._consumed if at > start - self.size)
        lap_ns = self._opened_ns if start < self.size else next(laps, now_ns)
        return size if lap_ns < time_ns < now_ns - WRITE_NS else 0

    def is_due_for_replacement(self, now_ns: int) -> bool:
        """A stalled ring wakes nobody, so it cannot stay. But a replacement loses a moment, so a calm one is best."""
        is_calm = bool(self.stalled_ns) and not self._new_record_size(0, now_ns + 2 * WRITE_NS)
        return is_calm or 0 < self.stalled_ns < now_ns - _LONGEST_STALL_NS

    def close(self) -> None:
        try:
            super().close()
        except BufferError:  # the traceback of an error in a drain can hold views of its records
            gc.collect()
            super().close()

    def replace(self) -> CpuRing:
        """Unmapping detaches all writers at once; to move them one by one would take a grace period each."""
        self.close()
        ring = CpuRing(self.event, self.size // mmap.PAGESIZE)
        for event in self._writers:
            with contextlib.suppress(PerfError, ValueError):  # its task has ended, or it is closed
                ring.connect(event)
        return ring
