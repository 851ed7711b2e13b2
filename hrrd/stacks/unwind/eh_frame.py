"""Finds the entry (FDE) of `.eh_frame` that covers an address. Only entries that are asked for are read."""

from __future__ import annotations

import bisect
import contextlib
import struct
from array import array

from hrrd.stacks.elf.file import PT_GNU_EH_FRAME, Elf
from hrrd.stacks.unwind.cfi import CfiRule, Cie
from hrrd.stacks.unwind.dwarf import DwarfError, Reader

_USUAL_HEADER = b"\x01\x1b\x03\x3b"  # version 1, with a sorted table of 32-bit offsets
_MAX_FUNCTIONS = 2_000_000
_MAX_UNINDEXED_FUNCTIONS = 200_000
_MAX_ENTRY_BYTES = 256 << 10
_MAX_CIES = 1024
_MAX_ROWS = 20_000
_ROW_BYTES = 200
_RULE_BYTES = 1000
# A file whose entries take this much to decode, all told, gets no more rules from entries above the usual size.
_EFFORT_BYTES = 8 << 20
_USUAL_ENTRY_BYTES = 1024
_entry_head = struct.Struct("<II").unpack_from
_MALFORMED = (ValueError, IndexError, OverflowError, struct.error)


class FrameTable:
    """Finds the unwinding rule for an address in a binary's call frame information.

    It keeps no file open, so each method is given the `Elf` that it was made from, or an equal one.
    """

    def __init__(self, elf: Elf) -> None:
        self._base = 0
        self._starts, self._entries = array("i"), array("i")
        self._cies: dict[int, Cie] = {}
        self._rows: dict[int, list[tuple[int, int, CfiRule | None]]] = {}
        self._rules: dict[CfiRule, CfiRule] = {}
        self._row_count = 0
        self._effort_left = _EFFORT_BYTES
        with contextlib.suppress(*_MALFORMED):
            if not self._read_index(elf):
                self._build_index(elf)

    @property
    def size_bytes(self) -> int:
        return 8 * len(self._starts) + _ROW_BYTES * self._row_count + _RULE_BYTES * len(self._rules)

    def _read_index(self, elf: Elf) -> bool:
        header = next((segment for segment in elf.segments if segment.type == PT_GNU_EH_FRAME), None)
        head = elf.read_at(header.file_offset, 12) if header else b""
        if header is None or not head.startswith(_USUAL_HEADER):
            return False
        data = elf.read_at(header.file_offset + 12, 8 * min(int.from_bytes(head[8:], "little"), _MAX_FUNCTIONS))
        table = array("i", data[: len(data) // 8 * 8])
        self._base, self._starts, self._entries = header.address, table[::2], table[1::2]
        return True

    def _build_index(self, elf: Elf) -> None:
        """Static executables often have no `.eh_frame_hdr`."""
        section = elf.section(b".eh_frame")
        if section is None:
            return
        self._base, at, found = section.address, 0, []
        for _ in range(_MAX_UNINDEXED_FUNCTIONS):
            head = elf.read_at(section.file_offset + at, 8)
            if at + 8 > section.size or len(head) < 8 or not _entry_head(head)[0]:
                break
            length, cie_distance = _entry_head(head)
            if cie_distance:
                found.append((self._function(elf, self._base + at)[2] - self._base, at))
            at += 4 + length
        found.sort()
        self._starts, self._entries = array("i", (row[0] for row in found)), array("i", (row[1] for row in found))

    def _entry(self, elf: Elf, address: int, *, whole: bool) -> tuple[int, Reader]:
        data = elf.read_address(address, _USUAL_ENTRY_BYTES)
        length, cie_distance = _entry_head(data)
        if whole and length > _USUAL_ENTRY_BYTES - 4:
            if length > min(_MAX_ENTRY_BYTES, self._effort_left):
                raise DwarfError("an entry is too large")
            self._effort_left -= length
            data = elf.read_address(address, 4 + length)
        self._effort_left = min(_EFFORT_BYTES, self._effort_left + _USUAL_ENTRY_BYTES)
        return cie_distance, Reader(data[: 4 + length], 8, address)

    def _function(self, elf: Elf, address: int, *, whole: bool = False) -> tuple[Cie, Reader, int, int]:
        cie_distance, fde = self._entry(elf, address, whole=whole)
        cie_address = address + 4 - cie_distance
        if (cie := self._cies.get(cie_address)) is None:
            if len(self._cies) >= _MAX_CIES:
                raise DwarfError("too many CIEs")
            cie = self._cies[cie_address] = Cie(self._entry(elf, cie_address, whole=False)[1])
        return cie, fde, *cie.bounds(fde)

    def start_of(self, elf: Elf, address: int) -> int | None:
        function = self.function_around(elf, address)
        return function.start if function else None

    def function_around(self, elf: Elf, address: int) -> range | None:
        """Stripping leaves this table in place."""
        at = bisect.bisect_right(self._starts, address - self._base) - 1
        if at >= 0:
            with contextlib.suppress(*_MALFORMED):
                _, _, start, end = self._function(elf, self._base + self._entries[at])
                return range(start, end) if start <= address < end else None
        return None

    def rule(self, elf: Elf, address: int) -> CfiRule | None:
        at = bisect.bisect_right(self._starts, address - self._base) - 1
        if at < 0:
            return None
        for low, high, rule in self._rows.get(at, ()):
            if low <= address < high:
                return rule
        if self._row_count >= _MAX_ROWS:
            self._rows, self._rules, self._row_count = {}, {}, 0
        row = self._decode(elf, at, address)
        self._rows.setdefault(at, []).append(row)
        self._row_count += 1
        return row[2]

    def _decode(self, elf: Elf, at: int, address: int) -> tuple[int, int, CfiRule | None]:
        try:
            cie, instructions, start, end = self._function(elf, self._base + self._entries[at], whole=True)
            if not start <= address < end:
                return (end if address >= end else 0), (2**64 if address >= end else start), None
            low, high, rule = cie.rule(instructions, start, end, address)
        except _MALFORMED:
            return 0, 2**64, None
        return low, high, self._rules.setdefault(rule, rule)
