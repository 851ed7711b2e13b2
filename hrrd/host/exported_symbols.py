"""Finds one exported symbol of a binary that a process has loaded, as the dynamic loader does: by its GNU hash."""

from __future__ import annotations

import functools
import struct

from hrrd.host.memory import ProcessMemory

_MAGIC = b"\x7fELF\x02\x01"  # of 64 bits, and little-endian
_HEADER = struct.Struct("<32xQ16xH")  # the place and the number of the segments
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")  # its type, file offset, address and size
_TAG = struct.Struct("<QQ")
_HASH_HEADER = struct.Struct("<III4x")  # the number of buckets, the first hashed symbol, and the filter's words
_SYMBOL = struct.Struct("<I2xHQ8x")  # its name, section and value
_WORD = struct.Struct("<I")
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH = 5, 6, 0x6FFFFEF5
_MAX_SEGMENTS, _MAX_TAGS, _MAX_CHAIN = 64, 512, 64


def exported_address(memory: ProcessMemory, start: int, name: bytes) -> int | None:
    """Where a symbol is that the binary mapped at `start` defines. None if it has none, or makes no sense."""
    try:
        return _look_up(memory, start, name) if memory.read(start, len(_MAGIC)) == _MAGIC else None
    except (struct.error, LookupError, ZeroDivisionError):
        return None


def _look_up(memory: ProcessMemory, start: int, name: bytes) -> int | None:
    def read(layout: struct.Struct, address: int, count: int = 1) -> list[tuple[int, ...]]:
        data = memory.read(address, layout.size * count)
        return list(layout.iter_unpack(data[: len(data) - len(data) % layout.size]))

    segments_at, count = read(_HEADER, start)[0]
    segments = {row[0]: row[1:] for row in reversed(read(_SEGMENT, start + segments_at, min(count, _MAX_SEGMENTS)))}
    bias = start - segments[_PT_LOAD][1] + segments[_PT_LOAD][0]
    _, dynamic_at, size = segments[_PT_DYNAMIC]
    tags = {row[0]: row[1] for row in read(_TAG, bias + dynamic_at, min(size // _TAG.size, _MAX_TAGS))}
    # glibc's loader has made these addresses absolute, and musl's has not.
    names, symbols, table = (
        tags[tag] + (bias if tags[tag] < start else 0) for tag in (_DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH)
    )
    buckets, first_hashed, filter_words = read(_HASH_HEADER, table)[0]
    wanted = functools.reduce(lambda value, byte: (value * 33 + byte) % 2**32, name, 5381)
    buckets_at = table + _HASH_HEADER.size + 8 * filter_words
    first = read(_WORD, buckets_at + _WORD.size * (wanted % buckets))[0][0]
    chain = read(_WORD, buckets_at + _WORD.size * (buckets + first - first_hashed), _MAX_CHAIN) if first else []
    for index, (hashed,) in enumerate(chain, first):
        if hashed | 1 == wanted | 1:
            name_at, section, value = read(_SYMBOL, symbols + _SYMBOL.size * index)[0]
            if section and memory.read(names + name_at, len(name) + 1) == name + b"\0":
                return bias + value
        if hashed & 1:  # the last of its bucket
            break
    return None
