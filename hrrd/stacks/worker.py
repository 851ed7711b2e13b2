"""The names worker: a process of its own, because sorting one large symbol table holds the GIL for most of a second.

It keeps no file open between requests, so it never stops a filesystem from being unmounted.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pickle
import resource
import sys
from collections import OrderedDict
from typing import NamedTuple

from hrrd.host.procfs import Procfs
from hrrd.records import Function
from hrrd.stacks.elf import Elf, ElfError, ReadAt, file_reader, memory_reader
from hrrd.stacks.kernel import KernelSymbols
from hrrd.stacks.locate import NotFoundError, open_mapped, open_regular
from hrrd.stacks.maps import KERNEL, VDSO, FileIdentity
from hrrd.stacks.symbols import SymbolTable, name_offsets

_MAX_CACHED_SYMBOLS = 2_000_000
_MAX_CACHED_TABLES = 512
_MEMORY_LIMIT = 1 << 30


class Request(NamedTuple):
    identity: FileIdentity
    pids: list[int]
    start: int
    end: int
    offsets: list[int]


class Answer(NamedTuple):
    functions: list[Function]
    build_id: str | None = None
    problem: str | None = None


def unanswered(request: Request, problem: str) -> Answer:
    return Answer([Function(offset, None) for offset in request.offsets], problem=problem)


@functools.cache
def _own_vdso() -> bytes:
    """Every 64-bit process on a kernel has the same one."""
    mapping = next((m for m in Procfs().executable_mappings(os.getpid()) if m.path == VDSO), None)
    return ctypes.string_at(mapping.start, mapping.end - mapping.start) if mapping else b""


class Lookup:
    def __init__(self) -> None:
        self._tables: OrderedDict[tuple[int, ...], SymbolTable] = OrderedDict()
        self._kernel: KernelSymbols | None = None

    def answer(self, request: Request) -> Answer:
        try:
            if request.identity.path == KERNEL:
                self._kernel = self._kernel or KernelSymbols()
                return Answer([self._kernel.find(offset) for offset in request.offsets])
            if request.identity.path == VDSO:
                if request.start < 2**32:
                    return unanswered(request, "it is a 32-bit process's")
                elf = Elf(memory_reader(_own_vdso()))
                return Answer(name_offsets(elf, SymbolTable(elf), elf.read_at, request.offsets), elf.build_id())
            with contextlib.ExitStack() as files:
                fd = open_mapped(request.identity, request.pids, request.start, request.end)
                files.callback(os.close, fd)
                elf = Elf(file_reader(fd))
                symbols, names_from = self._best_symbols(elf, fd, request.pids[0], files)
                return Answer(name_offsets(elf, symbols, names_from, request.offsets), elf.build_id())
        except (NotFoundError, ElfError) as error:
            return unanswered(request, str(error))
        except (OSError, MemoryError, OverflowError) as error:
            return unanswered(request, f"reading it failed: {error!r}")

    def _best_symbols(self, elf: Elf, fd: int, pid: int, files: contextlib.ExitStack) -> tuple[SymbolTable, ReadAt]:
        symbols = self._symbols(elf, fd)
        if not symbols.is_full and (build_id := elf.build_id()):
            for root in (f"/proc/{pid}/root", ""):
                with contextlib.suppress(OSError, ElfError):
                    debug_fd = open_regular(
                        f"{root}/usr/lib/debug/.build-id/{build_id[:2]}/{build_id[2:]}.debug".encode()
                    )
                    files.callback(os.close, debug_fd)
                    debug = Elf(file_reader(debug_fd))
                    if debug.build_id() == build_id and (fuller := self._symbols(debug, debug_fd)).is_full:
                        return fuller, debug.read_at
        return symbols, elf.read_at

    def _symbols(self, elf: Elf, fd: int) -> SymbolTable:
        found = os.fstat(fd)
        key = (found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns)
        if key not in self._tables:
            self._tables[key] = SymbolTable(elf)
            while len(self._tables) > 1 and (
                len(self._tables) > _MAX_CACHED_TABLES or sum(map(len, self._tables.values())) > _MAX_CACHED_SYMBOLS
            ):
                self._tables.popitem(last=False)
        self._tables.move_to_end(key)
        return self._tables[key]


def serve() -> None:
    """Answer requests on standard input until it ends."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    lookup = Lookup()
    with contextlib.suppress(EOFError, BrokenPipeError), open(1, "wb") as answers:
        while True:
            pickle.dump(lookup.answer(pickle.load(sys.stdin.buffer)), answers)
            answers.flush()
