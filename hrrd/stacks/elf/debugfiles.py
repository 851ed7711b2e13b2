"""Finds the fullest symbols for a binary: its own, a separate debug file's, its MiniDebugInfo, or Go's."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator, Sequence

from hrrd.stacks.elf.cache import TableCache
from hrrd.stacks.elf.file import Elf, ElfError, memory_reader
from hrrd.stacks.elf.go_functions import GoFunctions
from hrrd.stacks.elf.opening import open_regular
from hrrd.stacks.elf.symbols import Symbols, SymbolTable

_DEBUG = b"/usr/lib/debug"
_CACHE_BYTES = 32 << 20
_MAX_MINI_BYTES = 32 << 20
_MAX_CHECKSUMMED_BYTES = 2 << 30


def build_id_path(build_id: str) -> bytes:
    return f".build-id/{build_id[:2]}/{build_id[2:]}.debug".encode()


def open_elf(path: bytes) -> Elf | None:
    with contextlib.suppress(OSError, ValueError):
        return Elf.of_file(open_regular(path))
    return None


class _MiniDebugInfo:
    """An xz-compressed ELF file in `.gnu_debugdata`, with the functions that `.dynsym` lacks."""

    def __init__(self, elf: Elf) -> None:
        self.symbols: list[Symbols] = []
        self.size_bytes = 0
        if section := elf.section(b".gnu_debugdata"):
            with contextlib.suppress(ImportError):  # Python can be built without it
                import lzma

                with contextlib.suppress(lzma.LZMAError, ElfError):
                    packed = elf.read_at(section.file_offset, min(section.size, _MAX_MINI_BYTES))
                    data = lzma.LZMADecompressor(memlimit=128 << 20).decompress(packed, _MAX_MINI_BYTES)
                    inner = Elf(memory_reader(data))
                    self.symbols = [Symbols(SymbolTable(inner), inner.read_at)]
                    self.size_bytes = len(data) + self.symbols[0].table.size_bytes


class _Checksum:
    """The CRC of a debug file, cached so that the file is read once."""

    size_bytes = 0

    def __init__(self, elf: Elf) -> None:
        self.value = offset = 0
        while offset < _MAX_CHECKSUMMED_BYTES and (chunk := elf.read_at(offset, 1 << 20)):
            self.value, offset = zlib.crc32(chunk, self.value), offset + len(chunk)


class SymbolFinder:
    """Finds and caches the symbols of binaries."""

    def __init__(self) -> None:
        self._tables: TableCache[SymbolTable] = TableCache(_CACHE_BYTES)
        self._minis: TableCache[_MiniDebugInfo] = TableCache(_CACHE_BYTES // 4)
        self._go_tables: TableCache[GoFunctions] = TableCache(_CACHE_BYTES // 4)
        self._checksums: TableCache[_Checksum] = TableCache(_CACHE_BYTES // 4)

    def _own(self, elf: Elf) -> SymbolTable:
        return self._tables.get(elf.key, lambda: SymbolTable(elf))

    def best(self, elf: Elf, path: bytes = b"", roots: Sequence[bytes] = ()) -> list[Symbols]:
        """Tables to try in order. Debug files are looked for under each of `roots`."""
        own = Symbols(table := self._own(elf), elf.read_at)
        if table.is_full:
            return [own]
        for debug in self._debug_files(elf, path, roots):
            if (fuller := self._own(debug)).is_full:
                return [Symbols(fuller, debug.read_at), own]
        go = Symbols(self._go_tables.get(elf.key, lambda: GoFunctions(elf)), elf.read_at)
        return [own, *self._minis.get(elf.key, lambda: _MiniDebugInfo(elf)).symbols, go]

    def _debug_files(self, elf: Elf, path: bytes, roots: Sequence[bytes]) -> Iterator[Elf]:
        if elf.build_id:
            yield from installed_debug_files(elf.build_id, roots)
        section = elf.section(b".gnu_debuglink")
        link = elf.read_at(section.file_offset, min(section.size, 512)) if section else b""
        name, folder = link.partition(b"\0")[0], os.path.dirname(path)
        if not name or b"/" in name:
            return
        for root in roots:
            for place in (folder, folder + b"/.debug", _DEBUG + folder):
                debug = open_elf(b"%s%s/%s" % (root, place, name))
                if debug and self._belongs(debug, elf, int.from_bytes(link[-4:], "little")):
                    yield debug

    def _belongs(self, debug: Elf, elf: Elf, checksum: int) -> bool:
        if elf.build_id:
            return debug.build_id == elf.build_id
        return self._checksums.get(debug.key, lambda: _Checksum(debug)).value == checksum


def installed_debug_files(build_id: str, roots: Sequence[bytes]) -> Iterator[Elf]:
    for root in roots:
        debug = open_elf(b"%s%s/%s" % (root, _DEBUG, build_id_path(build_id)))
        if debug and debug.build_id == build_id:
            yield debug
