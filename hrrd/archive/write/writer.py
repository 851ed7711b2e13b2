"""Writes one process's folder."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple

from hrrd.archive.files import blobs
from hrrd.archive.files.folder import Folder
from hrrd.archive.files.space import Reserve
from hrrd.archive.format import framing, layout
from hrrd.archive.format.encoder import SegmentEncoder, split
from hrrd.archive.format.head import Head, wall_offset_ns
from hrrd.archive.format.summary import Summary
from hrrd.archive.write.events_file import EventsFile, close_at
from hrrd.archive.write.resume import abandon, claim_folder, create_marker, seal
from hrrd.archive.write.syncer import Syncer
from hrrd.records import Batch, CaptureInfo, Note, ProcessInfo, gap

SYNC_INTERVAL_NS = 30 * 10**9
NAMES_PATIENCE_NS = 20 * 10**9
MAX_SEGMENT_TARGET = 4 << 20
_CLOCK_STEP_NS = 10**9
_FOLDER_BYTES = 32 << 10


@dataclass(frozen=True)
class WriterOptions:
    """The settings that all the writers of one store share."""

    segment_bytes: int = MAX_SEGMENT_TARGET
    segment_ns: int = 3600 * 10**9
    reserve: Reserve = Reserve()  # noqa: RUF009 (it is frozen)
    hrr_version: int = framing.HRR_VERSION


class _SegmentAwaitingNames(NamedTuple):
    """A segment that was sealed before all its functions had names."""

    name: str
    encoder: SegmentEncoder
    file: EventsFile
    deadline_ns: int


def _absence(earlier: Summary | None, start_ns: int) -> Batch:
    """The gap since an earlier writer of the same process left off."""
    if earlier is None:
        return Batch()
    stopped = earlier.end is not None and earlier.end["reason"] != "interrupted"
    reason = "the recorder was stopped" if stopped else "the recorder died"
    return Batch(notes=[gap(earlier.last_ns, max(earlier.last_ns, start_ns), reason)])


class ProcessWriter:
    """Writes one process's segments, manifest and markers.

    Every method may raise OSError. After one for lack of space nothing is lost: call `flush` again later.
    """

    def __init__(
        self,
        parent: Folder,
        name: str,
        process: ProcessInfo,
        capture: CaptureInfo,
        start_ns: int,
        options: WriterOptions,
        syncer: Syncer,
    ) -> None:
        self.options = options
        self._process, self._capture, self._syncer = process, capture, syncer
        self._waiting: deque[Batch] = deque()
        self._unnamed: list[_SegmentAwaitingNames] = []
        self._sealed_bytes = self._synced_size = 0
        self._synced_ns = time.monotonic_ns()
        self._unsynced_folders = ["..", "."]  # a new name reaches the disk only with the folder that holds it
        self._sealing = self._incomplete = False
        self._end: Note | None = None
        self._sync_error: OSError | None = None
        options.reserve.check(parent, _FOLDER_BYTES)
        claim = claim_folder(parent, name, process.id)
        self.folder = claim.folder
        self._has_blobs = not claim.is_new
        self._first_ns = claim.earlier.first_ns if claim.earlier else start_ns
        try:
            self._start_segment()
            try:
                self._file.write(
                    self._encoder.start(start_ns) + self._encoder.encode(_absence(claim.earlier, start_ns))
                )
                create_marker(self.folder, process.id)
            except OSError:
                os.close(self._file.fd)
                self.folder.unlink(layout.EVENTS)
                raise
        except OSError:
            abandon(parent, name, self.folder, claim.is_new)
            raise
        self._checkpoint()

    @property
    def awaits_names(self) -> bool:
        return self._encoder.awaits_names or bool(self._unnamed)

    @property
    def bytes_written(self) -> int:
        return self._sealed_bytes + self._file.size

    def add(self, batch: Batch) -> None:
        """Queue a batch for `flush`."""
        self._waiting.extend(split(batch))

    def add_blob(self, data: bytes) -> str:
        """Gives the blob's name. One that cannot be stored leaves the archive incomplete, but does not stop it."""
        name, self._has_blobs = blobs.blob_hash(data), True
        try:
            self._incomplete |= not blobs.write_blob(self.folder, name, data)
        except OSError:
            self._incomplete = True
        return name

    def describe(self, process: ProcessInfo) -> None:
        """Take note of a new name or label."""
        self._process = process

    def flush(self) -> None:
        """Write all that is queued, and any names that have arrived."""
        if self._sync_error:
            raise self._sync_error
        self._file.write([])
        if self._end:
            return
        now_ns = time.monotonic_ns()
        self._seal_if_due(now_ns)
        if self._process is not self._encoder.head.process:
            self._redescribe(replace(self._encoder.head, process=self._process))
        if not self._waiting and self._encoder.awaits_names:
            self._file.write(self._encoder.encode(Batch()))
        while self._waiting:
            if capture := self._waiting[0].capture:
                self._capture = capture
                if not self._encoder.has_data:
                    self._redescribe(replace(self._encoder.head, capture=capture))
                elif capture != self._encoder.head.capture:
                    self._seal(now_ns)
            self._file.write(self._encoder.encode(self._waiting.popleft()))
            if self._waiting:
                self._seal_if_due(now_ns)
        if self._unnamed:
            self._add_late_names(now_ns)
        if now_ns - self._synced_ns >= SYNC_INTERVAL_NS and self._file.size != self._synced_size:
            with contextlib.suppress(OSError):
                self._sync(os.dup(self._file.fd))

    def finish(self, end: Note) -> None:
        """End the capture in order. If that fails, call it again or call `abort`."""
        if not self._end:
            self.flush()
            self._add_late_names(None)
            self._end = end
            self._file.write(self._encoder.encode(Batch(notes=[end])) + self._encoder.finish())
        self._file.write([])
        try:
            os.close(os.dup(self._file.fd))  # network filesystems report a failed write at any close
        except OSError as error:
            raise self._lost(error) from None
        if not self._incomplete:
            self._file.write_eof(self._encoder.last_ns)
        self._release()

    def abort(self) -> None:
        """Let the folder go, marked incomplete."""
        self._incomplete = True
        self._release()

    def let_go(self) -> None:
        """Stop without changing a byte."""
        if self._file.fd >= 0:
            self._sync(self._file.take_descriptor())
        self.folder.close()

    def _release(self) -> None:
        if self.folder.fd < 0:
            return
        self._describe_in(layout.MANIFEST, self._summary(complete=not self._incomplete).manifest())
        for name in (layout.WRITER_STATE, layout.ACTIVE):
            with contextlib.suppress(OSError):
                self.folder.check_replaceable(name)
                self.folder.unlink(name)
        self.let_go()

    def _redescribe(self, head: Head) -> None:
        if head == self._encoder.head:
            self._encoder.head = head
            return
        self._file.write(self._encoder.start(self._encoder.last_ns, head))
        self._checkpoint()

    def _start_segment(self) -> None:
        self._file = EventsFile(self.folder, self.options.reserve, self.options.hrr_version)
        self._encoder = SegmentEncoder(Head(self._process, self._capture, wall_offset_ns()))
        self._started_ns = time.monotonic_ns()

    def _seal_if_due(self, now_ns: int) -> None:
        encoder, options = self._encoder, self.options
        if self._sealing or (
            encoder.has_data
            and (
                self._file.size >= min(options.segment_bytes, MAX_SEGMENT_TARGET)
                or now_ns - self._started_ns >= options.segment_ns
                or encoder.fullness >= 1
                or abs(wall_offset_ns() - encoder.head.wall_offset_ns) > _CLOCK_STEP_NS
            )
        ):
            self._seal(now_ns)

    def _seal(self, now_ns: int) -> None:
        """Each step may fail for lack of space, and is then taken up where it stopped."""
        encoder, file = self._encoder, self._file
        if not self._sealing:
            self._sealing = True
            file.write(encoder.finish())
        if file.fd >= 0:
            file.write_eof(encoder.last_ns)
            self._first_ns = min(self._first_ns, encoder.first_ns)
            self._sync(file.take_descriptor())
        if self.folder.stat(layout.EVENTS):
            name = seal(self.folder, encoder.first_ns, encoder.last_ns, encoder.head.wall_offset_ns)
            self._unsynced_folders = sorted({*self._unsynced_folders, layout.SEGMENTS, "."})
            if encoder.awaits_names:
                self._unnamed.append(_SegmentAwaitingNames(name, encoder, file, now_ns + NAMES_PATIENCE_NS))
        self._start_segment()
        self._sealed_bytes += file.size
        self._sealing, self._synced_size = False, 0
        try:
            self._file.write(self._encoder.start(encoder.last_ns))
        finally:
            self._checkpoint()

    def _add_late_names(self, now_ns: int | None) -> None:
        """Complete the sealed segments whose names have come. With None, or past their time, take what there is."""
        for late in list(self._unnamed):
            if now_ns is None or now_ns >= late.deadline_ns or late.encoder.has_all_names():
                self._unnamed.remove(late)
                with contextlib.suppress(OSError), self.folder.claim(layout.SEGMENTS) as segments:
                    end, names = late.file.size - framing.EOF_LENGTH, late.encoder.finish()
                    close_at(segments, late.name, end, late.file.records, late.encoder.last_ns, names)

    def _sync(self, fd: int) -> None:
        """Takes the descriptor over."""
        if self._syncer.sync_and_close(fd, self._on_sync_error):
            self._synced_ns, self._synced_size = time.monotonic_ns(), self._file.size
            while self._unsynced_folders:
                with contextlib.suppress(OSError):  # such as a base that cannot be read
                    self._syncer.sync_and_close(self.folder.child(self._unsynced_folders.pop()).fd, self._on_sync_error)

    def _lost(self, error: OSError) -> OSError:
        """A write that had been accepted did not reach the disk. Waiting for room cannot mend that."""
        if error.errno in (errno.EMFILE, errno.ENFILE):
            return error
        return OSError(errno.EIO, f"{error.strerror} (while flushing to the disk)", self.folder.path_of(layout.EVENTS))

    def _on_sync_error(self, error: OSError) -> None:
        self._sync_error = self._lost(error)

    def _summary(self, *, complete: bool = False) -> Summary:
        encoder = self._encoder
        return Summary(
            process=self._process,
            first_ns=min(self._first_ns, encoder.first_ns),
            last_ns=encoder.last_ns,
            wall_offset_ns=encoder.head.wall_offset_ns,
            complete=complete,
            event_count=self._file.records,
            blob_count=blobs.count_blobs(self.folder) if self._has_blobs else 0,
            events_size=self._file.size,
            end=self._end.details if self._end else None,
            events_first_ns=encoder.first_ns,
        )

    def _checkpoint(self) -> None:
        self._describe_in(layout.WRITER_STATE, self._summary().writer_state())

    def _describe_in(self, name: str, content: bytes) -> None:
        with contextlib.suppress(OSError):  # readers can work the summary out from the data
            self.folder.check_replaceable(name)
            self.folder.replace(name, content)
