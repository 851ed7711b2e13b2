"""Guesses the callers of a function that crashed before any read had found it running."""

from __future__ import annotations

from collections.abc import Iterator

from hrrd.stacks.python.call_graph import CallGraph, EntryFrame, Node, Path, PathSearch
from hrrd.stacks.python.read_ahead import ReadAhead

_MAX_DEPTH = 8
_MAX_STEPS = 2000


class CallerGuess:
    """A caller must use its callee's name, and the sizes of their frames must lead down to a frame that is known.

    `base` is where the data stack ended as C called the evaluator, if that is known.
    """

    def __init__(self, graph: CallGraph, read_ahead: ReadAhead, base: int | None, time_ns: int) -> None:
        self._graph, self._read_ahead, self._base, self._time_ns = graph, read_ahead, base, time_ns
        self._steps_left = _MAX_STEPS

    def callers(self, node: Node) -> Path | None:
        """None unless exactly one path fits."""
        paths = set(self._paths(node, 0))
        return paths.pop() if len(paths) == 1 and self._steps_left > 0 else None

    def _paths(self, node: Node, depth: int) -> Iterator[Path]:
        function, address = node
        self._steps_left -= 1
        if self._graph.has_seen(function, address):
            yield PathSearch(self._graph, EntryFrame(self._base, None), self._time_ns).callers(node)
        elif address == self._base:
            yield Path((), True)
        elif depth < _MAX_DEPTH and self._steps_left > 0:
            for caller, line in self._read_ahead.possible_callers(function):
                below = address - caller.frame_bytes
                if not caller.is_generator and below >= (self._base or 0):
                    for rest in self._paths((caller, below), depth + 1):
                        yield Path(((caller, line), *rest.places), rest.is_whole)
