"""A process's data over many segments, joined into the arrays of the public API."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hrrd.archive.format.body import MAX_STACK_DEPTH
from hrrd.archive.format.segment import Definitions, Ints, Segment
from hrrd.records import Series


class StackFrame(NamedTuple):
    """One frame of a stack in the public API.

    `function` is the mangled name, or None for code without a symbol. `offset` is a file offset or, in the module
    `[python]`, a line. In `[kernel]` and `[unknown]` it is 0.
    """

    function: str | None
    module: str
    offset: int


@dataclass(frozen=True)
class Samples:
    """One element for each sample. `stack` indexes `stacks`, whose frames are innermost first."""

    time_ns: Ints
    tid: Ints
    weight: Ints
    stack: Ints
    stack_end: Ints
    stacks: list[tuple[StackFrame, ...]]
    counters: dict[str, Ints]


@dataclass(frozen=True)
class Waits:
    """A thread was off the CPU for the `span_ns` that end at `time_ns`. The row stands for `weight_ns`."""

    time_ns: Ints
    span_ns: Ints
    tid: Ints
    weight_ns: Ints
    preempted: NDArray[np.bool_]
    stack: Ints
    stacks: list[tuple[StackFrame, ...]]


@dataclass(frozen=True)
class Counters:
    """What a thread added to each counter in the `span_ns` that end at `time_ns`."""

    time_ns: Ints
    span_ns: Ints
    tid: Ints
    counters: dict[str, Ints]


@dataclass(frozen=True)
class Readings:
    """A counter's rise, or a gauge's level, over the `span_ns` that end at `time_ns`."""

    time_ns: Ints
    span_ns: Ints
    value: Ints


class _Joiner:
    """Joins one table of many segments into single arrays."""

    def __init__(self, width: int) -> None:
        self._columns: list[list[Ints]] = [[] for _ in range(width)]
        self._counters: list[dict[str, Ints]] = []

    def add(self, *columns: Ints, counters: dict[str, Ints] | None = None) -> None:
        if len(columns[0]):
            for parts, column in zip(self._columns, columns, strict=True):
                parts.append(column)
            self._counters.append(counters or {})

    def columns(self) -> list[Ints]:
        return [np.concatenate(parts) if parts else np.zeros(0, np.int64) for parts in self._columns]

    def counters(self) -> dict[str, Ints]:
        """Only those measured throughout: padding the others would pass unknown off as zero."""
        names = [name for name in (self._counters or [{}])[0] if all(name in part for part in self._counters)]
        return {name: np.concatenate([part[name] for part in self._counters]) for name in names}


def _tids(definitions: Definitions, threads: Ints) -> Ints:
    numbers, positions = np.unique(threads, return_inverse=True)
    return np.array([definitions.thread(number).tid for number in numbers.tolist()], np.int64)[positions]


def _named(segment: Segment, deltas: list[Ints]) -> dict[str, Ints]:
    return {counter.name: column for counter, column in zip(segment.head.capture.counters, deltas, strict=False)}


class _StackNumbers:
    """Numbers the stacks of many segments in one list."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[StackFrame, ...], int] = {}

    def renumber(self, definitions: Definitions, column: Ints) -> Ints:
        frames: dict[int, StackFrame] = {}
        nodes, positions = np.unique(column, return_inverse=True)
        numbers = []
        for node in nodes.tolist():
            chain = definitions.frames_of(node, MAX_STACK_DEPTH)
            for frame in set(chain).difference(frames):
                module, offset, function = definitions.place(frame)
                frames[frame] = StackFrame(function.name if function else None, module.path, offset)
            numbers.append(self.numbers.setdefault(tuple(frames[frame] for frame in chain), len(self.numbers)))
        return np.array(numbers, np.int64)[positions]


def join_samples(segments: Iterable[Segment], *, python: bool = False) -> Samples:
    joiner, stacks = _Joiner(5), _StackNumbers()
    for segment in segments:
        rows, known = segment.python_samples if python else segment.samples, segment.definitions
        tids, stack = _tids(known, rows.thread), stacks.renumber(known, rows.stack)
        joiner.add(rows.time_ns, tids, rows.weight, stack, rows.end, counters=_named(segment, rows.deltas))
    time_ns, tid, weight, stack, end = joiner.columns()
    return Samples(time_ns, tid, weight, stack, end, list(stacks.numbers), joiner.counters())


def join_waits(segments: Iterable[Segment]) -> Waits:
    joiner, stacks = _Joiner(6), _StackNumbers()
    for segment in segments:
        rows, known = segment.waits, segment.definitions
        tids, stack = _tids(known, rows.thread), stacks.renumber(known, rows.stack)
        joiner.add(rows.time_ns, rows.span_ns, tids, rows.weight_ns, rows.preempted.astype(np.int64), stack)
    time_ns, span_ns, tid, weight_ns, preempted, stack = joiner.columns()
    return Waits(time_ns, span_ns, tid, weight_ns, preempted != 0, stack, list(stacks.numbers))


def join_counters(segments: Iterable[Segment]) -> Counters:
    joiner = _Joiner(3)
    for segment in segments:
        rows = segment.counts
        counters = _named(segment, rows.deltas)
        if rows.enabled_ns.any() and not rows.running_ns.any():
            counters = {c.name: counters[c.name] for c in segment.head.capture.counters if not c.multiplexable}
        joiner.add(rows.time_ns, rows.span_ns, _tids(segment.definitions, rows.thread), counters=counters)
    time_ns, span_ns, tid = joiner.columns()
    return Counters(time_ns, span_ns, tid, joiner.counters())


def join_readings(segments: Iterable[Segment]) -> dict[Series, Readings]:
    joiners: dict[Series, _Joiner] = defaultdict(lambda: _Joiner(3))
    for segment in segments:
        rows = segment.readings
        order = np.argsort(rows.series, kind="stable")
        numbers, starts = np.unique(rows.series[order], return_index=True)
        for number, chosen in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
            if series := segment.definitions.series.get(number):
                joiners[series].add(rows.time_ns[chosen], rows.span_ns[chosen], rows.value[chosen])
    return {series: Readings(*joiner.columns()) for series, joiner in joiners.items()}
