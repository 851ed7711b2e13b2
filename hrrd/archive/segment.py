"""Decodes one segment into arrays. Nothing in a file is trusted: ids, types and sizes are all checked."""

from __future__ import annotations

import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hrrd.archive.body import (
    END_BITS,
    MAX_ID,
    Load,
    MalformedError,
    OverloadError,
    Table,
    checked,
    checked_rows,
    unpack,
)
from hrrd.archive.framing import Kind, Packet, Scan
from hrrd.archive.head import Head
from hrrd.archive.window import Window
from hrrd.records import Function, Module, Note, Series, StackEnd, Thread

Ints = NDArray[np.int64]

_DATA_COLUMNS = {Table.SAMPLES: 4, Table.COUNTS: 5, Table.READINGS: 4, Table.WAITS: 6, Table.PYTHON_SAMPLES: 4}
_COUNTER_TABLES = {Table.SAMPLES: Table.SAMPLE_COUNTERS, Table.COUNTS: Table.COUNT_COUNTERS}
_DEFINITION_COLUMNS = {Table.FRAMES: 3, Table.FRAME_FUNCTIONS: 2, Table.STACKS: 3}
_MAX_PROBLEMS = 20
_MAX_NOTE_ITEMS = 4096
_MAX_NOTE_DEPTH = 8
_NOTE_FIELDS: dict[str, dict[str, type]] = {
    "gap": {"start_ns": int, "reason": str, "lost": int},
    "source": {"source": str, "state": str, "reason": str},
    "exec": {"comm": str},
    "end": {"reason": str},
    "rollup": {"comm": str, "count": int},
}
UNKNOWN_MODULE = Module("[unknown]")
UNKNOWN_THREAD = Thread(-1, "[unknown]")


class SampleRows(NamedTuple):
    time_ns: Ints
    thread: Ints
    stack: Ints
    weight: Ints
    deltas: list[Ints]
    end: Ints


class WaitRows(NamedTuple):
    time_ns: Ints
    span_ns: Ints
    thread: Ints
    stack: Ints
    weight_ns: Ints
    preempted: NDArray[np.bool_]
    end: Ints


class CountRows(NamedTuple):
    time_ns: Ints
    span_ns: Ints
    thread: Ints
    enabled_ns: Ints
    running_ns: Ints
    deltas: list[Ints]


class ReadingRows(NamedTuple):
    time_ns: Ints
    span_ns: Ints
    series: Ints
    value: Ints


class Place(NamedTuple):
    """A frame: where in which module, and in which function if that is known."""

    module: Module
    offset: int
    function: Function | None


@dataclass
class Definitions:
    """A segment's interned things, by id. An id whose definition was lost is simply missing."""

    threads: dict[int, Thread] = field(default_factory=dict)
    series: dict[int, Series] = field(default_factory=dict)
    modules: dict[int, Module] = field(default_factory=dict)
    functions: dict[int, Function] = field(default_factory=dict)
    frame_module: Ints = field(default_factory=lambda: np.zeros(1, np.int64))
    frame_offset: Ints = field(default_factory=lambda: np.zeros(1, np.int64))
    frame_function: Ints = field(default_factory=lambda: np.zeros(1, np.int64))
    node_parent: Ints = field(default_factory=lambda: np.zeros(1, np.int64))
    node_frame: Ints = field(default_factory=lambda: np.zeros(1, np.int64))

    def thread(self, number: int) -> Thread:
        return self.threads.get(number, UNKNOWN_THREAD)

    def place(self, frame: int) -> Place:
        module = self.modules.get(int(self.frame_module[frame]), UNKNOWN_MODULE)
        return Place(module, int(self.frame_offset[frame]), self.functions.get(int(self.frame_function[frame])))

    def frames_of(self, node: int, limit: int) -> list[int]:
        """The frames of a stack, innermost first."""
        frames: list[int] = []
        while node and len(frames) < limit:
            frames.append(int(self.node_frame[node]))
            node = int(self.node_parent[node])
        return frames


@dataclass
class Segment:
    """The rows of one segment that lie in a window. A span across its edge is cut in proportion."""

    head: Head
    definitions: Definitions
    samples: SampleRows
    counts: CountRows
    readings: ReadingRows
    notes: list[Note]
    waits: WaitRows
    python_samples: SampleRows


def read_segment(scan: Scan, window: Window, *, notes_only: bool = False) -> Segment | None:
    """What cannot be decoded is skipped, and added to `scan.damage`."""
    head = Head.find(scan)
    if head is None:
        if scan.packets:
            scan.damage.append("no record says which process this is, so none can be read")
        return None
    builder = _Builder(head, window)
    for packet in scan.packets:
        try:
            if not notes_only or packet.kind == Kind.NOTES:
                builder.add(packet)
        except MalformedError as error:
            scan.damage.append(f"a record was skipped: {error}")
            if isinstance(error, OverloadError) or len(scan.damage) >= _MAX_PROBLEMS:
                scan.damage.append("the rest of the segment is not read")
                break
    return builder.build()


def _ints(words: bytes | bytearray) -> Ints:
    return np.frombuffer(words, np.int64)


def _plain(value: Any, depth: int = _MAX_NOTE_DEPTH) -> Any:
    """A JSON value with every string and number in it checked."""
    if isinstance(value, list | dict):
        if not depth or len(value) > _MAX_NOTE_ITEMS:
            raise MalformedError("a note is too large or too deep")
        if isinstance(value, list):
            return [_plain(item, depth - 1) for item in value]
        return {checked(key, str): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, float) and not np.isfinite(value):
        raise MalformedError("a note holds a number that is not finite")
    return checked(value, str, int, float, bool, None)


class _Builder:
    def __init__(self, head: Head, window: Window) -> None:
        self._head = head
        self._since, self._until = window.bounds(head.wall_offset_ns)
        self._load = Load()
        self._definitions = Definitions()
        self._notes: list[Note] = []
        self._seen: set[tuple[int, int]] = set()
        self._columns: dict[int, dict[int, bytearray]] = defaultdict(lambda: defaultdict(bytearray))
        self._starts: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._has_deltas: bool | None = None

    def add(self, packet: Packet) -> None:
        if packet.kind == Kind.DEFINITIONS:
            if (key := (packet.last_ns, zlib.crc32(packet.payload))) not in self._seen:  # each comes twice
                self._add_definitions(*unpack(packet, self._load))
                self._seen.add(key)
        elif packet.last_ns >= self._since and packet.first_ns < self._until:
            if packet.kind == Kind.DATA:
                self._add_data(packet.first_ns, unpack(packet, self._load)[1])
            elif packet.kind == Kind.NOTES:
                self._add_notes(unpack(packet, self._load)[0])

    def _add_definitions(self, document: dict[str, Any], tables: dict[int, list[bytearray]]) -> None:
        found, text = self._definitions, (str, None)
        for number, tid, name in checked_rows(document.get("threads", []), int, int, str):
            found.threads[number] = Thread(tid, name)
        for number, name, kind, unit, labels in checked_rows(document.get("series", []), int, str, str, str, list):
            pairs = tuple((key, value) for key, value in checked_rows(labels, str, str))
            found.series[number] = Series(name, "counter" if kind == "counter" else "gauge", unit, pairs)
        for number, path, build_id, problem in checked_rows(document.get("modules", []), int, str, text, text):
            found.modules[number] = Module(path, build_id, problem)
        for number, _, offset, name in checked_rows(document.get("functions", []), int, int, int, text):
            found.functions[number] = Function(offset, name)
        for table, width in _DEFINITION_COLUMNS.items():
            if columns := tables.get(table):
                if len(columns) < width:
                    raise MalformedError("a table lacks columns")
                ids = _ints(columns[0])
                if ids.min() < 1 or ids.max() > MAX_ID:
                    raise MalformedError("an id is out of range")
                if table == Table.STACKS and not ((_ints(columns[1]) >= 1) & (_ints(columns[1]) <= ids)).all():
                    raise MalformedError("a stack's caller does not come before it")
                self._append(table, columns[:width])

    def _add_data(self, first_ns: int, tables: dict[int, list[bytearray]]) -> None:
        if first_ns >= 2**63:
            raise MalformedError("a time is out of range")
        accepted = []
        for table, width in _DATA_COLUMNS.items():
            if columns := tables.get(table):
                if len(columns) < width:
                    raise MalformedError("a table lacks columns")
                accepted.append((table, columns[:width] + self._counter_columns(table, tables)))
        for table, columns in accepted:
            self._starts[table].append((first_ns, len(columns[0]) // 8))
            self._append(table, columns)

    def _counter_columns(self, table: Table, tables: dict[int, list[bytearray]]) -> list[bytearray]:
        if table not in _COUNTER_TABLES:
            return []
        columns = tables.get(_COUNTER_TABLES[table], [])
        if table == Table.SAMPLES and self._has_deltas is None:
            self._has_deltas = bool(columns)
        wanted = len(self._head.capture.counters) if table == Table.COUNTS or self._has_deltas else 0
        if len(columns) != wanted or any(len(column) != len(tables[table][0]) for column in columns):
            raise MalformedError("a table's counters do not match it")
        return columns

    def _append(self, table: Table, columns: list[bytearray]) -> None:
        for position, column in enumerate(columns):
            self._columns[table][position] += column

    def _add_notes(self, document: dict[str, Any]) -> None:
        for time_ns, kind, raw in checked_rows(document.get("notes"), int, str, dict):
            details = _plain(raw)
            for key, wanted in _NOTE_FIELDS.get(kind, {}).items():
                checked(details.get(key), wanted)
            start_ns = details["start_ns"] if kind == "gap" else time_ns
            if time_ns < 0 or start_ns < 0:
                raise MalformedError("a time is out of range")
            if time_ns >= self._since and start_ns < self._until:
                self._notes.append(Note(time_ns, kind, details))

    def build(self) -> Segment:
        definitions = self._finish_definitions()
        counters = len(self._head.capture.counters)
        samples = self._samples(Table.SAMPLES, counters * bool(self._has_deltas))
        python_samples = self._samples(Table.PYTHON_SAMPLES, 0)

        time_ns, span_ns, share, (thread, *amounts) = self._clip(self._rows(Table.COUNTS, 5 + counters))
        enabled, running, *deltas = (_scaled(amount, share) for amount in amounts)
        counts = CountRows(time_ns, span_ns, thread, enabled, running, deltas)

        time_ns, span_ns, share, (series, value) = self._clip(self._rows(Table.READINGS, 4))
        gauges = [number for number, known in definitions.series.items() if known.kind == "gauge"]
        readings = ReadingRows(time_ns, span_ns, series, _scaled(value, np.where(np.isin(series, gauges), 1, share)))

        time_ns, span_ns, share, (thread, stack, weight, preempted) = self._clip(self._rows(Table.WAITS, 6))
        node, end = self._split_stacks(stack)
        waits = WaitRows(time_ns, span_ns, thread, node, _scaled(weight, share), preempted != 0, end)
        return Segment(self._head, definitions, samples, counts, readings, self._notes, waits, python_samples)

    def _samples(self, table: Table, counters: int) -> SampleRows:
        time_ns, *columns = self._rows(table, 4 + counters)
        keep = (time_ns >= self._since) & (time_ns < self._until)
        if not keep.all():
            time_ns, *columns = (column[keep] for column in (time_ns, *columns))
        thread, stack, weight, *deltas = columns
        node, end = self._split_stacks(stack)
        return SampleRows(time_ns, thread, node, weight, deltas, end)

    def _split_stacks(self, stacks: Ints) -> tuple[Ints, Ints]:
        node, end = stacks >> END_BITS, stacks & (2**END_BITS - 1)
        node[node >= len(self._definitions.node_parent)] = 0
        end[end > max(StackEnd)] = StackEnd.CUT_SHORT
        return node, end

    def _rows(self, table: Table, width: int) -> list[Ints]:
        """A data table's columns, with the steps in time added up from each record's start."""
        columns = [_ints(self._columns[table][position]) for position in range(width)]
        if self._starts[table]:
            first_ns, rows = np.array(self._starts[table], np.int64).T
            running = np.cumsum(columns[0])
            before = np.concatenate(([0], running[np.cumsum(rows)[:-1] - 1]))
            columns[0] = running + np.repeat(first_ns - before, rows)
        return columns

    def _clip(self, columns: list[Ints]) -> tuple[Ints, Ints, NDArray[np.float64], list[Ints]]:
        time_ns, span_ns, *rest = columns
        end = np.minimum(time_ns, self._until)
        inside = end - np.maximum(time_ns - span_ns, self._since)
        keep = (time_ns >= 0) & np.where(span_ns > 0, inside > 0, (time_ns >= self._since) & (time_ns < self._until))
        span_ns, inside = span_ns[keep], inside[keep]
        share = np.where(span_ns > 0, inside / np.maximum(span_ns, 1), 1.0)
        return end[keep], inside, share, [column[keep] for column in rest]

    def _finish_definitions(self) -> Definitions:
        found = self._definitions
        frame, module, offset = (_ints(self._columns[Table.FRAMES][position]) for position in range(3))
        named, function = (_ints(self._columns[Table.FRAME_FUNCTIONS][position]) for position in range(2))
        node, back, node_frame = (_ints(self._columns[Table.STACKS][position]) for position in range(3))
        frames = int(max(frame.max(initial=0), named.max(initial=0))) + 1
        nodes = int(node.max(initial=0)) + 1
        found.frame_module = _scatter(frames, frame, module)
        found.frame_offset = _scatter(frames, frame, offset)
        found.frame_function = _scatter(frames, named, function)
        found.node_parent = _scatter(nodes, node, node - back)
        found.node_frame = _scatter(nodes, node, np.where(node_frame < frames, node_frame, 0))
        return found


def _scatter(size: int, ids: Ints, values: Ints) -> Ints:
    table = np.zeros(size, np.int64)
    table[ids] = values
    return table


def _scaled(values: Ints, share: NDArray[np.float64]) -> Ints:
    cut = share < 1
    if cut.any():
        values = values.copy()
        values[cut] = np.rint(np.minimum(values[cut] * share[cut], 2.0**62))
    return values
