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

# The field numbers of each message in profile.proto. Those of Profile come first.
_SAMPLE_TYPE, _SAMPLE, _MAPPING, _LOCATION, _FUNCTION, _STRING = range(1, 7)
_TIME, _DURATION, _COMMENT, _DEFAULT_TYPE = 9, 10, 13, 14
_VALUE_TYPE_NAME, _VALUE_TYPE_UNIT = 1, 2
_SAMPLE_LOCATIONS, _SAMPLE_VALUES, _SAMPLE_LABEL = 1, 2, 3
_LABEL_KEY, _LABEL_TEXT = 1, 2
_ID = 1  # of a Mapping, a Location and a Function
_MAPPING_LIMIT, _MAPPING_FILE, _MAPPING_BUILD_ID, _MAPPING_HAS_FUNCTIONS = 3, 5, 6, 7
_LOCATION_MAPPING, _LOCATION_ADDRESS, _LOCATION_LINE = 2, 3, 4
_LINE_FUNCTION, _LINE_NUMBER = 1, 2
_FUNCTION_NAME, _FUNCTION_FILE = 2, 4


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
            fields = number(_VALUE_TYPE_NAME, self._string(name)), number(_VALUE_TYPE_UNIT, unit)
            self._write(message(_SAMPLE_TYPE, *fields))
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
                last_node, stack = node, message(_SAMPLE_LOCATIONS, *map(self._locations.__getitem__, tree.path(node)))
            self._write(message(_SAMPLE, stack, packed(_SAMPLE_VALUES, sums), labels[thread]))

    def finish(self) -> None:
        """pprof takes the first mapping for the program."""
        for _, mapping in sorted(self._mappings, key=lambda pair: not pair[0]):
            self._write(mapping)

    def _labels(self, segment: Segment, thread_number: int) -> bytes:
        pid, comm, thread = owner_of(segment, thread_number)
        own = {"pid": str(pid), "comm": comm, "tid": str(thread.tid), "thread": thread.name}
        pairs = (segment.head.process.labels | own).items()
        return b"".join(
            message(_SAMPLE_LABEL, number(_LABEL_KEY, self._string(key)), number(_LABEL_TEXT, self._string(value)))
            for key, value in pairs
            if value
        )

    def _add_location(self, function: int) -> None:
        callee = self._names.callees[function]
        line_number = callee.source.line if callee.source else 0
        line = message(
            _LOCATION_LINE, number(_LINE_FUNCTION, self._function(callee)), number(_LINE_NUMBER, line_number)
        )
        place = number(_LOCATION_MAPPING, self._mapping(callee)) + number(_LOCATION_ADDRESS, callee.offset)
        self._write(message(_LOCATION, number(_ID, function + 1), place, line))
        self._locations[function] = varint(function + 1)

    def _function(self, callee: Callee) -> int:
        file = callee.source.file if callee.source else callee.path
        if (key := (callee.name, file)) not in (ids := self._ids[_FUNCTION]):
            ids[key] = len(ids) + 1
            fields = number(_FUNCTION_NAME, self._string(callee.name)), number(_FUNCTION_FILE, self._string(file))
            self._write(message(_FUNCTION, number(_ID, ids[key]), *fields))
        return ids[key]

    def _mapping(self, callee: Callee) -> int:
        """Every file is mapped at 0, so an address is a file offset."""
        if (key := (callee.path, callee.build_id)) not in (ids := self._ids[_MAPPING]):
            ids[key] = len(ids) + 1
            limit, has_functions = number(_MAPPING_LIMIT, 2**63), number(_MAPPING_HAS_FUNCTIONS, 1)
            file = number(_MAPPING_FILE, self._string(callee.path))
            build_id = number(_MAPPING_BUILD_ID, self._string(callee.build_id or ""))
            is_program = callee.path.startswith("/") and ".so" not in callee.module and callee.role != Role.PYTHON
            self._mappings.append(
                (is_program, message(_MAPPING, number(_ID, ids[key]), limit, file, build_id, has_functions))
            )
        return ids[key]

    def _string(self, value: str) -> int:
        if value not in (ids := self._ids[_STRING]):
            ids[value] = len(ids)
            self._write(text(_STRING, value))
        return ids[value]
