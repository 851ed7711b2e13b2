"""Kernel function names, from /proc/kallsyms."""

from __future__ import annotations

import bisect
from array import array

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
    """Offsets are addresses less 2^63."""

    def __init__(self) -> None:
        with open(_KALLSYMS, "rb") as file:
            lines = sorted(line for line in file if line[17:18] in b"tTwW" and line[:1] >= b"8")
        self._starts = array("Q", (int(line[:16], 16) - _KERNEL_HALF for line in lines))
        self._ends_of_names = array("I", [0])
        self._names = bytearray()
        for line in lines:
            self._names += line[19:].split()[0]
            self._ends_of_names.append(len(self._names))

    def find(self, offset: int) -> Function:
        at = bisect.bisect_right(self._starts, offset) - 1
        if at < 0 or offset - self._starts[at] > _MAX_FUNCTION_BYTES:
            return Function(offset, None)
        return Function(
            self._starts[at], to_text(bytes(self._names[self._ends_of_names[at] : self._ends_of_names[at + 1]]))
        )
