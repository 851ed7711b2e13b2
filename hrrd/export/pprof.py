"""pprof's profile.proto, gzipped. Its fields may come in any order, so each is written as it is met."""

from __future__ import annotations

import gzip
from typing import IO

import numpy as np

from hrrd.analysis.names import Callee, Role
from hrrd.analysis.query import SAMPLES, Query, StackRows, is_time, owner_of, stacks_of, unknown_weight
from hrrd.analysis.tree import CallTree, sum_by
from hrrd.archive.format.segment import Segment
from hrrd.export.protobuf import message, number, packed, text, varint

_SAMPLE_TYPE, _SAMPLE, _MAPPING, _LOCATION, _FUNCTION, _STRING = range(1, 7)
_TIME, _DURATION, _COMMENT, _DEFAULT_TYPE = 9, 10, 13, 14


def write(query: Query, file: IO[bytes], weight: str | None = None) -> list[str]:
    """`weight` is the sample type that pprof shows first."""
    types: dict[str, None] = {SAMPLES: None}
    estimated: dict[str, None] = {}
    triggers: dict[str, str] = {}
    # Every sample has a value for every type, so the types must be known first.
    for segment in query.segments():
        for rows in stacks_of(segment):
            types |= dict.fromkeys(rows.weights)
            estimated |= dict.fromkeys(list(rows.weights)[1:-1])
            triggers.setdefault(rows.kind, next(iter(rows.weights)))
    if weight and weight not in types:
        raise unknown_weight(weight, types)
    default = weight or triggers.get(SAMPLES) or next(iter(triggers.values()), SAMPLES)
    with gzip.GzipFile("", "wb", 4, file, mtime=0) as zipped:
        profile = _PprofWriter(query, zipped, list(types))
        profile.describe(query.spans(), default, list(estimated))
        for segment in query.segments():
            for rows in stacks_of(segment):
                profile.add(segment, rows)
        profile.finish()
    return [] if len(types) > 1 else ["there are no samples in the chosen part of the archive"]


class _PprofWriter:
    """Writes one profile, and numbers its strings, functions and locations."""

    def __init__(self, query: Query, file: gzip.GzipFile, types: list[str]) -> None:
        self._write, self._types = file.write, types
        self._names = query.names(by_address=True)
        self._ids: dict[int, dict[object, int]] = {_STRING: {}, _MAPPING: {}, _FUNCTION: {}}
        self._locations: dict[int, bytes] = {}
        self._mappings: list[tuple[bool, bytes]] = []
        self._string("")

    def describe(self, spans: list[tuple[int, int]], default: str, estimated: list[str]) -> None:
        for name in self._types:
            unit = self._string("nanoseconds" if is_time(name) else "count")
            self._write(message(_SAMPLE_TYPE, number(1, self._string(name)), number(2, unit)))
        self._write(number(_DEFAULT_TYPE, self._string(default)))
        if spans:
            start_ns = min(start for start, _ in spans)
            self._write(number(_TIME, start_ns) + number(_DURATION, max(end for _, end in spans) - start_ns))
        if estimated:
            comment = f"Estimates, which go to whatever the next sample hits: {', '.join(estimated)}"
            self._write(number(_COMMENT, self._string(comment)))

    def add(self, segment: Segment, rows: StackRows) -> None:
        tree = CallTree(self._names)
        nodes = tree.add(segment.definitions, rows.stack)
        threads, thread_at = np.unique(rows.thread, return_inverse=True)
        labels = [self._labels(segment, thread) for thread in threads.tolist()]
        keys, at = np.unique(nodes * len(threads) + thread_at, return_inverse=True)
        zeros = np.zeros_like(rows.stack)
        values = np.stack([sum_by(at, rows.weights.get(name, zeros), len(keys)) for name in self._types], axis=1)
        for function in {*tree.functions[1:]} - self._locations.keys():
            self._add_location(function)
        last_node, stack = 0, b""
        for key, sums in zip(keys.tolist(), values.tolist(), strict=True):
            node, thread = divmod(key, len(threads))
            if node != last_node:
                last_node, stack = node, message(1, *map(self._locations.__getitem__, tree.path(node)))
            self._write(message(_SAMPLE, stack, packed(2, sums), labels[thread]))

    def finish(self) -> None:
        """pprof takes the first mapping for the program."""
        for _, mapping in sorted(self._mappings, key=lambda pair: not pair[0]):
            self._write(mapping)

    def _labels(self, segment: Segment, thread_number: int) -> bytes:
        pid, comm, thread = owner_of(segment, thread_number)
        own = {"pid": str(pid), "comm": comm, "tid": str(thread.tid), "thread": thread.name}
        pairs = (segment.head.process.labels | own).items()
        return b"".join(message(3, number(1, self._string(k)), number(2, self._string(v))) for k, v in pairs if v)

    def _add_location(self, function: int) -> None:
        callee = self._names.callees[function]
        line = message(4, number(1, self._function(callee)), number(2, callee.source.line if callee.source else 0))
        place = number(2, self._mapping(callee)) + number(3, callee.offset)
        self._write(message(_LOCATION, number(1, function + 1), place, line))
        self._locations[function] = varint(function + 1)

    def _function(self, callee: Callee) -> int:
        file = callee.source.file if callee.source else callee.path
        if (key := (callee.name, file)) not in (ids := self._ids[_FUNCTION]):
            ids[key] = len(ids) + 1
            fields = number(2, self._string(callee.name)), number(4, self._string(file))
            self._write(message(_FUNCTION, number(1, ids[key]), *fields))
        return ids[key]

    def _mapping(self, callee: Callee) -> int:
        """Every file is mapped at 0, so an address is a file offset."""
        if (key := (callee.path, callee.build_id)) not in (ids := self._ids[_MAPPING]):
            ids[key] = len(ids) + 1
            limit, has_functions = number(3, 2**63), number(7, 1)
            file = number(5, self._string(callee.path)), number(6, self._string(callee.build_id or ""))
            is_program = callee.path.startswith("/") and ".so" not in callee.module and callee.role != Role.PYTHON
            self._mappings.append((is_program, message(_MAPPING, number(1, ids[key]), limit, *file, has_functions)))
        return ids[key]

    def _string(self, value: str) -> int:
        if value not in (ids := self._ids[_STRING]):
            ids[value] = len(ids)
            self._write(text(_STRING, value))
        return ids[value]
