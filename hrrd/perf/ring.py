"""The ring buffer through which the kernel hands over records."""

from __future__ import annotations

import ctypes
import errno
import mmap
from collections.abc import Iterator

from hrrd.errors import PerfError
from hrrd.perf.abi import ControlPage
from hrrd.perf.decode import Decoder, Record
from hrrd.perf.event import Event
from hrrd.perf.ordering import ordered_access

_MAP_PROBLEMS = {
    errno.EPERM: "the locked-memory allowance is used up; choose a smaller ring, or raise ulimit -l "
    "(systemd: LimitMEMLOCK=) or the sysctl kernel.perf_event_mlock_kb",
    errno.EINVAL: "the size must be a power of two pages, an inherited event needs a CPU of its own, "
    "and a redirected event has no ring; change the size or the event",
    errno.ENOMEM: "the kernel is out of memory; choose a smaller ring",
}


class Ring:
    """Maps an event's ring of `pages` pages, a power of two. It can be given to `select` and `epoll`.

    When the ring is full the kernel drops records, and writes a `Lost` record once there is room again.
    """

    def __init__(self, event: Event, pages: int = 64) -> None:
        self.event = event
        self.size = pages * mmap.PAGESIZE
        try:
            self._map = mmap.mmap(event.fileno(), mmap.PAGESIZE + self.size)
        except OSError as error:
            code = error.errno or errno.EIO
            problem = _MAP_PROBLEMS.get(code, error.strerror)
            raise PerfError(code, f"cannot map a {self.size // 1024} KiB ring: {problem}") from None
        control = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._head_address = control + ControlPage.data_head.offset
        self._tail_address = control + ControlPage.data_tail.offset
        self._data = memoryview(self._map)[mmap.PAGESIZE :]
        self._access = ordered_access()
        self._tail = self._access.load_acquire(self._tail_address)

    def fileno(self) -> int:
        return self.event.fileno()

    @property
    def position(self) -> int:
        """Where in the data area the oldest record starts."""
        return self._tail % self.size

    def peek(self) -> tuple[memoryview, int]:
        """The whole data area, and how many bytes wait in it from `position` on. They may wrap round its end."""
        self._check_open()
        return self._data, self._access.load_acquire(self._head_address) - self._tail

    def consume(self, length: int) -> None:
        """Let the kernel overwrite bytes that `peek` announced."""
        self._check_open()
        self._tail += length
        self._access.store_release(self._tail_address, self._tail)

    def read(self) -> bytes:
        """Take every whole record out of the ring, undecoded."""
        area, length = self.peek()
        if not length:
            return b""
        data = bytes(area[self.position : self.position + length])
        if len(data) < length:  # the rest wrapped round, perhaps in the middle of a record
            data += area[: length - len(data)]
        self.consume(length)
        return data

    def records(self, decoder: Decoder | None = None) -> Iterator[Record]:
        """Take every record out of the ring. Give a decoder if they come from other, redirected events."""
        return (decoder or Decoder(self.event.attr)).records(self.read())

    def close(self) -> None:
        self._data.release()
        self._map.close()

    def __enter__(self) -> Ring:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._map.closed:  # the control page's address would dangle
            raise ValueError("the ring is closed")
