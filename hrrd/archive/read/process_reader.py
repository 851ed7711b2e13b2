"""Reads one process's files, a segment at a time, and keeps a list of what is wrong with them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import IO

from hrrd.archive.files.blobs import read_blob
from hrrd.archive.files.folder import Folder, Tree, describe
from hrrd.archive.files.iket_results import IKET, IketResult, read_verdicts
from hrrd.archive.files.probe import scan_file, sealed_segments, summarise
from hrrd.archive.format import layout
from hrrd.archive.format.framing import Scan
from hrrd.archive.format.head import Head, wall_offset_ns
from hrrd.archive.format.hip_calls import HrrFile
from hrrd.archive.format.layout import SegmentName
from hrrd.archive.format.segment import Segment, read_segment
from hrrd.archive.format.summary import Summary
from hrrd.archive.format.window import ALL_TIME, FOREVER, Window
from hrrd.archive.read.listing import Entry, walk
from hrrd.errors import NewerFormatError
from hrrd.records import Note, gap

_MAX_PROBLEMS = 100
_PRUNED = "the data was pruned or removed"


def _holes(names: list[SegmentName], current: Scan | None, window: Window) -> Iterator[Note]:
    """Each segment starts where the last one ended, unless pruning has gone on past a pinned one."""
    starts = [name.first_ns for name in names[1:]]
    if names and current and current.packets:
        starts.append(current.time_range()[0])
    for name, next_ns in zip(names, starts, strict=False):
        if name.last_ns < next_ns and window.overlaps(name.last_ns, next_ns, name.wall_offset_ns):
            yield gap(name.last_ns, min(next_ns, FOREVER), _PRUNED)


class ProcessReader:
    """Reads one process's segments and other files. It skips what is damaged, and lists that in `problems`.

    Data may be pruned after the process was listed, or moved aside for a new owner of its pid. That is no damage:
    it sets `was_pruned`.
    """

    def __init__(self, entry: Entry) -> None:
        self.entry, root = entry, entry.root
        self.path = "/".join([root.path, *(entry.route if entry.route is not None else entry.hrr_route or ())])
        self.problems: list[str] = []
        self.was_pruned = False
        self._root = root

    @property
    def complete(self) -> bool:
        """Closed in order, and with no damage in what has been read."""
        return bool(self.entry.summary and self.entry.summary.complete) and not self.problems

    def bounds(self, window: Window) -> tuple[int, int]:
        """A window on this process's clock. HRR stores no time of day, so without our data this boot's is assumed."""
        return window.bounds(self.entry.summary.wall_offset_ns if self.entry.summary else wall_offset_ns())

    def segments(self, window: Window = ALL_TIME, *, notes_only: bool = False) -> Iterator[Segment]:
        holes: list[Note] = []
        shift_ns = self.entry.shift_ns
        window = window.shifted(-shift_ns)
        for path, scan in self._scans(window, holes):
            segment = read_segment(scan, window, notes_only=notes_only)
            if segment and self.entry.summary and segment.head.process.id != self.entry.summary.process.id:
                if self._is_gone():
                    self.was_pruned = True
                    return
                scan.damage.append("it belongs to another process")
                segment = None
            for damage in scan.damage:
                self._complain(f"{path}: {damage}")
            scan.packets = []
            if segment:
                segment.notes[:0], holes[:] = holes, []
                yield segment.shifted(shift_ns) if shift_ns else segment

    def stored_segments(self, window: Window) -> Iterator[tuple[Head, Scan]]:
        """The good records of each segment that reaches into the window, not decoded."""
        for path, scan in self._scans(window, []):
            head = Head.find(scan)
            for damage in scan.damage:
                self._complain(f"{path}: {damage}")
            if head and self.entry.summary and head.process.id == self.entry.summary.process.id:
                yield head, scan

    def stored_bytes(self, window: Window) -> int:
        """The size of the files that a window needs, or 0 if they cannot be listed."""
        window = window.shifted(-self.entry.shift_ns)
        try:
            with walk(self._root, self.entry.route or ()) as folder, sealed_segments(folder) as sealed:
                sizes = (segments.size(str(name)) for segments, name in sealed if window.overlaps(*name[1:]))
                return folder.size(layout.EVENTS) + sum(sizes)
        except OSError:
            return 0

    def verify(self, window: Window = ALL_TIME) -> list[str]:
        """Read everything, and give all that is wrong."""
        for _ in self.segments(window):
            pass
        self.iket_results()
        name = self.entry.summary and self.entry.summary.process.command_line
        if name and self.blob(name) is None and (now := self._summary_now()) and now.process.command_line == name:
            self._complain(f"{self.path}: the blob with the command line is missing or altered")
        return self.problems

    def iket_results(self) -> list[IketResult]:
        """What `hrrd iket verify` found of the process's GPU kernels."""
        problems: list[str] = []
        found = []
        if self.entry.route is not None:
            with contextlib.suppress(OSError), walk(self._root, self.entry.route) as folder:
                found = read_verdicts(folder, problems)
        if problems and not self._is_gone():
            for problem in problems:
                self._complain(problem)
        return found

    def attachments(self) -> Iterator[tuple[str, IO[bytes]]]:
        """The files under `iket/`, by their path in the process's folder."""
        try:
            with walk(self._root, (*(self.entry.route or ()), IKET)) as top:
                yield from self._files(top, IKET, depth=1)
        except FileNotFoundError:
            pass
        except OSError as error:
            self._complain(describe(error))

    def _files(self, folder: Tree, path: str, depth: int) -> Iterator[tuple[str, IO[bytes]]]:
        for name in sorted(folder.names()):
            with contextlib.ExitStack() as stack:
                try:
                    file = stack.enter_context(folder.stream(name))
                except OSError as error:
                    try:
                        child = stack.enter_context(contextlib.closing(folder.child(name))) if depth else None
                    except OSError:
                        child = None
                    if child:
                        yield from self._files(child, f"{path}/{name}", depth - 1)
                    elif not isinstance(error, FileNotFoundError):
                        self._complain(describe(error))
                else:
                    yield f"{path}/{name}", file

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
                if self.entry.hrr_route is not None and isinstance(error, OSError) and not self._is_gone():
                    self._complain(describe(error))
            yield file

    def _was_joined(self, folder: Folder) -> bool:
        with folder.child(layout.INSIDE_HRR) as hrr_folder:
            theirs, ours = summarise(hrr_folder), self.entry.summary
        return bool(theirs and ours and theirs.process.id == ours.process.id)

    def _scans(self, window: Window, holes: list[Note]) -> Iterator[tuple[str, Scan]]:
        if self.entry.route is None:
            return
        try:
            with walk(self._root, self.entry.route) as folder:
                # The current file comes first: a live writer may seal it at any moment, and it is then
                # met again among the segments rather than missed.
                current = self._scan(folder, layout.EVENTS)
                for path, scan in self._sealed_scans(folder, window, current, holes):
                    if current and current.packets and current.packets == scan.packets[: len(current.packets)]:
                        current = None
                    yield path, scan
                if current:
                    if not current.closed and self._should_be_closed():
                        current.damage.append("its end record is missing")
                    yield f"{folder.path}/{layout.EVENTS}", current
                elif self._is_gone():
                    self.was_pruned = True
        except FileNotFoundError:
            self.was_pruned = True
        except OSError as error:
            self._complain(describe(error, self.path))

    def _sealed_scans(
        self, folder: Tree, window: Window, current: Scan | None, holes: list[Note]
    ) -> Iterator[tuple[str, Scan]]:
        try:
            with sealed_segments(folder) as sealed:
                holes += _holes([name for _, name in sealed], current, window)
                for segments, name in sealed:
                    if not window.overlaps(*name[1:]):
                        continue
                    if scan := self._scan(segments, str(name)):
                        if not scan.closed and self.entry.is_being_written:  # it was being given late names
                            scan = self._scan(segments, str(name)) or scan
                        if not scan.closed:
                            scan.damage.append("it is cut short")
                        yield f"{segments.path}/{name}", scan
                    elif not segments.has(str(name)):
                        self.was_pruned = True
                        holes.append(gap(min(name.first_ns, FOREVER), min(name.last_ns, FOREVER), _PRUNED))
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

    def _summary_now(self) -> Summary | None:
        """None if the folder no longer holds this process. Pruning locks a finished one while it empties it."""
        listed = self.entry.summary
        try:
            with walk(self._root, self.entry.route or ()) as folder:
                now = summarise(folder)
                if not (now and listed and now.process.id == listed.process.id):
                    return None
                return None if now.complete and folder.is_locked() else now
        except FileNotFoundError:
            return None
        except (OSError, NewerFormatError):
            return listed

    def _is_gone(self) -> bool:
        if self.entry.summary:
            return self._summary_now() is None
        route = self.entry.route or self.entry.hrr_route
        return bool(route and not self._root.has(route[0]))

    def _should_be_closed(self) -> bool:
        """A daemon may have taken a finished capture up again since it was listed."""
        listed = self.entry.summary
        return bool(listed and listed.complete and (now := self._summary_now()) and now.complete)

    def _complain(self, problem: str) -> None:
        if problem not in self.problems and len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)
