"""Which function covers a file offset."""

from __future__ import annotations

import bisect
import struct
from array import array
from collections.abc import Callable
from typing import NamedTuple

from hrrd.host.files import to_text
from hrrd.records import Function
from hrrd.stacks.elf import SHT_DYNSYM, SHT_SYMTAB, Elf, ReadAt, Segment, address_of

MAX_SYMBOLS = 3_000_000
_SYMBOL = struct.Struct("<IBBHQQ")
_RUN_SYMBOLS = 50_000
_FUNCTION_TYPES = (2, 10)  # STT_FUNC, STT_GNU_IFUNC
_GLOBAL = 1
_MAX_NAME_BYTES = 4096
_MAX_FUNCTION_BYTES = 2**31 - 1


class SymbolTable:
    """Addresses only. The names stay in the file, as few of them are ever wanted.

    The table is sorted in runs. One sort of it all would need several times the memory, and would hold the GIL
    against the thread that unwinds.
    """

    def __init__(self, elf: Elf) -> None:
        tables = [s for kind in (SHT_SYMTAB, SHT_DYNSYM) for s in elf.sections if s.type == kind and s.size]
        self.is_full = bool(tables) and tables[0].type == SHT_SYMTAB
        self.size_bytes = 0
        self._strings_at = 0
        self._runs: list[tuple[array[int], array[int]]] = []
        if tables and tables[0].link < len(elf.sections):
            table = tables[0]
            self._strings_at = elf.sections[table.link].file_offset
            count = min(table.size // _SYMBOL.size, MAX_SYMBOLS)
            for first in range(0, count, _RUN_SYMBOLS):
                length = min(_RUN_SYMBOLS, count - first) * _SYMBOL.size
                self._add_run(elf.read_at(table.file_offset + first * _SYMBOL.size, length))

    def _add_run(self, data: bytes) -> None:
        # Among aliases a global name sorts last, and so wins over a weak or local one.
        details: dict[int, int] = {}
        for name, info, _, section, address, size in _SYMBOL.iter_unpack(data[: len(data) - len(data) % _SYMBOL.size]):
            if info & 15 in _FUNCTION_TYPES and section and 0 < size <= _MAX_FUNCTION_BYTES:
                detail = (info >> 4 == _GLOBAL) << 63 | size << 32 | name
                if address not in details or detail > details[address]:
                    details[address] = detail
        if details:
            addresses = sorted(details)
            self._runs.append((array("Q", addresses), array("Q", map(details.__getitem__, addresses))))
            self.size_bytes += 16 * len(addresses)

    def find(self, read_at: ReadAt, address: int) -> tuple[int, str] | None:
        """The start and name of the symbol that covers an address; never a neighbour that merely comes before it."""
        covering = [
            (starts[at], details[at])
            for starts, details in self._runs
            if (at := bisect.bisect_right(starts, address) - 1) >= 0
            and address < starts[at] + (details[at] >> 32 & _MAX_FUNCTION_BYTES)
        ]
        if not covering:
            return None
        start, detail = max(covering)
        name = read_at(self._strings_at + detail % 2**32, _MAX_NAME_BYTES).partition(b"\0")[0]
        return (start, to_text(name)) if name else None


class Symbols(NamedTuple):
    """A table, and the means to read the names in it."""

    table: SymbolTable
    read_at: ReadAt


def name_offset(
    offset: int, segments: list[Segment], sources: list[Symbols], start_of: Callable[[int], int | None]
) -> Function:
    """Nameless code is grouped by `start_of`, which gives the start of the function around an address."""
    address = address_of(segments, offset)
    if address is None:
        return Function(offset, None)
    for table, read_at in sources:
        if found := table.find(read_at, address):
            return Function(max(0, offset - (address - found[0])), found[1])
    start = start_of(address)
    return Function(offset if start is None else max(0, offset - (address - start)), None)
