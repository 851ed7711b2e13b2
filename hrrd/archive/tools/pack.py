"""Packs chosen processes and a range of time into one file.

The rows are decoded and encoded again, so that the file holds nothing from outside the range, not
even a name.
"""

from __future__ import annotations

import shutil
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import IO, Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from hrrd.archive.files.blobs import blob_path
from hrrd.archive.format import framing, layout
from hrrd.archive.format.body import Load
from hrrd.archive.format.encoder import SegmentEncoder, notes_packet, split
from hrrd.archive.format.framing import Packet, Scan
from hrrd.archive.format.head import Head
from hrrd.archive.format.hip_calls import HrrFile
from hrrd.archive.format.layout import SegmentName
from hrrd.archive.format.segment import SampleRows, Segment
from hrrd.archive.format.summary import Summary
from hrrd.archive.format.window import FOREVER, Window
from hrrd.archive.read.clock_error import clock_error_ns
from hrrd.archive.read.process_reader import ProcessReader
from hrrd.records import Batch, Counts, Reading, StackSample, Wait, gap

_SLICE_ROWS = 8192


class PackedSegment(NamedTuple):
    """The records of one segment of a pack."""

    head: Head
    packets: list[Packet]

    @property
    def time_range(self) -> tuple[int, int]:
        return Scan(self.packets).time_range()


Reader = TypeVar("Reader", bound=ProcessReader)


def encoded_anew(source: ProcessReader, window: Window) -> Iterator[PackedSegment]:
    return encode(source, source.segments(window))


def write_pack(
    sources: Sequence[Reader],
    window: Window,
    output: IO[bytes],
    segments_of: Callable[[Reader, Window], Iterable[PackedSegment]] = encoded_anew,
) -> list[Reader]:
    """Gives the processes that had anything in the window. `output` need not be seekable."""
    written = []
    seen: Counter[int] = Counter()
    with zipfile.ZipFile(output, "w") as packed:
        for source in reversed(sources):  # the newest owner of a pid gets the plain name
            folder = layout.process_folder(source.entry.pid) + (f".prev-{n}" if (n := seen[source.entry.pid]) else "")
            before = len(packed.filelist)
            with source.hrr_file() as hrr:
                if (
                    hrr
                    and hrr.version
                    and _pack_hip_calls(packed, f"{folder}/{layout.EVENTS}", hrr, source.bounds(window))
                ):
                    folder = f"{folder}/{layout.INSIDE_HRR}"
            if source.entry.summary:
                _pack_process(packed, folder, source, window, segments_of(source, window))
            if len(packed.filelist) > before:
                seen[source.entry.pid] += 1
                written.append(source)
    return written


def _member(name: str) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name)
    info.external_attr = 0o100600 << 16
    return info


def _pack_hip_calls(packed: zipfile.ZipFile, name: str, hrr: HrrFile, bounds: tuple[int, int]) -> bool:
    """Enough to list the calls. Arguments and buffers stay behind, so this cannot be replayed."""
    calls = hrr.raw_calls(*bounds)
    if (first := next(calls, None)) is None:
        return False
    with packed.open(_member(name), "w", force_zip64=True) as file:
        file.write(hrr.header)
        count = 0
        for api_id, time_ns, tid, body in chain([first], calls):
            file.write(
                framing.EVENT_HEADER.pack(api_id, count, time_ns, tid, framing.EVENT_HEADER.size + len(body)) + body
            )
            count += 1
        file.write(framing.eof_record(count, 0))
    return True


def _pack_process(
    packed: zipfile.ZipFile, folder: str, source: ProcessReader, window: Window, segments: Iterable[PackedSegment]
) -> None:
    summary = source.entry.summary
    assert summary
    process = replace(summary.process, hrr_path=None)
    last: PackedSegment | None = None
    first_ns = FOREVER
    for number, segment in enumerate(segments):
        if last:
            name = SegmentName(number, *last.time_range, last.head.wall_offset_ns)
            packed.writestr(_member(f"{folder}/{layout.SEGMENTS}/{name}"), framing.whole_file(last.packets))
        last, first_ns = segment, min(first_ns, segment.time_range[0])
    if last is None:
        return
    packets = last.packets
    if source.problems:
        missing = gap(first_ns, last.time_range[1], "damaged records were left out when this was packed")
        packets.append(notes_packet([missing], Load()))
    events_first_ns, last_ns = last.time_range
    events = framing.whole_file(packets, closed=source.complete)
    packed.writestr(_member(f"{folder}/{layout.EVENTS}"), events)
    command_line = process.command_line and source.blob(process.command_line)
    if command_line and process.command_line:
        packed.writestr(_member(f"{folder}/{blob_path(process.command_line)}"), command_line)
    times = (first_ns, last_ns, last.head.wall_offset_ns)
    sizes = (len(packets), int(bool(command_line)), len(events))
    running_at_ns = source.entry.running_at_ns and min(source.entry.running_at_ns, source.bounds(window)[1])
    of_a_pack = (running_at_ns, clock_error_ns(summary))
    manifest = Summary(process, *times, source.complete, *sizes, summary.end, events_first_ns, *of_a_pack).manifest()
    packed.writestr(_member(f"{folder}/{layout.MANIFEST}"), manifest)
    for path, file in source.attachments():
        with packed.open(_member(f"{folder}/{path}"), "w", force_zip64=True) as copy:
            shutil.copyfileobj(file, copy)


def encode(source: ProcessReader, segments: Iterable[Segment]) -> Iterator[PackedSegment]:
    command_line = source.entry.summary.process.command_line if source.entry.summary else None
    last_ns = None
    for segment in segments:
        head = replace(segment.head, process=replace(segment.head.process, hrr_path=None, command_line=command_line))
        encoder: SegmentEncoder | None = None
        packets: list[Packet] = []
        for part in (part for batch in _batches(segment) for part in split(batch)):
            if encoder is None:
                encoder = SegmentEncoder(head)
                packets = encoder.start(part.time_range()[0] if last_ns is None else last_ns)
            packets += encoder.encode(part)
            last_ns = encoder.last_ns
            if encoder.fullness >= 2:
                yield PackedSegment(head, packets + encoder.finish())
                encoder = None
        if encoder:
            yield PackedSegment(head, packets + encoder.finish())


def _batches(segment: Segment) -> Iterator[Batch]:
    known, stack_of = segment.definitions, segment.definitions.stack

    def rows(start: int, *columns: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
        return zip(*(column[start : start + _SLICE_ROWS].tolist() for column in columns), strict=True)

    def samples(start: int, of: SampleRows) -> list[StackSample]:
        return [
            StackSample(time_ns, known.thread(thread), stack_of(node, end), weight, deltas)
            for time_ns, thread, node, weight, end, *deltas in rows(start, *of[:4], of.end, *of.deltas)
        ]

    counts = segment.counts
    tables = (segment.samples, counts, segment.readings, segment.waits, segment.python_samples, segment.snapshots)
    for start in range(0, max(len(table[0]) for table in tables), _SLICE_ROWS):
        yield Batch(
            samples=samples(start, segment.samples),
            counts=[
                Counts(time_ns, span_ns, known.thread(thread), enabled, running, deltas)
                for time_ns, span_ns, thread, enabled, running, *deltas in rows(start, *counts[:5], *counts.deltas)
            ],
            readings=[
                Reading(time_ns, span_ns, known.series[series], value)
                for time_ns, span_ns, series, value in rows(start, *segment.readings)
                if series in known.series
            ],
            waits=[
                Wait(time_ns, span_ns, known.thread(thread), stack_of(node, end), weight_ns, preempted)
                for time_ns, span_ns, thread, node, weight_ns, preempted, end in rows(start, *segment.waits)
            ],
            python_samples=samples(start, segment.python_samples),
            snapshots=segment.thread_snapshots(slice(start, start + _SLICE_ROWS)),
        )
    yield Batch(notes=segment.notes)
