"""One ring for each CPU, shared by all captures, and the merge of their records by time."""

from __future__ import annotations

import bisect
import errno
import mmap
import struct
import time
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

    def __init__(self, cpus: list[int], ring_bytes: int) -> None:
        self.by_cpu: dict[int, Ring] = {}
        self.overflowed = False
        self._held: list[Raw] = []
        self._pages = max(_MIN_PAGES, ring_bytes // mmap.PAGESIZE)
        while True:
            try:
                for cpu in cpus:
                    self.add(cpu)
                return
            except PerfError as error:
                self.close()
                if error.errno != errno.EPERM or self._pages <= _MIN_PAGES:
                    raise
                self._pages //= 2  # the locked-memory allowance is too small

    def add(self, cpu: int) -> None:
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
        for ring in self.by_cpu.values():
            ring.close()
            ring.event.close()
        self.by_cpu = {}
