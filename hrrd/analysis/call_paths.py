"""Reduces stacks to their marks, and the path of calls through Python or the user's program."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hrrd.analysis.demangle import demangle
from hrrd.analysis.marks import OF_CALLERS, Mark, module_marks, native_marks, python_marks
from hrrd.analysis.names import CONDITION_WAIT, module_name, python_line, shorten
from hrrd.analysis.tree import with_callers
from hrrd.archive.format.segment import Definitions, FrameLocation, Ints
from hrrd.records import PYTHON_GAP, PYTHON_PREFIX, is_own_code, is_own_program, is_python_interpreter

MAX_PATHS = 500_000
_CACHED_FUNCTIONS = 100_000
_INLINE = ("comp>", "<genexpr>", "<lambda>")


class CodePlace(NamedTuple):
    """A line of a Python function or, without a line, a function of a native program."""

    function: str
    file: str
    line: int | None = None

    def __str__(self) -> str:
        return f"{shorten(self.function)} ({module_name(self.file)}{f':{self.line}' if self.line else ''})"


class _FunctionFacts(NamedTuple):
    """What a function's name tells."""

    marks: int = 0
    is_own_python: bool = False
    waits_on_condition: bool = False


@functools.lru_cache(_CACHED_FUNCTIONS)
def _function_facts(symbol: str | None) -> _FunctionFacts:
    if symbol and symbol.startswith(PYTHON_PREFIX):
        name, _, file = symbol.removeprefix(PYTHON_PREFIX).partition(":")
        return _FunctionFacts(python_marks(name, file), is_own_code(file))
    name = demangle(symbol) if symbol else ""
    return _FunctionFacts(native_marks(name), waits_on_condition=bool(CONDITION_WAIT.match(name)))


class CallPaths:
    """Numbers the paths of calls in one job. Path 0 has no frame, and a caller's number is below its callees'.

    For each path, `own` has the path up to its innermost frame of the user's own code, or 0. `has_gap` says that
    frames are missing on the way to its innermost one.
    """

    def __init__(self) -> None:
        self.places = [CodePlace("", "")]
        self.callers, self.own, self.has_gap = [0], [0], [False]
        self._numbers: dict[tuple[int, CodePlace], int] = {}

    def classify(self, definitions: Definitions, stacks: Ints) -> tuple[Ints, Ints]:
        """The path and the marks of each of a segment's stacks."""
        numbers, frame_at = np.unique(definitions.frame_function, return_inverse=True)
        functions = (definitions.functions.get(number) for number in numbers.tolist())
        marks, is_own, waits_on_condition = np.array([_function_facts(f and f.name) for f in functions], np.int64)[
            frame_at
        ].T
        numbers, module_at = np.unique(definitions.frame_module, return_inverse=True)
        files = [module.path if (module := definitions.modules.get(number)) else "[" for number in numbers.tolist()]
        marks = (marks | np.array([module_marks(file) for file in files], np.int64)[module_at])[definitions.node_frame]
        is_interpreter = np.array([*map(is_python_interpreter, files)])[module_at][definitions.node_frame]
        # A stripped interpreter has no name for take_gil, but waits on a condition variable for nothing else.
        marks[(waits_on_condition[definitions.node_frame] > 0) & is_interpreter[definitions.node_parent]] |= Mark.GIL
        if not definitions.innermost_python.any():
            is_own = _in_own_program(definitions)
        marks = _with_marks_of_callers(marks, definitions.node_parent, is_own[definitions.node_frame] > 0)
        return self.paths_of(definitions, stacks), marks[stacks]

    def paths_of(self, definitions: Definitions, stacks: Ints) -> Ints:
        if not (nearest := definitions.innermost_python).any():
            nearest = definitions.nearest_with(_in_own_program(definitions))
        callers, leaves = nearest[definitions.node_parent], nearest[stacks]
        nodes = np.flatnonzero(with_callers(callers, leaves))[1:]
        frames = definitions.node_frame[nodes].tolist()
        places = {frame: _place_of(definitions.place(frame)) for frame in set(frames)}
        paths = {0: 0}
        for node, caller, frame in zip(nodes.tolist(), callers[nodes].tolist(), frames, strict=True):
            found = places[frame]
            paths[node] = self._number(paths[caller], *found) if found else paths[caller]
        by_node = np.zeros(len(callers), np.int64)
        by_node[list(paths)] = list(paths.values())
        return by_node[leaves]

    def add_all(self, other: CallPaths) -> Ints:
        """Gives the number here of each of the other's paths."""
        numbers = [0]
        for path in range(1, len(other.places)):
            numbers.append(self._number(numbers[other.callers[path]], other.places[path], other.own[path] == path))
        return np.array(numbers, np.int32)

    def _number(self, caller: int, place: CodePlace, is_own: bool) -> int:
        if (caller, place) not in self._numbers:
            if len(self.places) >= MAX_PATHS:
                return caller
            number = self._numbers[caller, place] = len(self.places)
            self.places.append(place)
            self.callers.append(caller)
            is_part_of_caller = self.own[caller] and place.function.endswith(_INLINE)
            self.own.append(number if is_own and not is_part_of_caller else self.own[caller])
            self.has_gap.append(self.has_gap[caller] or place.function == PYTHON_GAP)
        return self._numbers[caller, place]

    def own_place(self, path: int) -> CodePlace | None:
        return self.places[own] if (own := self.own[path]) else None

    def outermost_first(self, path: int) -> list[int]:
        """The path to each of its frames."""
        chain = []
        while path:
            chain.append(path)
            path = self.callers[path]
        return chain[::-1]


def _in_own_program(definitions: Definitions) -> NDArray[np.bool_]:
    """For each frame."""
    own = [number for number, module in definitions.modules.items() if is_own_program(module.path)]
    return np.isin(definitions.frame_module, own)


def _place_of(location: FrameLocation) -> tuple[CodePlace, bool] | None:
    """With whether it is in the user's own code. None for native code without a name, and for a program's start."""
    symbol = location.function.name if location.function else None
    if not symbol or symbol == "_start":
        return None
    if not symbol.startswith((PYTHON_PREFIX, PYTHON_GAP)):
        return CodePlace(demangle(symbol), location.module.path), True
    name, _, file = symbol.removeprefix(PYTHON_PREFIX).partition(":")
    return CodePlace(name, file, python_line(location) or None), _function_facts(symbol).is_own_python


def _with_marks_of_callers(marks: Ints, parents: Ints, is_own: NDArray[np.bool_]) -> Ints:
    """Each round doubles the reach. `passed` has the marks that get through to a node from beyond that reach."""
    passed = np.where(is_own, int(OF_CALLERS), -1)
    marks[0] = 0
    while parents.any():
        marks = marks | (marks[parents] & passed)
        passed, parents = passed & passed[parents], parents[parents]
    return marks
