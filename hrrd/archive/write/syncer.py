"""Flushes files to the disk on a thread of its own, so that a slow disk delays no write."""

from __future__ import annotations

import contextlib
import errno
import os
import queue
from collections.abc import Callable

from hrrd.host.threads import start_thread

OnFailure = Callable[[OSError], None]


class Syncer:
    """Owns the thread that calls fsync."""

    def __init__(self) -> None:
        # Each waiting job holds a descriptor, so the queue is short.
        self._jobs: queue.Queue[tuple[int, OnFailure] | None] = queue.Queue(32)
        self._thread = start_thread("sync", self._run)

    def sync_and_close(self, fd: int, on_failure: OnFailure) -> bool:
        """Take a descriptor over. False if the disk is so far behind that the file is left to the kernel."""
        try:
            self._jobs.put_nowait((fd, on_failure))
        except queue.Full:
            with contextlib.suppress(OSError):
                os.close(fd)
            return False
        return True

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            fd, on_failure = job
            try:
                try:
                    os.fsync(fd)
                finally:
                    os.close(fd)
            except OSError as error:
                if error.errno != errno.EINVAL:  # which only means that this filesystem has nothing to flush
                    on_failure(error)
