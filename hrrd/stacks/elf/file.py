"""Reads what naming and unwinding need from a 64-bit little-endian ELF file, which may be malformed or huge."""

from __future__ import annotations

import functools
import io
import os
import struct
from collections.abc import Callable, Hashable
from typing import NamedTuple

PT_LOAD, PT_NOTE, PT_GNU_EH_FRAME = 1, 4, 0x6474E550
PF_X = 1
SHT_SYMTAB, SHT_NOTE, SHT_NOBITS, SHT_DYNSYM = 2, 7, 8, 11
_NT_GNU_BUILD_ID = 3
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_MAX_NOTE_BYTES = 64 << 10
_MAX_SECTION_NAME_BYTES = 1 << 20
_MAX_SEGMENTS = 256

ReadAt = Callable[[int, int], bytes]


class ElfError(ValueError):
    """A file is not ELF of the supported kind, or is malformed."""


class ProgramHeader(NamedTuple):
    """One segment of an ELF file: Elf64_Phdr."""

    type: int
    flags: int
    file_offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    align: int


class Section(NamedTuple):
    """One section of an ELF file: Elf64_Shdr."""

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


def file_reader(file: io.FileIO) -> ReadAt:
    """pread rather than mmap: a file that is truncated meanwhile would end a mapping's reader with SIGBUS."""
    size = os.fstat(file.fileno()).st_size
    return lambda offset, length: os.pread(file.fileno(), min(length, size - offset), offset) if offset < size else b""


def memory_reader(data: bytes) -> ReadAt:
    return lambda offset, length: data[offset : offset + length]


class Elf:
    """Reads the headers and sections of one ELF file.

    An "address" here is the one that the file states, not the one that it is mapped at.

    `key` is equal for two objects that have the same content, so tables can be cached without keeping the file open.
    """

    def __init__(self, read_at: ReadAt, key: Hashable = None) -> None:
        self.read_at, self.key = read_at, key
        header = read_at(0, _HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(b"\x7fELF\x02\x01"):
            raise ElfError("it is not a 64-bit little-endian ELF file")
        fields = _HEADER.unpack(header)
        self.machine: int = fields[2]
        self.entry: int = fields[4]
        self._sections_at, self._section_count, self._names_section = fields[6], fields[12], fields[13]
        self.segments = [
            ProgramHeader(*row) for row in self._table(_SEGMENT, fields[5], min(fields[10], _MAX_SEGMENTS))
        ]

    @classmethod
    def of_file(cls, file: io.FileIO) -> Elf:
        return cls(file_reader(file), content_key(file))

    def _table(self, layout: struct.Struct, offset: int, count: int) -> list[tuple[int, ...]]:
        data = self.read_at(offset, layout.size * count)
        return list(layout.iter_unpack(data[: len(data) - len(data) % layout.size]))

    @functools.cached_property
    def sections(self) -> list[Section]:
        return [Section(*row) for row in self._table(_SECTION, self._sections_at, self._section_count)]

    def symbol_table(self, table_type: int) -> tuple[Section, Section] | None:
        """The SHT_SYMTAB or SHT_DYNSYM section, with the section that holds its names."""
        for section in self.sections:
            if section.type == table_type and section.size and section.link < len(self.sections):
                return section, self.sections[section.link]
        return None

    def section(self, name: bytes) -> Section | None:
        """The section of that name, if the file holds its content."""
        if self._names_section >= len(self.sections):
            return None
        table = self.sections[self._names_section]
        names = self.read_at(table.file_offset, min(table.size, _MAX_SECTION_NAME_BYTES))
        named = (section for section in self.sections if names.startswith(name + b"\0", section.name_offset))
        return next((section for section in named if section.type != SHT_NOBITS), None)

    def read_address(self, address: int, length: int) -> bytes:
        for segment in self.segments:
            if segment.type == PT_LOAD and 0 <= address - segment.address < segment.file_size:
                return self.read_at(address - segment.address + segment.file_offset, length)
        return b""

    @functools.cached_property
    def is_python(self) -> bool:
        return self.section(b".PyRuntime") is not None

    @functools.cached_property
    def build_id(self) -> str | None:
        # In a separate debug file only the sections are sure to be where they say.
        return self._build_id_in(
            [(s.file_offset, s.file_size) for s in self.segments if s.type == PT_NOTE]
        ) or self._build_id_in([(s.file_offset, s.size) for s in self.sections if s.type == SHT_NOTE])

    def _build_id_in(self, places: list[tuple[int, int]]) -> str | None:
        for file_offset, length in places[:16]:
            notes, offset = self.read_at(file_offset, min(length, _MAX_NOTE_BYTES)), 0
            while offset + 12 <= len(notes):
                name_size, size, kind = struct.unpack_from("<III", notes, offset)
                start = offset + 12 + (name_size + 3) // 4 * 4
                if kind == _NT_GNU_BUILD_ID and notes[offset + 12 : start] == b"GNU\0" and 2 <= size <= 64:
                    return notes[start : start + size].hex()
                offset = start + (size + 3) // 4 * 4
        return None

    def original_segments(self) -> list[ProgramHeader]:
        """The loaded segments as the binary had them, even if this is only its debug file.

        objcopy keeps their addresses and sizes but not their file offsets. Every linker puts a segment at the
        first offset after the one before that equals its address modulo its alignment.
        """
        loads = [segment for segment in self.segments if segment.type == PT_LOAD]
        if all(segment.file_size == segment.memory_size for segment in loads if segment.flags & PF_X):
            return loads
        restored, offset = [], 0
        for segment in loads:
            offset += (segment.address - offset) % max(1, segment.align)
            restored.append(segment._replace(file_offset=offset, file_size=segment.memory_size))
            offset += segment.memory_size
        return restored


def content_key(file: io.FileIO) -> tuple[int, ...]:
    found = os.fstat(file.fileno())
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def address_of(segments: list[ProgramHeader], file_offset: int) -> int | None:
    """lld packs segments so that two share a page of the file; only an exact range tells them apart."""
    for segment in segments:
        if segment.type == PT_LOAD and 0 <= file_offset - segment.file_offset < segment.file_size:
            return file_offset - segment.file_offset + segment.address
    return None
