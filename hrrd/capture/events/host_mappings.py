"""Remembers the mappings of processes that are not captured yet.

Stock kernels such as 6.1 and 6.12 hide another user's /proc/PID/maps from CAP_PERFMON (until commit 0c555a3c1bc9),
but let it follow every new mapping on the host. The records are kept as they came, and decoded only for a process
that gets captured.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Callable

from hrrd.capture.events.fd_budget import FdBudget
from hrrd.capture.rings.record_format import COMMON_FIELDS, COMMON_SAMPLE_TYPE, SIDE_BAND
from hrrd.capture.rings.ring_set import RingSet
from hrrd.host.allowance import Allowance
from hrrd.host.procfs import Procfs
from hrrd.perf import Decoder, Event, Mmap, RecordType, parse_event
from hrrd.perf.abi import Misc

MAX_PROCESSES = 20_000
MAX_MAPPINGS = 2000  # of one process; a program that compiles code at run time makes them without end
MAX_BYTES = 32 << 20
_RECORDS_A_SECOND, _BURST_OF_RECORDS = 5000, 20_000  # about 3% of a CPU
_PAUSE_S = 10
_ENTRY_BYTES = 48
_head = struct.Struct("4xH2xII").unpack_from


class HostMappingCache:
    """Keeps every process's MMAP2 records, from when it is opened. Until then it knows nothing."""

    def __init__(self, procfs: Procfs, fds: FdBudget, now_s: Callable[[], float] = time.monotonic) -> None:
        self._procfs, self._fds = procfs, fds
        self.ids: set[int] = set()
        self._attr = parse_event("dummy:u").attr(sample_type=COMMON_SAMPLE_TYPE, **COMMON_FIELDS, **SIDE_BAND)
        self._decoder = Decoder(self._attr)
        self._events: list[Event] = []
        self._records: dict[int, tuple[bytes, ...]] = {}
        self._leaving: set[int] = set()
        self._now_s, self._allowance = now_s, Allowance(_RECORDS_A_SECOND, _BURST_OF_RECORDS, now_s)
        self._paused_s: float | None = None
        """Any process on the host can write these records, so they are turned off for a while when one overdoes it."""
        self._added_bytes = 0

    @property
    def is_open(self) -> bool:
        return bool(self._events)

    def open(self, rings: RingSet) -> None:
        """Call it again when a CPU has come online. Raises PerfError."""
        old, self._events, self._paused_s = self._events, [], None
        try:
            for cpu, ring in rings.by_cpu.items():
                self._events.append(event := Event(self._attr, -1, cpu, name="the host's mapping records"))
                ring.connect(event)
                self.ids.add(event.id)
        finally:
            self._fds.add(len(self._events) - len(old))
            for event in old:
                event.close()

    def on_record(self, kind: int, data: bytes) -> None:
        misc, pid, parent_pid = _head(data)  # only in a FORK record is the third field that
        if self._allowance.spend(1) < 0 and self._paused_s is None:
            self._set_paused(self._now_s())
        if kind == RecordType.MMAP2:
            known = self._records.get(pid, ())
            if len(known) < MAX_MAPPINGS and (known or len(self._records) < MAX_PROCESSES) and b"//anon" not in data:
                self._records[pid] = (*known, data)
                self._added_bytes += len(data) + _ENTRY_BYTES
        elif kind == RecordType.COMM and misc & Misc.COMM_EXEC:
            self._records.pop(pid, None)
        elif kind == RecordType.FORK and pid != parent_pid:
            self._records.pop(pid, None)
            if parent_pid in self._records and len(self._records) < MAX_PROCESSES:
                self._records[pid] = self._records[parent_pid]
        elif kind == RecordType.EXIT and pid in self._records:
            self._leaving.add(pid)

    def mappings(self, pid: int) -> list[Mmap]:
        return [r for r in map(self._decoder.decode, self._records.get(pid, ())) if isinstance(r, Mmap)]

    def paths(self, pid: int) -> bytes:
        """Something to search for the names of mapped files. It may be called from any thread."""
        return b"".join(self._records.get(pid, ()))

    def sweep(self, *, records_were_lost: bool) -> None:
        """Forget the dead and, past the budget, those that have most."""
        if self._paused_s is not None and self._now_s() - self._paused_s >= _PAUSE_S and self._allowance.left > 0:
            self._set_paused(None)
            records_were_lost = True
        if self._added_bytes > MAX_BYTES // 4:
            self._fit()
        for pid in list(self._records) if records_were_lost else self._leaving:
            if self._procfs.cpu_ns(pid) is None:
                self._records.pop(pid, None)
        self._leaving = {pid for pid in self._leaving if pid in self._records}

    def _set_paused(self, since_s: float | None) -> None:
        self._paused_s = since_s
        for event in self._events:
            event.enable() if since_s is None else event.disable()

    def _fit(self) -> None:
        sizes = {pid: sum(map(len, records)) + _ENTRY_BYTES * len(records) for pid, records in self._records.items()}
        total, self._added_bytes = sum(sizes.values()), 0
        for pid in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if total <= MAX_BYTES * 3 // 4:
                break
            total -= sizes[pid]
            del self._records[pid]

    def close(self) -> None:
        self._fds.give_back(len(self._events))
        while self._events:
            self._events.pop().close()
