"""Reads one process's files, a segment at a time, and keeps a list of what is wrong with them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from hrrd.archive import layout
from hrrd.archive.blobs import read_blob
from hrrd.archive.folder import Folder, Tree, describe
from hrrd.archive.framing import Scan
from hrrd.archive.head import wall_offset_ns
from hrrd.archive.hip_calls import HrrFile
from hrrd.archive.listing import Entry, walk
from hrrd.archive.segment import Segment, read_segment
from hrrd.archive.survey import scan_file, sealed_segments, summarise
from hrrd.archive.window import ALL_TIME, Window
from hrrd.errors import NewerFormatError

_MAX_PROBLEMS = 100


class Source:
    def __init__(self, root: Tree, entry: Entry) -> None:
        self.entry = entry
        self.path = "/".join([root.path, *(entry.route if entry.route is not None else entry.hrr_route or ())])
        self.problems: list[str] = []
        self._root = root

    @property
    def complete(self) -> bool:
        """Closed in order, and with no damage in what has been read."""
        return bool(self.entry.summary and self.entry.summary.complete) and not self.problems

    def bounds(self, window: Window) -> tuple[int, int]:
        """A window on this process's clock. HRR stores no time of day, so without our data this boot's is assumed."""
        return window.bounds(self.entry.summary.wall_offset_ns if self.entry.summary else wall_offset_ns())

    def segments(self, window: Window = ALL_TIME, *, notes_only: bool = False) -> Iterator[Segment]:
        for path, scan in self._scans(window):
            segment = read_segment(scan, window, notes_only=notes_only)
            if segment and self.entry.summary and segment.head.process.id != self.entry.summary.process.id:
                scan.damage.append("it belongs to another process")
                segment = None
            for damage in scan.damage:
                self._complain(f"{path}: {damage}")
            scan.packets = []
            if segment:
                yield segment

    def verify(self, window: Window = ALL_TIME) -> list[str]:
        """Read everything, and give all that is wrong."""
        for _ in self.segments(window):
            pass
        name = self.entry.summary and self.entry.summary.process.command_line
        if name and self.blob(name) is None:
            self._complain(f"{self.path}: the blob with the command line is missing or altered")
        return self.problems

    def blob(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError), walk(self._root, self.entry.route or ()) as folder:
            return read_blob(folder, name)
        return None

    @contextlib.contextmanager
    def hrr_file(self) -> Iterator[HrrFile | None]:
        """HRR's own records: those beside ours, or else those of the capture that the writer joined."""
        joined_path = self.entry.summary and self.entry.summary.process.hrr_path
        with contextlib.ExitStack() as stack:
            file = None
            try:
                if self.entry.hrr_route is not None:
                    folder = stack.enter_context(walk(self._root, self.entry.hrr_route))
                    file = HrrFile(stack.enter_context(folder.stream(layout.EVENTS)))
                elif joined_path:
                    folder = stack.enter_context(Folder.open(joined_path))
                    if self._was_joined(folder):
                        file = HrrFile(stack.enter_context(folder.stream(layout.EVENTS)))
            except (OSError, ValueError, NewerFormatError) as error:
                # HRR's capture may well have been moved or deleted; that is no damage to ours.
                if self.entry.hrr_route is not None and isinstance(error, OSError):
                    self._complain(describe(error))
            yield file

    def _was_joined(self, folder: Folder) -> bool:
        with folder.child(layout.SIDECAR) as sidecar:
            theirs, ours = summarise(sidecar), self.entry.summary
        return bool(theirs and ours and theirs.process.id == ours.process.id)

    def _scans(self, window: Window) -> Iterator[tuple[str, Scan]]:
        if self.entry.route is None:
            return
        try:
            with walk(self._root, self.entry.route) as folder:
                # The current file comes first: a live writer may seal it at any moment, and it is then
                # met again among the segments rather than missed.
                current = self._scan(folder, layout.EVENTS)
                for path, scan in self._sealed_scans(folder, window):
                    if current and current.packets and current.packets[:1] == scan.packets[:1]:
                        current = None
                    yield path, scan
                if current:
                    if not current.closed and self.entry.summary and self.entry.summary.complete:
                        current.damage.append("its end record is missing")
                    yield f"{folder.path}/{layout.EVENTS}", current
        except OSError as error:
            self._complain(describe(error, self.path))

    def _sealed_scans(self, folder: Tree, window: Window) -> Iterator[tuple[str, Scan]]:
        try:
            with sealed_segments(folder) as sealed:
                for segments, name in sealed:
                    if window.overlaps(*name[1:]) and (scan := self._scan(segments, str(name))):
                        if not scan.closed:
                            scan.damage.append("it is cut short")
                        yield f"{segments.path}/{name}", scan
        except OSError as error:
            self._complain(describe(error, self.path))

    def _scan(self, folder: Tree, name: str) -> Scan | None:
        try:
            return scan_file(folder, name)
        except FileNotFoundError:  # pruned or sealed since it was listed
            return None
        except OSError as error:
            self._complain(describe(error, f"{folder.path}/{name}"))
            return None

    def _complain(self, problem: str) -> None:
        if problem not in self.problems and len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)
