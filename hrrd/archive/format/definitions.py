"""A segment's threads, series, modules, functions, frames and stacks, as a reader rebuilds them."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hrrd.archive.format.body import MAX_ID, MAX_STACK_DEPTH, MalformedError, Table, checked_rows
from hrrd.records import (
    KERNEL_MODULE,
    PYTHON_GAP,
    PYTHON_PREFIX,
    UNKNOWN_TID,
    Frame,
    Function,
    Module,
    Series,
    Stack,
    StackEnd,
    Thread,
)

Ints = NDArray[np.int64]

UNKNOWN_MODULE = Module("[unknown]")
UNKNOWN_THREAD = Thread(UNKNOWN_TID, "[unknown]")
_DEFINITION_COLUMNS = {Table.FRAMES: 3, Table.FRAME_FUNCTIONS: 2, Table.STACKS: 3}


def ints(words: bytes | bytearray) -> Ints:
    return np.frombuffer(words, np.int64)


class FrameLocation(NamedTuple):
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

    def place(self, frame: int) -> FrameLocation:
        module = self.modules.get(int(self.frame_module[frame]), UNKNOWN_MODULE)
        return FrameLocation(module, int(self.frame_offset[frame]), self.functions.get(int(self.frame_function[frame])))

    def frames_of(self, node: int, limit: int) -> list[int]:
        """The frames of a stack, innermost first."""
        frames: list[int] = []
        while node and len(frames) < limit:
            frames.append(int(self.node_frame[node]))
            node = int(self.node_parent[node])
        return frames

    def stack(self, node: int, end: int) -> Stack:
        """One of the segment's stacks, as the recorder had it."""
        frames, stacks = self._rebuilt
        if (node, end) not in stacks:
            path = self.frames_of(node, MAX_STACK_DEPTH)
            frames.update({frame: Frame(*self.place(frame)) for frame in path if frame not in frames})
            stacks[node, end] = Stack(tuple(frames[frame] for frame in path), StackEnd(end))
        return stacks[node, end]

    @functools.cached_property
    def _rebuilt(self) -> tuple[dict[int, Frame], dict[tuple[int, int], Stack]]:
        return {}, {}

    @functools.cached_property
    def innermost_python(self) -> Ints:
        """For each node, the nearest one with a Python frame, of itself and its callers. 0 if there is none."""
        python = [n for n, f in self.functions.items() if f.name and f.name.startswith((PYTHON_PREFIX, PYTHON_GAP))]
        return self.nearest_with(np.isin(self.frame_function, python)) if python else np.zeros_like(self.node_parent)

    @functools.cached_property
    def innermost_user(self) -> Ints:
        """The same for a frame that is not the kernel's. A thread that is being torn down has none."""
        kernel = [number for number, module in self.modules.items() if module.path == KERNEL_MODULE]
        return self.nearest_with(~np.isin(self.frame_module, kernel))

    def nearest_with(self, is_wanted_frame: NDArray[np.bool_]) -> Ints:
        nearest = np.where(is_wanted_frame[self.node_frame], np.arange(len(self.node_frame)), self.node_parent)
        while ((further := nearest[nearest]) != nearest).any():  # each round doubles the reach
            nearest = further
        return nearest

    def depths(self) -> Ints:
        """Each node's number of frames, or more than the limit where it is deeper."""
        above = self.node_parent
        depths = (np.arange(len(above)) > 0).astype(np.int64)
        for _ in range(MAX_STACK_DEPTH.bit_length()):
            if not above.any():
                break
            depths, above = depths + depths[above], above[above]
        return depths


class DefinitionsBuilder:
    """Collects and checks the definitions of one segment, record by record."""

    def __init__(self) -> None:
        self._definitions = Definitions()
        self._function_modules: dict[int, int] = {}
        self._columns: dict[int, dict[int, bytearray]] = defaultdict(lambda: defaultdict(bytearray))

    def add(self, document: dict[str, Any], tables: dict[int, list[bytearray]]) -> None:
        if document:
            self._add_json(document)
        self._add_tables(tables)

    def _add_json(self, document: dict[str, Any]) -> None:
        found, text = self._definitions, (str, None)
        for number, tid, name in checked_rows(document.get("threads", []), int, int, str):
            found.threads[number] = Thread(tid, name)
        for number, name, kind, unit, labels in checked_rows(document.get("series", []), int, str, str, str, list):
            pairs = tuple((key, value) for key, value in checked_rows(labels, str, str))
            found.series[number] = Series(name, "counter" if kind == "counter" else "gauge", unit, pairs)
        for number, path, build_id, problem in checked_rows(document.get("modules", []), int, str, text, text):
            found.modules[number] = Module(path, build_id, problem)
        for number, module, offset, name in checked_rows(document.get("functions", []), int, int, int, text):
            found.functions[number], self._function_modules[number] = Function(offset, name), module

    def _add_tables(self, tables: dict[int, list[bytearray]]) -> None:
        for table, width in _DEFINITION_COLUMNS.items():
            if columns := tables.get(table):
                if len(columns) < width:
                    raise MalformedError("a table lacks columns")
                ids, second = (memoryview(column).cast("q") for column in columns[:2])  # too few rows for numpy
                if min(ids) < 1 or max(ids) > MAX_ID:
                    raise MalformedError("an id is out of range")
                if table == Table.STACKS and (min(second) < 1 or any(map(operator.gt, second, ids))):
                    raise MalformedError("a stack's caller does not come before it")
                for position in range(width):
                    self._columns[table][position] += columns[position]

    def build(self) -> Definitions:
        found = self._definitions
        frame, module, offset = (ints(self._columns[Table.FRAMES][position]) for position in range(3))
        named, function = (ints(self._columns[Table.FRAME_FUNCTIONS][position]) for position in range(2))
        node, back, node_frame = (ints(self._columns[Table.STACKS][position]) for position in range(3))
        frames = int(max(frame.max(initial=0), named.max(initial=0))) + 1
        nodes = int(node.max(initial=0)) + 1
        found.frame_module = _scatter(frames, frame, module)
        found.frame_offset = _scatter(frames, frame, offset)
        found.frame_function = _scatter(frames, named, function)
        found.node_parent = _scatter(nodes, node, node - back)
        found.node_frame = _scatter(nodes, node, np.where(node_frame < frames, node_frame, 0))
        self._forget_kernel_addresses()
        return found

    def _forget_kernel_addresses(self) -> None:
        """Some archives give the kernel's addresses as offsets, which would tell anyone where it is loaded.

        Every report, export and pack is made from these definitions, so none can hold one. A module whose
        definition was lost may have been the kernel, and a pack stores such a module as the unknown one.
        """
        found, hidden = self._definitions, (KERNEL_MODULE, UNKNOWN_MODULE.path)
        harmless = {number for number, module in found.modules.items() if module.path not in hidden}
        found.frame_offset[~np.isin(found.frame_module, list(harmless))] = 0
        for number, module in self._function_modules.items():
            if module not in harmless:
                found.functions[number] = Function(0, found.functions[number].name)


def _scatter(size: int, ids: Ints, values: Ints) -> Ints:
    table = np.zeros(size, np.int64)
    table[ids] = values
    return table
