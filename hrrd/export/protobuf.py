"""The few parts of the protobuf wire format that pprof and Perfetto need. A message is its fields, joined."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from hrrd.printable import printable

_SMALL = [bytes([value]) for value in range(128)]


def varint(value: int) -> bytes:
    if 0 <= value < 128:
        return _SMALL[value]
    value &= 2**64 - 1
    parts = []
    while value > 127:
        parts.append(value & 127 | 128)
        value >>= 7
    return bytes([*parts, value])


def number(field: int, value: int) -> bytes:
    return varint(field << 3) + varint(value)


def double(field: int, value: float) -> bytes:
    return varint(field << 3 | 1) + struct.pack("<d", value)


def message(field: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return varint(field << 3 | 2) + varint(len(body)) + body


def text(field: int, value: str) -> bytes:
    return message(field, printable(value).encode())


def packed(field: int, values: Iterable[int]) -> bytes:
    return message(field, *map(varint, values))
