"""Kernel function names, from /proc/kallsyms."""

from __future__ import annotations

import bisect
from array import array
from itertools import accumulate

from hrrd.host.files import to_text
from hrrd.records import Function

_KALLSYMS = "/proc/kallsyms"
_KERNEL_HALF = 2**63
_MAX_FUNCTION_BYTES = 256 << 10  # kallsyms gives no sizes


def kernel_names_visible() -> bool:
    """Without the privilege the file still reads, but every address in it is zero."""
    try:
        with open(_KALLSYMS, "rb") as file:
            first_code = next((line for line in file if line[17:18] in b"tT"), b"0 ")
    except OSError:
        return False
    return int(first_code.split()[0], 16) != 0


class KernelSymbols:
    """Names kernel addresses from /proc/kallsyms.

    Offsets are addresses less 2^63, and none is given back. The lines are kept as text, and only those that a search
    meets are parsed.
    """

    def __init__(self) -> None:
        with open(_KALLSYMS, "rb") as file:
            lines = sorted(line for line in file if line[17] in b"tTwW")
        del lines[: bisect.bisect_left(lines, b"8")]
        self._text = b"".join(lines)
        self._line_starts = array("I", accumulate(map(len, lines), initial=0))

    def find(self, offset: int) -> Function:
        at = bisect.bisect_right(self._line_starts, offset, hi=len(self._line_starts) - 1, key=self._offset_at) - 1
        if at < 0 or offset - self._offset_at(self._line_starts[at]) > _MAX_FUNCTION_BYTES:
            return Function(0, None)
        line = self._text[self._line_starts[at] : self._line_starts[at + 1]]
        return Function(0, to_text(line[19:].split()[0]))

    def _offset_at(self, line_start: int) -> int:
        return int(self._text[line_start : line_start + 16], 16) - _KERNEL_HALF
