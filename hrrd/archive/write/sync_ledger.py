"""Keeps track of what a failed fsync puts in doubt."""

from __future__ import annotations

import errno
from typing import NamedTuple

from hrrd.archive.write.syncer import OnFailure
from hrrd.archive.write.tally import StoreTally
from hrrd.records import Note, gap


class _Doubt(NamedTuple):
    """Writes that had been accepted, and may not have reached the disk."""

    cause: str
    since_ns: int
    samples: int


class SyncLedger:
    """What one writer has written, and how much of it since its last fsync. It outlives a writer that fails."""

    def __init__(self, path: str, first_ns: int, start_ns: int, tally: StoreTally) -> None:
        self.written_until_ns = start_ns
        self._path, self._first_ns, self._tally = path, first_ns, tally
        self._unsynced_since_ns, self._unsynced_samples = start_ns, 0
        self._doubts: list[_Doubt] = []

    @property
    def has_failed(self) -> bool:
        return bool(self._doubts)

    def note_written(self, samples: int, until_ns: int) -> None:
        self._unsynced_samples += samples
        self.written_until_ns = until_ns

    def note_sync_started(self) -> None:
        self._unsynced_since_ns, self._unsynced_samples = self.written_until_ns, 0

    def failure_handler(self) -> OnFailure:
        """For an fsync that starts now. Any thread may call it."""
        since_ns, samples = self._unsynced_since_ns, self._unsynced_samples

        def note_failure(error: OSError) -> None:
            cause = f"{error.strerror} (while flushing to the disk)"
            self._tally.add_loss(samples, cause)
            self._doubts.append(_Doubt(cause, since_ns, samples))

        return note_failure

    def check(self) -> None:
        """Raises EIO after any failure, since waiting for room cannot mend it."""
        if self._doubts:
            raise OSError(errno.EIO, self._doubts[0].cause, self._path)

    def interruption(self, cause: str) -> Note:
        """The gap that failed fsyncs have left or, without any, the one if all the files turn out to be gone."""
        doubts = self._doubts.copy()
        first_ns = min((doubt.since_ns for doubt in doubts), default=self._first_ns)
        return gap(first_ns, self.written_until_ns, cause, sum(doubt.samples for doubt in doubts))
