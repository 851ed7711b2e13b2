"""A cache of parsed tables that is bounded in bytes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

_ENTRY_BYTES = 16 << 10


class Sized(Protocol):
    """What the cache can hold: anything that knows its size."""

    @property
    def size_bytes(self) -> int: ...


T = TypeVar("T", bound=Sized)


class TableCache(Generic[T]):
    """Caches parsed tables within a budget of bytes.

    The entries that were used longest ago go first. The newest stays, however large it is.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        made = make()
        with self._lock:
            self._entries[key] = made
        self.trim()
        return made

    def trim(self) -> None:
        """Call it after an entry has grown."""
        with self._lock:
            total = sum(entry.size_bytes + _ENTRY_BYTES for entry in self._entries.values())
            while total > self._limit_bytes and len(self._entries) > 1:
                total -= self._entries.popitem(last=False)[1].size_bytes + _ENTRY_BYTES
