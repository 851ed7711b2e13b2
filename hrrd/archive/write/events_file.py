"""An `events.bin` that is being written. It ends after a whole record, whatever fails."""

from __future__ import annotations

import os
import time

from hrrd.archive.files.folder import NO_SPACE, Folder, write_all
from hrrd.archive.files.space import Reserve
from hrrd.archive.format import framing, layout
from hrrd.archive.format.framing import Packet

_AMPLE_BYTES = 256 << 20
_TRUST_S = 5.0


class EventsFile:
    """Appends records to one segment's file. Records that could not be written are kept, and go first the next time."""

    def __init__(self, folder: Folder, reserve: Reserve, hrr_version: int) -> None:
        self.fd = folder.create(layout.EVENTS)
        self.size = self.records = 0
        self._identity = os.fstat(self.fd)
        self._folder, self._reserve, self._hrr_version = folder, reserve, hrr_version
        self._unwritten: list[Packet] = []
        self._ample_until_s = 0.0

    def is_same(self, found: os.stat_result) -> bool:
        """Whether that is this file, as it was left."""
        return os.path.samestat(found, self._identity) and found.st_size == self.size

    def write(self, packets: list[Packet]) -> None:
        self._unwritten += packets
        if self._unwritten:
            start = b"" if self.size else framing.file_header(self._hrr_version)
            self._append(start + framing.frame_all(self._unwritten, self.records))
            self.records += len(self._unwritten)
            self._unwritten = []

    def write_eof(self, time_ns: int) -> None:
        self._append(framing.eof_record(self.records, time_ns))

    def take_descriptor(self) -> int:
        fd, self.fd = self.fd, -1
        return fd

    def _append(self, data: bytes) -> None:
        now_s = time.monotonic()
        if now_s >= self._ample_until_s and self._reserve.check(self._folder, len(data)) > _AMPLE_BYTES:
            self._ample_until_s = now_s + _TRUST_S
        try:
            write_all(self.fd, data)
        except OSError as error:
            try:
                os.ftruncate(self.fd, self.size)
            except OSError as worse:  # appending after half a record would pass it off as damage
                error = worse if error.errno in NO_SPACE else error
            error.filename = self._folder.path_of(layout.EVENTS)
            raise error from None
        self.size += len(data)


def close_at(folder: Folder, name: str, end: int, records: int, last_ns: int, more: list[Packet]) -> None:
    """Cut a file off at `end`, after `records` records, and close it. `more` goes in first, if it can."""
    fd = folder.reopen(name)
    try:
        os.ftruncate(fd, end)
        try:
            write_all(fd, framing.frame_all(more, records) + framing.eof_record(records + len(more), last_ns))
        except OSError:
            os.ftruncate(fd, end)
            write_all(fd, framing.eof_record(records, last_ns))
    except OSError as error:
        error.filename = folder.path_of(name)
        raise
    finally:
        os.close(fd)
