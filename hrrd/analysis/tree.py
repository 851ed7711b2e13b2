"""Stacks as a tree of functions, in which all calls along one path share a node."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hrrd.analysis.names import Names, Role
from hrrd.archive.format.body import MAX_STACK_DEPTH
from hrrd.archive.format.segment import Definitions, Ints

_FUNCTION_BITS = 20


def sum_by(keys: Ints, values: Ints, size: int) -> Ints:
    sums = np.zeros(size, np.int64)
    np.add.at(sums, keys, values)
    return sums


def _with_callers(parents: Ints, nodes: Ints) -> NDArray[np.bool_]:
    """Marks the root, the nodes and all above them. Each round doubles the reach."""
    marked = np.zeros(len(parents), bool)
    marked[nodes] = marked[0] = True
    while (above := parents[marked]).any():
        marked[above] = True
        parents = parents[parents]
    return marked


class DepthFirstOrder(NamedTuple):
    """Numbers a call tree's nodes so that each subtree is a range.

    In depth-first order, a node and its callees take up the places from `first` up to `end`.
    """

    first: Ints
    end: Ints

    def with_callees(self, own: Ints) -> Ints:
        running = np.zeros(len(own) + 1, np.int64)
        running[self.first + 1] = own
        running = running.cumsum()
        return running[self.end] - running[self.first]

    def outermost(self, functions: Ints) -> Ints:
        """The nodes whose function does not occur above them, so that recursion counts no sample twice."""
        order = np.lexsort((self.first, functions))
        order = order[order > 0]
        lane = functions[order] * (len(functions) + 1)
        reached = np.maximum.accumulate(lane + self.end[order])
        return order[lane + self.first[order] >= np.concatenate(([0], reached[:-1]))]


class CallTree:
    """Merges stacks into a tree of functions.

    Node 0 is the root, which holds no sample. A caller's number is below its callees'.
    """

    def __init__(self, names: Names) -> None:
        self.names = names
        self.parents, self.functions = [0], [Names.UNKNOWN]
        self._children: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.parents)

    def child(self, parent: int, function: int) -> int:
        node = self._children.setdefault(parent << _FUNCTION_BITS | function, len(self.parents))
        if node == len(self.parents):
            self.parents.append(parent)
            self.functions.append(function)
        return node

    def add(self, definitions: Definitions, stacks: Ints) -> Ints:
        """The node of each of a segment's stacks."""
        marked = _with_callers(definitions.node_parent, stacks)
        stored, position = np.flatnonzero(marked), marked.cumsum() - 1
        callers = position[definitions.node_parent[stored]].tolist()
        functions = self.names.of_frames(definitions, definitions.node_frame[stored]).tolist()
        is_leaf = np.zeros(len(stored), bool)
        is_leaf[position[stacks]] = True
        roles, shown, child = self.names.roles, self.functions, self.child
        as_caller = [0]
        as_leaf = {0: child(0, Names.UNKNOWN)} if is_leaf[0] else {}
        evaluator, python = Role.EVALUATOR, Role.PYTHON
        for at in range(1, len(stored)):
            above, function = as_caller[callers[at]], functions[at]
            if roles[function] < evaluator:
                as_caller.append(child(above, function))
                continue
            # Plumbing's own time goes to the Python function that it runs. Without one it keeps that time, and
            # one evaluator stands for each run of interpreted calls.
            owner = roles[shown[above]]
            is_merged = owner == python or owner == roles[function] == evaluator
            as_caller.append(above if is_merged or roles[function] != evaluator else child(above, function))
            if is_leaf[at] and not is_merged:
                as_leaf[at] = child(above, function)
        nodes = np.array(as_caller, np.int64)
        nodes[list(as_leaf)] = list(as_leaf.values())
        return np.asarray(nodes[position[stacks]])

    def path(self, node: int) -> list[int]:
        """The functions of a stack, innermost first."""
        functions: list[int] = []
        while node and len(functions) < MAX_STACK_DEPTH:
            functions.append(self.functions[node])
            node = self.parents[node]
        return functions

    def depths(self) -> list[int]:
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return depths

    def layout(self) -> DepthFirstOrder:
        parents, sizes = self.parents, [1] * len(self)
        for node in range(len(self) - 1, 0, -1):
            sizes[parents[node]] += sizes[node]
        first, free = [0] * len(self), [1] * len(self)
        for node in range(1, len(self)):
            first[node] = place = free[parents[node]]
            free[parents[node]] += sizes[node]
            free[node] = place + 1
        return DepthFirstOrder(np.array(first, np.int64), np.add(first, sizes))

    def waiters(self) -> tuple[Ints, Ints]:
        """For each node, the node that asked to wait, and the function that it called for that, or 0.

        Nearly every wait ends in the same few functions of the kernel and libc, which tell nothing.
        """
        roles, waiters, calls = self.names.roles, [0], [0]
        for node in range(1, len(self)):
            parent, role = self.parents[node], roles[self.functions[node]]
            waiter = waiters[parent]
            theirs = roles[self.functions[waiter]]
            is_helper = (
                role == Role.KERNEL
                or (role == Role.SYSTEM and theirs != Role.SYSTEM)
                or (role >= Role.INTERPRETER and theirs == Role.PYTHON)
            )
            waiters.append(waiter if waiter and is_helper else node)
            calls.append(calls[parent] or self.functions[node] if waiter and is_helper else 0)
        return np.array(waiters, np.int64), np.array(calls, np.int64)
