"""The batches of one process that wait for the disk, and what is left of those that there was no room for."""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from hrrd.archive.format.encoder import count_samples, split
from hrrd.archive.write.tally import StoreTally
from hrrd.records import Batch, CaptureInfo, Counts, Note, Thread, gap

_MAX_SPARED = 1024
# Measured with tracemalloc; tests/archive/test_fairness.py checks them.
_BATCH_BYTES, _ROW_BYTES, _STACK_BYTES, _FRAME_BYTES = 700, 250, 100, 160
_stack_of, _frames_of = attrgetter("stack"), attrgetter("frames")


def estimate_bytes(batch: Batch) -> int:
    """The memory that a batch holds, if it shares no stack and no frame with another."""
    stacks = set(map(_stack_of, chain(batch.samples, batch.python_samples, batch.waits, batch.snapshots)))
    frames = list(map(_frames_of, stacks))
    stack_bytes = _STACK_BYTES * len(stacks) + 8 * sum(map(len, frames))
    return _BATCH_BYTES + _ROW_BYTES * len(batch) + stack_bytes + _FRAME_BYTES * len(set(chain.from_iterable(frames)))


@dataclass
class _Dropped:
    """What is left of a run of batches: their extent, their counter totals, their notes."""

    reason: str
    capture: CaptureInfo | None
    extent: tuple[int, int] | None = None
    samples: int = 0
    counts: dict[Thread, Counts] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)

    @property
    def size(self) -> int:
        return _BATCH_BYTES + _ROW_BYTES * (len(self.counts) + len(self.notes))

    def can_take(self, batch: Batch) -> bool:
        return batch.capture is None or (self.capture is not None and batch.capture.counters == self.capture.counters)

    def add(self, batch: Batch, reason: str) -> None:
        self.reason, self.capture = reason, batch.capture or self.capture
        if batch:
            times = (*batch.time_range(), *(self.extent or ()))
            self.extent = (min(times), max(times))
        self.samples += count_samples(batch)
        self.notes += batch.notes[: _MAX_SPARED - len(self.notes)]
        for row in batch.counts:
            if old := self.counts.get(row.thread):
                self.counts[row.thread] = old.merged(row)
            elif len(self.counts) < _MAX_SPARED:
                self.counts[row.thread] = row

    def as_batch(self) -> Batch:
        missing = [gap(*self.extent, self.reason, self.samples)] if self.extent else []
        return Batch(counts=list(self.counts.values()), notes=[*self.notes, *missing], capture=self.capture)


class _WaitingBatch(NamedTuple):
    """A batch with its estimated size. `is_part` says that it is small enough to encode in one go."""

    batch: Batch
    size: int
    since_s: float
    is_part: bool


class Backlog:
    """A queue of batches between two threads, which knows its size in bytes. No method waits for a disk.

    In order of time it holds what was put back, then the remains of what was dropped, then the rest.
    """

    def __init__(self, tally: StoreTally) -> None:
        self.size = 0
        self._tally = tally
        self._returned: deque[_WaitingBatch] = deque()
        self._dropped: deque[_Dropped] = deque()
        self._waiting: deque[_WaitingBatch] = deque()
        self._discarded_for: str | None = None
        self._lock = threading.Lock()

    @property
    def age_s(self) -> float:
        """How long the oldest batch has waited."""
        with self._lock:
            return time.monotonic() - self._waiting[0].since_s if self._waiting else 0.0

    def put(self, batch: Batch) -> None:
        if batch or batch.capture:
            self._insert(self._waiting, batch, is_first=False)

    def put_back(self, batch: Batch) -> None:
        """For the taker: this goes first."""
        self._insert(self._returned, batch, is_first=True)

    def take(self) -> Batch | None:
        """The oldest batch or, of a large one, the first part."""
        with self._lock:
            if not self._returned and self._dropped:
                self._grow(-self._dropped[0].size)
                return self._dropped.popleft().as_batch()
            if not (source := self._returned or self._waiting):
                return None
            whole = source.popleft()
            self._grow(-whole.size)
            if whole.is_part or source is self._returned:
                return whole.batch
            # Under the lock, since nothing may be dropped between one part and the next.
            first, *rest = split(whole.batch)
            parts = [_WaitingBatch(p, whole.size * len(p) // len(whole.batch) + 1, whole.since_s, True) for p in rest]
            self._waiting.extendleft(reversed(parts))
            self._grow(sum(part.size for part in parts))
            return first

    def drop_oldest(self, reason: str) -> bool:
        """Turn the oldest whole batch into a gap. False if there is none."""
        with self._lock:
            if not self._waiting:
                return False
            batch, size, *_ = self._waiting.popleft()
            if self._dropped and self._dropped[-1].can_take(batch):
                size += self._dropped[-1].size
            else:
                self._dropped.append(_Dropped(reason, batch.capture))
            self._dropped[-1].add(batch, reason)
            self._grow(self._dropped[-1].size - size)
        self._tally.add_loss(count_samples(batch), reason)
        return True

    def discard(self, reason: str) -> None:
        """Drop all that waits, and all that comes later."""
        with self._lock:
            samples = sum(count_samples(entry.batch) for entry in (*self._returned, *self._waiting))
            for entries in (self._returned, self._dropped, self._waiting):
                entries.clear()
            self._grow(-self.size)
            self._discarded_for = reason
        if samples:
            self._tally.add_loss(samples, reason)

    def _insert(self, entries: deque[_WaitingBatch], batch: Batch, *, is_first: bool) -> None:
        entry = _WaitingBatch(batch, estimate_bytes(batch), time.monotonic(), is_part=False)
        with self._lock:
            if self._discarded_for is None:
                entries.insert(0 if is_first else len(entries), entry)
                self._grow(entry.size)
            elif samples := count_samples(batch):
                self._tally.add_loss(samples, self._discarded_for)

    def _grow(self, size: int) -> None:
        self.size += size
        self._tally.add_waiting(size)
