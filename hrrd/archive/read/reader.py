"""The public way into an archive. It needs only the files: no capability, and not the machine that wrote them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping
from datetime import datetime

from hrrd.archive.format.hip_calls import HipCall
from hrrd.archive.format.segment import Segment
from hrrd.archive.format.window import Moment, Window, to_datetime
from hrrd.archive.read.arrays import (
    Counters,
    Readings,
    Samples,
    Waits,
    join_counters,
    join_readings,
    join_samples,
    join_waits,
)
from hrrd.archive.read.listing import ProcessFilter, find_entries, open_root
from hrrd.archive.read.process_reader import ProcessReader
from hrrd.archive.read.python_samples import with_python_samples
from hrrd.errors import ArchiveError
from hrrd.records import Note, Series


class Process:
    """One captured process. `since` and `until` are datetimes, or CLOCK_MONOTONIC in nanoseconds."""

    def __init__(self, archive: Archive, source: ProcessReader) -> None:
        self._archive, self._source = archive, source
        summary = source.entry.summary
        self.pid = source.entry.pid
        self.parent_pid = summary.process.parent_pid if summary else None
        self.comm = summary.process.comm if summary else None
        self.labels = dict(summary.process.labels) if summary else {}
        self.wall_offset_ns = summary.wall_offset_ns if summary else None
        self.started: datetime | None = to_datetime(summary.first_ns + summary.wall_offset_ns) if summary else None
        self.ended: datetime | None = to_datetime(summary.last_ns + summary.wall_offset_ns) if summary else None

    def __repr__(self) -> str:
        return f"<Process {self.pid} {self.comm!r}>"

    @property
    def complete(self) -> bool:
        """Whether the capture was closed in order, and no damage has been met in it so far."""
        return self._source.complete

    @property
    def problems(self) -> list[str]:
        """The damage that reading has met, and skipped, so far."""
        return list(self._source.problems)

    def samples(self, since: Moment = None, until: Moment = None) -> Samples:
        return join_samples(self._segments(since, until))

    def python_samples(self, since: Moment = None, until: Moment = None) -> Samples:
        """The samples that have Python frames, with those frames alone. They are weighed in nanoseconds."""
        return join_samples(map(with_python_samples, self._segments(since, until)), python=True)

    def waits(self, since: Moment = None, until: Moment = None) -> Waits:
        """Time off the CPU, if the capture asked for it."""
        return join_waits(self._segments(since, until))

    def counters(self, since: Moment = None, until: Moment = None) -> Counters:
        return join_counters(self._segments(since, until))

    def readings(self, since: Moment = None, until: Moment = None) -> dict[Series, Readings]:
        """GPU engines and everything else that is read on a timer."""
        return join_readings(self._segments(since, until))

    def notes(self, since: Moment = None, until: Moment = None) -> list[Note]:
        """Gaps, execs, the states of sources, and how the capture ended."""
        segments = self._segments(since, until, notes_only=True)
        return [note for segment in segments for note in segment.notes]

    def hip_calls(self, since: Moment = None, until: Moment = None) -> Iterator[HipCall]:
        """What HRR captured of the same process, if anything."""
        self._archive._check_open()
        with self._source.hrr_file() as file:
            if file:
                yield from file.calls(*self._source.bounds(Window(since, until)))

    def _segments(self, since: Moment, until: Moment, *, notes_only: bool = False) -> Iterator[Segment]:
        self._archive._check_open()
        return self._source.segments(Window(since, until), notes_only=notes_only)


class Archive:
    """An open base folder, process folder or packed file. `problems` names the folders that were skipped."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.problems: list[str] = []
        self._root = open_root(path)
        self._close = weakref.finalize(self, self._root.close)

    def processes(
        self,
        *,
        pid: int | None = None,
        comm: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: Moment = None,
        until: Moment = None,
    ) -> list[Process]:
        """Oldest first. `comm` is a regular expression."""
        selection = ProcessFilter(() if pid is None else (pid,), comm, labels or {}, Window(since, until))
        self._check_open()
        self.problems = []
        return [Process(self, ProcessReader(e)) for e in selection.apply(find_entries(self._root, self.problems))]

    def close(self) -> None:
        self._close()

    def _check_open(self) -> None:
        if not self._close.alive:
            raise ArchiveError(f"the archive {self.path} is closed; read it inside the with block")

    def __enter__(self) -> Archive:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_archive(path: str | os.PathLike[str]) -> Archive:
    """Raises `hrrd.errors.ArchiveError` if there is nothing to open."""
    return Archive(os.fspath(path))
