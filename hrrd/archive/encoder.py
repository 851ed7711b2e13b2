"""Turns batches into the records of one segment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any

from hrrd.archive.body import END_BITS, MAX_ID, MAX_STACK_DEPTH, Load, Table, pack
from hrrd.archive.framing import Kind, Packet
from hrrd.archive.head import Head
from hrrd.records import Batch, Frame, Function, Module, Note, Series, Stack, Thread

MAX_NAME_LENGTH = 4096
_PART_FRAMES = 100_000
_PART_ROWS = 8192
_PART_NOTES = 64
_time, _stack_of_sample = itemgetter(0), itemgetter(2)
_JSON_CHUNK_CHARACTERS = 128 << 10  # JSON spells a character in up to 12 bytes


def split(batch: Batch) -> Iterator[Batch]:
    """Cut a batch into parts, none of which can take a segment that is not yet full past the format's limits."""
    stacks = {*map(_stack_of_sample, batch.samples), *map(_stack_of_sample, batch.python_samples)}
    stacks.update(wait.stack for wait in batch.waits)
    depths = [min(len(stack.frames), MAX_STACK_DEPTH) for stack in stacks]
    rows = _PART_ROWS if sum(depths) <= _PART_FRAMES else min(_PART_ROWS, _PART_FRAMES // (3 * max(depths)))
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
            capture=capture,
        )
        if not piece and not capture:
            return
        yield piece
        capture, part = None, part + 1


def notes_packet(notes: Sequence[Note], load: Load) -> Packet:
    times = [note.time_ns for note in notes]
    starts = [note.details["start_ns"] for note in notes if note.kind == "gap"]
    return pack(Kind.NOTES, (min(times + starts), max(times)), load, {"notes": notes})


def _steps(times: Sequence[int], first_ns: int) -> list[int]:
    return [later - earlier for earlier, later in pairwise((first_ns, *times))]


def _columns(rows: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    return list(zip(*rows, strict=True))


class SegmentEncoder:
    """Interns threads, stacks and series, so that each is spelt out once in a segment.

    Every later batch depends on the head and the definitions, so each of those records is written a
    second time with the next batch. Damage to one record then costs only that record's own data.
    """

    def __init__(self, head: Head) -> None:
        self.head = head
        self.first_ns = self.last_ns = 0
        self.has_data = False
        self._load = Load()
        self._threads: dict[Thread, tuple[int, str]] = {}
        self._series: dict[Series, int] = {}
        self._modules: dict[Module, tuple[int, object]] = {}
        self._functions: dict[tuple[int, Function], int] = {}
        self._frames: dict[Frame, int] = {}
        self._nodes: dict[int, int] = {}
        self._stacks: dict[Stack, int] = {}
        self._unnamed: list[Frame] = []
        self._new_json: list[tuple[str, list[Any], int]] = []
        self._new_rows: dict[Table, list[tuple[int, ...]]] = {}
        self._second_copies: list[Packet] = []

    @property
    def fullness(self) -> float:
        """Reaches 1 when the segment should be sealed; at 2 it must be."""
        ids = max(len(self._nodes), len(self._threads), len(self._series))
        return max(self._load.fraction * 5, ids * 5 / MAX_ID)

    @property
    def awaits_names(self) -> bool:
        return bool(self._unnamed)

    def start(self, time_ns: int, head: Head | None = None) -> list[Packet]:
        """The head; call it again, with a new one, when the process has changed its name."""
        self.head = head or self.head
        self.first_ns, self.last_ns = self.first_ns or time_ns, max(self.last_ns, time_ns)
        return self._twice([pack(Kind.HEAD, (time_ns, time_ns), self._load, self.head.to_json())])

    def encode(self, batch: Batch) -> list[Packet]:
        """The records for one part of a batch. An empty one gives the names that have arrived since."""
        packets = []
        if batch:
            first_ns, last_ns = batch.time_range()
            self.first_ns, self.last_ns = min(self.first_ns, first_ns), max(self.last_ns, last_ns)
            self.has_data = True
            if tables := self._data_tables(batch, first_ns):
                packets.append(pack(Kind.DATA, (first_ns, last_ns), self._load, tables=tables))
            if batch.notes:
                packets.append(notes_packet(batch.notes, self._load))
        self._collect_names()
        definitions = self._definitions()
        return self._twice(definitions) + packets if packets or definitions else []

    def finish(self) -> list[Packet]:
        return self.encode(Batch()) + self._twice([])

    def _twice(self, packets: list[Packet]) -> list[Packet]:
        due, self._second_copies = self._second_copies, packets
        return due + packets

    def _data_tables(self, batch: Batch, first_ns: int) -> dict[Table, list[Sequence[int]]]:
        tables: dict[Table, list[Sequence[int]]] = {}
        for table, samples in ((Table.SAMPLES, batch.samples), (Table.PYTHON_SAMPLES, batch.python_samples)):
            if samples:
                times, threads, stacks, weights, deltas = zip(*sorted(samples, key=_time), strict=True)
                tables[table] = [_steps(times, first_ns), self._thread_ids(threads), self._stack_ids(stacks), weights]
                if table == Table.SAMPLES:
                    tables[Table.SAMPLE_COUNTERS] = _columns(deltas)
        if batch.waits:
            times, spans, threads, stacks, weights, preempted = zip(*sorted(batch.waits, key=_time), strict=True)
            who = [self._thread_ids(threads), self._stack_ids(stacks)]
            tables[Table.WAITS] = [_steps(times, first_ns), spans, *who, weights, preempted]
        if batch.counts:
            times, spans, threads, enabled, running, deltas = zip(*sorted(batch.counts, key=_time), strict=True)
            tables[Table.COUNTS] = [_steps(times, first_ns), spans, self._thread_ids(threads), enabled, running]
            tables[Table.COUNT_COUNTERS] = _columns(deltas)
        if batch.readings:
            times, spans, series, values = zip(*sorted(batch.readings, key=_time), strict=True)
            tables[Table.READINGS] = [_steps(times, first_ns), spans, [*map(self._series_id, series)], values]
        return tables

    def _define(self, key: str, *row: Any) -> None:
        self._new_json.append((key, list(row), 32 + sum(len(str(field)) for field in row)))

    def _thread_ids(self, threads: Sequence[Thread]) -> list[int]:
        for thread in dict.fromkeys(threads):
            number, name = self._threads.get(thread, (len(self._threads) + 1, None))
            if name != thread.name:
                self._threads[thread] = (number, thread.name)
                self._define("threads", number, thread.tid, thread.name)
        return [self._threads[thread][0] for thread in threads]

    def _stack_ids(self, stacks: Sequence[Stack]) -> list[int]:
        known = self._stacks
        return [known[stack] if stack in known else self._stack_id(stack) for stack in stacks]

    def _series_id(self, series: Series) -> int:
        if series not in self._series:
            self._series[series] = len(self._series) + 1
            self._define("series", len(self._series), *series)
        return self._series[series]

    def _module_id(self, module: Module) -> int:
        number, written = self._modules.get(module, (len(self._modules) + 1, None))
        facts = (module.build_id, module.problem)
        if written != facts:
            self._modules[module] = (number, facts)
            self._define("modules", number, module.path[:MAX_NAME_LENGTH], *facts)
        return number

    def _frame_id(self, frame: Frame) -> int:
        number = self._frames[frame] = len(self._frames) + 1
        self._new_rows.setdefault(Table.FRAMES, []).append((number, self._module_id(frame.module), frame.offset))
        self._unnamed.append(frame)
        return number

    def _stack_id(self, stack: Stack) -> int:
        """Stacks form a tree from the outermost frame inward, so that they share their callers."""
        node = 0
        for frame in reversed(stack.frames[:MAX_STACK_DEPTH]):
            frame_id = self._frames.get(frame) or self._frame_id(frame)
            parent, key = node, node * MAX_ID + frame_id
            node = self._nodes.get(key, 0)
            if not node:
                node = self._nodes[key] = len(self._nodes) + 1
                self._new_rows.setdefault(Table.STACKS, []).append((node, node - parent, frame_id))
        number = self._stacks[stack] = node << END_BITS | stack.end
        return number

    def _collect_names(self) -> None:
        # Names come from binaries, so nothing else bounds them. Past this much, frames stay offsets.
        bytes_left = (8 << 20) - self._load.json_bytes
        names_left = (500_000 - self._load.json_items) // 6
        waiting, self._unnamed = self._unnamed, []
        for frame in waiting:
            if frame.function is None:
                self._unnamed.append(frame)
                continue
            key = (self._module_id(frame.module), frame.function)
            if key not in self._functions:
                name = frame.function.name and frame.function.name[:MAX_NAME_LENGTH]
                bytes_left -= len(name or "") * (1 if (name or "").isascii() else 12) + 32
                names_left -= 1 + sum(map((name or "").count, ",[{"))
                if bytes_left < 0 or names_left < 0:
                    continue
                self._functions[key] = len(self._functions) + 1
                self._define("functions", len(self._functions), key[0], frame.function.offset, name)
            self._new_rows.setdefault(Table.FRAME_FUNCTIONS, []).append((self._frames[frame], self._functions[key]))

    def _definitions(self) -> list[Packet]:
        if not self._new_json and not self._new_rows:
            return []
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
