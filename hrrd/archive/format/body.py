"""The inside of a record: one JSON object and tables of integers, by column, compressed with zstd.

A column is stored as byte planes: every value's lowest byte, then every second byte, and so on,
without the planes that are all zero. That compresses far better than whole integers, and both
directions run in C through slicing.
"""

from __future__ import annotations

import json
import struct
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import compress
from operator import itemgetter
from typing import Any

import zstandard

from hrrd.archive.format.framing import OVERHEAD, Kind, Packet

MAX_SEGMENT_BYTES = 32 << 20
MAX_SEGMENT_RECORDS = 100_000
MAX_RAW_BYTES = 16 << 20
MAX_EXPANSION = 64
MAX_JSON_BYTES = 2 << 20
MAX_COLUMNS = 64
MAX_ID = 1 << 19
MAX_STACK_DEPTH = 1024
MAX_STACK_FRAMES = 5_000_000  # in all the different stacks that a segment's rows use
END_BITS = 3  # a row's stack is its node, shifted left by this much, plus how the walk ended

_MAX_CELLS = 4_000_000
_STORED, _ZSTD = 0, 1
_TABLE = struct.Struct("<BBI")  # table, columns, rows
_per_thread = threading.local()
_decode_json = json.JSONDecoder().decode


class Table(IntEnum):
    """The kinds of table that a record's body can hold."""

    SAMPLES = 1
    COUNTS = 2
    READINGS = 3
    SAMPLE_COUNTERS = 4
    COUNT_COUNTERS = 5
    WAITS = 6
    PYTHON_SAMPLES = 7
    SNAPSHOTS = 8
    FRAMES = 16
    FRAME_FUNCTIONS = 17
    STACKS = 18


class MalformedError(ValueError):
    """A record passed its checksum, yet breaks the format or its limits."""


class OverloadError(MalformedError):
    """A segment holds more than a reader accepts."""


@dataclass
class Load:
    """What a segment costs a reader. Readers refuse one above 1; the writer seals well before that."""

    cells: int = 0
    json_bytes: int = 0
    json_items: int = 0

    def add_json(self, text: bytes) -> None:
        self.json_bytes += len(text)
        self.json_items += text.count(b",") + text.count(b"[") + text.count(b"{")

    @property
    def fraction(self) -> float:
        return max(self.cells / _MAX_CELLS, self.json_bytes / (16 << 20), self.json_items / 600_000)

    def check(self) -> None:
        if self.fraction > 1:
            raise OverloadError("the segment holds more than the format allows")


def pack(
    kind: Kind,
    times: tuple[int, int],
    load: Load,
    document: Mapping[str, Any] | None = None,
    tables: Mapping[Table, Sequence[Sequence[int]]] | None = None,
) -> Packet:
    """Encode a record. Each table is a list of columns, whose values lie in 0..2^63."""
    text = json.dumps(document, separators=(",", ":")).encode() if document else b""
    if text:
        load.add_json(text)
    parts = [struct.pack("<I", len(text)), text]
    for table, columns in (tables or {}).items():
        if columns:
            parts += [_TABLE.pack(table, len(columns), len(columns[0])), *map(_planes, columns)]
            load.cells += len(columns) * len(columns[0])
    raw = b"".join(parts)
    if not hasattr(_per_thread, "compressor"):
        _per_thread.compressor = zstandard.ZstdCompressor(level=3)
    payload = _per_thread.compressor.compress(raw)
    if len(payload) >= len(raw):
        return Packet(kind, *times, _STORED, len(raw), raw)
    padding = len(raw) // MAX_EXPANSION + 1 - OVERHEAD - len(payload)
    if padding > 0:  # so regular that it would look like a bomb; add a frame that zstd skips
        payload += struct.pack("<II", 0x184D2A50, padding) + bytes(padding)
    return Packet(kind, *times, _ZSTD, len(raw), payload)


def _planes(column: Sequence[int]) -> bytes:
    """Raises ValueError or struct.error for a value that the format cannot hold."""
    rows = len(column)
    if column[0] < 256 and column[-1] < 256:
        try:
            return b"\x01" + bytes(column)
        except ValueError:
            pass
    words, zeros = struct.pack(f"<{rows}q", *column), bytes(rows)
    if not words[7::8].isascii():
        raise ValueError("a value is negative")
    width = 8
    while words[width - 1 :: 8] == zeros:
        width -= 1
    return b"".join([bytes([width]), *[words[plane::8] for plane in range(width)]])


def unpack(packet: Packet, load: Load) -> tuple[dict[str, Any], dict[int, list[bytearray]]]:
    """Decode a record. Each column comes back as 64-bit little-endian words."""
    document, raw, tables = locate(packet, load)
    return document, {table: [_words(raw, at, rows) for at in offsets] for table, (rows, offsets) in tables.items()}


def locate(packet: Packet, load: Load) -> tuple[dict[str, Any], bytes, dict[int, tuple[int, list[int]]]]:
    """Check a record. Gives its JSON, its bytes, and for each table the rows and the offsets of its columns."""
    raw = _decompress(packet)
    if (size := len(raw)) < 4:
        raise MalformedError("a record is empty")
    offset = 4 + struct.unpack_from("<I", raw)[0]
    if offset > size:
        raise MalformedError("a record's JSON is cut short")
    document = {}
    if offset > 4:
        load.add_json(raw[4:offset])
        load.check()
        document = parse_json(raw[4:offset])
    tables: dict[int, tuple[int, list[int]]] = {}
    while offset < size:
        if size - offset < _TABLE.size:
            raise MalformedError("a table is cut short")
        table, column_count, rows = _TABLE.unpack_from(raw, offset)
        offset += _TABLE.size
        if table in tables or not rows or not 0 < column_count <= MAX_COLUMNS:
            raise MalformedError("a table is repeated, empty or too wide")
        load.cells += column_count * rows
        if load.cells > _MAX_CELLS:
            load.check()
        offsets: list[int] = []
        tables[table] = rows, offsets
        for _ in range(column_count):
            offsets.append(offset)
            width = raw[offset] if offset < size else 0
            offset += 1 + width * rows
            if not 1 <= width <= 8 or offset > size:
                raise MalformedError("a column is cut short")
            if width == 8 and not raw[offset - rows : offset].isascii():
                raise MalformedError("a value is out of range")
    return document, raw, tables


def _words(raw: bytes, offset: int, rows: int) -> bytearray:
    words, start = bytearray(8 * rows), offset + 1
    for plane in range(raw[offset]):
        words[plane::8] = raw[start : start + rows]
        start += rows
    return words


def _decompress(packet: Packet) -> bytes:
    if packet.raw_length > min(MAX_RAW_BYTES, MAX_EXPANSION * (OVERHEAD + len(packet.payload))):
        raise MalformedError(f"a record of {len(packet.payload)} bytes claims to hold {packet.raw_length}")
    raw = packet.payload
    if packet.codec == _ZSTD:
        if not hasattr(_per_thread, "decompressor"):
            _per_thread.decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_RAW_BYTES)
        try:
            # The one-shot call would allocate whatever size the frame's own header claims.
            raw = _per_thread.decompressor.stream_reader(packet.payload).read(packet.raw_length + 1)
        except zstandard.ZstdError as error:
            if "Allocation error" in str(error):  # no fault of the record's, which repair would cut out
                raise MemoryError from None
            raise MalformedError(f"a record does not decompress: {error}") from None
    if packet.codec not in (_STORED, _ZSTD) or len(raw) != packet.raw_length:
        raise MalformedError("a record does not decompress to its stated length")
    return raw


def parse_json(text: bytes) -> dict[str, Any]:
    """A JSON object from a file that is not trusted."""
    if len(text) > MAX_JSON_BYTES:
        raise MalformedError(f"JSON is longer than {MAX_JSON_BYTES} bytes")
    try:
        document = _decode_json(text.decode())
    except RecursionError:
        raise MalformedError("JSON is nested too deeply") from None
    except ValueError as error:
        raise MalformedError(f"JSON is not valid: {error}") from None
    if not isinstance(document, dict):
        raise MalformedError("JSON is not an object")
    return document


def checked(value: Any, *types: type | None) -> Any:
    """`value`, if it has one of `types`; None stands for null. Integers must fit 64 signed bits."""
    kind = type(value)
    if kind in types:
        if kind is str:  # JSON can spell a lone surrogate, which no output accepts
            return value if value.isascii() else value.encode("utf-8", "backslashreplace").decode()
        if kind is not int or -(2**63) < value < 2**63:
            return value
    elif value is None and None in types:
        return None
    raise MalformedError("a JSON value has the wrong type")


class Fields:
    """Takes some keys out of JSON objects, as `checked` would. A listing does that 100,000 times, so it is quick."""

    def __init__(self, **types: type | tuple[type | None, ...]) -> None:
        self._get = itemgetter(*types)
        self._types = [kind if isinstance(kind, tuple) else (kind,) for kind in types.values()]
        self._shapes: dict[tuple[type, ...], tuple[list[bool], list[bool]]] = {}

    def __call__(self, document: dict[str, Any]) -> Sequence[Any]:
        try:
            values: tuple[Any, ...] = self._get(document)
        except KeyError as error:
            raise MalformedError(f"a JSON object lacks {error}") from None
        shape = tuple(map(type, values))
        if known := self._shapes.get(shape):
            is_text, is_number = known
            if "".join(compress(values, is_text)).isascii() and sum(map(abs, compress(values, is_number))) < 2**63:
                return values
        result = [checked(value, *types) for value, types in zip(values, self._types, strict=True)]
        self._shapes[shape] = ([kind is str for kind in shape], [kind is int for kind in shape])
        return result


def checked_pairs(rows: list[Any]) -> dict[str, str]:
    """Labels."""
    try:
        if "".join([key + value for key, value in rows]).isascii() and {*map(type, rows)} <= {list}:
            return dict(rows)
    except (TypeError, ValueError):
        pass
    return dict(checked_rows(rows, str, str))


def checked_rows(rows: Any, *types: type | tuple[type | None, ...]) -> Iterable[Any]:
    """The rows of a JSON list of lists, with their leading fields checked. Later versions may append fields."""
    if any(len(checked(row, list)) < len(types) for row in checked(rows, list)):
        raise MalformedError("a JSON row is too short")
    columns = zip(zip(*rows, strict=False), types, strict=False)
    return zip(*(_checked_column(column, t if isinstance(t, tuple) else (t,)) for column, t in columns), strict=True)


def _checked_column(values: Sequence[Any], types: tuple[type | None, ...]) -> Sequence[Any]:
    """A segment names thousands of functions, so the usual columns are checked as a whole."""
    kinds = set(map(type, values))
    if kinds == {int} and int in types and min(values) > -(2**63) and max(values) < 2**63:
        return values
    if kinds == {str} and str in types and "".join(values).isascii():
        return values
    return [checked(value, *types) for value in values]
