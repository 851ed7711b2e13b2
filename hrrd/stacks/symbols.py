"""Which function covers a file offset."""

from __future__ import annotations

import bisect
import contextlib
import struct
from array import array

from hrrd.host.files import to_text
from hrrd.records import Function
from hrrd.stacks.elf import PT_GNU_EH_FRAME, PT_LOAD, SHT_DYNSYM, SHT_SYMTAB, Elf, ReadAt, address_of

MAX_SYMBOLS = 4_000_000
_SYMBOL = struct.Struct("<IBBHQQ")
_CHUNK_SYMBOLS = 40_000
_FUNCTION_TYPES = (2, 10)  # STT_FUNC, STT_GNU_IFUNC
_MAX_NAME_BYTES = 4096
_MAX_FUNCTION_BYTES = 2**32 - 1
_USUAL_EH_FRAME_HDR = b"\x01\x1b\x03\x3b"  # version 1, with a sorted table of 32-bit offsets


class SymbolTable:
    """Sorted addresses only. The names stay in the file, as few of them are ever wanted."""

    def __init__(self, elf: Elf) -> None:
        tables = [s for kind in (SHT_SYMTAB, SHT_DYNSYM) for s in elf.sections if s.type == kind and s.size]
        self.is_full = bool(tables) and tables[0].type == SHT_SYMTAB
        self._strings_at = 0
        rows = []
        if tables and tables[0].link < len(elf.sections):
            table = tables[0]
            self._strings_at = elf.sections[table.link].file_offset
            count = min(table.size // _SYMBOL.size, MAX_SYMBOLS)
            for first in range(0, count, _CHUNK_SYMBOLS):
                data = elf.read_at(
                    table.file_offset + first * _SYMBOL.size, min(_CHUNK_SYMBOLS, count - first) * _SYMBOL.size
                )
                # One integer for each symbol sorts faster, and in less memory, than tuples. Among
                # aliases a global name sorts last, and so wins over a weak or local one.
                rows += [
                    address << 65 | (info >> 4 == 1) << 64 | min(size, _MAX_FUNCTION_BYTES) << 32 | name
                    for name, info, _, section, address, size in _SYMBOL.iter_unpack(
                        data[: len(data) - len(data) % _SYMBOL.size]
                    )
                    if info & 15 in _FUNCTION_TYPES and section and size
                ]
        rows.sort()
        self._addresses = array("Q", (row >> 65 for row in rows))
        self._sizes_and_names = array("Q", (row & (2**64 - 1) for row in rows))

    def __len__(self) -> int:
        return len(self._addresses)

    def find(self, read_at: ReadAt, address: int) -> tuple[int, str] | None:
        """The start and name of the symbol that covers an address; never a neighbour that merely comes before it."""
        at = bisect.bisect_right(self._addresses, address) - 1
        if at < 0:
            return None
        size, name_offset = divmod(self._sizes_and_names[at], 2**32)
        if address >= self._addresses[at] + size:
            return None
        name = read_at(self._strings_at + name_offset, _MAX_NAME_BYTES).partition(b"\0")[0]
        return (self._addresses[at], to_text(name)) if name else None


class FunctionBounds:
    """Where functions begin and end according to the unwind tables, which stripping leaves in place."""

    def __init__(self, elf: Elf) -> None:
        self._elf = elf
        self._base = 0
        self._table = array("i")
        header = next((segment for segment in elf.segments if segment.type == PT_GNU_EH_FRAME), None)
        if header:
            data = elf.read_at(header.file_offset, min(header.file_size, 12 + 8 * MAX_SYMBOLS))
            if data.startswith(_USUAL_EH_FRAME_HDR):
                self._base = header.address
                self._table.frombytes(data[12 : 12 + (len(data) - 12) // 8 * 8])
        self._starts = self._table[::2]

    def start_of(self, address: int) -> int | None:
        at = bisect.bisect_right(self._starts, address - self._base) - 1
        if at < 0:
            return None
        start, entry = self._base + self._starts[at], self._base + self._table[2 * at + 1]
        for segment in self._elf.segments:
            if segment.type == PT_LOAD and 0 <= entry - segment.address < segment.file_size:
                with contextlib.suppress(struct.error):
                    size = struct.unpack("<12xI", self._elf.read_at(entry - segment.address + segment.file_offset, 16))
                    return start if address < start + size[0] else None
        return None


def name_offsets(elf: Elf, symbols: SymbolTable, names_from: ReadAt, offsets: list[int]) -> list[Function]:
    """`symbols` may come from a separate debug file, which `names_from` then reads."""
    bounds: FunctionBounds | None = None
    functions = []
    for offset in offsets:
        address = address_of(elf.segments, offset)
        if address is None:
            functions.append(Function(offset, None))
        elif found := symbols.find(names_from, address):
            functions.append(Function(max(0, offset - (address - found[0])), found[1]))
        else:
            bounds = bounds or FunctionBounds(elf)
            start = bounds.start_of(address)
            functions.append(Function(offset if start is None else max(0, offset - (address - start)), None))
    return functions
