"""Reads another process's memory without stopping it."""

from __future__ import annotations

import ctypes
import errno
import os
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from typing import TypeVar

from hrrd.host.procfs import Procfs

T = TypeVar("T")

MAX_READ_BYTES = 1 << 20
_IOV_MAX = 1024
_ADDRESS_LIMIT, _WORD_LIMIT = 1 << 56, 1 << 64

_process_vm_readv = ctypes.CDLL(None, use_errno=True).process_vm_readv
_process_vm_readv.restype = ctypes.c_ssize_t
_pointer, _count = ctypes.c_void_p, ctypes.c_ulong
_process_vm_readv.argtypes = (ctypes.c_int, _pointer, _count, _pointer, _count, ctypes.c_ulong)


class ReadAbandonedError(Exception):
    """A read has returned after it was given up. Others have gone on meanwhile, so its thread must change nothing."""


class ProcessMemory:
    """One process's memory, for one thread at a time.

    A read takes the process's mmap lock and may fault a page in, so it can block for ever. Another thread can
    watch for that with `abandon_if_blocked`.

    Reads raise PermissionError without ptrace's attach right, and ProcessLookupError once the process is gone.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.reads = 0
        self.is_blocked = False
        """Whether a read that was abandoned has still not returned."""
        self._reading_since_s: float | None = None
        self._lock = threading.Lock()

    def read(self, address: int, length: int) -> bytes:
        """The bytes at an address: fewer than asked for, or none, where nothing is mapped."""
        if not (0 < address < _ADDRESS_LIMIT and 0 < length <= MAX_READ_BYTES):
            return b""
        return self._read((address, length), length)

    def read_word(self, address: int) -> int:
        """0 where nothing is mapped."""
        return int.from_bytes(self.read(address, 8), "little")

    def read_many(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """Like `read` for each address and length, which must be small, in as few calls as possible."""
        parts: list[bytes] = []
        while len(parts) < len(spans):
            wanted = spans[len(parts) : len(parts) + _IOV_MAX]
            vectors = [number % _WORD_LIMIT for span in wanted for number in span]
            data, at = self._read(vectors, sum(vectors[1::2])), 0
            for _, length in wanted:
                parts.append(data[at : at + length])
                at += length
                if at > len(data):
                    break  # the kernel stops at the first span that is not mapped
        return parts

    def abandon_if_blocked(self, patience_s: float) -> bool:
        """Give up a read that has taken that long. Its thread will get ReadAbandonedError."""
        with self._lock:
            since_s = self._reading_since_s
            self.is_blocked = since_s is not None and time.monotonic() - since_s >= patience_s
            return self.is_blocked

    def call_abandonable(self, read: Callable[..., T], *arguments: object) -> T:
        """Make a call that the process can block, so that it can be given up like a read of its memory."""
        self._reading_since_s = time.monotonic()
        try:
            return read(*arguments)
        finally:
            with self._lock:
                self._reading_since_s = None
                if self.is_blocked:
                    self.is_blocked = False
                    raise ReadAbandonedError

    def _read(self, remote_vectors: Sequence[int], length: int) -> bytes:
        buffer = array("B", bytes(length))
        vectors = array("Q", (buffer.buffer_info()[0], length, *remote_vectors))
        local = vectors.buffer_info()[0]
        self.reads += 1
        arguments = (local, 1, local + 16, len(remote_vectors) // 2, 0)
        count = self.call_abandonable(_process_vm_readv, self.pid, *arguments)
        if count < 0 and ctypes.get_errno() == errno.ESRCH:  # a main thread that has left has no memory
            for tid in Procfs().tids(self.pid)[1:2]:
                count = self.call_abandonable(_process_vm_readv, tid, *arguments)
        if count >= 0:
            return buffer.tobytes()[:count]
        if (code := ctypes.get_errno()) in (errno.EFAULT, errno.ENOMEM):
            return b""
        raise OSError(code, os.strerror(code))
