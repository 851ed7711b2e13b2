"""Decodes one segment into arrays. Nothing in a file is trusted: ids, types and sizes are all checked."""

from __future__ import annotations

import zlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hrrd.archive.format.body import (
    END_BITS,
    MAX_STACK_DEPTH,
    MAX_STACK_FRAMES,
    Load,
    MalformedError,
    OverloadError,
    Table,
    locate,
    unpack,
)
from hrrd.archive.format.columns import ColumnJoiner
from hrrd.archive.format.definitions import (
    UNKNOWN_MODULE,
    UNKNOWN_THREAD,
    Definitions,
    DefinitionsBuilder,
    FrameLocation,
    Ints,
)
from hrrd.archive.format.framing import Kind, Packet, Scan
from hrrd.archive.format.head import Head
from hrrd.archive.format.notes import notes_from_json, shifted_note, start_of
from hrrd.archive.format.window import ALL_TIME, Window
from hrrd.records import Note, RunState, StackEnd, ThreadSnapshot

__all__ = [
    "UNKNOWN_MODULE",
    "UNKNOWN_THREAD",
    "CountRows",
    "Definitions",
    "FrameLocation",
    "Ints",
    "ReadingRows",
    "SampleRows",
    "Segment",
    "SnapshotRows",
    "WaitRows",
    "of_threads",
    "read_segment",
]

_DATA_COLUMNS: dict[int, int] = {
    Table.SAMPLES: 4,
    Table.COUNTS: 5,
    Table.READINGS: 4,
    Table.WAITS: 6,
    Table.PYTHON_SAMPLES: 4,
    Table.SNAPSHOTS: 8,
}
_COUNTER_TABLES: dict[int, int] = {Table.SAMPLES: Table.SAMPLE_COUNTERS, Table.COUNTS: Table.COUNT_COUNTERS}
_TABLES = ("samples", "counts", "readings", "waits", "python_samples", "snapshots")
_MAX_PROBLEMS = 20
_Table = TypeVar("_Table", bound=tuple[Any, ...])


class SampleRows(NamedTuple):
    """A segment's samples, as columns."""

    time_ns: Ints
    thread: Ints
    stack: Ints
    weight: Ints
    deltas: list[Ints]
    end: Ints


class WaitRows(NamedTuple):
    """A segment's waits off the CPU, as columns."""

    time_ns: Ints
    span_ns: Ints
    thread: Ints
    stack: Ints
    weight_ns: Ints
    preempted: NDArray[np.bool_]
    end: Ints


class SnapshotRows(NamedTuple):
    """A segment's snapshots of threads, as columns."""

    time_ns: Ints
    span_ns: Ints
    thread: Ints
    stack: Ints
    state: Ints
    since_ns: Ints
    since_is_estimate: NDArray[np.bool_]
    signal: Ints
    end: Ints


class CountRows(NamedTuple):
    """A segment's counter deltas by thread, as columns."""

    time_ns: Ints
    span_ns: Ints
    thread: Ints
    enabled_ns: Ints
    running_ns: Ints
    deltas: list[Ints]


class ReadingRows(NamedTuple):
    """A segment's readings of series, as columns."""

    time_ns: Ints
    span_ns: Ints
    series: Ints
    value: Ints


@dataclass
class Segment:
    """The rows of one segment that lie in a window. A span across its edge is cut in proportion.

    `python_samples` are as stored, which only py-spy's are, unless `python_is_derived`: see `read/python_samples.py`.
    """

    head: Head
    definitions: Definitions
    samples: SampleRows
    counts: CountRows
    readings: ReadingRows
    notes: list[Note]
    waits: WaitRows
    python_samples: SampleRows
    snapshots: SnapshotRows
    python_is_derived: bool = False

    def thread_snapshots(self, rows: Ints | slice) -> list[ThreadSnapshot]:
        """Some rows of `snapshots`, as the recorder had them."""
        known, columns = self.definitions, (column[rows].tolist() for column in self.snapshots)
        return [
            ThreadSnapshot(time_ns, span_ns, known.thread(thread), known.stack(node, end), RunState(state), *rest)
            for time_ns, span_ns, thread, node, state, *rest, end in zip(*columns, strict=True)
        ]

    def shifted(self, by_ns: int) -> Segment:
        """The same, on a monotonic clock that is so much further on."""
        tables = {name: getattr(self, name) for name in _TABLES}
        tables = {name: rows._replace(time_ns=rows.time_ns + by_ns) for name, rows in tables.items()}
        since_ns = self.snapshots.since_ns
        tables["snapshots"] = tables["snapshots"]._replace(since_ns=since_ns + by_ns * (since_ns != 0))
        head = replace(self.head, wall_offset_ns=self.head.wall_offset_ns - by_ns)
        return replace(self, head=head, notes=[shifted_note(note, by_ns) for note in self.notes], **tables)

    def crash(self) -> ThreadSnapshot | None:
        return next(iter(self.thread_snapshots(np.flatnonzero(self.snapshots.state == RunState.CRASHED))), None)


def of_threads(segment: Segment, numbers: Collection[int], *, invert: bool = False) -> Segment:
    """Only the rows of these threads, or of the others. Readings and notes belong to the whole process, and stay."""

    def keep(rows: _Table, threads: Ints) -> _Table:
        wanted = np.isin(threads, list(numbers), invert=invert)
        columns = ([part[wanted] for part in column] if isinstance(column, list) else column[wanted] for column in rows)
        return type(rows)(*columns)

    return replace(
        segment,
        samples=keep(segment.samples, segment.samples.thread),
        counts=keep(segment.counts, segment.counts.thread),
        waits=keep(segment.waits, segment.waits.thread),
        python_samples=keep(segment.python_samples, segment.python_samples.thread),
        snapshots=keep(segment.snapshots, segment.snapshots.thread),
    )


def read_segment(scan: Scan, window: Window, *, notes_only: bool = False) -> Segment | None:
    """What cannot be decoded is skipped, and added to `scan.damage`."""
    head = Head.find(scan)
    if head is None:
        if scan.packets:
            scan.damage.append("no record says which process this is, so none can be read")
        return None
    builder = _Builder(head, window)
    packets = [packet for packet in scan.packets if builder.is_in_window(packet)]
    wanted = {Kind.NOTES}
    if not notes_only and (window == ALL_TIME or any(packet.kind == Kind.DATA for packet in packets)):
        wanted |= {Kind.DATA, Kind.DEFINITIONS}
    for packet in packets:
        try:
            if packet.kind in wanted:
                builder.add(packet)
        except MalformedError as error:
            scan.damage.append(f"a record was skipped: {error}")
            scan.malformed.append(packet)
            if isinstance(error, OverloadError) or len(scan.malformed) >= _MAX_PROBLEMS:
                scan.damage.append("the rest of the segment is not read")
                break
    try:
        return builder.build()
    except MalformedError as error:
        scan.damage.append(f"the segment was skipped: {error}")
        return None


class _Builder:
    """Collects the records of one segment that fall in a window of time, and makes the Segment."""

    def __init__(self, head: Head, window: Window) -> None:
        self._head, self._counters = head, len(head.capture.counters)
        self._since, self._until = window.bounds(head.wall_offset_ns)
        self._load = Load()
        self._definitions = DefinitionsBuilder()
        self._notes: list[Note] = []
        self._seen: set[tuple[int, int]] = set()
        self._joiner = ColumnJoiner()
        self._lacks_deltas = False

    def is_in_window(self, packet: Packet) -> bool:
        return packet.kind == Kind.DEFINITIONS or (packet.last_ns >= self._since and packet.first_ns < self._until)

    def add(self, packet: Packet) -> None:
        if packet.kind == Kind.DATA:
            self._add_data(packet)
        elif packet.kind == Kind.NOTES:
            notes = notes_from_json(unpack(packet, self._load)[0])
            self._notes += [note for note in notes if note.time_ns >= self._since and start_of(note) < self._until]
        elif (key := (packet.last_ns, zlib.crc32(packet.payload))) not in self._seen:  # each comes twice
            self._seen.add(key)
            self._definitions.add(*unpack(packet, self._load))

    def _add_data(self, packet: Packet) -> None:
        _, raw, tables = locate(packet, self._load)
        for table, (rows, offsets) in tables.items():
            if len(offsets) < _DATA_COLUMNS.get(table, 0):
                raise MalformedError("a table lacks columns")
            if counters := _COUNTER_TABLES.get(table):
                their_rows, their_offsets = tables.get(counters, (0, ()))
                if not their_rows and table == Table.SAMPLES:
                    self._lacks_deltas = True
                elif their_rows != rows or len(their_offsets) != self._counters:
                    raise MalformedError("a table's counters do not match it")
        for table, (rows, offsets) in tables.items():
            if width := _DATA_COLUMNS.get(table):
                self._joiner.add(table, packet.first_ns, rows, offsets[:width])
                if (counters := _COUNTER_TABLES.get(table)) and counters in tables:
                    self._joiner.add(counters, packet.first_ns, *tables[counters])
        self._joiner.end_record(raw)

    def build(self) -> Segment:
        definitions = self._definitions.build()
        nodes = len(definitions.node_parent)
        counters = self._counters
        samples = self._samples(
            Table.SAMPLES, counters if self._joiner.has(Table.SAMPLES) and not self._lacks_deltas else 0, nodes
        )
        python_samples = self._samples(Table.PYTHON_SAMPLES, 0, nodes)

        time_ns, span_ns, share, (thread, *amounts) = self._clip(self._rows(Table.COUNTS, counters))
        enabled, running, *deltas = (_scaled(amount, share) for amount in amounts)
        counts = CountRows(time_ns, span_ns, thread, enabled, running, deltas)

        time_ns, span_ns, share, (series, value) = self._clip(self._rows(Table.READINGS))
        gauges = [number for number, known in definitions.series.items() if known.kind == "gauge"]
        readings = ReadingRows(time_ns, span_ns, series, _scaled(value, np.where(np.isin(series, gauges), 1, share)))

        time_ns, span_ns, share, (thread, stack, weight, preempted) = self._clip(self._rows(Table.WAITS))
        node, end = _split_stacks(stack, nodes)
        waits = WaitRows(time_ns, span_ns, thread, node, _scaled(weight, share), preempted != 0, end)

        time_ns, span_ns, _, (thread, stack, state, since, estimate, signal) = self._clip(self._rows(Table.SNAPSHOTS))
        node, end = _split_stacks(stack, nodes)
        state[state > max(RunState)] = RunState.UNKNOWN
        snapshots = SnapshotRows(time_ns, span_ns, thread, node, state, since, estimate != 0, signal, end)
        _check_depths(definitions, samples.stack, python_samples.stack, waits.stack, snapshots.stack)
        return Segment(
            self._head, definitions, samples, counts, readings, self._notes, waits, python_samples, snapshots
        )

    def _samples(self, table: Table, counters: int, nodes: int) -> SampleRows:
        time_ns, *columns = self._rows(table, counters)
        keep = (time_ns >= self._since) & (time_ns < self._until)
        if not keep.all():
            time_ns, *columns = (column[keep] for column in (time_ns, *columns))
        thread, stack, weight, *deltas = columns
        node, end = _split_stacks(stack, nodes)
        return SampleRows(time_ns, thread, node, weight, deltas, end)

    def _rows(self, table: Table, counters: int = 0) -> list[Ints]:
        """A data table's columns, with whole times, and then those of its counters."""
        deltas = self._joiner.columns(_COUNTER_TABLES[table], counters, has_times=False) if counters else []
        return [*self._joiner.columns(table, _DATA_COLUMNS[table], has_times=True), *deltas]

    def _clip(self, columns: list[Ints]) -> tuple[Ints, Ints, NDArray[np.float64], list[Ints]]:
        time_ns, span_ns, *rest = columns
        end = np.minimum(time_ns, self._until)
        inside = end - np.maximum(time_ns - span_ns, self._since)
        keep = (time_ns >= 0) & np.where(span_ns > 0, inside > 0, (time_ns >= self._since) & (time_ns < self._until))
        span_ns, inside = span_ns[keep], inside[keep]
        share = np.where(span_ns > 0, inside / np.maximum(span_ns, 1), 1.0)
        return end[keep], inside, share, [column[keep] for column in rest]


def _split_stacks(stacks: Ints, nodes: int) -> tuple[Ints, Ints]:
    node, end = stacks >> END_BITS, stacks & (2**END_BITS - 1)
    node[node >= nodes] = 0
    end[end > max(StackEnd)] = StackEnd.CUT_SHORT
    return node, end


def _check_depths(definitions: Definitions, *columns: Ints) -> None:
    """A few bytes can define one long chain, and then ask for each of its nodes to be spelt out."""
    if len(definitions.node_parent) > MAX_STACK_DEPTH:
        used = np.zeros(len(definitions.node_parent), bool)
        for column in columns:
            used[column] = True
        depths = definitions.depths()
        if depths.max() > MAX_STACK_DEPTH or depths[used].sum() > MAX_STACK_FRAMES:
            raise OverloadError("its stacks are deeper than the format allows")


def _scaled(values: Ints, share: NDArray[np.float64]) -> Ints:
    cut = share < 1
    if cut.any():
        values = values.copy()
        values[cut] = np.rint(np.minimum(values[cut] * share[cut], 2.0**62))
    return values
