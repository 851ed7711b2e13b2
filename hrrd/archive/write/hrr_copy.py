"""Watches for HRR to start capturing a process, and from then on copies its batches into that capture."""

from __future__ import annotations

import contextlib
import errno
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from hrrd.archive.files.folder import describe
from hrrd.archive.write.backlog import Backlog
from hrrd.archive.write.hrr_folder import NO_MARKER, HrrFolder, HrrSearch
from hrrd.archive.write.syncer import Syncer
from hrrd.archive.write.tally import StoreTally
from hrrd.archive.write.writer import WriterOptions
from hrrd.host.blocking_reads import BlockedError, BlockingReads
from hrrd.host.faults import report_fault
from hrrd.host.threads import start_thread
from hrrd.records import Batch, CaptureInfo, Note, ProcessInfo

log = logging.getLogger(__name__)

_EAGER_S = 5.0  # a short program's marker comes and goes between two rounds
_SETTLE_S = 1.0  # HRR makes its folder before its marker, and a reader holds a lock for an instant
_END_PATIENCE_S = 2.0
_MAX_WAITING_BYTES = 4 << 20
_BLOCKED = "its filesystem does not answer"


class HrrAccess(NamedTuple):
    """The threads on which HRR's captures are used. A target chooses their filesystem, which may hang."""

    calls: BlockingReads
    syncer: Syncer


class HrrCopy:
    """Writes a second copy of a process's data inside HRR's capture of it.

    No failure here reaches the process's own archive, other than as a note. A call that blocks is left behind, and
    the work goes on from there if it ever returns.
    """

    def __init__(self, process: ProcessInfo, capture: CaptureInfo, access: HrrAccess) -> None:
        self.path: str | None = None
        self.cpu_ns = 0
        self._process, self._capture, self._access = process, capture, access
        self._hrr_folder: HrrFolder | None = None
        self._backlog = Backlog(StoreTally())  # what a copy loses is not lost
        self._notes: deque[Note] = deque()
        self._in_call = threading.Lock()
        self._eager_until_s = self._settled_s = self._end_deadline_s = 0.0
        self._is_over = self._has_complained = False

    @property
    def is_eager(self) -> bool:
        return not self.path and not self._has_complained and time.monotonic() < self._eager_until_s

    @property
    def memory_bytes(self) -> int:
        hrr_folder = self._hrr_folder
        return hrr_folder.writer.memory_bytes + self._backlog.size if hrr_folder else 0

    def free_memory(self) -> None:
        """Takes effect at the next `copy`."""
        if hrr_folder := self._hrr_folder:
            hrr_folder.writer.free_memory()

    def take_notes(self) -> list[Note]:
        """For the process's own archive."""
        return [self._notes.popleft() for _ in range(len(self._notes))]

    def copy(
        self, batches: list[Batch], search: HrrSearch | None, process: ProcessInfo, options: WriterOptions
    ) -> None:
        self._process = process
        if search is None or self._is_over:
            for batch in batches:
                self._capture = batch.capture or self._capture
            return
        self._eager_until_s = self._eager_until_s or time.monotonic() + _EAGER_S
        for batch in batches:
            self._backlog.put(batch)
        if not self._call(lambda: self._copy(search, options)) and not self._hrr_folder:
            self._take_batches()
        while self._backlog.size > _MAX_WAITING_BYTES and self._backlog.drop_oldest(_BLOCKED):
            pass

    def finish(self, end: Note) -> bool:
        """False if it should be called again."""
        if self._hrr_folder and not self._is_over and not self._call(lambda: self._finish(end)):
            self._end_deadline_s = self._end_deadline_s or time.monotonic() + _END_PATIENCE_S
            if time.monotonic() < self._end_deadline_s:
                return False
        self.abort()
        return True

    def abort(self) -> None:
        was_over, self._is_over = self._is_over, True
        if self._hrr_folder and not was_over and not self._call(self._let_go):
            start_thread("hrr", lambda: self._run(self._let_go))  # it waits for the call that has blocked

    def _call(self, work: Callable[[], None]) -> bool:
        """False if it is blocked. A workload's processes share their mounts, so one blocked search stands for all."""
        if self._in_call.locked():
            return False
        process = self._process
        try:
            self._access.calls.call(
                self if self._hrr_folder else process.workload, lambda: self._run(work), lambda: process.uid
            )
        except BlockedError:
            return False
        return True

    def _run(self, work: Callable[[], None]) -> None:
        with self._in_call:
            started_ns = time.thread_time_ns()
            try:
                work()
            except OSError as error:
                self._fail(error)
            except Exception as error:
                self._is_over = True
                report_fault("writing into HRR's capture", error)
            finally:
                if self._is_over:
                    self._let_go()
                self.cpu_ns += time.thread_time_ns() - started_ns

    def _copy(self, search: HrrSearch, options: WriterOptions) -> None:
        if self._hrr_folder is None:
            try:
                self._hrr_folder = HrrFolder.join(search, self._process, self._capture, options, self._access.syncer)
            finally:
                if self._hrr_folder is None:
                    self._take_batches()
            if self._hrr_folder is None:
                self._settled_s = 0.0
                return
            self.path = self._hrr_folder.path
            log.info("Joined HRR's capture in %s", self.path)
        if self._hrr_folder.is_active():
            self._hrr_folder.write(self._take_batches(), self._process)
        else:
            self._finish(Note(time.monotonic_ns(), "end", {"reason": "detached"}))

    def _take_batches(self) -> list[Batch]:
        batches = []
        while (batch := self._backlog.take()) is not None:
            self._capture = batch.capture or self._capture
            batches.append(batch)
        return batches

    def _finish(self, end: Note) -> None:
        if self._hrr_folder:
            self._hrr_folder.finish(self._take_batches(), end)
        self._hrr_folder, self._is_over = None, True

    def _let_go(self) -> None:
        hrr_folder, self._hrr_folder = self._hrr_folder, None
        self._backlog.discard(_BLOCKED)
        if hrr_folder:
            with contextlib.suppress(OSError):
                hrr_folder.abort()

    def _fail(self, error: OSError) -> None:
        """A join that was refused is tried again, as the process may change its user; it is reported once."""
        if self._hrr_folder:
            self._is_over = True
        elif self._has_complained:
            return
        elif error.errno in (NO_MARKER, errno.EWOULDBLOCK):
            self._settled_s = self._settled_s or time.monotonic() + _SETTLE_S
            if time.monotonic() < self._settled_s:
                return
        self._has_complained = True
        log.warning("Not writing into HRR's capture, only into hrrd's own archive: %s", describe(error))
        details = {"source": "hrr", "state": "failed", "reason": describe(error)}
        self._notes.append(Note(time.monotonic_ns(), "source", details))
