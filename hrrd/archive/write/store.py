"""The archive as a capture sees it. All file work happens on other threads, so no call here waits for a disk."""

from __future__ import annotations

import heapq
import logging
import os

from hrrd.archive.files.base import BaseFolder
from hrrd.archive.files.folder import NO_SPACE, Folder
from hrrd.archive.format import layout
from hrrd.archive.retention.housekeeper import Housekeeper
from hrrd.archive.retention.policy import Budget
from hrrd.archive.write.hrr_copy import HrrAccess
from hrrd.archive.write.process_queue import ProcessQueue, StoreServices
from hrrd.archive.write.scheduler import WriteScheduler
from hrrd.archive.write.syncer import Syncer
from hrrd.archive.write.tally import StoreTally
from hrrd.archive.write.trouble import ProblemLog
from hrrd.archive.write.writer import WriterOptions
from hrrd.errors import ArchiveError
from hrrd.host.blocking_reads import BlockingReads
from hrrd.records import Batch, CaptureInfo, Note, ProcessInfo, SourceStatus

log = logging.getLogger(__name__)

DEFAULT_MEMORY_BYTES = 256 << 20
_QUEUE_BYTES = 8 << 10
_BEHIND_AFTER_S = 10
_HRR_PATIENCE_S = 0.1
_HUNG = "the disk does not answer"
_TOO_MUCH = "a process made data faster than it could be written"


def _open_base(path: str) -> Folder:
    """Fails at once where nothing could ever be written. A full disk may pass, so that is let through."""
    base = None
    try:
        base = Folder.open(path, create=True)
        probe = f"{layout.MANIFEST}.{os.urandom(3).hex()}.tmp"
        os.close(base.create(probe))
        base.unlink(probe)
    except OSError as error:
        if base is None or error.errno not in NO_SPACE:
            if base:
                base.close()
            raise ArchiveError(f"Capture disabled: {path}: {error.strerror}; choose another folder with -o") from None
    return base


class Store:
    """Writes the archives of many processes to one base folder, on threads of its own.

    Without a budget, nothing is ever removed.
    """

    def __init__(self, path: str, options: WriterOptions | None = None, budget: Budget | None = None) -> None:
        self.path = path
        options, base = options or WriterOptions(), BaseFolder(_open_base(path), path)
        hrr = HrrAccess(BlockingReads(_HRR_PATIENCE_S, 2 * _HRR_PATIENCE_S), Syncer("hrr-sync"))
        self._tally, self._syncer = StoreTally(), Syncer()
        self._services = StoreServices(self._tally, ProblemLog(path), self._syncer, hrr)
        self._housekeeper = Housekeeper(base.for_another_thread(), budget, options.reserve)
        self._scheduler = WriteScheduler(base, options, self._housekeeper, self._services.log)
        self.set_memory_limit(DEFAULT_MEMORY_BYTES)

    @property
    def status(self) -> SourceStatus:
        """It is `failed` whenever data is not reaching the disk, and for half a minute after a loss."""
        reason = self._scheduler.problem
        if self._is_hung():
            reason = f"{self.path}: {_HUNG}"
            self._services.log.note_once(f"Writing is held up: {reason}")
        elif not reason and (loss := self._tally.recent_loss):
            reason = f"data was dropped in the last half minute: {loss}"
        elif not reason and self._is_behind():
            reason = f"writing is more than {_BEHIND_AFTER_S} s behind"
        return SourceStatus("archive", "failed", reason) if reason else SourceStatus("archive", "working")

    @property
    def failures(self) -> int:
        """The captures that ended unwritten, or that could not be written for half a minute with room on the disk."""
        return self._tally.failures

    @property
    def dropped_samples(self) -> int:
        return self._tally.dropped_samples

    @property
    def bytes_written(self) -> int:
        return self._scheduler.bytes_written

    @property
    def used_bytes(self) -> int | None:
        """What counts against the budget, as last measured."""
        return self._housekeeper.used_bytes

    @property
    def memory_bytes(self) -> int:
        """An estimate of what counts against the memory limit."""
        return self._waiting_bytes() + self._scheduler.encoder_bytes

    def set_budget(self, budget: Budget) -> None:
        self._housekeeper.set_budget(budget)

    def set_memory_limit(self, limit_bytes: int) -> None:
        """The rows that wait and the encoders get the same share. A quarter is left for the allocator's overhead."""
        self._max_waiting_bytes = limit_bytes * 3 // 8
        self._scheduler.limit_encoders(limit_bytes * 3 // 8)

    def open(self, process: ProcessInfo, capture: CaptureInfo, start_ns: int) -> ProcessQueue:
        queue = ProcessQueue(process, capture, start_ns, self._services)
        self._scheduler.add(queue)
        return queue

    def put(self, queue: ProcessQueue, batch: Batch) -> None:
        queue.backlog.put(batch)
        if self._waiting_bytes() > self._max_waiting_bytes:
            self._make_room()

    def finish(self, queue: ProcessQueue, end: Note) -> None:
        queue.close(end)

    def wake(self) -> None:
        """Start on what has been put; until then it waits, so that one round of work serves many processes."""
        self._scheduler.wake()

    def close(self) -> None:
        """Write everything out, unless the disk hangs. Every queue must have been finished."""
        disk_answers = self._scheduler.close()
        for queue in self._scheduler.queues():
            queue.abandon("an internal error" if disk_answers else _HUNG)
        if not (disk_answers and self._syncer.close() and self._housekeeper.close()):
            log.warning("Not waiting any longer for %s: %s", self.path, _HUNG)
        self._services.hrr.syncer.close()
        self._services.hrr.calls.close()

    def _is_hung(self) -> bool:
        return self._scheduler.is_hung() or self._syncer.is_hung()

    def _is_behind(self) -> bool:
        return any(queue.backlog.age_s > _BEHIND_AFTER_S for queue in self._scheduler.queues() if queue.backlog.size)

    def _waiting_bytes(self) -> int:
        return self._tally.waiting_bytes + _QUEUE_BYTES * self._scheduler.queue_count

    def _make_room(self) -> None:
        """Whoever has most waiting loses its oldest. It frees a little extra, so as not to run for each batch."""
        queues, wanted = self._scheduler.queues(), self._max_waiting_bytes * 15 // 16
        fallback = _HUNG if self._scheduler.is_hung() else _TOO_MUCH
        largest = [(-_weight(queue), at) for at, queue in enumerate(queues)]
        heapq.heapify(largest)
        while largest and self._waiting_bytes() > wanted:
            at = heapq.heappop(largest)[1]
            queue, problem = queues[at], queues[at].problem
            reason = problem.cause if problem else fallback
            if queue.backlog.drop_oldest(reason):
                heapq.heappush(largest, (-_weight(queue), at))
            elif problem or fallback == _HUNG:
                queue.give_up_if_idle(reason)
                self._scheduler.remove_if_done(queue)


def _weight(queue: ProcessQueue) -> int:
    return queue.backlog.size + _QUEUE_BYTES * queue.is_closed
