"""Watches for HRR to start capturing a process, and from then on copies its batches into that capture."""

from __future__ import annotations

import logging
import time

from hrrd.archive.files.folder import describe
from hrrd.archive.write.hrr_folder import HrrFolder, HrrSearch
from hrrd.archive.write.syncer import Syncer
from hrrd.archive.write.writer import WriterOptions
from hrrd.records import Batch, CaptureInfo, Note, ProcessInfo

log = logging.getLogger(__name__)

_EAGER_S = 5.0  # a short program's marker comes and goes between two rounds


class HrrCopy:
    """Writes a second copy of a process's data inside HRR's capture of it.

    No failure here reaches the process's own archive, other than as a note.
    """

    def __init__(self, capture: CaptureInfo) -> None:
        self.path: str | None = None
        self._capture = capture
        self._hrr_folder: HrrFolder | None = None
        self._eager_until_s = 0.0
        self._is_over = self._has_complained = False

    @property
    def is_eager(self) -> bool:
        return not self.path and not self._has_complained and time.monotonic() < self._eager_until_s

    def copy(
        self,
        batches: list[Batch],
        search: HrrSearch | None,
        process: ProcessInfo,
        options: WriterOptions,
        syncer: Syncer,
    ) -> Note | None:
        """Gives a note if that has just failed."""
        capture = self._capture
        for batch in batches:
            self._capture = batch.capture or self._capture
        if search is None or self._is_over:
            return None
        self._eager_until_s = self._eager_until_s or time.monotonic() + _EAGER_S
        try:
            if self._hrr_folder is None:
                self._hrr_folder = HrrFolder.join(search, process, capture, options, syncer)
                if self._hrr_folder is None:
                    return None
                self.path = self._hrr_folder.path
                log.info("Joined HRR's capture in %s", self.path)
            if self._hrr_folder.is_active():
                self._hrr_folder.write(batches, process)
                return None
        except OSError as error:
            return self._fail(error)
        return self.finish(batches, Note(time.monotonic_ns(), "end", {"reason": "detached"}))

    def finish(self, batches: list[Batch], end: Note) -> Note | None:
        if self._hrr_folder:
            try:
                self._hrr_folder.finish(batches, end)
            except OSError as error:
                return self._fail(error)
            self._hrr_folder, self._is_over = None, True
        return None

    def abort(self) -> None:
        if self._hrr_folder:
            self._hrr_folder.abort()
            self._hrr_folder, self._is_over = None, True

    def _fail(self, error: OSError) -> Note | None:
        """A join that was refused is tried again, as the process may change its user; it is reported once."""
        was_joined = self._hrr_folder is not None
        self.abort()
        if self._has_complained and not was_joined:
            return None
        self._has_complained = True
        log.warning("Not writing into HRR's capture, only into hrrd's own archive: %s", describe(error))
        return Note(time.monotonic_ns(), "source", {"source": "hrr", "state": "failed", "reason": describe(error)})
