"""Bytes in, typed records out. Nothing here touches the kernel."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hrrd.perf.abi import Attr, BranchSampleType, Misc, RecordType, SampleType
from hrrd.perf.counts import GroupCount, ReadLayout

HEADER = struct.Struct("IHH")


@dataclass(slots=True, kw_only=True)
class Record:
    """What any record may say of its origin; a field that the event did not ask for is None."""

    misc: int = 0
    pid: int | None = None
    tid: int | None = None
    time: int | None = None
    id: int | None = None
    stream_id: int | None = None
    cpu: int | None = None


@dataclass(slots=True, kw_only=True)
class Sample(Record):
    """One overflow of a sampling event: PERF_RECORD_SAMPLE."""

    ip: int | None = None
    addr: int | None = None
    period: int | None = None
    read: GroupCount | None = None
    callchain: tuple[int, ...] | None = None
    raw: bytes | None = None
    branch_stack: list[tuple[int, int, int]] | None = None
    regs_user: tuple[int, ...] | None = None
    stack_user: bytes | None = None
    weight: int | None = None
    data_src: int | None = None
    transaction: int | None = None
    regs_intr: tuple[int, ...] | None = None
    phys_addr: int | None = None
    cgroup: int | None = None
    data_page_size: int | None = None
    code_page_size: int | None = None
    aux: bytes | None = None


@dataclass(slots=True, kw_only=True)
class Mmap(Record):
    """A process has mapped executable memory.

    MMAP or MMAP2. The latter identifies the file by its build id, or by device and inode.
    """

    address: int
    length: int
    file_offset: int
    path: bytes
    device: int | None = None
    inode: int | None = None
    inode_generation: int | None = None
    build_id: bytes | None = None
    prot: int | None = None
    flags: int | None = None


@dataclass(slots=True, kw_only=True)
class Comm(Record):
    """A thread has got a new name, perhaps by an exec: PERF_RECORD_COMM."""

    comm: bytes
    is_exec: bool


@dataclass(slots=True, kw_only=True)
class Fork(Record):
    """A new thread if `pid == parent_pid`, else a new process."""

    parent_pid: int
    parent_tid: int


@dataclass(slots=True, kw_only=True)
class Exit(Record):
    """A thread has ended: PERF_RECORD_EXIT."""

    parent_pid: int
    parent_tid: int


@dataclass(slots=True, kw_only=True)
class Read(Record):
    """An inherited event's final values, written under `inherit_stat` when its thread exits."""

    read: GroupCount


@dataclass(slots=True, kw_only=True)
class Lost(Record):
    """The ring had no room for so many records: PERF_RECORD_LOST."""

    lost: int


@dataclass(slots=True, kw_only=True)
class Throttle(Record):
    """The kernel has stopped or resumed an event that sampled too fast: PERF_RECORD_THROTTLE and UNTHROTTLE."""

    throttled: bool


@dataclass(slots=True, kw_only=True)
class Switch(Record):
    """A thread has left a CPU or got one: PERF_RECORD_SWITCH."""

    out: bool
    preempted: bool


@dataclass(slots=True, kw_only=True)
class Other(Record):
    """A record of a type that is not decoded, without its header."""

    type: int
    body: bytes


_S = SampleType
_SAMPLE_HEAD = (
    (_S.IDENTIFIER, "Q", "id"),
    (_S.IP, "Q", "ip"),
    (_S.TID, "II", "pid tid"),
    (_S.TIME, "Q", "time"),
    (_S.ADDR, "Q", "addr"),
    (_S.ID, "Q", "id"),
    (_S.STREAM_ID, "Q", "stream_id"),
    (_S.CPU, "I4x", "cpu"),
    (_S.PERIOD, "Q", "period"),
)
# The kernel writes these in this order, which is not that of their bits.
_SAMPLE_TAIL = (
    (_S.READ, "read"),
    (_S.CALLCHAIN, "callchain"),
    (_S.RAW, "raw"),
    (_S.BRANCH_STACK, "branch_stack"),
    (_S.REGS_USER, "regs_user"),
    (_S.STACK_USER, "stack_user"),
    (_S.WEIGHT | _S.WEIGHT_STRUCT, "weight"),
    (_S.DATA_SRC, "data_src"),
    (_S.TRANSACTION, "transaction"),
    (_S.REGS_INTR, "regs_intr"),
    (_S.PHYS_ADDR, "phys_addr"),
    (_S.CGROUP, "cgroup"),
    (_S.DATA_PAGE_SIZE, "data_page_size"),
    (_S.CODE_PAGE_SIZE, "code_page_size"),
    (_S.AUX, "aux"),
)
_TRAILER = (
    (_S.TID, "II", "pid tid"),
    (_S.TIME, "Q", "time"),
    (_S.ID, "Q", "id"),
    (_S.STREAM_ID, "Q", "stream_id"),
    (_S.CPU, "I4x", "cpu"),
    (_S.IDENTIFIER, "Q", "id"),
)


def _fixed_part(parts: tuple[tuple[SampleType, str, str], ...], wanted: int) -> tuple[struct.Struct, list[str]]:
    chosen = [(code, names) for bit, code, names in parts if wanted & bit]
    return struct.Struct("=" + "".join(code for code, _ in chosen)), " ".join(n for _, n in chosen).split()


class _Cursor:
    """Reads the fields of one record in turn."""

    def __init__(self, data: bytes, offset: int) -> None:
        self.data = data
        self.offset = offset

    def take(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from("=" + layout, self.data, self.offset)
        self.offset += struct.calcsize("=" + layout)
        return values

    def word(self) -> int:
        return self.take("Q")[0]

    def blob(self, size: int) -> bytes:
        self.offset += size
        return self.data[self.offset - size : self.offset]

    def string(self) -> bytes:
        return self.data[self.offset : self.data.index(b"\0", self.offset)]


class Decoder:
    """Decodes the records of events that were opened with `attr`."""

    def __init__(self, attr: Attr) -> None:
        self._attr = attr
        self._read_layout = ReadLayout(attr.read_format)
        self._head, self._head_names = _fixed_part(_SAMPLE_HEAD, attr.sample_type)
        self._tail = [name for bit, name in _SAMPLE_TAIL if attr.sample_type & bit]
        self._trailer, self._trailer_names = _fixed_part(_TRAILER, attr.sample_type * attr.sample_id_all)

    def records(self, data: bytes) -> Iterator[Record]:
        """Decode records that lie back to back. Raises ValueError at one that is malformed."""
        offset = 0
        while offset < len(data):
            size = HEADER.unpack_from(data, offset)[2] if offset + HEADER.size <= len(data) else 0
            if size < HEADER.size or offset + size > len(data):
                raise ValueError(f"the perf record at byte {offset} is cut short")
            yield self.decode(data[offset : offset + size])
            offset += size

    def decode(self, record: bytes) -> Record:
        """Decode one record, header included."""
        try:
            record_type, misc, _ = HEADER.unpack_from(record)
            if record_type == RecordType.SAMPLE:
                return self._sample(record, misc)
            trailer = self._trailer.unpack_from(record, len(record) - self._trailer.size)
            fields: dict[str, Any] = dict(zip(self._trailer_names, trailer, strict=True), misc=misc)
            return self._side_band(record_type, _Cursor(record, HEADER.size), fields)
        except struct.error as error:
            raise ValueError(f"a perf record does not match its event's attributes: {error}") from None

    def _sample(self, record: bytes, misc: int) -> Sample:
        head = self._head.unpack_from(record, HEADER.size)
        fields: dict[str, Any] = dict(zip(self._head_names, head, strict=True), misc=misc)
        cursor = _Cursor(record, HEADER.size + self._head.size)
        for name in self._tail:
            fields[name] = self._sample_field(name, cursor)
        return Sample(**fields)

    def _sample_field(self, name: str, cursor: _Cursor) -> object:
        match name:
            case "read":
                counts, cursor.offset = self._read_layout.unpack(cursor.data, cursor.offset)
                return counts
            case "callchain":
                return cursor.take(f"{cursor.word()}Q")
            case "raw":
                return cursor.blob(cursor.take("I")[0])
            case "branch_stack":
                count, layout = cursor.word(), self._attr.branch_sample_type
                cursor.offset += 8 if layout & BranchSampleType.HW_INDEX else 0
                branches = [cursor.take("3Q") for _ in range(count)]
                cursor.offset += 8 * count if layout & BranchSampleType.COUNTERS else 0
                return branches
            case "regs_user" | "regs_intr":
                count = getattr(self._attr, f"sample_{name}").bit_count()
                return cursor.take(f"{count}Q") if cursor.word() else ()
            case "stack_user":
                copy = cursor.blob(cursor.word())
                return copy[: cursor.word()] if copy else copy
            case "aux":
                return cursor.blob(cursor.word())
        return cursor.word()

    def _side_band(self, record_type: int, cursor: _Cursor, fields: dict[str, Any]) -> Record:
        misc = fields["misc"]
        match record_type:
            case RecordType.MMAP | RecordType.MMAP2:
                return self._mmap(record_type, cursor, fields)
            case RecordType.COMM:
                fields["pid"], fields["tid"] = cursor.take("II")
                return Comm(comm=cursor.string(), is_exec=bool(misc & Misc.COMM_EXEC), **fields)
            case RecordType.FORK | RecordType.EXIT:
                fields["pid"], parent_pid, fields["tid"], parent_tid, fields["time"] = cursor.take("IIIIQ")
                kind = Fork if record_type == RecordType.FORK else Exit
                return kind(parent_pid=parent_pid, parent_tid=parent_tid, **fields)
            case RecordType.READ:
                fields["pid"], fields["tid"] = cursor.take("II")
                return Read(read=self._read_layout.unpack(cursor.data, cursor.offset)[0], **fields)
            case RecordType.LOST:
                fields["id"], lost = cursor.take("QQ")
                return Lost(lost=lost, **fields)
            case RecordType.LOST_SAMPLES:
                return Lost(lost=cursor.word(), **fields)
            case RecordType.THROTTLE | RecordType.UNTHROTTLE:
                fields["time"], fields["id"], fields["stream_id"] = cursor.take("QQQ")
                return Throttle(throttled=record_type == RecordType.THROTTLE, **fields)
            case RecordType.SWITCH | RecordType.SWITCH_CPU_WIDE:
                out, preempted = bool(misc & Misc.SWITCH_OUT), bool(misc & Misc.SWITCH_OUT_PREEMPT)
                return Switch(out=out, preempted=preempted, **fields)
        body = cursor.data[HEADER.size : len(cursor.data) - self._trailer.size]
        return Other(type=record_type, body=body, **fields)

    def _mmap(self, record_type: int, cursor: _Cursor, fields: dict[str, Any]) -> Mmap:
        fields["pid"], fields["tid"], address, length, file_offset = cursor.take("IIQQQ")
        if record_type == RecordType.MMAP2:
            # Some kernels leak the build-id flag from another profiler's event into ours.
            if self._attr.build_id and fields["misc"] & Misc.MMAP_BUILD_ID:
                size = cursor.take("B3x")[0]
                fields["build_id"] = cursor.blob(20)[:size]
            else:
                major, minor, fields["inode"], fields["inode_generation"] = cursor.take("IIQQ")
                fields["device"] = os.makedev(major, minor)
            fields["prot"], fields["flags"] = cursor.take("II")
        return Mmap(address=address, length=length, file_offset=file_offset, path=cursor.string(), **fields)
