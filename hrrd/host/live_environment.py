"""Reads the environment that a process has now, from its memory and without stopping it.

`/proc/PID/environ` shows only the place where the exec put the environment. `setenv` writes elsewhere, and a process
that takes a new title moves the environment away and overwrites that place.
"""

from __future__ import annotations

import os
import re
from array import array

from hrrd.host.exported_symbols import exported_address
from hrrd.host.memory import ProcessMemory
from hrrd.host.procfs import DELETED, Procfs, parse_mappings

MAX_ENTRIES, MAX_ENTRY_BYTES = 8192, 320
_POINTERS_AT_ONCE = 256
_C_LIBRARY = re.compile(rb"/(libc\.so(\.6)?|libc-2\.[0-9]+\.so|ld-musl-\w+\.so\.1)$")


class LiveEnvironment:
    """Follows the C library's `environ` in one program that a process runs.

    The process can block any read for ever, so make them on a thread that can be left behind.
    """

    def __init__(self, procfs: Procfs, pid: int) -> None:
        self._procfs, self._memory = Procfs(procfs.root), ProcessMemory(pid)
        self._address: int | None = None

    def read(self, known_version: int | None = None) -> tuple[int, list[bytes]] | None:
        """A version, and each `NAME=value` that is short enough. None if the version is known, or changed meanwhile.

        Raises OSError if the memory may not be read, or holds no `environ` that can be found.
        """
        self._address = self._address or self._find()
        pointers = self._pointers(self._address)
        if hash(pointers) == known_version:  # a new value gets a new string
            return None
        texts = self._memory.read_many([(pointer, MAX_ENTRY_BYTES) for pointer in pointers])
        if self._pointers(self._address) != pointers:
            return None
        return hash(pointers), [text[:end] for text in texts if (end := text.find(b"\0")) > 0]

    def _find(self) -> int:
        """A program that uses `environ` itself has a copy, and the library's own is then never written."""
        pid = self._memory.pid
        program = os.fsencode(self._procfs.link(pid, "exe"))
        mappings = [m for m in parse_mappings(self._procfs.read_memory_file(pid, "maps"), b"r") if not m.file_offset]
        starts = [m.start for m in mappings if m.path == program][:1]
        starts += [m.start for m in mappings if _C_LIBRARY.search(m.path.removesuffix(DELETED))][:1]
        for start in starts:
            if address := exported_address(self._memory, start, b"__environ"):
                return address
        raise OSError("no C library exports the environment")

    def _pointers(self, address: int) -> tuple[int, ...]:
        start, pointers = self._memory.read_word(address), array("Q")
        while len(pointers) < MAX_ENTRIES:
            data = self._memory.read(start + 8 * len(pointers), 8 * _POINTERS_AT_ONCE)
            pointers.frombytes(data[: len(data) // 8 * 8])
            if 0 in pointers:
                return tuple(pointers[: pointers.index(0)])
            if len(data) < 8 * _POINTERS_AT_ONCE:
                return ()
        return tuple(pointers)
