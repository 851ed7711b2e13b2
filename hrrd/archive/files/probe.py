"""Finds out what one process folder holds, as cheaply as it allows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hrrd.archive.files.folder import Tree
from hrrd.archive.format import framing, layout
from hrrd.archive.format.body import (
    MAX_SEGMENT_BYTES,
    MAX_SEGMENT_RECORDS,
    Load,
    MalformedError,
    parse_json,
    unpack,
)
from hrrd.archive.format.framing import Kind, Scan
from hrrd.archive.format.head import Head
from hrrd.archive.format.layout import SegmentName
from hrrd.archive.format.notes import notes_from_json
from hrrd.archive.format.summary import MAX_MANIFEST_BYTES, Summary
from hrrd.errors import NewerFormatError

_TAIL_BYTES = (2 << 10, 64 << 10, 2 << 20)


def scan_file(folder: Tree, name: str) -> Scan:
    try:
        return framing.scan(folder.read(name, MAX_SEGMENT_BYTES), MAX_SEGMENT_RECORDS)
    except NewerFormatError as error:
        raise NewerFormatError(f"{folder.path}/{name}: {error}") from None


@contextlib.contextmanager
def sealed_segments(folder: Tree) -> Iterator[list[tuple[Tree, SegmentName]]]:
    """The sealed segments of a process folder, oldest first, each with the folder that holds it."""
    try:
        segments = folder.child(layout.SEGMENTS)
    except FileNotFoundError:
        yield []
        return
    with contextlib.closing(segments):
        yield [(segments, name) for name in SegmentName.among(segments.names())]


def holds_upstream_capture(folder: Tree) -> bool:
    """Whether a process folder is one of HRR's own."""
    with contextlib.suppress(OSError):
        folder.child(layout.INSIDE_HRR).close()
        return True
    try:
        with folder.stream(layout.EVENTS) as file:
            return framing.is_upstream(file.read(64))
    except OSError:
        return False


def end_note(scan: Scan) -> dict[str, Any] | None:
    """How the capture ended, if it was ended in order. An EOF record does not tell: sealing writes one too."""
    notes = next((packet for packet in reversed(scan.packets) if packet.kind == Kind.NOTES), None)
    try:
        found = notes_from_json(unpack(notes, Load())[0]) if notes else ()
        return next((note.details for note in found if note.kind == "end"), None)
    except MalformedError:
        return None


def summarise(folder: Tree) -> Summary | None:
    """None if the folder holds nothing of hrrd's. Raises OSError if its data cannot be read."""
    return stated_summary(folder) or derive_summary(folder)


def stated_summary(folder: Tree) -> Summary | None:
    """What the manifest or the writer's state says, if that fits the data."""
    for name in (layout.MANIFEST, layout.WRITER_STATE):
        try:
            summary = Summary.from_json(parse_json(folder.read(name, MAX_MANIFEST_BYTES)))
            size = folder.size(layout.EVENTS)
            if name == layout.WRITER_STATE:
                summary = replace(summary, complete=False, last_ns=max(summary.last_ns, _latest_time(folder, size)))
            elif size != summary.events_size:
                continue
            if summary.first_ns < summary.events_first_ns:  # it has had segments, which may have been pruned
                with sealed_segments(folder) as sealed:
                    first_ns = min([summary.events_first_ns, *(segment.first_ns for _, segment in sealed)])
                summary = replace(summary, first_ns=first_ns)
            return summary
        except (OSError, MalformedError):
            continue
        except NewerFormatError as error:
            raise NewerFormatError(f"{folder.path}: {error}") from None
    return None


def _latest_time(folder: Tree, size: int) -> int:
    with folder.stream(layout.EVENTS) as file:
        for wanted in _TAIL_BYTES:
            file.seek(max(framing.FILE_HEADER.size, size - wanted))
            if (latest_ns := framing.latest_time(file.read(wanted))) is not None:
                return latest_ns
    raise MalformedError("the file does not end with a good record")


def derive_summary(folder: Tree) -> Summary | None:
    """The summary according to the data itself."""
    try:
        current, size = scan_file(folder, layout.EVENTS), folder.size(layout.EVENTS)
    except FileNotFoundError:  # the writer died between sealing one segment and starting the next
        current, size = Scan(), 0
    with sealed_segments(folder) as sealed:
        head = Head.find(current)
        for segments, name in reversed(sealed):
            head = head or Head.find(scan_file(segments, str(name)))
    if head is None:
        return None
    ranges = [(name.first_ns, name.last_ns) for _, name in sealed]
    ranges += [current.time_range()] if current.packets else []
    end = end_note(current)
    return Summary(
        process=head.process,
        first_ns=min(first for first, _ in ranges),
        last_ns=max(last for _, last in ranges),
        wall_offset_ns=head.wall_offset_ns,
        complete=current.closed and not current.damage and end is not None,
        event_count=len(current.packets),
        events_size=size,
        end=end,
        events_first_ns=current.time_range()[0] if current.packets else max(last for _, last in ranges),
    )
