"""Flushes files to the disk on a thread of its own, so that a slow disk delays no write."""

from __future__ import annotations

import contextlib
import errno
import os
import queue
import threading
from collections.abc import Callable

OnFailure = Callable[[OSError], None]


class Syncer:
    def __init__(self) -> None:
        # Each waiting job holds a descriptor, so the queue is short.
        self._jobs: queue.Queue[tuple[int, OnFailure] | None] = queue.Queue(32)
        self._thread = threading.Thread(target=self._run, name="sync", daemon=True)
        self._thread.start()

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
