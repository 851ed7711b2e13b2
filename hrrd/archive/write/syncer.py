"""Flushes files to the disk on a thread of its own, so that a slow disk delays no write."""

from __future__ import annotations

import contextlib
import errno
import os
import queue
import threading
from collections.abc import Callable

from hrrd.archive.files.disk_thread import DiskThread

OnFailure = Callable[[OSError], None]
_MAX_JOBS = 32  # each holds a descriptor


class Syncer:
    """Owns the thread that calls fsync, which starts with the first job."""

    def __init__(self, name: str = "sync") -> None:
        self._jobs: queue.SimpleQueue[tuple[int, OnFailure] | None] = queue.SimpleQueue()
        self._thread = DiskThread(name, self._run)
        self._starting = threading.Lock()
        self._has_started = False

    def is_hung(self) -> bool:
        return self._has_started and self._thread.is_hung()

    def sync_and_close(self, fd: int, on_failure: OnFailure) -> bool:
        """Take a descriptor over. False if the disk is so far behind that the file is left to the kernel."""
        if self._jobs.qsize() >= _MAX_JOBS:
            with contextlib.suppress(OSError):
                os.close(fd)
            return False
        self._jobs.put((fd, on_failure))
        with self._starting:
            if not self._has_started:
                self._thread.start()
                self._has_started = True
        return True

    def close(self) -> bool:
        """False if the disk hangs."""
        self._jobs.put(None)
        return not self._has_started or self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            fd, on_failure = job
            try:
                with self._thread.step():
                    try:
                        os.fsync(fd)
                    finally:
                        os.close(fd)
            except OSError as error:
                if error.errno != errno.EINVAL:  # which only means that this filesystem has nothing to flush
                    on_failure(error)
