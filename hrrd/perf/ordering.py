"""Ordered access to the two words that a ring's reader shares with the kernel.

The kernel publishes records by advancing `data_head`, and reuses the space below `data_tail`. The
reader must therefore load the head with acquire semantics, or it may see stale record bytes, and
store the tail with release semantics, or it may free space that it has not finished copying. On
x86-64 every aligned load and store behaves so. On arm64 none does, and the GIL adds no barrier.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading

_ACQUIRE, _RELEASE = 2, 3


class PlainAccess:
    """One aligned 64-bit access. `struct.pack_into` would not do: it zeroes the word first."""

    def load_acquire(self, address: int) -> int:
        return ctypes.c_uint64.from_address(address).value

    def store_release(self, address: int, value: int) -> None:
        ctypes.c_uint64.from_address(address).value = value


class AtomicAccess(PlainAccess):
    """Reads a ring's head and writes its tail in the right order.

    libatomic's acquire and release. Raises OSError where that optional library is missing.
    """

    def __init__(self) -> None:
        library = ctypes.PyDLL("libatomic.so.1")  # PyDLL keeps the GIL: the call is far too short to drop it
        self._load = library["__atomic_load_8"]
        self._load.restype = ctypes.c_uint64
        self._load.argtypes = (ctypes.c_void_p, ctypes.c_int)
        self._store = library["__atomic_store_8"]
        self._store.restype = None
        self._store.argtypes = (ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int)

    def load_acquire(self, address: int) -> int:
        return int(self._load(address, _ACQUIRE))

    def store_release(self, address: int, value: int) -> None:
        self._store(address, value, _RELEASE)


class FencedAccess(PlainAccess):
    """Orders the accesses to a ring's head and tail where libatomic is missing.

    Plain accesses around a fence made of a lock: on arm64 nothing passes a release followed by an acquire.
    """

    def _fence(self) -> None:
        lock = threading.Lock()
        lock.acquire()
        lock.release()
        lock.acquire()

    def load_acquire(self, address: int) -> int:
        value = super().load_acquire(address)
        self._fence()
        return value

    def store_release(self, address: int, value: int) -> None:
        self._fence()
        super().store_release(address, value)


@functools.cache
def ordered_access(machine: str = os.uname().machine) -> PlainAccess:
    if machine == "x86_64":
        return PlainAccess()
    try:
        return AtomicAccess()
    except (OSError, AttributeError):
        return FencedAccess()
