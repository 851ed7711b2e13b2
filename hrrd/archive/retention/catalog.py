"""What a base folder holds, for the root manifest and for the budgets."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import NamedTuple

from hrrd.archive.files.folder import Folder
from hrrd.archive.files.iket_results import IKET
from hrrd.archive.files.pins import is_pinned, read_pins
from hrrd.archive.files.probe import holds_upstream_capture, sealed_segments, stated_summary, summarise
from hrrd.archive.format import layout
from hrrd.archive.format.body import MalformedError, checked, parse_json
from hrrd.archive.format.framing import FILE_HEADER, OWN_TYPES
from hrrd.archive.format.layout import SegmentName
from hrrd.archive.format.summary import MAX_MANIFEST_BYTES
from hrrd.errors import NewerFormatError
from hrrd.host.faults import report_fault

_OWN_NAMES = {
    *(layout.EVENTS, layout.ACTIVE, layout.WRITER_STATE, layout.MANIFEST),
    *(layout.BLOBS, layout.CODE_OBJECTS, layout.SEGMENTS, IKET),
}
_ROW = '    { "pid": %d, "parent_pid": %d, "complete": %s, "event_count": %d, "blob_count": %d }'


class PrunableUnit(NamedTuple):
    """What can be removed in one step: a sealed segment, or a whole folder once it has none.

    `incident_wall_ns` is the end of the latest automatic pin that covers it, or 0.
    """

    last_wall_ns: int
    segment: SegmentName | None
    size: int
    pinned: bool
    incident_wall_ns: int = 0


class IndexRow(NamedTuple):
    """One process's entry in the root manifest."""

    pid: int
    parent_pid: int
    complete: bool
    event_count: int
    blob_count: int


class FolderUsage(NamedTuple):
    """One process folder. Its units are oldest first; a folder that is not hrrd's has none."""

    name: str
    stamp: tuple[int, int]
    workload: str = ""
    units: tuple[PrunableUnit, ...] = ()
    in_use: bool = False
    row: IndexRow | None = None
    is_upstream: bool = False


def disk_usage(folder: Folder, skip: str = "", depth: int = 2) -> int:
    total = os.fstat(folder.fd).st_blocks * 512
    with os.scandir(folder.fd) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if not entry.is_dir(follow_symlinks=False):
                    total += entry.stat(follow_symlinks=False).st_blocks * 512
                elif depth and entry.name != skip:
                    with folder.child(entry.name) as child:
                        total += disk_usage(child, depth=depth - 1)
    return total


def inspect(folder: Folder, name: str) -> FolderUsage:
    found = os.fstat(folder.fd)
    stamp = (found.st_ino, found.st_mtime_ns)
    summary = stated_summary(folder)
    if summary is None and holds_upstream_capture(folder):
        return FolderUsage(name, stamp, is_upstream=True)
    summary = summary or summarise(folder)
    in_use = folder.is_locked()
    if summary is None:
        remains = [PrunableUnit(found.st_mtime_ns, None, disk_usage(folder), False)] if _is_our_remains(folder) else []
        return FolderUsage(name, stamp, units=tuple(remains), in_use=in_use)
    size = disk_usage(folder, skip=layout.SEGMENTS)
    pins, automatic = read_pins(folder), read_pins(folder, layout.AUTOMATIC_PINS)
    units = []
    with sealed_segments(folder) as sealed:
        for segments, segment in sealed:
            first, last = (time + segment.wall_offset_ns for time in (segment.first_ns, segment.last_ns))
            blocks = -(-segments.size(str(segment)) // found.st_blksize)
            pinned = is_pinned(pins, first, last)
            incident_ns = max((pin[1] for pin in automatic if is_pinned([pin], first, last)), default=0)
            units.append(PrunableUnit(last, segment, blocks * found.st_blksize, pinned, incident_ns))
    incident_ns = max((last for _, last in automatic), default=0)
    units.append(PrunableUnit(summary.last_ns + summary.wall_offset_ns, None, size, bool(pins), incident_ns))
    return FolderUsage(name, stamp, sys.intern(summary.process.workload), tuple(units), in_use, _index_row(folder))


def _is_our_remains(folder: Folder) -> bool:
    """What a writer leaves that died while making the folder, or pruning while removing it. All else stays."""
    names = {name for name in folder.names() if not name.endswith(".tmp")}
    if not names <= _OWN_NAMES:
        return False
    if layout.EVENTS not in names:
        return True
    with folder.stream(layout.EVENTS) as file:
        start = file.read(FILE_HEADER.size + 2)
    if len(start) < FILE_HEADER.size + 2:  # so may HRR's live file be; ours never is beside a marker
        return layout.ACTIVE not in names or layout.WRITER_STATE in names
    return int.from_bytes(start[-2:], "little") in OWN_TYPES


def _index_row(folder: Folder) -> IndexRow | None:
    try:
        manifest = parse_json(folder.read(layout.MANIFEST, MAX_MANIFEST_BYTES, own=True))
        return IndexRow(*(checked(manifest.get(key), int, bool) for key in IndexRow._fields))
    except (OSError, MalformedError):
        return None


class Catalog:
    """Lists what a base folder holds, and writes its root manifest.

    Remembers the folders that no writer holds, so that looking again costs one stat for each.
    """

    def __init__(self, base: Folder) -> None:
        self.base = base
        self.usages: dict[str, FolderUsage] = {}

    def refresh(self) -> None:
        """Raises OSError if the base cannot be listed. An entry that cannot be read is passed over."""
        usages = {}
        for name in self.base.names():
            if name in self.usages or layout.pid_of_folder(name) is not None:
                try:
                    usages[name] = self._current(name)
                except (OSError, NewerFormatError):
                    continue
                except Exception as error:  # one odd folder must not end the pruning of all
                    report_fault("looking through the archive", error)
        self.usages = usages

    def _current(self, name: str) -> FolderUsage:
        known, found = self.usages.get(name), self.base.stat(name)
        if known and found and not known.in_use and known.stamp == (found.st_ino, found.st_mtime_ns):
            return known
        with self.base.child(name) as folder:
            return inspect(folder, name)

    def write_root_manifest(self) -> None:
        """HRR's index of finished processes. Where HRR itself has captured, the index is HRR's to write."""
        if any(usage.is_upstream for usage in self.usages.values()):
            return
        rows = sorted(h.row for h in self.usages.values() if h.row and "." not in h.name)
        if not rows and not self.base.stat(layout.MANIFEST):
            return
        parents = {row.parent_pid for row in rows}
        owner = min([row.pid for row in rows if row.pid in parents] or [row.pid for row in rows] or [0])
        lines = ",\n".join([_ROW % (*row[:2], "true" if row.complete else "false", *row[3:]) for row in rows])
        head = f'{{\n  "version": 1,\n  "capture_mode": "in-tree",\n  "owner_pid": {owner},\n  "processes": [\n'
        body = f"{lines}\n" if rows else ""
        content = (head + body + "  ]\n}\n").encode()
        with contextlib.suppress(OSError):
            if self.base.read(layout.MANIFEST, len(content), own=True) == content:
                return
        self.base.replace(layout.MANIFEST, content)
