"""Adds values up by function: each function's own share, and its share with its callees."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from hrrd.analysis.names import Callee, Names, Role, SourceLine
from hrrd.analysis.python_lines import python_line_sums
from hrrd.analysis.query import SAMPLES
from hrrd.analysis.results import FunctionResult, HotLine
from hrrd.analysis.tree import CallTree, sum_by
from hrrd.archive.format.segment import Definitions, Ints

_LINES_SHOWN = 10


class LineRow(NamedTuple):
    """A line's samples, or for waits its nanoseconds. Of native code only the own ones are known."""

    source: SourceLine
    own: int
    total: int


class FunctionRow(NamedTuple):
    """One function's values, for each column of a FunctionTable.

    `call` is what a function spent most of its waiting in.
    """

    callee: Callee
    own: dict[str, int]
    total: dict[str, int]
    call: str | None
    lines: list[LineRow]


class FunctionTable:
    """Sums the values of stacks by function, one column for each kind of value."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._sums: dict[str, Ints] = {}
        self._calls: dict[int, Counter[int]] = defaultdict(Counter)
        self._lines: dict[int, dict[SourceLine, LineRow]] = defaultdict(dict)

    @property
    def columns(self) -> list[str]:
        return list(self._sums)

    def add(self, definitions: Definitions, stacks: Ints, columns: Mapping[str, Ints]) -> tuple[CallTree, Ints]:
        """Add samples: the stack of each, and its value in each column. Gives the node that each went to."""
        tree = CallTree(self._names)
        nodes = tree.add(definitions, stacks)
        self._add(tree, nodes, columns)
        if SAMPLES in columns:
            owners = np.array(tree.functions)[nodes]
            self._add_python_lines(definitions, stacks, columns[SAMPLES], owners)
            if self._names.resolver:
                self._add_native_lines(definitions, definitions.node_frame[stacks], owners)
        return tree, nodes

    def add_waits(
        self, definitions: Definitions, stacks: Ints, columns: Mapping[str, Ints], slept_ns: Ints
    ) -> tuple[CallTree, Ints]:
        """Like `add`, but a wait is the own time of the function that asked for it. Only a sleep has a call."""
        tree = CallTree(self._names)
        nodes = tree.add(definitions, stacks)
        waiters, calls = tree.waiters()
        self._add(tree, waiters[nodes], columns)
        self._add_python_lines(definitions, stacks, slept_ns, np.array(tree.functions)[waiters[nodes]])
        waited = sum_by(nodes, slept_ns, len(tree))
        for node in np.flatnonzero((waited > 0) & (calls > 0)).tolist():
            self._calls[tree.functions[waiters[node]]][int(calls[node])] += int(waited[node])
        return tree, waiters[nodes]

    def _add(self, tree: CallTree, nodes: Ints, columns: Mapping[str, Ints]) -> None:
        functions, layout = np.array(tree.functions, np.int64), tree.layout()
        outermost = layout.outermost(functions)
        for name, values in columns.items():
            sums, own = self._with_room(name), sum_by(nodes, values, len(tree))
            np.add.at(sums[0], functions, own)
            np.add.at(sums[1], functions[outermost], layout.with_callees(own)[outermost])

    def _with_room(self, name: str) -> Ints:
        sums, size = self._sums.get(name, np.zeros((2, 0), np.int64)), len(self._names.callees)
        if sums.shape[1] < size:
            sums = self._sums[name] = np.hstack([sums, np.zeros((2, size), np.int64)])
        return sums

    def _add_line(self, function: int, source: SourceLine, own: int, total: int) -> None:
        _, own_before, total_before = self._lines[function].get(source, (source, 0, 0))
        self._lines[function][source] = LineRow(source, own_before + own, total_before + total)

    def _add_python_lines(self, definitions: Definitions, stacks: Ints, values: Ints, owners: Ints) -> None:
        for line in python_line_sums(self._names, definitions, stacks, values, owners):
            self._add_line(*line)

    def _add_native_lines(self, definitions: Definitions, frames: Ints, functions: Ints) -> None:
        unique, first, counts = np.unique(frames, return_index=True, return_counts=True)
        places = self._names.places(definitions, unique)
        for (place, source), function, count in zip(places, functions[first].tolist(), counts.tolist(), strict=True):
            if source and self._names.callees[function].path == place.module.path:
                self._add_line(function, source, count, count)

    def rows(self) -> Iterator[FunctionRow]:
        """The functions that have a value in any column."""
        if not self._sums:
            return
        columns, callees = self.columns, self._names.callees
        sums = np.stack([self._with_room(name)[:, : len(callees)] for name in columns], axis=2)
        used = np.flatnonzero(sums[1].any(axis=1))
        for function, own, total in zip(used.tolist(), *sums[:, used].tolist(), strict=True):
            calls, lines = self._calls.get(function), self._lines.get(function, {}).values()
            yield FunctionRow(
                callees[function],
                dict(zip(columns, own, strict=True)),
                dict(zip(columns, total, strict=True)),
                callees[calls.most_common(1)[0][0]].name if calls else None,
                sorted(lines, key=lambda line: (-line.own, -line.total, line.source))[:_LINES_SHOWN],
            )

    def results(self, left_out: Collection[str] = ()) -> list[FunctionResult]:
        counters = [name for name in self._sums if name != SAMPLES and name not in left_out]
        functions = []
        for callee, own, total, _, lines in self.rows():
            function: FunctionResult = {
                "name": callee.name,
                "module": callee.module,
                "self_samples": own[SAMPLES],
                "total_samples": total[SAMPLES],
                "counters": {counter: own[counter] for counter in counters},
                "total_counters": {counter: total[counter] for counter in counters},
            }
            if lines:
                function["lines"] = [_hot_line(line, callee) for line in lines]
            functions.append(function)
        return sorted(functions, key=lambda f: (-f["self_samples"], -f["total_samples"], f["name"]))


def _hot_line(row: LineRow, callee: Callee) -> HotLine:
    line = HotLine(file=row.source.file, line=row.source.line, self_samples=row.own)
    if callee.role == Role.PYTHON:
        line["total_samples"] = row.total
    return line
