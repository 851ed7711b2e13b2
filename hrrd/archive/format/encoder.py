"""Turns batches into the records of one segment."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import itemgetter, sub
from typing import Any, TypeVar

from hrrd.archive.format.body import END_BITS, MAX_ID, MAX_STACK_DEPTH, MAX_STACK_FRAMES, Load, Table, pack
from hrrd.archive.format.framing import OVERHEAD, Kind, Packet
from hrrd.archive.format.head import Head
from hrrd.archive.format.window import FOREVER
from hrrd.records import GENERATED_MODULE, Batch, Frame, Function, Module, Note, Series, Stack, StackEnd, Thread, gap

MAX_NAME_LENGTH = 4096
_PART_FRAMES = 100_000
_PART_ROWS = 8192
_PART_NOTES = 64
_SURELY_SMALL = 64
_COPY_DISTANCE = 4096
# The tables that start with a column of times, and whether a column of spans follows it.
_TIMED = {
    Table.SAMPLES: False,
    Table.PYTHON_SAMPLES: False,
    Table.COUNTS: True,
    Table.READINGS: True,
    Table.WAITS: True,
    Table.SNAPSHOTS: True,
}
_Key = TypeVar("_Key")
_time, _stack_of_sample = itemgetter(0), itemgetter(2)
_JSON_CHUNK_CHARACTERS = 128 << 10  # JSON spells a character in up to 12 bytes
# Measured with tracemalloc; tests/archive/test_fairness.py checks them. They include the stacks and frames themselves.
_NODE_BYTES, _STACK_BYTES, _FRAME_BYTES, _FUNCTION_BYTES, _OTHER_BYTES = 115, 220, 180, 280, 300


def count_samples(batch: Batch) -> int:
    """The rows that count as lost samples if a batch is dropped."""
    return len(batch.samples) + len(batch.python_samples) + len(batch.waits)


def split(batch: Batch) -> Iterator[Batch]:
    """Cut a batch into parts, none of which can take a segment that is not yet full past the format's limits."""
    if len(batch) <= _SURELY_SMALL:
        if batch or batch.capture:
            yield batch
        return
    stacks = {*map(_stack_of_sample, batch.samples), *map(_stack_of_sample, batch.python_samples)}
    stacks.update(wait.stack for wait in batch.waits)
    stacks.update(snapshot.stack for snapshot in batch.snapshots)
    depths = [min(len(stack.frames), MAX_STACK_DEPTH) for stack in stacks]
    rows = _PART_ROWS if sum(depths) <= _PART_FRAMES else min(_PART_ROWS, _PART_FRAMES // (4 * max(depths)))
    capture, part = batch.capture, 0
    while True:
        with_stacks, plain, notes = (slice(part * n, (part + 1) * n) for n in (rows, _PART_ROWS, _PART_NOTES))
        piece = Batch(
            samples=batch.samples[with_stacks],
            counts=batch.counts[plain],
            readings=batch.readings[plain],
            notes=batch.notes[notes],
            waits=batch.waits[with_stacks],
            python_samples=batch.python_samples[with_stacks],
            snapshots=batch.snapshots[with_stacks],
            capture=capture,
        )
        if not piece and not capture:
            return
        yield piece
        capture, part = None, part + 1


def notes_packet(notes: Sequence[Note], load: Load, latest_ns: int = 0) -> Packet:
    times = [note.time_ns for note in notes]
    starts = [note.details["start_ns"] for note in notes if note.kind == "gap"]
    return pack(Kind.NOTES, (min(times + starts), max(latest_ns, *times)), load, {"notes": notes})


def _by_column(rows: Sequence[Any]) -> list[Any]:
    return list(zip(*sorted(rows, key=_time), strict=True))


def _columns(rows: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    return list(zip(*rows, strict=True))


class _Numbers(dict[_Key, int]):
    """Gives each key a number. Looks known keys up at the speed of C, and asks `assign` about the others."""

    def __init__(self, assign: Callable[[_Key], int]) -> None:
        self._assign = weakref.WeakMethod(assign)  # or a finished encoder would wait for the cycle collector

    def __missing__(self, key: _Key) -> int:
        number = self[key] = self._assign()(key)  # type: ignore[misc]
        return number


class SegmentEncoder:
    """Interns threads, stacks and series, so that each is spelt out once in a segment.

    Every later batch depends on the head and the definitions, so each of those records is written a second
    time, more than a disk block further on. Damage in one place then costs only the data that lay there.
    """

    def __init__(self, head: Head) -> None:
        self.head = head
        self.first_ns = self.last_ns = 0
        self.has_data = False
        self.refused_samples = 0
        self._load = Load()
        self._threads: dict[Thread, int] = {}
        self._thread_names: dict[Thread, str] = {}
        self._series = _Numbers(self._new_series)
        self._stacks = _Numbers(self._new_stack)
        self._modules: dict[Module, tuple[int, object]] = {}
        self._functions: dict[tuple[int, Function], int] = {}
        self._frames: dict[Frame, int] = {}
        self._nodes: dict[int, int] = {}
        self._stack_frames = 0
        self._unnamed: list[Frame] = []
        self._nameless: dict[Module, list[Frame]] = {}
        self._late_names_seen: dict[Module, int] = {}
        self._new_json: list[tuple[str, list[Any], int]] = []
        self._new_rows: dict[Table, list[tuple[int, ...]]] = {}
        self._position = 0
        self._copies: list[tuple[int, Packet]] = []

    @property
    def fullness(self) -> float:
        """Reaches 1 when the segment should be sealed; at 2 it must be."""
        ids = max(len(self._nodes), len(self._stacks), len(self._threads), len(self._series))
        return 5 * max(self._load.fraction, ids / MAX_ID, self._stack_frames / MAX_STACK_FRAMES)

    @property
    def memory_bytes(self) -> int:
        """An estimate of what would be freed with this encoder."""
        stacks = _NODE_BYTES * len(self._nodes) + _STACK_BYTES * len(self._stacks) + 8 * self._stack_frames
        names = _FRAME_BYTES * len(self._frames) + _FUNCTION_BYTES * len(self._functions) + self._load.json_bytes
        return stacks + names + _OTHER_BYTES * (len(self._threads) + len(self._series) + len(self._modules))

    @property
    def awaits_names(self) -> bool:
        return bool(self._unnamed)

    def has_all_names(self) -> bool:
        return all(frame.function for frame in self._unnamed)

    def start(self, time_ns: int, head: Head | None = None) -> list[Packet]:
        """The head; call it again, with a new one, when the process has changed its name."""
        self.head = head or self.head
        self.first_ns, self.last_ns = self.first_ns or time_ns, max(self.last_ns, time_ns)
        packet = pack(Kind.HEAD, (time_ns, time_ns), self._load, self.head.to_json())
        self._copies = [copy for copy in self._copies if copy[1].kind != Kind.HEAD]  # the last head counts
        packets = self._emit([packet], [])
        self._copies.insert(0, (0, packet))  # a third, so that even a short file has two
        return packets

    def encode(self, batch: Batch) -> list[Packet]:
        """The records for one part of a batch. An empty one gives the names that have arrived since."""
        packets = []
        try:
            if data := self._data_packet(batch):
                packets.append(data)
        except (ValueError, struct.error) as error:  # a fault upstream, which should not end months of capture
            first_ns, last_ns = (max(0, min(time_ns, FOREVER)) for time_ns in batch.time_range())
            missing = gap(first_ns, last_ns, f"a batch could not be stored: {error}", count_samples(batch))
            self.refused_samples += count_samples(batch)
            batch = Batch(notes=[*batch.notes, missing])
        if batch.notes:
            packets.append(notes_packet(batch.notes, self._load, self.last_ns))
        for packet in packets:
            self.first_ns, self.last_ns = min(self.first_ns, packet.first_ns), max(self.last_ns, packet.last_ns)
            self.has_data = True
        for module, frames in self._nameless.items():
            if self._late_names_seen.get(module) != module.late_names:
                self._late_names_seen[module] = module.late_names
                self._look_for_late_names(frames)
        if self._unnamed:
            self._collect_names()
        definitions = self._definitions() if self._new_json or self._new_rows else []
        return self._emit(definitions, packets) if packets or definitions else []

    def finish(self) -> list[Packet]:
        packets = self.encode(Batch())
        copies, self._copies = self._copies, []
        return packets + [packet for _, packet in copies]

    def keep_only_names(self) -> None:
        """Free all that a sealed segment does not need in order to add the names that it awaits."""
        self._nodes, self._stack_frames = {}, 0
        self._stacks.clear()
        waiting = chain(self._unnamed, *self._nameless.values())
        self._frames = {frame: self._frames[frame] for frame in waiting}

    def _emit(self, needed_later: list[Packet], others: list[Packet]) -> list[Packet]:
        packets = []
        while self._copies and self._copies[0][0] <= self._position:
            packets.append(self._copies.pop(0)[1])
        packets += needed_later + others
        for packet in packets:
            self._position += OVERHEAD + len(packet.payload)
        for packet in needed_later:
            self._copies.append((self._position + _COPY_DISTANCE, packet))
        return packets

    def _data_packet(self, batch: Batch) -> Packet | None:
        """Its last time is the latest of the segment so far, so that a reader finds that at the file's end."""
        tables: dict[Table, list[Sequence[int]]] = {}
        counters = len(self.head.capture.counters)
        for table, samples in ((Table.SAMPLES, batch.samples), (Table.PYTHON_SAMPLES, batch.python_samples)):
            if samples:
                times, threads, stacks, weights, deltas = _by_column(samples)
                tables[table] = [times, self._thread_ids(threads), [*map(self._stacks.__getitem__, stacks)], weights]
                if table is Table.SAMPLES and {*map(len, deltas)} == {counters}:
                    tables[Table.SAMPLE_COUNTERS] = _columns(deltas)
        if batch.counts:
            times, spans, threads, enabled, running, deltas = _by_column(batch.counts)
            if {*map(len, deltas)} != {counters}:
                raise ValueError("its counters are not those of the capture")
            tables[Table.COUNTS] = [times, spans, self._thread_ids(threads), enabled, running]
            tables[Table.COUNT_COUNTERS] = _columns(deltas)
        if batch.readings:
            times, spans, series, values = _by_column(batch.readings)
            tables[Table.READINGS] = [times, spans, [*map(self._series.__getitem__, series)], values]
        for table, rows in ((Table.WAITS, batch.waits), (Table.SNAPSHOTS, batch.snapshots)):
            if rows:
                times, spans, threads, stacks, *rest = _by_column(rows)
                stacks = [*map(self._stacks.__getitem__, stacks)]
                tables[table] = [times, spans, self._thread_ids(threads), stacks, *rest]
        if not tables:
            return None
        first_ns, last_ns = FOREVER, self.last_ns
        for table, columns in tables.items():
            if table in _TIMED:
                earliest_ns = min(map(sub, columns[0], columns[1])) if _TIMED[table] else columns[0][0]
                first_ns, last_ns = min(first_ns, max(0, earliest_ns)), max(last_ns, columns[0][-1])
        for table, columns in tables.items():
            if table in _TIMED:
                columns[0] = [*map(sub, columns[0], (first_ns, *columns[0]))]
        return pack(Kind.DATA, (first_ns, last_ns), self._load, tables=tables)

    def _define(self, key: str, *row: Any) -> None:
        self._new_json.append((key, list(row), len(str(row))))

    def _thread_ids(self, threads: Sequence[Thread]) -> list[int]:
        for thread in dict.fromkeys(threads):
            if self._thread_names.get(thread) != thread.name:
                self._thread_names[thread] = thread.name
                number = self._threads.setdefault(thread, len(self._threads) + 1)
                self._define("threads", number, thread.tid, thread.name)
        return [*map(self._threads.__getitem__, threads)]

    def _new_series(self, series: Series) -> int:
        self._define("series", len(self._series) + 1, *series)
        return len(self._series) + 1

    def _module_id(self, module: Module) -> int:
        number, written = self._modules.get(module, (len(self._modules) + 1, None))
        facts = (module.build_id, module.problem)
        if written != facts:
            self._modules[module] = (number, facts)
            self._define("modules", number, module.path[:MAX_NAME_LENGTH], *facts)
        return number

    def _frame_id(self, frame: Frame) -> int:
        number = self._frames[frame] = len(self._frames) + 1
        offset = frame.offset & FOREVER  # a bare kernel address has its top bit set
        self._new_rows.setdefault(Table.FRAMES, []).append((number, self._module_id(frame.module), offset))
        self._unnamed.append(frame)
        return number

    def _new_stack(self, stack: Stack) -> int:
        """Stacks form a tree from the outermost frame inward, so that they share their callers."""
        node = 0
        for frame in reversed(stack.frames[:MAX_STACK_DEPTH]):
            frame_id = self._frames.get(frame) or self._frame_id(frame)
            parent, key = node, node * MAX_ID + frame_id
            node = self._nodes.get(key, 0)
            if not node:
                node = self._nodes[key] = len(self._nodes) + 1
                self._new_rows.setdefault(Table.STACKS, []).append((node, node - parent, frame_id))
        self._stack_frames += min(len(stack.frames), MAX_STACK_DEPTH)
        return node << END_BITS | (stack.end if len(stack.frames) <= MAX_STACK_DEPTH else StackEnd.CUT_SHORT)

    def _look_for_late_names(self, frames: list[Frame]) -> None:
        waiting, frames[:] = frames.copy(), []
        for frame in waiting:
            (self._unnamed if frame.function and frame.function.name else frames).append(frame)

    def _collect_names(self) -> None:
        # Names come from binaries, so nothing else bounds them. Past this much, frames stay offsets.
        bytes_left = (8 << 20) - self._load.json_bytes
        names_left = (500_000 - self._load.json_items) // 6
        waiting, self._unnamed = self._unnamed, []
        for frame in waiting:
            if (function := frame.function) is None:
                self._unnamed.append(frame)
                continue
            if function.name is None and frame.module.path == GENERATED_MODULE:
                self._nameless.setdefault(frame.module, []).append(frame)
            key = (self._module_id(frame.module), function)
            if key not in self._functions:
                name = function.name and function.name[:MAX_NAME_LENGTH]
                bytes_left -= len(name or "") * (1 if (name or "").isascii() else 12) + 32
                names_left -= 1 + sum(map((name or "").count, ",[{"))
                if bytes_left < 0 or names_left < 0:
                    continue
                self._functions[key] = len(self._functions) + 1
                self._define("functions", len(self._functions), key[0], function.offset & FOREVER, name)
            self._new_rows.setdefault(Table.FRAME_FUNCTIONS, []).append((self._frames[frame], self._functions[key]))

    def _definitions(self) -> list[Packet]:
        documents: list[dict[str, list[Any]]] = [{}]
        size = 0
        for key, row, row_size in self._new_json:
            if size > _JSON_CHUNK_CHARACTERS:
                documents.append({})
                size = 0
            documents[-1].setdefault(key, []).append(row)
            size += row_size
        tables = {table: _columns(rows) for table, rows in self._new_rows.items()}
        self._new_json, self._new_rows = [], {}
        times = (self.last_ns, self.last_ns)
        return [
            pack(Kind.DEFINITIONS, times, self._load, document, tables if document is documents[-1] else None)
            for document in documents
        ]
