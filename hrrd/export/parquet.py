"""Parquet tables for SQL. docs/export.md lists their columns."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from typing import IO, Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hrrd.analysis.query import (
    OFF_CPU,
    PYTHON,
    SAMPLES,
    Query,
    StackRows,
    grouped,
    owner_of,
    stacks_of,
    wall_span,
)
from hrrd.analysis.tree import CallTree
from hrrd.archive.format.segment import Ints, Segment
from hrrd.archive.read.process_reader import ProcessReader
from hrrd.printable import printable
from hrrd.records import ProcessInfo, StackEnd

_DAY_NS = 86_400 * 10**9
_FRAMES_AT_ONCE = 250_000
_MAX_BUFFERED_BYTES = 16 << 20
_MAX_BUFFERED_PARTS = 1000
_TEXT = pa.dictionary(pa.int32(), pa.string())
_LABELS = pa.map_(_TEXT, _TEXT)
_COUNTERS = pa.map_(_TEXT, pa.int64())
_TIME = pa.timestamp("us", "UTC")
_WHOSE = [
    ("time", _TIME),
    ("time_ns", pa.int64()),
    ("process", _TEXT),
    ("pid", pa.int64()),
    ("comm", _TEXT),
    ("labels", _LABELS),
    ("host_name", _TEXT),
]
_THREAD = [*_WHOSE, ("tid", pa.int64()), ("thread", _TEXT)]
_STACK = [*_THREAD, ("function", _TEXT), ("module", _TEXT), ("stack", pa.list_(_TEXT))]
_SCHEMAS = {
    "samples": [*_STACK, ("stack_end", _TEXT), ("event", _TEXT), ("weight", pa.int64()), ("estimates", _COUNTERS)],
    "waits": [*_STACK, ("span_ns", pa.int64()), ("weight_ns", pa.int64()), ("preempted", pa.bool_())],
    "python_samples": [*_STACK, ("weight_ns", pa.int64())],
    "counters": [*_THREAD, ("span_ns", pa.int64()), ("counter", _TEXT), ("value", pa.int64())],
    "readings": [
        *_WHOSE,
        ("span_ns", pa.int64()),
        ("name", _TEXT),
        ("kind", _TEXT),
        ("unit", _TEXT),
        ("series_labels", _LABELS),
        ("value", pa.int64()),
    ],
    "processes": [
        *_WHOSE,
        ("parent_pid", pa.int64()),
        ("uid", pa.int64()),
        ("duration_ns", pa.int64()),
        ("complete", pa.bool_()),
        ("end_reason", pa.string()),
        ("exit_code", pa.int64()),
        ("signal", pa.int64()),
        ("oom_kill", pa.bool_()),
    ],
}
_TABLE_OF_KIND = {SAMPLES: "samples", OFF_CPU: "waits", PYTHON: "python_samples"}


def write(query: Query, file: IO[bytes]) -> list[str]:
    """The table `samples` alone, in one file."""
    with _Writers(lambda _: file) as writers:
        writers.open(("samples",))
        for name, _, table in _tables(query, only_samples=True):
            writers.add((name,), table)
    return []


def write_dataset(query: Query, create: Callable[[str], IO[bytes]], host: str | None) -> list[str]:
    """Every table. `create` is given a folder, such as `samples/date=2026-03-01/host=a`, and opens a file in it."""
    with _Writers(lambda key: create(os.path.join(*key))) as writers:
        for name, process, table in _tables(query):
            machine = quote(host or process.id.boot_id or "unknown", safe="")[:200]
            for day, rows in grouped(table["time_ns"].to_numpy() // _DAY_NS):
                key = (name, f"date={date(1970, 1, 1) + timedelta(days=day)}", f"host={machine}")
                writers.add(key, table if len(rows) == len(table) else table.take(rows))
    return []


class _Writers(contextlib.ExitStack):
    """Gathers small tables into row groups of a useful size, within one budget for all files."""

    def __init__(self, create: Callable[[tuple[str, ...]], IO[bytes]]) -> None:
        super().__init__()
        self._create = create
        self._writers: dict[tuple[str, ...], Any] = {}
        self._waiting: dict[tuple[str, ...], list[Any]] = defaultdict(list)
        self._bytes = self._parts = 0

    def __exit__(self, *details: Any) -> Any:
        try:
            if details[0] is None:
                self._flush()
        finally:
            super().__exit__(*details)

    def open(self, key: tuple[str, ...]) -> Any:
        if key not in self._writers:
            # Without Arrow's own schema in the file, every reader sees plain strings.
            writer = pq.ParquetWriter(
                self._create(key), pa.schema(_SCHEMAS[key[0]]), compression="zstd", store_schema=False
            )
            self._writers[key] = self.enter_context(writer)
        return self._writers[key]

    def add(self, key: tuple[str, ...], table: Any) -> None:
        self._waiting[key].append(table)
        self._bytes, self._parts = self._bytes + table.nbytes, self._parts + 1
        if self._bytes > _MAX_BUFFERED_BYTES or self._parts > _MAX_BUFFERED_PARTS:
            self._flush()

    def _flush(self) -> None:
        for key, tables in self._waiting.items():
            self.open(key).write_table(pa.concat_tables(tables))
        self._waiting.clear()
        self._bytes = self._parts = 0


def _texts(values: list[str], at: Ints) -> Any:
    """The value for each row. Each is held once, however many rows have it."""
    numbers: dict[str, int] = {}
    first = np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int32)
    return pa.DictionaryArray.from_arrays(first[at], pa.array(map(printable, numbers), pa.string()))


def _offsets(lengths: Ints) -> Any:
    return pa.array(np.append(0, lengths.cumsum()), pa.int32())


def _members(lengths: Ints, at: Ints) -> Ints:
    """Given lists that lie one after another, where the members of list `at[0]`, `at[1]` and so on are."""
    starts, taken = lengths.cumsum() - lengths, lengths[at]
    members: Ints = np.repeat(starts[at] - (taken.cumsum() - taken), taken) + np.arange(taken.sum())
    return members


def _labels(maps: list[dict[str, str]], at: Ints) -> Any:
    lengths = np.array([len(labels) for labels in maps], np.int64)
    keys, values = [key for labels in maps for key in labels], [value for labels in maps for value in labels.values()]
    members = _members(lengths, at)
    return pa.MapArray.from_arrays(_offsets(lengths[at]), _texts(keys, members), _texts(values, members))


def _whose(process: ProcessInfo, wall_ns: Ints) -> dict[str, Any]:
    same = np.zeros(len(wall_ns), np.int64)
    return {
        "time": wall_ns // 1000,
        "time_ns": wall_ns,
        "process": _texts([":".join(map(str, process.id))], same),
        "pid": same + process.id.pid,
        "comm": _texts([process.comm], same),
        "labels": _labels([process.labels], same),
        "host_name": _texts([process.host], same) if process.host else pa.nulls(len(same), _TEXT),
    }


def _of_threads(segment: Segment, time_ns: Ints, threads: Ints) -> dict[str, Any]:
    numbers, at = np.unique(threads, return_inverse=True)
    owners = [owner_of(segment, number) for number in numbers.tolist()]
    return _whose(segment.head.process, time_ns + segment.head.wall_offset_ns) | {
        "pid": np.array([pid for pid, _, _ in owners])[at],
        "comm": _texts([comm for _, comm, _ in owners], at),
        "tid": np.array([thread.tid for _, _, thread in owners])[at],
        "thread": _texts([thread.name for _, _, thread in owners], at),
    }


def _tables(query: Query, *, only_samples: bool = False) -> Iterator[tuple[str, ProcessInfo, Any]]:
    def table(name: str, process: ProcessInfo, columns: dict[str, Any]) -> tuple[str, ProcessInfo, Any]:
        return name, process, pa.table(columns, pa.schema(_SCHEMAS[name]))

    for source, segments in query.read():
        for segment in segments:
            process = segment.head.process
            for rows in stacks_of(segment):
                if rows.kind == SAMPLES or not only_samples:
                    yield from (
                        table(_TABLE_OF_KIND[rows.kind], process, part) for part in _stacks(query, segment, rows)
                    )
            if not only_samples:
                yield from (table("counters", process, part) for part in _counters(segment))
                yield from (table("readings", process, part) for part in _readings(segment))
        if source.entry.summary and not only_samples:
            yield table("processes", source.entry.summary.process, _process(query, source))


def _stacks(query: Query, segment: Segment, rows: StackRows) -> Iterator[dict[str, Any]]:
    tree = CallTree(query.names())
    nodes = tree.add(segment.definitions, rows.stack)
    callees = tree.names.callees
    functions = np.array(tree.functions)[tree.waiters()[0][nodes] if rows.kind == OFF_CPU else nodes]
    depths = np.array(tree.depths())[nodes]
    for _, part in grouped(depths.cumsum() // _FRAMES_AT_ONCE):
        unique, at = np.unique(nodes[part], return_inverse=True)
        paths = [tree.path(node) for node in unique.tolist()]
        lengths = np.array([len(path) for path in paths])
        used, frames = np.unique([function for path in paths for function in path], return_inverse=True)
        names = [callees[function].name for function in used.tolist()]
        leaves, leaf_at = np.unique(functions[part], return_inverse=True)
        columns = _of_threads(segment, rows.time_ns[part], rows.thread[part]) | {
            "function": _texts([callees[function].name for function in leaves.tolist()], leaf_at),
            "module": _texts([callees[function].module for function in leaves.tolist()], leaf_at),
            "stack": pa.ListArray.from_arrays(_offsets(lengths[at]), _texts(names, frames[_members(lengths, at)])),
        }
        if rows.kind == SAMPLES:
            yield columns | _sample_values(segment, rows, part)
        elif rows.kind == OFF_CPU:
            waits = segment.waits
            yield columns | {name: getattr(waits, name)[part] for name in ("span_ns", "weight_ns", "preempted")}
        else:
            yield columns | {"weight_ns": rows.weights[PYTHON][part]}


def _sample_values(segment: Segment, rows: StackRows, part: Ints) -> dict[str, Any]:
    event, *others, _ = rows.weights
    same = np.zeros(len(part), np.int64)
    values = np.array([rows.weights[name][part] for name in others], np.int64).T.ravel()
    keys = _texts(others, np.tile(np.arange(len(others)), len(part)))
    return {
        "stack_end": _texts([end.name.lower() for end in StackEnd], segment.samples.end[part]),
        "event": _texts([event], same),
        "weight": rows.weights[event][part],
        "estimates": pa.MapArray.from_arrays(_offsets(same + len(others)), keys, pa.array(values)),
    }


def _counters(segment: Segment) -> Iterator[dict[str, Any]]:
    if not len((rows := segment.counts).time_ns):
        return
    common = _of_threads(segment, rows.time_ns, rows.thread) | {"span_ns": rows.span_ns}
    for counter, deltas in zip(segment.head.capture.counters, rows.deltas, strict=True):
        if rows.running_ns.any() or not counter.multiplexable:
            yield common | {"counter": _texts([counter.name], np.zeros_like(deltas)), "value": deltas}


def _readings(segment: Segment) -> Iterator[dict[str, Any]]:
    rows, known = segment.readings, segment.definitions.series
    if not (is_known := np.isin(rows.series, list(known))).any():
        return
    numbers, at = np.unique(rows.series[is_known], return_inverse=True)
    series = [known[number] for number in numbers.tolist()]
    yield _whose(segment.head.process, rows.time_ns[is_known] + segment.head.wall_offset_ns) | {
        "span_ns": rows.span_ns[is_known],
        **{field: _texts([getattr(one, field) for one in series], at) for field in ("name", "kind", "unit")},
        "series_labels": _labels([dict(one.labels) for one in series], at),
        "value": rows.value[is_known],
    }


def _process(query: Query, source: ProcessReader) -> dict[str, Any]:
    summary, span = source.entry.summary, wall_span(source.entry, query.window)
    assert summary and span
    end = summary.end or {}
    values = {
        "parent_pid": summary.process.parent_pid,
        "uid": summary.process.uid,
        "duration_ns": span[1] - span[0],
        "complete": source.complete,
        "end_reason": printable(end["reason"]) if end else None,
        **{key: end[key] if type(end.get(key)) is int else None for key in ("exit_code", "signal")},
        "oom_kill": True if end.get("oom_kill") else None,
    }
    return _whose(summary.process, np.array([min(span[0], 2**63 - 1)])) | {
        key: [value] for key, value in values.items()
    }
