"""Finds the line of an instruction in a code object's `co_linetable`.

The formats are those of CPython's Objects/lnotab_notes.txt for 3.10, and InternalDocs/code_objects.md after it.
"""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Iterator

NO_LINE = 0
_MAX_LINE = 2**31 - 1
_NO_LINE_310 = -128
_ONE_LINE_FORM, _NO_COLUMNS, _LONG_FORM, _NO_LOCATION = 10, 13, 14, 15
_MAX_VARINT_BITS = 36


def line_ranges(table: bytes, first_line: int, minor: int) -> tuple[array[int], array[int]]:
    """Where in the bytecode each run of one line ends, in bytes, and the lines. Bad input ends them early."""
    ends, lines, end = array("I"), array("I"), 0
    with contextlib.suppress(IndexError):
        for length, line in (_entries_310 if minor == 10 else _entries)(table, first_line):
            end += length
            checked = line if 0 < line <= _MAX_LINE else NO_LINE
            if lines and lines[-1] == checked:
                ends[-1] = end
            elif length:
                ends.append(end)
                lines.append(checked)
    return ends, lines


def _entries_310(table: bytes, line: int) -> Iterator[tuple[int, int]]:
    for length, change in zip(table[::2], array("b", table[1::2]), strict=False):
        if change == _NO_LINE_310:
            yield length, NO_LINE
        else:
            line += change
            yield length, line


def _entries(table: bytes, line: int) -> Iterator[tuple[int, int]]:
    for at, first in enumerate(table):
        if first & 128:  # only an entry's first byte has this bit
            form = first >> 3 & 15
            if form in (_NO_COLUMNS, _LONG_FORM):
                line += _signed_varint(table, at + 1)
            elif _ONE_LINE_FORM <= form < _NO_COLUMNS:
                line += form - _ONE_LINE_FORM
            yield 2 * ((first & 7) + 1), NO_LINE if form == _NO_LOCATION else line


def _signed_varint(table: bytes, at: int) -> int:
    value = 0
    for shift in range(0, _MAX_VARINT_BITS, 6):
        value |= (table[at] & 63) << shift
        if not table[at] & 64:
            break
        at += 1
    return -(value >> 1) if value & 1 else value >> 1
