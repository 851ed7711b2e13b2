"""Reads ELF symbol tables: by address, to name sampled code, and by name, to place a watchpoint."""

from __future__ import annotations

import bisect
import os
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import compress
from typing import NamedTuple

from hrrd.host.files import to_text
from hrrd.records import Function
from hrrd.stacks.elf.file import SHT_DYNSYM, SHT_SYMTAB, Elf, ProgramHeader, ReadAt, address_of
from hrrd.stacks.elf.go_functions import GoFunctions

MAX_SYMBOLS = 3_000_000
_SYMBOL = struct.Struct("<IBBHQQ")
_RUN_SYMBOLS = 50_000
_LOCAL, _GLOBAL = 0, 1
_RESERVED_SECTIONS = range(0xFF00, 0xFFFF)  # such as SHN_ABS, whose values are not addresses
_MAX_TABLE_BYTES = 1 << 30
_MAX_ALIASES = 16
_MAX_NAME_BYTES = 4096
_MAX_FUNCTION_BYTES = 2**31 - 1


class SymbolType(IntEnum):
    """What a symbol stands for: the STT_* values of ELF, which are the low four bits of `st_info`."""

    LABEL = 0
    VARIABLE = 1
    FUNCTION = 2
    FILE = 4
    THREAD_LOCAL = 6
    INDIRECT_FUNCTION = 10


_IS_FUNCTION = bytes(info & 15 in (SymbolType.FUNCTION, SymbolType.INDIRECT_FUNCTION) for info in range(256))
_HAS_ADDRESS = {kind.value for kind in SymbolType if kind != SymbolType.FILE}


class SymbolEntry(NamedTuple):
    """One entry of a symbol table.

    `value` is the address that the file states. `source` is known only for one that is local to a source file.
    """

    name: str
    kind: SymbolType
    value: int
    size: int
    source: str | None


def symbols_containing(elf: Elf, table_type: int, word: bytes) -> Iterator[SymbolEntry]:
    """The defined symbols of one table whose stored names hold a word."""
    if (sections := elf.symbol_table(table_type)) is None:
        return
    table, names = sections
    strings = elf.read_at(names.file_offset, min(names.size, _MAX_TABLE_BYTES))
    if word not in strings:
        return
    entries = elf.read_at(table.file_offset, min(table.size, _MAX_TABLE_BYTES))
    source = None
    for name_at, info, _, section, value, size in _SYMBOL.iter_unpack(_whole_entries(entries)):
        stored = strings[name_at : strings.find(b"\0", name_at, name_at + _MAX_NAME_BYTES) + 1][:-1]
        binding, kind = divmod(info, 16)
        if kind == SymbolType.FILE:
            source = to_text(os.path.basename(stored)) or None
        elif word in stored and section and section not in _RESERVED_SECTIONS and kind in _HAS_ADDRESS:
            name = to_text(stored).partition("@")[0]
            yield SymbolEntry(name, SymbolType(kind), value, size, source if binding == _LOCAL else None)


def _whole_entries(data: bytes) -> bytes:
    return data[: len(data) - len(data) % _SYMBOL.size]


class _SortedRun(NamedTuple):
    """A part of the table, by address. `numbers` count entries from `file_offset`."""

    starts: Sequence[int]
    sizes: Sequence[int]
    numbers: Sequence[int]
    file_offset: int


class SymbolTable:
    """Finds the function that covers an address. The names stay in the file, as few of them are ever wanted.

    The table is sorted in runs. One sort of it all would need several times the memory, and would hold the GIL
    against the thread that unwinds.
    """

    def __init__(self, elf: Elf) -> None:
        full = elf.symbol_table(SHT_SYMTAB)
        self.is_full = full is not None
        self.size_bytes = 0
        self._strings_at = 0
        self._runs: list[_SortedRun] = []
        if sections := full or elf.symbol_table(SHT_DYNSYM):
            table, names = sections
            self._strings_at = names.file_offset
            count = min(table.size // _SYMBOL.size, MAX_SYMBOLS)
            for first in range(0, count, _RUN_SYMBOLS):
                length = min(_RUN_SYMBOLS, count - first) * _SYMBOL.size
                file_offset = table.file_offset + first * _SYMBOL.size
                self._add_run(elf.read_at(file_offset, length), file_offset)

    def _add_run(self, data: bytes, file_offset: int) -> None:
        data = _whole_entries(data)
        is_function = data[4 :: _SYMBOL.size].translate(_IS_FUNCTION)
        addresses, sizes = array("Q", data)[1::3].tolist(), array("I", data)[4::6]
        numbers = compress(compress(range(len(sizes)), is_function), compress(sizes, is_function))
        if order := sorted(numbers, key=addresses.__getitem__):
            starts = array("Q", map(addresses.__getitem__, order))
            self._runs.append(
                _SortedRun(starts, array("I", map(sizes.__getitem__, order)), array("H", order), file_offset)
            )
            self.size_bytes += 14 * len(order)

    def find(self, read_at: ReadAt, address: int) -> tuple[int, str] | None:
        """The start and name of the symbol that covers an address; never a neighbour that merely comes before it."""
        # Among aliases a global name sorts last, and so wins over a weak or local one.
        covering = [
            (start, info >> 4 == _GLOBAL, size, name)
            for name, info, _, section, start, size in self._covering(read_at, address)
            if section and start <= address and size <= _MAX_FUNCTION_BYTES
        ]
        if not covering:
            return None
        start, _, _, name_at = max(covering)
        name = read_at(self._strings_at + name_at, _MAX_NAME_BYTES).partition(b"\0")[0]
        return (start, to_text(name)) if name else None

    def _covering(self, read_at: ReadAt, address: int) -> Iterator[tuple[int, ...]]:
        """From each run, of the symbols that start last at or before an address, those that reach it."""
        for starts, sizes, numbers, file_offset in self._runs:
            at = last = bisect.bisect_right(starts, address) - 1
            while at >= 0 and starts[at] == starts[last] and last - at < _MAX_ALIASES:
                if address < starts[at] + sizes[at]:
                    entry = read_at(file_offset + numbers[at] * _SYMBOL.size, _SYMBOL.size)
                    if len(entry) == _SYMBOL.size:
                        yield _SYMBOL.unpack(entry)
                at -= 1


class Symbols(NamedTuple):
    """A table, and the means to read the names in it."""

    table: SymbolTable | GoFunctions
    read_at: ReadAt


def name_offset(
    offset: int, segments: list[ProgramHeader], sources: list[Symbols], start_of: Callable[[int], int | None]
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
