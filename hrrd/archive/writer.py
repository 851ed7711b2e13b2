"""Writes one process's folder."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections import deque
from dataclasses import dataclass, replace

from hrrd.archive import blobs, framing, layout
from hrrd.archive.claim import abandon, claim_folder, seal
from hrrd.archive.encoder import SegmentEncoder, split
from hrrd.archive.folder import NO_SPACE, Folder, write_all
from hrrd.archive.framing import Packet
from hrrd.archive.head import Head, wall_offset_ns
from hrrd.archive.space import Reserve
from hrrd.archive.summary import Summary
from hrrd.archive.syncer import Syncer
from hrrd.records import Batch, CaptureInfo, Note, ProcessInfo, gap

SYNC_INTERVAL_NS = 30 * 10**9
_CLOCK_STEP_NS = 10**9
_FOLDER_BYTES = 32 << 10


@dataclass(frozen=True)
class WriterOptions:
    segment_bytes: int = 4 << 20
    segment_ns: int = 3600 * 10**9
    reserve: Reserve = Reserve()  # noqa: RUF009 (it is frozen)
    hrr_version: int = framing.HRR_VERSION


class ProcessWriter:
    """Every method may raise OSError. After one for lack of space nothing is lost: call `flush` again later."""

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
        self.bytes_written = 0
        self._process, self._capture, self._options, self._syncer = process, capture, options, syncer
        self._waiting: deque[Batch] = deque()
        self._encoded: list[Packet] = []
        self._fd = -1
        self._size = self._sequence = 0
        self._started_ns = self._synced_ns = time.monotonic_ns()
        self._dirty = self._folder_dirty = self._sealing = self._incomplete = False
        self._end: Note | None = None
        self._sync_error: OSError | None = None
        self._encoder = SegmentEncoder(Head(process, capture, wall_offset_ns()))
        options.reserve.check(parent, _FOLDER_BYTES)
        claim = claim_folder(parent, name, process.id)
        self.folder = claim.folder
        self._first_ns = claim.earlier.first_ns if claim.earlier else start_ns
        try:
            self._start_segment(start_ns)
            self._create_marker()
        except OSError:
            if self._fd >= 0:
                os.close(self._fd)
                self.folder.unlink(layout.EVENTS)
            abandon(parent, name, self.folder, claim.is_new)
            raise
        self._checkpoint()
        if earlier := claim.earlier:
            reason = "the recorder was stopped" if earlier.complete else "the recorder died"
            self.add(Batch(notes=[gap(earlier.last_ns, max(earlier.last_ns, start_ns), reason)]))

    @property
    def awaits_names(self) -> bool:
        return self._encoder.awaits_names

    def add(self, batch: Batch) -> None:
        """Queue a batch for `flush`."""
        self._waiting.extend(split(batch))

    def add_blob(self, data: bytes) -> str:
        """Gives the blob's name. One that cannot be stored leaves the archive incomplete, but does not stop it."""
        name = blobs.blob_hash(data)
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
        self._write_encoded()
        if self._end:
            return
        self._seal_if_due()
        if self._process != self._encoder.head.process:
            self._write(self._encoder.start(self._encoder.last_ns, replace(self._encoder.head, process=self._process)))
            self._checkpoint()
        if not self._waiting and self.awaits_names:
            self._write(self._encoder.encode(Batch()))
        while self._waiting:
            self._capture = self._waiting[0].capture or self._capture
            if self._capture != self._encoder.head.capture:
                self._seal_if_due()
            self._write(self._encoder.encode(self._waiting.popleft()))
            if self._waiting:
                self._seal_if_due()
        if self._dirty and time.monotonic_ns() - self._synced_ns >= SYNC_INTERVAL_NS and not self._syncer.is_behind:
            self._sync(os.dup(self._fd))

    def finish(self, end: Note) -> None:
        """End the capture in order. If that fails, call it again or call `abort`."""
        if not self._end:
            self.flush()
            self._end = end
            self._encoded += self._encoder.encode(Batch(notes=[end])) + self._encoder.finish()
        self._write_encoded()
        os.close(os.dup(self._fd))  # network filesystems report a failed write at any close
        if not self._incomplete:
            self._append(framing.eof_record(self._sequence, self._encoder.last_ns))
        self._release()

    def abort(self) -> None:
        """Let the folder go, marked incomplete."""
        self._incomplete = True
        self._release()

    def let_go(self) -> None:
        """Stop without changing a byte."""
        if self._fd >= 0:
            self._syncer.sync_and_close(self._fd, self._on_sync_error)
            self._fd = -1
        self.folder.close()

    def _release(self) -> None:
        if self.folder.fd < 0:
            return
        if self._fd >= 0:
            with contextlib.suppress(OSError):
                self._sync(self._fd)
            self._fd = -1
        self._describe_in(layout.MANIFEST, self._summary(complete=not self._incomplete).manifest())
        for name in (layout.WRITER_STATE, layout.ACTIVE):
            with contextlib.suppress(OSError):
                self.folder.check_replaceable(name)
                self.folder.unlink(name)
        self.folder.close()

    def _create_marker(self) -> None:
        try:
            fd = self.folder.create(layout.ACTIVE)
        except FileExistsError:  # planted since the stale one was removed
            self.folder.check_replaceable(layout.ACTIVE)
            raise
        try:
            write_all(fd, layout.marker_line(self._process.id))
        except OSError:
            self.folder.unlink(layout.ACTIVE)
            raise
        finally:
            os.close(fd)

    def _start_segment(self, start_ns: int) -> None:
        self._fd = self.folder.create(layout.EVENTS)
        self._size = self._sequence = 0
        self._started_ns = time.monotonic_ns()
        self._sealing, self._folder_dirty = False, True
        self._encoder = SegmentEncoder(Head(self._process, self._capture, wall_offset_ns()))
        self._write(self._encoder.start(start_ns))

    def _seal_if_due(self) -> None:
        encoder = self._encoder
        if not self._sealing:
            fullness = max(encoder.fullness, self._size / self._options.segment_bytes)
            aged = time.monotonic_ns() - self._started_ns >= self._options.segment_ns
            clock_stepped = abs(wall_offset_ns() - encoder.head.wall_offset_ns) > _CLOCK_STEP_NS
            due = encoder.has_data and (fullness >= 1 or aged or clock_stepped)
            changed = self._capture != encoder.head.capture
            if changed and not encoder.has_data:
                self._write(encoder.start(encoder.last_ns, replace(encoder.head, capture=self._capture)))
                return
            if not changed and (not due or (encoder.awaits_names and fullness < 2)):
                return
            self._sealing = True
            self._write(encoder.finish())
        # Each step below may fail for lack of space, and is then taken up where it stopped.
        if self._fd >= 0:
            self._append(framing.eof_record(self._sequence, encoder.last_ns))
            fd, self._fd = self._fd, -1
            self._first_ns = min(self._first_ns, encoder.first_ns)
            self._sync(fd)
        if self.folder.stat(layout.EVENTS):
            seal(self.folder, encoder.first_ns, encoder.last_ns, encoder.head.wall_offset_ns)
            self._syncer.sync_and_close(self.folder.child(layout.SEGMENTS).fd, self._on_sync_error)
        self._start_segment(encoder.last_ns)
        self._checkpoint()

    def _write(self, packets: list[Packet]) -> None:
        self._encoded += packets
        self._write_encoded()

    def _write_encoded(self) -> None:
        if self._encoded:
            start = b"" if self._size else framing.file_header(self._options.hrr_version)
            records = (framing.frame(packet, number) for number, packet in enumerate(self._encoded, self._sequence))
            self._append(b"".join([start, *records]))
            self._sequence += len(self._encoded)
            self._encoded = []

    def _append(self, data: bytes) -> None:
        self._options.reserve.check(self.folder, len(data))
        try:
            write_all(self._fd, data)
        except OSError as error:
            try:
                os.ftruncate(self._fd, self._size)
            except OSError as worse:  # appending after half a record would pass it off as damage
                error = worse if error.errno in NO_SPACE else error
            error.filename = self.folder.path_of(layout.EVENTS)
            raise error from None
        self._size += len(data)
        self.bytes_written += len(data)
        self._dirty = True

    def _sync(self, fd: int) -> None:
        self._syncer.sync_and_close(fd, self._on_sync_error)
        if self._folder_dirty:  # a new file's name reaches the disk only with its folder
            self._syncer.sync_and_close(self.folder.child(".").fd, self._on_sync_error)
        self._dirty = self._folder_dirty = False
        self._synced_ns = time.monotonic_ns()

    def _on_sync_error(self, error: OSError) -> None:
        error.filename = self.folder.path_of(layout.EVENTS)
        self._sync_error = OSError(errno.EIO, f"{error.strerror} (while flushing to the disk)", error.filename)

    def _summary(self, *, complete: bool = False) -> Summary:
        encoder = self._encoder
        return Summary(
            process=self._process,
            first_ns=min(self._first_ns, encoder.first_ns),
            last_ns=encoder.last_ns,
            wall_offset_ns=encoder.head.wall_offset_ns,
            complete=complete,
            event_count=self._sequence,
            blob_count=blobs.count_blobs(self.folder),
            events_size=self._size,
            end=self._end.details if self._end else None,
        )

    def _checkpoint(self) -> None:
        self._describe_in(layout.WRITER_STATE, self._summary().writer_state())

    def _describe_in(self, name: str, content: bytes) -> None:
        with contextlib.suppress(OSError):  # readers can work the summary out from the data
            self.folder.check_replaceable(name)
            self.folder.replace(name, content)
