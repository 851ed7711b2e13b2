"""Adds samples up by function: each function's own share, and its share with its callees."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hrrd.analysis.names import function_name, module_name
from hrrd.archive.segment import Definitions, Ints

MAX_FUNCTIONS = 50_000
SAMPLES = ""  # the column that counts samples; no counter can have this name
_OTHER = ("[other functions]", "[unknown]")


def sum_by(keys: Ints, values: Ints, size: int) -> Ints:
    sums = np.zeros(size, np.int64)
    np.add.at(sums, keys, values)
    return sums


@dataclass
class FunctionTable:
    """`unnamed` says, for each module that has no names, why."""

    unnamed: dict[str, str] = field(default_factory=dict)
    _rows: dict[tuple[str, str], int] = field(default_factory=dict)
    _own: dict[str, Ints] = field(default_factory=dict)
    _total: dict[str, Ints] = field(default_factory=dict)

    def add(self, definitions: Definitions, stacks: Ints, columns: dict[str, Ints]) -> None:
        """Add samples: the stack of each, and its value in each column."""
        nodes = _with_callers(definitions, stacks)
        parents = np.searchsorted(nodes, definitions.node_parent[nodes]).tolist()
        frames, frame_at = np.unique(definitions.node_frame[nodes], return_inverse=True)
        rows = np.array([self._row(definitions, frame) for frame in frames.tolist()], np.int64)[frame_at]
        # A recursive function's total is that of its outermost call, so that no sample counts twice.
        outermost = _outermost_calls(parents, rows.tolist())
        leaves = np.searchsorted(nodes, stacks)
        for name, values in columns.items():
            own = sum_by(leaves, values, len(nodes))
            below = own.tolist()
            for at in range(len(nodes) - 1, 0, -1):
                below[parents[at]] += below[at]
            below[0] = int(own[0])  # the root stands for the samples without a stack
            total = np.array([value & (2**63 - 1) for value in below], np.int64)
            self._accumulate(self._own, name, rows, own)
            self._accumulate(self._total, name, rows[outermost], total[outermost])

    def _accumulate(self, sums: dict[str, Ints], name: str, rows: Ints, values: Ints) -> None:
        new = sum_by(rows, values, len(self._rows))
        if name in sums:
            new[: len(sums[name])] += sums[name]
        sums[name] = new

    def _row(self, definitions: Definitions, frame: int) -> int:
        place = definitions.place(frame)
        key = (function_name(place), place.module.path)
        if place.module.problem and not (place.function and place.function.name) and len(self.unnamed) < 1000:
            self.unnamed[place.module.path] = place.module.problem
        if key not in self._rows and len(self._rows) >= MAX_FUNCTIONS:
            key = _OTHER
        return self._rows.setdefault(key, len(self._rows))

    def as_json(self, left_out: set[str]) -> list[dict[str, Any]]:
        own, total = (
            {name: _padded(sums, len(self._rows)) for name, sums in t.items()} for t in (self._own, self._total)
        )
        counters = [name for name in own if name != SAMPLES and name not in left_out]
        functions = [
            {
                "name": name,
                "module": module_name(path),
                "self_samples": own[SAMPLES][row],
                "total_samples": total[SAMPLES][row],
                "counters": {counter: own[counter][row] for counter in counters},
                "total_counters": {counter: total[counter][row] for counter in counters},
            }
            for (name, path), row in self._rows.items()
            if total[SAMPLES][row]
        ]
        return sorted(functions, key=lambda f: (-f["self_samples"], -f["total_samples"], f["name"]))


def _padded(sums: Ints, size: int) -> list[Any]:
    values: list[int] = sums.tolist()
    return values + [0] * (size - len(values))


def _with_callers(definitions: Definitions, stacks: Ints) -> Ints:
    """The given nodes and all above them, in order; a caller's id is always below its callee's."""
    parents = definitions.node_parent
    found = {0}
    for node in np.unique(stacks).tolist():
        while node not in found:
            found.add(node)
            node = parents.item(node)
    return np.sort(np.fromiter(found, np.int64, len(found)))


def _outermost_calls(parents: list[int], functions: list[int]) -> Ints:
    """The nodes whose function does not occur above them."""
    first_child, next_sibling = [0] * len(parents), [0] * len(parents)
    for node in range(1, len(parents)):
        next_sibling[node], first_child[parents[node]] = first_child[parents[node]], node
    outermost = [0]
    open_calls: Counter[int] = Counter()
    node = first_child[0]
    while node:
        if not open_calls[functions[node]]:
            outermost.append(node)
        open_calls[functions[node]] += 1
        if first_child[node]:
            node = first_child[node]
            continue
        while node:
            open_calls[functions[node]] -= 1
            if next_sibling[node]:
                node = next_sibling[node]
                break
            node = parents[node]
    return np.array(outermost, np.int64)
