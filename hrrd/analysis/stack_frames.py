"""One thread's stack, as people read it: with lines, and without the interpreter's plumbing."""

from __future__ import annotations

from collections.abc import Iterator

from hrrd.analysis.names import GIL_WAIT, Callee, Names, Resolver, Role
from hrrd.analysis.results import FrameResult
from hrrd.records import Stack


class StackFrames:
    """Spells stacks out. Of the interpreter it keeps what the innermost Python line calls, such as `time_sleep`."""

    def __init__(self, resolver: Resolver | None = None, *, all_frames: bool = False) -> None:
        self._names = Names(resolver, all_frames=all_frames, by_address=True)
        self._known: dict[Stack, list[FrameResult]] = {}

    def of(self, stack: Stack) -> list[FrameResult]:
        """Innermost first."""
        if stack not in self._known:
            self._known[stack] = [_result(callee) for callee in self._shown(self._names.of_stack(stack))]
        return self._known[stack]

    def _shown(self, numbers: list[int]) -> Iterator[Callee]:
        names = self._names
        callees = [names.callees[number] for number in numbers]
        first_python = next((at for at, callee in enumerate(callees) if callee.role == Role.PYTHON), None)
        for at, callee in enumerate(callees):
            if names.all_frames or first_python is None or callee.role <= Role.RUNTIME:
                yield callee
            elif at and numbers[at - 1] in names.condition_waits:  # a stripped interpreter has no name for take_gil
                yield Callee(GIL_WAIT, callee.path, Role.RUNTIME)
            elif at == 0 or (at < first_python and callee.role == Role.INTERPRETER):
                yield callee


def _result(callee: Callee) -> FrameResult:
    file, line = callee.source or (None, None)
    return FrameResult(
        function=callee.name,
        module=callee.module,
        path=callee.path,
        line=line,
        file=file,
        kind="python" if callee.role == Role.PYTHON else "kernel" if callee.role == Role.KERNEL else "native",
    )
