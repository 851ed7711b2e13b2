"""Reads what naming needs from a 64-bit little-endian ELF file, which may be malformed or huge."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable
from typing import NamedTuple

PT_LOAD, PT_NOTE, PT_GNU_EH_FRAME = 1, 4, 0x6474E550
SHT_SYMTAB, SHT_DYNSYM = 2, 11
_NT_GNU_BUILD_ID = 3
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_MAX_NOTE_BYTES = 64 << 10

ReadAt = Callable[[int, int], bytes]


class ElfError(ValueError):
    pass


class Segment(NamedTuple):
    type: int
    flags: int
    file_offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    align: int


class Section(NamedTuple):
    name_offset: int
    type: int
    flags: int
    address: int
    file_offset: int
    size: int
    link: int
    info: int
    align: int
    entry_size: int


def file_reader(fd: int) -> ReadAt:
    """pread rather than mmap: a file that is truncated meanwhile would end a mapping's reader with SIGBUS."""
    size = os.fstat(fd).st_size
    return lambda offset, length: os.pread(fd, min(length, size - offset), offset) if offset < size else b""


def memory_reader(data: bytes) -> ReadAt:
    return lambda offset, length: data[offset : offset + length]


class Elf:
    """An "address" here is the one that the file states, not the one that it is mapped at."""

    def __init__(self, read_at: ReadAt) -> None:
        self.read_at = read_at
        header = read_at(0, _HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(b"\x7fELF\x02\x01"):
            raise ElfError("it is not a 64-bit little-endian ELF file")
        _, _, self.machine, _, _, segments_at, sections_at, _, _, _, segments, _, sections, _ = _HEADER.unpack(header)
        self.segments = [Segment(*row) for row in self._table(_SEGMENT, segments_at, segments)]
        self.sections = [Section(*row) for row in self._table(_SECTION, sections_at, sections)]

    def _table(self, layout: struct.Struct, offset: int, count: int) -> list[tuple[int, ...]]:
        data = self.read_at(offset, layout.size * count)
        return list(layout.iter_unpack(data[: len(data) - len(data) % layout.size]))

    def build_id(self) -> str | None:
        for segment in [segment for segment in self.segments if segment.type == PT_NOTE][:16]:
            notes, offset = self.read_at(segment.file_offset, min(segment.file_size, _MAX_NOTE_BYTES)), 0
            while offset + 12 <= len(notes):
                name_size, size, kind = struct.unpack_from("<III", notes, offset)
                start = offset + 12 + (name_size + 3) // 4 * 4
                if kind == _NT_GNU_BUILD_ID and notes[offset + 12 : start] == b"GNU\0" and 2 <= size <= 64:
                    return notes[start : start + size].hex()
                offset = start + (size + 3) // 4 * 4
        return None


def address_of(segments: list[Segment], file_offset: int) -> int | None:
    """lld packs segments so that two share a page of the file; only an exact range tells them apart."""
    for segment in segments:
        if segment.type == PT_LOAD and 0 <= file_offset - segment.file_offset < segment.file_size:
            return file_offset - segment.file_offset + segment.address
    return None
