"""pprof's profile.proto, gzipped. Its fields may come in any order, so each is written as it is met."""

from __future__ import annotations

import gzip
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO

import numpy as np

from hrrd.analysis.names import Callee, Names, Role
from hrrd.analysis.query import CLOCKS, OFF_CPU, SAMPLES, Query, StackRows, is_time, owner_of, stacks_of, unknown_weight
from hrrd.analysis.tree import CallTree, sum_by
from hrrd.archive.format.segment import Segment
from hrrd.export.protobuf import message, number, packed, text, varint

# The field numbers of each message in profile.proto. Those of Profile come first.
_SAMPLE_TYPE, _SAMPLE, _MAPPING, _LOCATION, _FUNCTION, _STRING = range(1, 7)
_TIME, _DURATION, _PERIOD_TYPE, _PERIOD, _COMMENT, _DEFAULT_TYPE = range(9, 15)
_VALUE_TYPE_NAME, _VALUE_TYPE_UNIT = 1, 2
_SAMPLE_LOCATIONS, _SAMPLE_VALUES, _SAMPLE_LABEL = 1, 2, 3
_LABEL_KEY, _LABEL_TEXT = 1, 2
_ID = 1  # of a Mapping, a Location and a Function
_MAPPING_LIMIT, _MAPPING_FILE, _MAPPING_BUILD_ID, _MAPPING_HAS_FUNCTIONS = 3, 5, 6, 7
_LOCATION_MAPPING, _LOCATION_ADDRESS, _LOCATION_LINE = 2, 3, 4
_LINE_FUNCTION, _LINE_NUMBER = 1, 2
_FUNCTION_NAME, _FUNCTION_FILE = 2, 4

STORE_TYPES = {"cpu": ("cpu", "nanoseconds"), "off_cpu": ("", "")}
"""The sample types that Pyroscope knows, with the period type of each. It refuses any name with a hyphen."""
_STORE_WEIGHTS = {"cpu": CLOCKS, "off_cpu": (OFF_CPU,)}


def write(query: Query, file: IO[bytes], weight: str | None = None) -> list[str]:
    """`weight` is the sample type that pprof shows first. One of STORE_TYPES gives a profile of that type alone."""
    types: dict[str, None] = {SAMPLES: None}
    estimated: dict[str, None] = {}
    triggers: dict[str, str] = {}
    period = 0
    # Every sample has a value for every type, so the types must be known first.
    for segment in query.segments():
        for rows in stacks_of(segment):
            types |= dict.fromkeys(rows.weights)
            estimated |= dict.fromkeys(list(rows.weights)[1:-1])
            triggers.setdefault(rows.kind, next(iter(rows.weights)))
            if rows.kind == SAMPLES and not period:
                period = int(np.median(segment.samples.weight))
    trigger = triggers.get(SAMPLES) or next(iter(triggers.values()), SAMPLES)
    if is_for_store := weight in STORE_TYPES:
        assert weight
        columns = {weight: [name for name in types if name.partition(":")[0] in _STORE_WEIGHTS[weight]]}
        if not columns[weight]:
            raise unknown_weight(_STORE_WEIGHTS[weight][0], types)
        described, period_type = [(weight, "nanoseconds")], STORE_TYPES[weight]
        period = period if is_time(trigger) else 0
    elif weight and weight not in types:
        raise unknown_weight(weight, types)
    else:  # speedscope shows the last
        columns = {name: [name] for name in sorted(types, key=lambda name: name == (weight or trigger))}
        described = [(name, "nanoseconds" if is_time(name) else "count") for name in columns]
        period_type = STORE_TYPES["cpu"] if is_time(trigger) else (trigger.replace("-", "_"), "count")
    with gzip.GzipFile("", "wb", 4, file, mtime=0) as zipped:
        names = query.names(by_address=True)
        writer = PprofWriter(zipped.write, names.callees)
        writer.describe_types(described, period_type, period)
        if spans := query.spans():
            start_ns = min(start for start, _ in spans)
            writer.describe_time(start_ns, max(end for _, end in spans) - start_ns)
        if estimates := [name for name in estimated if any(name in weights for weights in columns.values())]:
            writer.comment(f"Estimates, which go to whatever the next sample hits: {', '.join(estimates)}")
        for segment in query.segments():
            for rows in stacks_of(segment):
                _add_rows(writer, names, segment, rows, list(columns.values()), with_ids=not is_for_store)
        writer.finish()
    return [] if len(types) > 1 else ["there are no samples in the chosen part of the archive"]


def _add_rows(
    writer: PprofWriter, names: Names, segment: Segment, rows: StackRows, columns: list[list[str]], *, with_ids: bool
) -> None:
    """Each column takes the first of its weights that the rows have. A store would make a series of each id."""
    weights = [next((rows.weights[name] for name in column if name in rows.weights), None) for column in columns]
    if all(column is None for column in weights):
        return
    tree, zeros = CallTree(names), np.zeros_like(rows.stack)
    nodes = tree.add(segment.definitions, rows.stack)
    threads, thread_at = np.unique(rows.thread, return_inverse=True)
    labels = []
    for pid, comm, thread in (owner_of(segment, one) for one in threads.tolist()):
        ids = {"pid": str(pid), "tid": str(thread.tid), "thread": thread.name} if with_ids else {}
        labels.append(writer.labels(segment.head.process.labels | {"comm": comm} | ids))
    keys, at = np.unique(nodes * len(threads) + thread_at, return_inverse=True)
    values = np.stack([sum_by(at, zeros if column is None else column, len(keys)) for column in weights], axis=1)
    last_node, stack = 0, b""
    for key, sums in zip(keys.tolist(), values.tolist(), strict=True):
        node, thread_number = divmod(key, len(threads))
        if node != last_node:
            last_node, stack = node, writer.stack(tree.path(node))
        writer.add_sample(stack, sums, labels[thread_number])


class PprofWriter:
    """Writes one profile. A stack is positions in `callees`, which may grow meanwhile.

    Parca wants the ids of mappings, functions and locations to count from 1 in the order in which they are written.
    """

    def __init__(self, write: Callable[[bytes], object], callees: Sequence[Callee]) -> None:
        self._write, self._callees = write, callees
        self._strings: dict[str, int] = {}
        self._functions: dict[tuple[str, str], int] = {}
        self._locations: dict[int, bytes] = {}
        self._string("")

    def describe_types(self, types: list[tuple[str, str]], period_type: tuple[str, str], period: int) -> None:
        """Each is a name and a unit. The last sample type is the default."""
        for field, (name, unit) in (*((_SAMPLE_TYPE, pair) for pair in types), (_PERIOD_TYPE, period_type)):
            fields = number(_VALUE_TYPE_NAME, self._string(name)), number(_VALUE_TYPE_UNIT, self._string(unit))
            self._write(message(field, *fields))
        self._write(number(_PERIOD, period if period_type[0] else 0))
        self._write(number(_DEFAULT_TYPE, self._string(types[-1][0])))

    def describe_time(self, start_ns: int, duration_ns: int) -> None:
        self._write(number(_TIME, start_ns) + number(_DURATION, duration_ns))

    def comment(self, line: str) -> None:
        self._write(number(_COMMENT, self._string(line)))

    def stack(self, functions: Sequence[int]) -> bytes:
        """For `add_sample`."""
        locations = self._locations
        for function in functions:
            if function not in locations:
                locations[function] = varint(len(locations) + 1)
        return message(_SAMPLE_LOCATIONS, *map(locations.__getitem__, functions))

    def labels(self, labels: Mapping[str, str]) -> bytes:
        """For `add_sample`."""
        return b"".join(
            message(_SAMPLE_LABEL, number(_LABEL_KEY, self._string(key)), number(_LABEL_TEXT, self._string(value)))
            for key, value in labels.items()
            if key and value
        )

    def add_sample(self, stack: bytes, values: Iterable[int], labels: bytes = b"") -> None:
        self._write(message(_SAMPLE, stack, packed(_SAMPLE_VALUES, values), labels))

    def finish(self) -> None:
        """pprof takes the first mapping for the program, so no location can be written before that is known."""
        callees = [self._callees[function] for function in self._locations]
        mappings: dict[tuple[str, str | None], bytes] = {}
        for callee in sorted(callees, key=lambda callee: not _is_program(callee)):
            if (callee.path, callee.build_id) not in mappings:
                self._add_mapping(callee, len(mappings) + 1)
                mappings[callee.path, callee.build_id] = number(_LOCATION_MAPPING, len(mappings) + 1)
        for location, callee in enumerate(callees, 1):
            line_number = callee.source.line if callee.source else 0
            line = number(_LINE_FUNCTION, self._function(callee)) + number(_LINE_NUMBER, line_number)
            place = mappings[callee.path, callee.build_id] + number(_LOCATION_ADDRESS, callee.offset)
            self._write(message(_LOCATION, number(_ID, location), place, message(_LOCATION_LINE, line)))

    def _function(self, callee: Callee) -> int:
        file = callee.source.file if callee.source else callee.path
        if (key := (callee.name, file)) not in (ids := self._functions):
            ids[key] = len(ids) + 1
            fields = number(_FUNCTION_NAME, self._string(callee.name)), number(_FUNCTION_FILE, self._string(file))
            self._write(message(_FUNCTION, number(_ID, ids[key]), *fields))
        return ids[key]

    def _add_mapping(self, callee: Callee, mapping: int) -> None:
        """Every file is mapped at 0, so an address is a file offset."""
        limit, has_functions = number(_MAPPING_LIMIT, 2**63), number(_MAPPING_HAS_FUNCTIONS, 1)
        file = number(_MAPPING_FILE, self._string(callee.path))
        build_id = number(_MAPPING_BUILD_ID, self._string(callee.build_id or ""))
        self._write(message(_MAPPING, number(_ID, mapping), limit, file, build_id, has_functions))

    def _string(self, value: str) -> int:
        if value not in (ids := self._strings):
            ids[value] = len(ids)
            self._write(text(_STRING, value))
        return ids[value]


def _is_program(callee: Callee) -> bool:
    return callee.path.startswith("/") and callee.role != Role.PYTHON and ".so" not in callee.module
