"""Writes one process's folder."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple

from hrrd.archive.files import blobs
from hrrd.archive.files.folder import Folder
from hrrd.archive.files.space import Reserve
from hrrd.archive.format import framing, layout
from hrrd.archive.format.encoder import SegmentEncoder, count_samples, split
from hrrd.archive.format.head import Head, wall_offset_ns
from hrrd.archive.format.summary import Summary
from hrrd.archive.write.command_lines import CommandLineBlobs
from hrrd.archive.write.events_file import EventsFile, close_at
from hrrd.archive.write.resume import abandon, claim_folder, create_marker, seal
from hrrd.archive.write.sync_ledger import SyncLedger
from hrrd.archive.write.syncer import Syncer
from hrrd.archive.write.tally import StoreTally
from hrrd.host.allowance import Allowance
from hrrd.records import Batch, CaptureInfo, Note, ProcessInfo, gap

SYNC_INTERVAL_NS = 30 * 10**9
NAMES_PATIENCE_NS = 20 * 10**9
MAX_SEGMENT_TARGET = 4 << 20
_CLOCK_STEP_NS = 10**9
_FOLDER_BYTES = 32 << 10
_NEW_HEAD_EVERY_S, _QUICK_NEW_HEADS = 10, 10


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


def _absence(earlier: Summary | None, start_ns: int, interruption: Note | None) -> Batch:
    """The gap since an earlier writer of the same process left off. `interruption` is that writer's own account."""
    if interruption:
        if earlier and not interruption.details["lost"]:  # what is still there is not missing
            first_ns = min(earlier.last_ns, interruption.time_ns)
            interruption = gap(first_ns, interruption.time_ns, interruption.details["reason"])
        return Batch(notes=[interruption])
    if earlier is None:
        return Batch()
    stopped = earlier.end is not None and earlier.end["reason"] != "interrupted"
    reason = "the recorder was stopped" if stopped else "the recorder died"
    return Batch(notes=[gap(earlier.last_ns, max(earlier.last_ns, start_ns), reason)])


class ProcessWriter:
    """Writes one process's segments, manifest and markers.

    Every method may raise OSError. After one for lack of space nothing is lost: call `flush` again later.
    After any other, `abort` it, and give its ledger's `interruption` to a new writer.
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
        *,
        interruption: Note | None = None,
        tally: StoreTally | None = None,
    ) -> None:
        self.options = options
        self._name, self._tally = name, tally or StoreTally()
        self._process, self._capture, self._syncer = process, capture, syncer
        self._waiting: deque[Batch] = deque()
        self._unnamed: list[_SegmentAwaitingNames] = []
        self._sealed_bytes = self._synced_size = 0
        self._synced_ns = time.monotonic_ns()
        self._unsynced_folders = ["..", "."]  # a new name reaches the disk only with the folder that holds it
        self._sealing = self._incomplete = self._is_encoded = self._must_free_memory = False
        self.due_ns: float = 0
        """When a `flush` may next have something to do, although nothing has been added."""
        self._command_line: bytes | None = None
        self._stated_blob: str | None = None
        self._new_heads = Allowance(1 / _NEW_HEAD_EVERY_S, _QUICK_NEW_HEADS)
        self._end: Note | None = None
        options.reserve.check(parent, _FOLDER_BYTES)
        claim = claim_folder(parent, name, process.id)
        self.folder, earlier = claim.folder, claim.earlier
        self.earlier_last_ns = earlier.last_ns if earlier else 0
        start_ns = max(start_ns, self.earlier_last_ns)
        self._has_blobs = not claim.is_new
        self._blobs = CommandLineBlobs(self.folder, process.command_line)
        self._first_ns = earlier.first_ns if earlier else start_ns
        self.ledger = SyncLedger(self.folder.path_of(layout.EVENTS), self._first_ns, start_ns, self._tally)
        try:
            self._identity = os.fstat(self.folder.fd)
            self._start_segment()
            try:
                absence = _absence(earlier, start_ns, interruption)
                self._file.write(self._encoder.start(start_ns) + self._encoder.encode(absence))
                create_marker(self.folder, process.id)
                self._checkpoint()
            except Exception:
                os.close(self._file.fd)
                self.folder.unlink(layout.EVENTS)
                raise
        except Exception:
            abandon(parent, name, self.folder, claim.is_new)
            raise

    @property
    def is_behind(self) -> bool:
        """Whether something that was added has not reached the file."""
        return bool(self._waiting)

    @property
    def is_description_due(self) -> bool:
        return self._described() != self._encoder.head.process and self._new_heads.left >= 1

    @property
    def memory_bytes(self) -> int:
        return self._encoder.memory_bytes + sum([late.encoder.memory_bytes for late in self._unnamed])

    @property
    def awaits_names(self) -> bool:
        return self._encoder.awaits_names or bool(self._unnamed)

    @property
    def bytes_written(self) -> int:
        return self._sealed_bytes + self._file.size

    def add(self, batch: Batch) -> None:
        """Queue a batch for `flush`."""
        self._waiting.extend(split(batch))

    def describe(self, process: ProcessInfo, command_line: bytes | None = None) -> None:
        """Take note of a new name, label or command line. If they change often, only some reach the file."""
        self._process, self._command_line = process, command_line

    def set_options(self, options: WriterOptions) -> None:
        self.options = options

    def free_memory(self) -> None:
        """Have the next `flush` seal the segment or, if they hold more, stop waiting for the names of sealed ones."""
        self._must_free_memory = True

    def displacement(self, parent: Folder | None) -> str | None:
        """What has happened, if the folder or its `events.bin` is no longer where readers look."""
        try:
            found = parent.stat(self._name) if parent else None
            if not (found and os.path.samestat(found, self._identity)):
                return f"its folder was {'moved' if os.fstat(self.folder.fd).st_nlink else 'deleted'}"
            if self._file.fd < 0:
                return None
            if (events := self.folder.stat(layout.EVENTS)) is None:
                return f"its {layout.EVENTS} was deleted or moved"
        except OSError as error:
            return "its folder was deleted" if error.errno == errno.ESTALE else None
        return None if self._file.is_same(events) else f"its {layout.EVENTS} was replaced or changed"

    def change_hrr_version(self, version: int) -> None:
        """In the header of every segment, past and future."""
        header, self.options = framing.file_header(version), replace(self.options, hrr_version=version)
        self.folder.overwrite_start(layout.EVENTS, header)
        if self.folder.stat(layout.SEGMENTS):
            with self.folder.claim(layout.SEGMENTS) as segments:
                for name in layout.SegmentName.among(segments.names()):
                    segments.overwrite_start(str(name), header)

    def flush(self, *, is_last: bool = False) -> None:
        """Write all that is queued, and any names that have arrived."""
        self.ledger.check()
        self._file.write([])
        if self._is_encoded:
            self._note_written()
        if self._end:
            return
        now_ns = time.monotonic_ns()
        if self._must_free_memory:
            self._free_memory(now_ns)
        self._seal_if_due(now_ns)
        self._update_description(is_last)
        if not self._waiting and self._encoder.awaits_names:
            self._file.write(self._encoder.encode(Batch()))
        while self._waiting:
            self._write_next(now_ns)
            if self._waiting:
                self._seal_if_due(now_ns)
        if self._unnamed:
            self._add_late_names(now_ns)
        if now_ns >= self._sync_due_ns:
            with contextlib.suppress(OSError):
                self._sync(os.dup(self._file.fd))
        is_waiting = self.awaits_names or self._new_heads.left < _QUICK_NEW_HEADS
        self.due_ns = 0 if is_waiting else self._sync_due_ns

    @property
    def _sync_due_ns(self) -> float:
        return self._synced_ns + SYNC_INTERVAL_NS if self._file.size != self._synced_size else math.inf

    def finish(self, end: Note) -> None:
        """End the capture in order. If that fails, call it again or call `abort`."""
        if not self._end:
            self.flush(is_last=True)
            self._add_late_names(None)
            self._end = end
            self._incomplete |= not self._blobs.is_intact
            self._file.write(self._encoder.encode(Batch(notes=[end])) + self._encoder.finish())
        self._file.write([])
        try:
            os.close(os.dup(self._file.fd))  # network filesystems report a failed write at any close
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            self.ledger.failure_handler()(error)
            self.ledger.note_sync_started()
            self.ledger.check()
        if not self._incomplete:
            self._file.write_eof(self._encoder.last_ns)
        self._release()

    def abort(self) -> None:
        """Let the folder go, marked incomplete."""
        self._incomplete = True
        if self.folder.fd >= 0:
            self._add_late_names(None)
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

    def _write_next(self, now_ns: int) -> None:
        if capture := self._waiting[0].capture:
            self._capture = capture
            if not self._encoder.has_data:
                self._redescribe(replace(self._encoder.head, capture=capture))
            elif capture != self._encoder.head.capture:
                self._seal(now_ns)
        refused = self._encoder.refused_samples
        packets = self._encoder.encode(self._waiting[0])
        if self._encoder.refused_samples > refused:
            self._tally.add_loss(self._encoder.refused_samples - refused, "a batch could not be stored")
            self._waiting[0] = Batch()
        self._is_encoded = True
        self._file.write(packets)
        self._note_written()

    def _note_written(self) -> None:
        self.ledger.note_written(count_samples(self._waiting.popleft()), self._encoder.last_ns)
        self._is_encoded = False

    def _free_memory(self, now_ns: int) -> None:
        if self.memory_bytes > 2 * self._encoder.memory_bytes:
            self._add_late_names(None)
        elif self._encoder.has_data:
            self._seal(now_ns)
        self._must_free_memory = False

    def _described(self) -> ProcessInfo:
        name = self._blobs.name
        return replace(self._process, command_line=name) if name else self._process

    def _update_description(self, is_last: bool) -> None:
        # Another user's rows must never lie under a head that names the last one.
        is_urgent = is_last or self._process.ownership != self._encoder.head.process.ownership
        may_write_head = is_urgent or self._new_heads.left >= 1
        if may_write_head:
            self._blobs.store(self._command_line, is_last=is_last)
        self._has_blobs |= bool(self._command_line)
        if (process := self._described()) != self._encoder.head.process and may_write_head:
            self._new_heads.spend(1)
            self._redescribe(replace(self._encoder.head, process=process))
        if self._stated_blob == self._blobs.name == self._encoder.head.process.command_line:
            self._blobs.sweep(is_last=is_last)

    def _redescribe(self, head: Head) -> None:
        if head == self._encoder.head:
            return
        try:
            self._file.write(self._encoder.start(self._encoder.last_ns, head))
        finally:
            self._checkpoint()

    def _start_segment(self) -> None:
        self._file = EventsFile(self.folder, self.options.reserve, self.options.hrr_version)
        self._encoder = SegmentEncoder(Head(self._described(), self._capture, wall_offset_ns()))
        self._started_ns = time.monotonic_ns()

    def _seal_if_due(self, now_ns: int) -> None:
        encoder, options = self._encoder, self.options
        is_old = now_ns - self._started_ns >= options.segment_ns
        clock_has_stepped = abs(wall_offset_ns() - encoder.head.wall_offset_ns) > _CLOCK_STEP_NS
        # Heads alone can fill a file too, though the first few never do.
        max_bytes = min(options.segment_bytes, MAX_SEGMENT_TARGET)
        is_full = encoder.fullness >= 1 or self._file.size >= max(max_bytes, 0 if encoder.has_data else _FOLDER_BYTES)
        if self._sealing or is_full or (encoder.has_data and (is_old or clock_has_stepped)):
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
                encoder.keep_only_names()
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
        if self._syncer.sync_and_close(fd, self.ledger.failure_handler()):
            self.ledger.note_sync_started()
            self._synced_ns, self._synced_size = time.monotonic_ns(), self._file.size
            while self._unsynced_folders:
                with contextlib.suppress(OSError):  # such as a base that cannot be read
                    folder = self.folder.child(self._unsynced_folders.pop())
                    self._syncer.sync_and_close(folder.fd, self.ledger.failure_handler())

    def _summary(self, *, complete: bool = False) -> Summary:
        encoder = self._encoder
        return Summary(
            process=self._described(),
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
        if self._describe_in(layout.WRITER_STATE, self._summary().writer_state()):
            self._stated_blob = self._blobs.name

    def _describe_in(self, name: str, content: bytes) -> bool:
        try:
            self.folder.check_replaceable(name)
            self.folder.replace(name, content)
        except OSError:  # readers can work the summary out from the data
            return False
        return True
