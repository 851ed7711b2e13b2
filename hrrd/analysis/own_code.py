"""Charges time to the lines that the user wrote, rather than to the Python libraries that those call."""

from __future__ import annotations

from collections import Counter

import numpy as np

from hrrd.analysis.names import Callee, Names, python_line
from hrrd.analysis.tree import sum_by, with_callers
from hrrd.archive.format.segment import Definitions, Ints
from hrrd.records import is_own_code

_LINES_KEPT = 50


class OwnCodeLines:
    """Gives each stack's value to its innermost line of the user's own code."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._sums: Counter[tuple[int, int]] = Counter()

    def add(self, definitions: Definitions, stacks: Ints, values: Ints) -> None:
        innermost = definitions.innermost_python
        if not (leaves := innermost[stacks]).any():
            return
        callers = innermost[definitions.node_parent]
        nodes = np.flatnonzero(with_callers(callers, leaves))[1:]
        frames, frame_at = np.unique(definitions.node_frame[nodes], return_inverse=True)
        functions = self._names.of_frames(definitions, frames).tolist()
        is_own = np.array([is_own_code(self._names.callees[function].path) for function in functions])
        owners = callers.copy()
        own_nodes = nodes[is_own[frame_at]]
        owners[own_nodes] = own_nodes
        while (owners[nodes] != (further := owners[owners[nodes]])).any():
            owners[nodes] = further
        charged = owners[leaves] > 0
        sums = sum_by(frame_at[np.searchsorted(nodes, owners[leaves[charged]])], values[charged], len(frames))
        for at in np.flatnonzero(sums).tolist():
            self._sums[functions[at], python_line(definitions.place(int(frames[at])))] += int(sums[at])

    def largest(self) -> list[tuple[Callee, int | None, int]]:
        """Each with its function, its line if that is known, and its value."""
        rows = self._sums.most_common(_LINES_KEPT)
        return [(self._names.callees[function], line or None, value) for (function, line), value in rows]
