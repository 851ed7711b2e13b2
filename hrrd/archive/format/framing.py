"""HRR's record framing, and the checksummed envelope that hrrd puts inside each record."""

from __future__ import annotations

import struct
import zlib
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from hrrd.errors import NewerFormatError

FORMAT_VERSION = 1

HRR_MAGIC = 0x52524845
HRR_VERSION = 8
FILE_HEADER = struct.Struct("<IHH")  # magic, version, flags
EVENT_HEADER = struct.Struct("<HQQQI2x")  # type, sequence, time, thread, length including this header
EOF_TYPE = 0xFFFF
EOF_BODY = struct.Struct("<QI")  # the number of records before it, magic
EOF_MAGIC = 0x464F4548
EOF_LENGTH = EVENT_HEADER.size + EOF_BODY.size
OWN_TYPES = range(0xE000, 0xF000)

# The tag, the checksum and the version stay where they are in every format version, so that any
# reader can tell a newer archive from a damaged one.
_TAG = b"hrrd"
_SEAL = struct.Struct("<4sI")  # tag, CRC-32 of all the record's other bytes
_ENVELOPE = struct.Struct("<HHIQ")  # format version, codec, length when decompressed, earliest time
_SEALED_FROM = EVENT_HEADER.size + _SEAL.size
OVERHEAD = _SEALED_FROM + _ENVELOPE.size
_FIELDS = struct.Struct(EVENT_HEADER.format + _SEAL.format[1:] + _ENVELOPE.format[1:])
_MAX_FAILED_CHECKS = 1000


class Kind(IntEnum):
    """The kinds of record that hrrd writes."""

    HEAD = 0xE000
    DEFINITIONS = 0xE001
    DATA = 0xE002
    NOTES = 0xE003


class Packet(NamedTuple):
    """One of hrrd's records, apart from its place in a file."""

    kind: int
    first_ns: int
    last_ns: int
    codec: int
    raw_length: int
    payload: bytes


def file_header(hrr_version: int = HRR_VERSION) -> bytes:
    return FILE_HEADER.pack(HRR_MAGIC, hrr_version, 1 if hrr_version >= 7 else 0)


def frame(packet: Packet, sequence: int) -> bytes:
    header = EVENT_HEADER.pack(packet.kind, sequence, packet.last_ns, 0, OVERHEAD + len(packet.payload))
    body = _ENVELOPE.pack(FORMAT_VERSION, packet.codec, packet.raw_length, packet.first_ns) + packet.payload
    return header + _SEAL.pack(_TAG, zlib.crc32(body, zlib.crc32(header))) + body


def frame_all(packets: list[Packet], first_sequence: int) -> bytes:
    return b"".join([frame(packet, sequence) for sequence, packet in enumerate(packets, first_sequence)])


def eof_record(count: int, time_ns: int) -> bytes:
    return EVENT_HEADER.pack(EOF_TYPE, count, time_ns, 0, EOF_LENGTH) + EOF_BODY.pack(count, EOF_MAGIC)


def whole_file(packets: list[Packet], *, closed: bool = True) -> bytes:
    end = eof_record(len(packets), max((packet.last_ns for packet in packets), default=0)) if closed else b""
    return file_header() + frame_all(packets, 0) + end


def is_upstream(start: bytes) -> bool:
    """Whether a file that starts so was written by HRR itself: its first record is neither our type nor tagged."""
    first = FILE_HEADER.size
    if len(start) < first + EVENT_HEADER.size or FILE_HEADER.unpack_from(start)[0] != HRR_MAGIC:
        return False
    tagged = start.startswith(_TAG, first + EVENT_HEADER.size)
    return EVENT_HEADER.unpack_from(start, first)[0] not in OWN_TYPES and not tagged


@dataclass
class Scan:
    """What a file holds. `end` is the offset after its last good record, not counting the EOF record.

    A file may stop inside a record after a crash or during a write, which is not damage. `malformed` are those
    of the packets that decoding has refused.
    """

    packets: list[Packet] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    malformed: list[Packet] = field(default_factory=list)
    end: int = 0
    next_sequence: int = 0
    closed: bool = False

    def time_range(self) -> tuple[int, int]:
        return min(p.first_ns for p in self.packets), max(p.last_ns for p in self.packets)


def scan(data: bytes, max_records: int) -> Scan:
    """Find every record whose checksum holds, searching on for the next one after damage."""
    return _RecordScanner(data).run(max_records)


def latest_time(tail: bytes) -> int | None:
    """The latest time of the good records in the last bytes of a file, which may start inside a record."""
    packets = _RecordScanner(file_header() + tail).run(len(tail)).packets
    return max((packet.last_ns for packet in packets), default=None)


class _RecordScanner:
    """Finds the whole records in a file's bytes, and goes on after damage."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._view = memoryview(data)
        self._result = Scan()
        # False starts that each claim a long record would otherwise make the search quadratic.
        self._checks_left = _MAX_FAILED_CHECKS
        self._bytes_left = 8 * len(data)

    def run(self, max_records: int) -> Scan:
        data, result = self._data, self._result
        if len(data) < FILE_HEADER.size:
            return result
        if FILE_HEADER.unpack_from(data)[0] != HRR_MAGIC:
            result.damage.append("the file header is wrong")
        offset = result.end = FILE_HEADER.size
        while offset < len(data) and not self._is_eof(offset):
            if len(result.packets) >= max_records:
                result.damage.append(f"it holds more than {max_records} records; the rest is not read")
                return result
            fields = self._checked_fields(offset)
            offset = self._accept(offset, fields) if fields else self._skip(offset)
        if offset < len(data):
            result.closed = True
            if not result.damage and EOF_BODY.unpack_from(data, offset + EVENT_HEADER.size)[0] != len(result.packets):
                result.damage.append("the end record counts other records than there are")
        return result

    def _is_eof(self, offset: int) -> bool:
        if len(self._data) - offset != EOF_LENGTH:
            return False
        kind, _, _, _, length = EVENT_HEADER.unpack_from(self._data, offset)
        magic = EOF_BODY.unpack_from(self._data, offset + EVENT_HEADER.size)[1]
        return (kind, length, magic) == (EOF_TYPE, EOF_LENGTH, EOF_MAGIC)

    def _checked_fields(self, offset: int) -> tuple[Any, ...] | None:
        """The fields before the body of the record at `offset`, or None if there is no good one."""
        if (left := len(self._data) - offset) < OVERHEAD:
            return None
        fields = _, _, last_ns, _, length, tag, checksum, version, _, _, first_ns = _FIELDS.unpack_from(
            self._data, offset
        )
        if tag == _TAG and OVERHEAD <= length <= left and (version > FORMAT_VERSION or first_ns <= last_ns < 2**63):
            header = zlib.crc32(self._view[offset : offset + EVENT_HEADER.size])
            if zlib.crc32(self._view[offset + _SEALED_FROM : offset + length], header) == checksum:
                return fields
            self._bytes_left -= length
        self._checks_left -= 1
        return None

    def _accept(self, offset: int, fields: tuple[Any, ...]) -> int:
        kind, sequence, last_ns, _, length, _, _, version, codec, raw_length, first_ns = fields
        if version > FORMAT_VERSION:
            raise NewerFormatError.for_version(version, FORMAT_VERSION)
        result = self._result
        if sequence != result.next_sequence and not result.damage:
            result.damage.append(f"records are missing or repeated at byte {offset}")
        payload = self._data[offset + OVERHEAD : offset + length]
        result.packets.append(Packet(kind, first_ns, last_ns, codec, raw_length, payload))
        result.next_sequence = len(result.packets) if sequence >= 2**63 else sequence + 1
        result.end = offset + int(length)
        return result.end

    def _skip(self, offset: int) -> int:
        """Go from a bad record to the next good one, or to the end."""
        resume = self._next_good(offset)
        if resume != len(self._data) or not self._is_torn(offset):
            self._result.damage.append(f"{resume - offset} damaged bytes at byte {offset} were skipped")
        return resume

    def _next_good(self, offset: int) -> int:
        tag = offset + EVENT_HEADER.size
        while self._checks_left > 0 and self._bytes_left > 0 and (tag := self._data.find(_TAG, tag + 1)) > 0:
            if self._checked_fields(tag - EVENT_HEADER.size):
                return tag - EVENT_HEADER.size
        last = len(self._data) - EOF_LENGTH
        return last if last > offset and self._is_eof(last) else len(self._data)

    def _is_torn(self, offset: int) -> bool:
        left = len(self._data) - offset
        if left < EVENT_HEADER.size:
            return True
        kind, _, _, _, length = EVENT_HEADER.unpack_from(self._data, offset)
        return length > left and (kind in OWN_TYPES or kind == EOF_TYPE)
