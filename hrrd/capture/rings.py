"""One ring for each CPU, shared by all captures, and the merge of their records by time."""

from __future__ import annotations

import bisect
import errno
import mmap
import struct
import time
from collections.abc import Collection
from operator import itemgetter

from hrrd.capture.plan import COMMON_FIELDS, COMMON_SAMPLE_TYPE
from hrrd.errors import PerfError
from hrrd.perf import Event, RecordType, Ring, parse_event

Raw = tuple[int, int, int, bytes]
"""A record that is not yet decoded: time, CPU, type, bytes."""

_MIN_PAGES = 4
_LARGEST_USUAL_RECORD = 8192
_header = struct.Struct("I2xH").unpack_from
_word = struct.Struct("Q").unpack_from
_time = itemgetter(0)


class Rings:
    """Make it on the main thread: each ring belongs to a dummy event there, which ends when that thread does.

    `overflowed` is set when a ring was found full. The kernel's own word of that comes only with its next record.
    """

    def __init__(self, ring_bytes: int, max_bytes: int | None = None) -> None:
        self.by_cpu: dict[int, Ring] = {}
        self.overflowed = False
        self.shortage: str | None = None
        """Why the rings are smaller than was wanted."""
        self._held: list[Raw] = []
        self._pages = max(_MIN_PAGES, ring_bytes // mmap.PAGESIZE)
        self._max_bytes = max_bytes

    @property
    def locked_bytes(self) -> int:
        return sum(ring.size + mmap.PAGESIZE for ring in list(self.by_cpu.values()))

    def open(self, cpus: Collection[int]) -> None:
        """Give a ring to each CPU that has none. Raises PerfError."""
        missing = [cpu for cpu in cpus if cpu not in self.by_cpu]
        while self._max_bytes and self._pages > _MIN_PAGES:
            if (self._pages + 1) * mmap.PAGESIZE * len(cpus) <= self._max_bytes:
                break
            self._shrink("max_locked_memory allows no more")
        while True:
            try:
                for cpu in missing:
                    self._add(cpu)
                return
            except PerfError as error:
                self._close(missing)
                if error.errno != errno.EPERM or self._pages <= _MIN_PAGES:
                    raise
                self._shrink("the locked-memory limit allows no more; raise it (ulimit -l; systemd: LimitMEMLOCK=)")

    def _shrink(self, why: str) -> None:
        self._pages //= 2
        self.shortage = f"the rings hold only {self._pages * mmap.PAGESIZE >> 10} KiB each, as {why}"

    def _add(self, cpu: int) -> None:
        attr = parse_event("dummy:u").attr(
            disabled=1,
            sample_type=COMMON_SAMPLE_TYPE,
            watermark=1,
            wakeup_watermark=self._pages * mmap.PAGESIZE // 4,
            **COMMON_FIELDS,
        )
        owner = Event(attr, cpu=cpu, name=f"the ring of CPU {cpu}")
        try:
            self.by_cpu[cpu] = Ring(owner, self._pages)
        except PerfError:
            owner.close()
            raise

    def drain(self) -> tuple[list[Raw], int]:
        """The records from before this call, in order, and the time that they reach up to.

        A sample can need a FORK or MMAP2 record from another ring. Whatever is older than the moment at
        which we began to read has all that it depends on in this drain; what is newer waits for the next.
        """
        horizon_ns = time.monotonic_ns()
        records, sample = self._held, RecordType.SAMPLE.value
        for cpu, ring in self.by_cpu.items():
            data, offset = ring.read(), 0
            self.overflowed |= len(data) > ring.size - min(_LARGEST_USUAL_RECORD, ring.size // 4)
            while offset < len(data):
                kind, size = _header(data, offset)
                end = offset + size
                records.append(
                    (_word(data, offset + 32 if kind == sample else end - 16)[0], cpu, kind, data[offset:end])
                )
                offset = end
        records.sort(key=_time)
        cut = bisect.bisect_left(records, horizon_ns, key=_time)
        self._held = records[cut:]
        return records[:cut], horizon_ns

    def close(self) -> None:
        self._close(list(self.by_cpu))

    def _close(self, cpus: list[int]) -> None:
        for ring in filter(None, (self.by_cpu.pop(cpu, None) for cpu in cpus)):
            ring.close()
            ring.event.close()
