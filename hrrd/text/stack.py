"""One thread's stack for a terminal, innermost first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from hrrd.analysis.names import module_name, shorten
from hrrd.analysis.results import FrameResult
from hrrd.printable import printable
from hrrd.quantities import plural
from hrrd.records import PYTHON_MODULE

_INNERMOST_NATIVE, _OTHER_NATIVE = 10, 3
_MAX_LINES = 60
_NAME_WIDTH = 90
_ENDS = {
    "guessed": "(some of these frames are a guess)",
    "cut_short": "(the stack is cut short here)",
    "unreadable": "(the stack ends at a binary that could not be read)",
    "not_unwound": "(followed by frame pointers, so callers may be missing)",
}


def stack_lines(frames: list[FrameResult], end: str, *, all_frames: bool = False, kernel: bool = False) -> list[str]:
    """Without `all_frames`, long runs of native frames under Python are folded, and so is the program's start."""
    if not frames:
        return ["(no stack)"]
    if not all_frames:
        frames = [frame for frame in frames if kernel or frame["kind"] != "kernel"] or frames
    has_python = any(frame["kind"] == "python" for frame in frames)
    lines = list(_folded(frames) if has_python and not all_frames else (_line(f, all_frames) for f in frames))
    lines = [
        line if (count := len(list(run))) == 1 else f"{line}  ({count:,} times)"
        for line, run in itertools.groupby(lines)
    ]
    if len(lines) > _MAX_LINES and not all_frames:
        lines[_MAX_LINES - 10 : -9] = [f"... {len(lines) - _MAX_LINES + 1:,} more; add --all-frames"]
    return [*map(printable, lines), *([_ENDS[end]] if end in _ENDS else [])]


def _folded(frames: list[FrameResult]) -> Iterator[str]:
    runs = [list(run) for _, run in itertools.groupby(frames, lambda frame: frame["kind"])]
    limit = _INNERMOST_NATIVE
    for run in runs[: -1 if runs[-1][0]["kind"] == "native" else None]:
        lines = [_line(frame, False) for frame in run]
        if run[0]["kind"] == "native" and len(run) > limit:
            lines[limit - 2 : -1] = [f"... {plural(len(run) - limit + 1, 'native frame')}"]
        limit = _OTHER_NATIVE if run[0]["kind"] == "python" else limit
        yield from lines


def _line(frame: FrameResult, is_whole: bool) -> str:
    name = frame["function"] if is_whole else shorten(frame["function"], _NAME_WIDTH)
    if frame["line"]:
        return f"{name}  {module_name(frame['file'] or '')}:{frame['line']}"
    return (
        name if frame["module"] == PYTHON_MODULE or name.startswith(frame["module"]) else f"{name}  {frame['module']}"
    )
