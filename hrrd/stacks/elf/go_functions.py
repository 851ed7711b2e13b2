"""Reads the names in `.gopclntab`, which Go's runtime needs, so that stripping leaves it.

The layout is that of Go 1.18 and later: `pcHeader`, `functab` and `_func` in Go's src/runtime/symtab.go.
"""

from __future__ import annotations

import bisect
import struct
from array import array

from hrrd.host.files import to_text
from hrrd.stacks.elf.file import Elf, ReadAt

_SECTIONS = (b".gopclntab", b".data.rel.ro.gopclntab")
_MAGICS = (0xFFFFFFF0, 0xFFFFFFF1)
_HEADER = struct.Struct("<I4xQ8xQQ24xQ")
_MAX_FUNCTIONS = 2_000_000
_MAX_NAME_BYTES = 4096


class GoFunctions:
    """Finds the function that covers an address, like a SymbolTable. For other binaries it finds none."""

    is_full = False

    def __init__(self, elf: Elf) -> None:
        self._starts, self._records = array("I"), array("I")
        self._text = self._names_at = self._table_at = 0
        section = next(filter(None, map(elf.section, _SECTIONS)), None)
        if section is None or len(header := elf.read_at(section.file_offset, _HEADER.size)) < _HEADER.size:
            return
        magic, count, text_start, names_at, table_at = _HEADER.unpack(header)
        if magic in _MAGICS and max(names_at, table_at) < section.size:
            text = elf.section(b".text")
            self._text = text_start or (text.address if text else 0)  # it may be left to a relocation
            self._names_at, self._table_at = section.file_offset + names_at, section.file_offset + table_at
            data = elf.read_at(self._table_at, 8 * min(count, _MAX_FUNCTIONS) + 4)  # and the end of the last
            words = array("I", data[: len(data) // 4 * 4])
            self._starts, self._records = words[::2], words[1::2]

    @property
    def size_bytes(self) -> int:
        return 8 * len(self._starts)

    def find(self, read_at: ReadAt, address: int) -> tuple[int, str] | None:
        at = bisect.bisect_right(self._starts, address - self._text) - 1
        if not 0 <= at < len(self._starts) - 1:
            return None
        name_at = int.from_bytes(read_at(self._table_at + self._records[at] + 4, 4), "little")
        name = read_at(self._names_at + name_at, _MAX_NAME_BYTES).partition(b"\0")[0]
        return (self._text + self._starts[at], to_text(name)) if name else None
