"""Folded stacks, as flamegraph.pl, inferno and speedscope read them: `process;caller;function value`."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import IO

import numpy as np

from hrrd.analysis.query import SAMPLES, Query, owner_names, stacks_of, unknown_weight
from hrrd.analysis.tree import CallTree, sum_by
from hrrd.printable import printable

_MAX_NODES = 200_000
_UNEVEN = 0.1
# Readers take a line that starts with # for a comment, and a number before the value for a second value.
_MISREAD = re.compile(r"^#|^\s+|\s+(?=[0-9.]*$)")


def _frame(name: str) -> str:
    return _MISREAD.sub("_", printable(name).replace(";", ":")) or "[unnamed]"


def write(query: Query, file: IO[bytes], weight: str = SAMPLES) -> list[str]:
    """Gives remarks for the user. In a very large export a stack may have several lines, which readers add up."""
    names = query.names()
    trees: dict[str, tuple[CallTree, Counter[int]]] = defaultdict(lambda: (CallTree(names), Counter()))
    known: dict[str, None] = {}
    triggers: dict[str, None] = {}
    nodes_held, moments = 0, np.zeros(3)
    for segment in query.segments():
        for rows in stacks_of(segment):
            known |= dict.fromkeys(rows.weights)
            if weight not in rows.weights:
                continue
            if rows.kind == SAMPLES:
                triggers[segment.head.capture.counters[0].name] = None
                moments += [(segment.samples.weight.astype(float) ** power).sum() for power in range(3)]
            for comm, chosen in owner_names(segment, rows.thread):
                tree, sums = trees[comm]
                nodes_held -= len(tree) - 1
                nodes = tree.add(segment.definitions, rows.stack[chosen])
                nodes_held += len(tree) - 1
                unique, at = np.unique(nodes, return_inverse=True)
                values = sum_by(at, rows.weights[weight][chosen], len(unique))
                sums.update(dict(zip(unique.tolist(), values.tolist(), strict=True)))
            if nodes_held > _MAX_NODES:
                file.writelines(_lines(trees))
                trees.clear()
                nodes_held = 0
    if weight not in known and (known or weight != SAMPLES):
        raise unknown_weight(weight, known)
    file.writelines(_lines(trees))
    count, total, squares = moments
    if not known:
        return ["there are no samples in the chosen part of the archive"]
    if weight == SAMPLES and squares * count > total**2 * (1 + _UNEVEN**2):
        return [f"the samples stand for unequal amounts; for true proportions add --weight {next(iter(triggers))}"]
    if weight != SAMPLES and triggers.keys() - {weight}:
        return [f"each stack's {weight} is an estimate; for exact figures, record with -e {weight}"]
    return []


def _lines(trees: dict[str, tuple[CallTree, Counter[int]]]) -> Iterator[bytes]:
    frames: dict[int, str] = {}
    for comm, (tree, sums) in trees.items():
        frames |= {
            function: _frame(tree.names.callees[function].name) for function in {*tree.functions} - frames.keys()
        }
        for node, value in sums.items():
            if value > 0:
                stack = ";".join([_frame(comm), *map(frames.__getitem__, reversed(tree.path(node)))])
                yield f"{stack} {value}\n".encode()
