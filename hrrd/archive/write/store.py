"""The archive as a capture sees it. All file work happens on other threads, so no call here waits for a disk."""

from __future__ import annotations

import logging
import os
import threading
import time
from dataclasses import replace

from hrrd.archive.files.folder import NO_SPACE, Folder, describe
from hrrd.archive.files.space import disk_size
from hrrd.archive.format import layout
from hrrd.archive.retention.housekeeper import Housekeeper
from hrrd.archive.retention.policy import Budget
from hrrd.archive.write.process_queue import ProcessQueue
from hrrd.archive.write.syncer import Syncer
from hrrd.archive.write.writer import WriterOptions
from hrrd.errors import ArchiveError
from hrrd.host.threads import start_thread
from hrrd.records import Batch, CaptureInfo, Note, ProcessInfo, SourceStatus

log = logging.getLogger(__name__)

MAX_WAITING_ROWS = 100_000  # about 30 MB
_URGENT_INTERVAL_S = 0.05
_IDLE_INTERVAL_S = 2.0
_MIN_SEGMENT_BYTES = 16 << 10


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
    """Writes the archives of many processes to one base folder, on a thread of its own.

    Without a budget, nothing is ever removed.
    """

    def __init__(self, path: str, options: WriterOptions | None = None, budget: Budget | None = None) -> None:
        self.path = path
        self.failures = 0
        self.dropped_samples = 0
        self.bytes_written = 0
        self._options = options or WriterOptions()
        self._base = _open_base(path)
        self._disk_bytes = disk_size(self._base) or 2**63
        self._syncer = Syncer()
        self._housekeeper = Housekeeper(self._base, budget, self._options.reserve)
        self._queues: dict[ProcessQueue, None] = {}
        self._folder_owners: dict[int, ProcessQueue] = {}
        self._waiting_rows = 0
        self._no_space: str | None = None
        self._closing = False
        self._wake = threading.Event()
        self._thread = start_thread("archive", self._run)

    @property
    def status(self) -> SourceStatus:
        return (
            SourceStatus("archive", "failed", self._no_space) if self._no_space else SourceStatus("archive", "working")
        )

    @property
    def used_bytes(self) -> int | None:
        """What counts against the budget, as last measured."""
        return self._housekeeper.used_bytes

    def set_budget(self, budget: Budget) -> None:
        self._housekeeper.set_budget(budget)

    def open(self, process: ProcessInfo, capture: CaptureInfo, start_ns: int) -> ProcessQueue:
        queue = ProcessQueue(process, capture, start_ns)
        self._queues[queue] = None
        return queue

    def put(self, queue: ProcessQueue, batch: Batch) -> None:
        has_room = self._waiting_rows < MAX_WAITING_ROWS
        queue.put(batch, has_room=has_room)
        if has_room:
            self._waiting_rows += len(batch)
        else:
            self.dropped_samples += len(batch.samples) + len(batch.python_samples) + len(batch.waits)

    def finish(self, queue: ProcessQueue, end: Note) -> None:
        queue.close(end)

    def wake(self) -> None:
        """Start on what has been put; until then it waits, so that one round of work serves many processes."""
        self._wake.set()

    def close(self) -> None:
        """Write everything out. Every queue must have been finished."""
        self._closing = True
        self._wake.set()
        self._thread.join()
        self._syncer.close()
        self._housekeeper.close()
        self._base.close()

    def _run(self) -> None:
        urgent: list[ProcessQueue] = []
        next_round_s = time.monotonic() + _IDLE_INTERVAL_S
        while not self._closing or self._queues:
            woken = self._wake.wait(_URGENT_INTERVAL_S if urgent or self._closing else _IDLE_INTERVAL_S)
            if woken or self._closing or time.monotonic() >= next_round_s:
                self._wake.clear()
                next_round_s = time.monotonic() + _IDLE_INTERVAL_S
                urgent = self._round(list(self._queues))
            else:
                urgent = self._round(urgent)

    def _round(self, queues: list[ProcessQueue]) -> list[ProcessQueue]:
        """Serve some queues, and give those that should not wait for the next round."""
        options, before = self._fitted_options(), self.bytes_written
        problems = [problem for queue in queues if (problem := self._service(queue, options))]
        self._waiting_rows = sum([queue.waiting_rows for queue in list(self._queues)])
        self._housekeeper.notice(self.bytes_written - before, pressing=bool(problems) and not self._no_space)
        if problems and not self._no_space:
            log.warning("Writing paused until there is room: %s", problems[0])
        elif self._no_space and not problems and not self._closing:
            log.warning("Writing resumed in %s", self.path)
        self._no_space = problems[0] if problems else None
        return [] if problems else [queue for queue in queues if queue.is_urgent]

    def _fitted_options(self) -> WriterOptions:
        """Only sealed segments can be pruned, so those being written must stay a small part of each budget."""
        budget, options = self._housekeeper.budget, self._options
        if budget is None:
            return options
        max_bytes = min(budget.max_bytes or self._disk_bytes, self._disk_bytes)
        size = min(options.segment_bytes, max(_MIN_SEGMENT_BYTES, max_bytes // max(32, 4 * len(self._queues))))
        age_ns = min(options.segment_ns, max(10**9, (budget.max_age_ns or 2**63) // 8))
        if (size, age_ns) == (options.segment_bytes, options.segment_ns):
            return options
        return replace(options, segment_bytes=size, segment_ns=age_ns)

    def _service(self, queue: ProcessQueue, options: WriterOptions) -> str | None:
        """Gives the problem if the queue is waiting for space."""
        pid, before = queue.process.id.pid, queue.bytes_written
        folder_owner = self._folder_owners.setdefault(pid, queue)
        if folder_owner is not queue and folder_owner.is_closed:  # the pid's last owner still has the folder
            folder_owner.stop_waiting()
            return folder_owner.problem
        try:
            queue.service(self._base, options, self._syncer)
        except Exception as error:  # a fault in one capture must not stop the others
            log.debug("Unexpected failure", exc_info=True)
            queue.give_up(describe(error) if isinstance(error, OSError) else f"internal error: {error!r}")
        hopeless = self._closing or (queue.is_closed and self._waiting_rows >= MAX_WAITING_ROWS)
        if queue.problem and not queue.is_done and hopeless:
            queue.give_up()
        self.bytes_written += queue.bytes_written - before
        if not queue.is_done:
            return queue.problem
        if queue.problem is not None:
            self.failures += 1
        del self._queues[queue]
        if folder_owner is queue:
            del self._folder_owners[pid]
        self._housekeeper.notice(index_changed=True)
        return None
