"""One process's way into the archive: what waits to be written, and what happens when it cannot be."""

from __future__ import annotations

import errno
import logging
import threading
import time
from dataclasses import dataclass, field, replace

from hrrd.archive.files import blobs
from hrrd.archive.files.folder import NO_SPACE, Folder, describe
from hrrd.archive.format import layout
from hrrd.archive.write.hrr_copy import HrrCopy
from hrrd.archive.write.hrr_folder import HrrSearch
from hrrd.archive.write.syncer import Syncer
from hrrd.archive.write.writer import NAMES_PATIENCE_NS, ProcessWriter, WriterOptions
from hrrd.records import Batch, CaptureInfo, Counts, Note, ProcessInfo, Thread, gap

log = logging.getLogger(__name__)

_LOCK_PATIENCE_S = 1.0
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_MAX_SPARED = 1024
_ROWS_FOR_ITSELF = 50


@dataclass
class _Dropped:
    """What is left of the batches that there was no room for: their extent, their counter totals, their notes."""

    first_ns: int
    capture: CaptureInfo
    last_ns: int = 0
    samples: int = 0
    counts: dict[Thread, Counts] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)

    def add(self, batch: Batch) -> None:
        self.capture = batch.capture or self.capture
        self.last_ns = max(self.last_ns, batch.time_range()[1] if batch else 0)
        self.samples += len(batch.samples) + len(batch.python_samples) + len(batch.waits)
        self.notes += batch.notes[: _MAX_SPARED - len(self.notes)]
        for row in batch.counts:
            if old := self.counts.get(row.thread):
                self.counts[row.thread] = old.merged(row)
            elif len(self.counts) < _MAX_SPARED:
                self.counts[row.thread] = row

    def as_batch(self) -> Batch:
        missing = gap(self.first_ns, self.last_ns, "the disk was full or too slow", self.samples)
        return Batch(counts=list(self.counts.values()), notes=[*self.notes, missing], capture=self.capture)


class ProcessQueue:
    """Carries one process's batches from the capture to its writer.

    The methods up to `close` are for the capture, and never wait for the disk. The rest are for the store's thread.
    """

    def __init__(self, process: ProcessInfo, capture: CaptureInfo, start_ns: int) -> None:
        self.process, self._first_capture, self._start_ns = process, capture, start_ns
        self._hrr: HrrSearch | None = None
        self.bytes_written = 0
        self.is_done = False
        self.problem: str | None = None
        self._latest_capture = capture
        self._lock = threading.Lock()
        self._batches: list[Batch] = []
        self._command_line: bytes | None = None
        self._command_line_blob: str | None = None
        self._dropped: _Dropped | None = None
        self._end: Note | None = None
        self._end_deadline_ns = 0
        self._lock_deadline_s = 0.0
        self._writer: ProcessWriter | None = None
        self._hrr_copy = HrrCopy(capture)

    @property
    def is_closed(self) -> bool:
        return self._end is not None

    @property
    def is_urgent(self) -> bool:
        """Whether to come back soon: to finish, to get the folder, or to catch HRR's marker."""
        return not self.is_done and (self.is_closed or self._writer is None or self._hrr_copy.is_eager)

    @property
    def waiting_rows(self) -> int:
        rows = sum(map(len, self._batches))
        return rows + _ROWS_FOR_ITSELF if self.is_closed else rows

    def put(self, batch: Batch, *, has_room: bool) -> None:
        with self._lock:
            if self.is_done:
                return
            capture = batch.capture or self._latest_capture
            if has_room or capture.counters != self._latest_capture.counters:
                self._queue_dropped()
            self._latest_capture = capture
            if has_room or not (batch or self._dropped):
                self._batches.append(batch)
            else:
                self._dropped = self._dropped or _Dropped(batch.time_range()[0], capture)
                self._dropped.add(batch)

    def describe(self, process: ProcessInfo, hrr: HrrSearch | None) -> None:
        """Without `hrr`, the places that were given before are still searched."""
        self.process, self._hrr = process, hrr or self._hrr

    def put_command_line(self, command_line: bytes) -> None:
        with self._lock:
            self._command_line = command_line[: blobs.MAX_BLOB_BYTES]

    def close(self, end: Note) -> None:
        with self._lock:
            self._queue_dropped()
            self._end, self._end_deadline_ns = end, time.monotonic_ns() + NAMES_PATIENCE_NS

    def _queue_dropped(self) -> None:
        if self._dropped:
            self._batches.append(self._dropped.as_batch())
            self._dropped = None

    def stop_waiting(self) -> None:
        """Finish without the names that have not come yet."""
        self._end_deadline_ns = 0

    def service(self, base: Folder, options: WriterOptions, syncer: Syncer) -> None:
        """Write what waits. Lack of space leaves `problem` set and is tried again; other failures are final."""
        try:
            if self._writer is None:
                name = layout.process_folder(self.process.id.pid)
                self._writer = ProcessWriter(
                    base, name, self.process, self._first_capture, self._start_ns, options, syncer
                )
            self._writer.options = options
            self._write(self._writer, syncer)
            self.problem = None
        except OSError as error:
            if error.errno == errno.EWOULDBLOCK and self._writer is None:  # pruning, or a writer that is going
                self._lock_deadline_s = self._lock_deadline_s or time.monotonic() + _LOCK_PATIENCE_S
                if time.monotonic() < self._lock_deadline_s:
                    return
            self.problem = describe(error, base.path)
            if error.errno not in NO_SPACE and not (self._writer and error.errno in _NO_DESCRIPTORS):
                self.give_up()

    def give_up(self, problem: str | None = None) -> None:
        """Stop for good, because of this problem or else the one that `service` has met."""
        self.problem = problem or self.problem
        log.warning("Capture %s: %s", "stopped" if self._writer else "disabled", self.problem)
        with self._lock:
            self.is_done, self._batches, self._dropped = True, [], None
        if self._writer:
            self._writer.abort()
        self._hrr_copy.abort()

    def _write(self, writer: ProcessWriter, syncer: Syncer) -> None:
        if self.problem:
            writer.flush()  # while this fails, the batches stay where they count against the limit
        with self._lock:
            self._queue_dropped()
            batches, self._batches = self._batches, []
            command_line, self._command_line = self._command_line, None
            end = self._end
        for batch in batches:
            writer.add(batch)
        if command_line:
            self._command_line_blob = writer.add_blob(command_line)
        process = self.process
        if note := self._hrr_copy.copy(batches, self._hrr, process, writer.options, syncer):
            writer.add(Batch(notes=[note]))
        if self._hrr_copy.path or self._command_line_blob:
            process = replace(process, hrr_path=self._hrr_copy.path, command_line=self._command_line_blob)
        writer.describe(process)
        try:
            writer.flush()
            if end and (not writer.awaits_names or time.monotonic_ns() > self._end_deadline_ns):
                self._hrr_copy.finish([], end)
                writer.finish(end)
                self.is_done = True
        finally:
            self.bytes_written = writer.bytes_written
