"""The stacks that a page holds: one call tree and a bounded number of rows, however long the recording."""

from __future__ import annotations

import numpy as np

from hrrd.analysis.curves import Floats
from hrrd.analysis.names import Callee, Names
from hrrd.analysis.tree import CallTree, sum_by
from hrrd.archive.format.segment import Ints

MAX_ROWS = 400_000
MAX_NODES = 120_000
IDLE, BUSY = "idle", "busy"
_RARE = Callee("[rare callers]", "[unknown]")


class PageStacks:
    """The rows of one kind. `places` say when, who and where; `values` are the weights, the first being the main one.

    `shares` are how much of a row fell in the GPU's idle and busy time.
    """

    def __init__(self, names: Names) -> None:
        self.tree = CallTree(names)
        self.places: dict[str, Ints] = {}
        self.values: dict[str, Floats] = {}
        self.shares: dict[str, Floats] = {}
        self.is_thinned = self.is_pruned = False
        self._random = np.random.default_rng(0)
        self._quantum = 0.0

    def __len__(self) -> int:
        return len(self.places.get("node", ()))

    def add(self, places: dict[str, Ints], values: dict[str, Ints], shares: dict[str, Floats]) -> None:
        """`places` has `time`, `span`, `thread`, and a `node` of `tree`."""
        held, new = len(self), len(places["node"])
        self.places = {key: np.append(self.places.get(key, column[:0]), column) for key, column in places.items()}
        self.shares = {key: np.append(self.shares.get(key, ()), column) for key, column in shares.items()}
        self.values = {
            key: np.append(self.values.get(key, np.zeros(held)), values.get(key, np.zeros(new)))
            for key in self.values | values
        }
        if len(self.tree) > 2 * MAX_NODES:
            self._prune()
        if len(self) > 1.75 * MAX_ROWS:
            self._thin()

    def finish(self) -> None:
        """Within the limits, and in order of time."""
        if len(self.tree) > MAX_NODES:
            self._prune()
        if len(self) > MAX_ROWS:
            self._thin()
        order = np.argsort(self.places["time"], kind="stable")
        self.places = {key: column[order] for key, column in self.places.items()}
        self.values, self.shares = ({k: c[order] for k, c in table.items()} for table in (self.values, self.shares))

    def _importance(self) -> Floats:
        """Where the trigger changed, a row lacks the main weight; it must still count for something."""
        main = next(iter(self.values.values()))
        return np.where(main > 0, main, max(1.0, float(main.mean())))

    def _thin(self) -> None:
        """Join rows of one stack that follow one another. Each group takes the place of one member, drawn by weight.

        Every stack's total stays exact, and that of a range of time or of a thread is right on average.
        """
        self.is_thinned = True
        order = np.lexsort((self.places["time"], self.places["thread"], self.places["node"]))
        weights = self._importance()[order]
        running = weights.cumsum()
        is_new_stack = np.diff(self.places["node"][order], prepend=-1) != 0
        self._quantum = max(self._quantum, running[-1] / MAX_ROWS / 4)
        while True:
            is_start = is_new_stack | (np.diff((running - weights / 2) // self._quantum, prepend=-1) != 0)
            if int(is_start.sum()) <= max(MAX_ROWS, int(is_new_stack.sum()) + 1):
                break
            self._quantum *= 1.2
        starts = np.flatnonzero(is_start)
        sums = np.add.reduceat(weights, starts)
        drawn = np.searchsorted(running, running[starts] - weights[starts] + self._random.random(len(sums)) * sums)
        chosen = order[drawn.clip(starts, np.append(starts[1:], len(order)) - 1)]
        self.places = {key: column[chosen] for key, column in self.places.items()}
        self.values = {key: np.add.reduceat(column[order], starts) for key, column in self.values.items()}
        self.shares = {key: np.add.reduceat(c[order] * weights, starts) / sums for key, c in self.shares.items()}

    def _prune(self) -> None:
        """The lightest stacks lose their middle. Their innermost function stays, so every own total is kept."""
        self.is_pruned = True
        old = self.tree
        own = sum_by(self.places["node"], self._importance().astype(np.int64), len(old))
        totals, rare = old.layout().with_callees(own), old.names.number(_RARE)
        kept = MAX_NODES // 2
        while True:
            is_kept = (totals > np.sort(totals)[-kept - 1]).tolist()
            self.tree, above, moved = CallTree(old.names), [0], [0]
            for node, parent, function in zip(range(1, len(old)), old.parents[1:], old.functions[1:], strict=True):
                above.append(self.tree.child(above[parent], function) if is_kept[node] else above[parent])
                if is_kept[node] or not own[node]:
                    moved.append(above[node])
                else:
                    is_direct = is_kept[parent] or self.tree.functions[above[parent]] == rare
                    moved.append(
                        self.tree.child(above[node] if is_direct else self.tree.child(above[node], rare), function)
                    )
            if len(self.tree) <= MAX_NODES or not kept:
                break
            kept //= 4
        self.places["node"] = np.array(moved)[self.places["node"]]
