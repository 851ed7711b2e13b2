"""Opens and closes files whose paths, kinds and filesystems a process has chosen."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import queue
import stat

from hrrd.host.blocking_reads import MAX_BLOCKED, BlockingReads
from hrrd.host.threads import start_supervised

_PATIENCE_S = 0.2


class _File(io.FileIO):
    """An open binary. It is meant to close with its last reference, which lets threads share it without a lock.

    That can be on any thread, and a close waits for the server of a FUSE mount, so it is left to another.
    """

    def __init__(self, fd: int) -> None:
        self._fd, self._to_close = fd, _queue_to_close()
        super().__init__(fd, closefd=False)

    def __del__(self) -> None:
        self._to_close.put(self._fd)


@functools.cache
def _queue_to_close() -> queue.SimpleQueue[int]:
    fds: queue.SimpleQueue[int] = queue.SimpleQueue()
    reads = BlockingReads(_PATIENCE_S)

    def close_all() -> None:
        while True:
            fd = fds.get()
            with contextlib.suppress(OSError):
                if reads.blocked_count < MAX_BLOCKED:
                    reads.call(None, functools.partial(os.close, fd))
                else:
                    os.close(fd)

    start_supervised("close", close_all)
    return fds


def open_regular(path: bytes, flags: int = 0) -> io.FileIO:
    """Never opens a device or a FIFO, which could have effects or block."""
    handle = os.open(path, os.O_PATH | os.O_CLOEXEC | flags)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(errno.EINVAL, "not a regular file")
        return _File(os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK))
    finally:
        os.close(handle)
