"""Adds values up by line of Python source."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hrrd.analysis.names import Names, SourceLine, python_line
from hrrd.analysis.tree import DepthFirstOrder, sum_by, with_callers
from hrrd.archive.format.segment import Definitions, Ints


class LineSum(NamedTuple):
    """A line's value: its own, and with all that was called from it."""

    function: int
    source: SourceLine
    own: int
    total: int


def python_line_sums(
    names: Names, definitions: Definitions, stacks: Ints, values: Ints, owners: Ints
) -> Iterator[LineSum]:
    """`owners` has for each stack the function whose own its value is."""
    innermost = definitions.innermost_python
    if not (leaves := innermost[stacks]).any():
        return
    parents = innermost[definitions.node_parent]
    marked = with_callers(parents, leaves)
    nodes, position = np.flatnonzero(marked), marked.cumsum() - 1
    frames, frame_at = np.unique(definitions.node_frame[nodes], return_inverse=True)
    functions = names.of_frames(definitions, frames)
    order = DepthFirstOrder.of(position[parents[nodes]].tolist())
    outermost = order.outermost(frame_at)
    with_callees = order.with_callees(sum_by(position[leaves], values, len(nodes)))
    totals = sum_by(frame_at[outermost], with_callees[outermost], len(frames))
    leaf_frames = frame_at[position[leaves]]
    own = sum_by(leaf_frames, values * (functions[leaf_frames] == owners), len(frames))
    for frame, function, *sums in zip(*(column.tolist() for column in (frames, functions, own, totals)), strict=True):
        if sums[1] and (line := python_line(definitions.place(frame))):
            yield LineSum(function, SourceLine(names.callees[function].path, line), *sums)
