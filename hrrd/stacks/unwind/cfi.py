"""Runs a function's call frame instructions up to an address, which gives the rule for finding its caller."""

from __future__ import annotations

from typing import NamedTuple

from hrrd.stacks.unwind.dwarf import DwarfError, Reader

AT_OFFSET, IS_OFFSET, IN_REGISTER, AT_EXPRESSION, IS_EXPRESSION, UNDEFINED = range(6)
Saved = tuple[int, int, bytes]
"""Where the caller's value of a register is: one of the kinds above, with its number or its expression."""

_MAX_REGISTER = 32  # higher numbers are vector registers, which no rule depends on
_MAX_REMEMBERED = 64
_MAX_EXPRESSION_BYTES = 256


class CfiRule(NamedTuple):
    """How to get a caller's registers at one address.

    The canonical frame address (CFA) is the caller's stack pointer. A register not in `saved` is unchanged.
    """

    cfa_register: int
    cfa_offset: int
    cfa_expression: bytes
    saved: tuple[tuple[int, Saved], ...]
    return_register: int
    is_signal_frame: bool = False


class Cie:
    """What a group of functions have in common. `entry` starts after the length and the id."""

    def __init__(self, entry: Reader) -> None:
        version = entry.byte()
        augmentation = entry.block(entry.data.index(0, entry.at) + 1 - entry.at)[:-1]
        if version not in (1, 3) or augmentation[:1] not in (b"", b"z"):
            raise DwarfError("unknown kind of CIE")
        self.code_unit, self.data_unit = entry.uleb(), entry.sleb()
        self.return_register = entry.byte() if version == 1 else entry.uleb()
        self.is_signal_frame = b"S" in augmentation
        self.has_extras = bool(augmentation)
        self.encoding = 0
        extras = Reader(entry.block(entry.uleb()) if augmentation else b"")
        for letter in augmentation[1:16].decode("latin-1"):
            if letter == "R":
                self.encoding = extras.byte()
            elif letter == "P":
                extras.pointer(extras.byte())
            elif letter == "L":
                extras.byte()
        self.cfa: tuple[int, int, bytes] = (-1, 0, b"")
        self.saved: dict[int, Saved] = {}
        self.cfa, self.saved, _, _ = self._run(entry, 0, 0)

    def bounds(self, fde: Reader) -> tuple[int, int]:
        """Reads the addresses that an FDE covers, and leaves the reader at its instructions."""
        start = fde.pointer(self.encoding)
        end = start + fde.pointer(self.encoding & 15)
        if self.has_extras:
            fde.block(fde.uleb())
        return start, end

    def rule(self, instructions: Reader, start: int, end: int, address: int) -> tuple[int, int, CfiRule]:
        """The rule at an address, and the range of addresses that it holds for."""
        cfa, saved, low, high = self._run(instructions, start, address)
        return low, high or end, CfiRule(*cfa, tuple(saved.items()), self.return_register, self.is_signal_frame)

    def _run(
        self, reader: Reader, location: int, address: int
    ) -> tuple[tuple[int, int, bytes], dict[int, Saved], int, int | None]:
        (register, offset, expression), saved = self.cfa, self.saved.copy()
        remembered: list[tuple[int, int, bytes, dict[int, Saved]]] = []
        data, length, uleb = reader.data, len(reader.data), reader.uleb
        while reader.at < length:
            code = data[reader.at]
            reader.at += 1
            if 0x40 <= code < 0x80 or 1 <= code <= 4:  # advance_loc, set_loc, advance_loc1, 2 and 4
                if code == 1:
                    following = reader.pointer(self.encoding)
                else:
                    following = location + self.code_unit * (code & 63 if code > 4 else reader.integer(1 << code - 2))
                if following > address:
                    return (register, offset, expression), saved, location, following
                location = following
            elif code == 0x0E:  # def_cfa_offset
                offset = uleb()
            elif code == 0x2E:  # GNU_args_size
                uleb()
            elif code >= 0xC0 or code in (0x06, 0x08):  # restore, restore_extended, same_value
                target = code & 63 if code >= 0xC0 else uleb()
                saved.pop(target, None)
                if code != 0x08 and target in self.saved:
                    saved[target] = self.saved[target]
            elif code == 0x0A:  # remember_state
                if len(remembered) >= _MAX_REMEMBERED:
                    raise DwarfError("too many remembered states")
                remembered.append((register, offset, expression, saved.copy()))
            elif code == 0x0B:  # restore_state
                register, offset, expression, saved = remembered.pop()
            elif code == 0x0D:  # def_cfa_register
                register, expression = uleb(), b""
            elif code in (0x0C, 0x12):  # def_cfa, def_cfa_sf
                register, offset, expression = uleb(), uleb() if code == 0x0C else reader.sleb() * self.data_unit, b""
            elif code == 0x13:  # def_cfa_offset_sf
                offset = reader.sleb() * self.data_unit
            elif code == 0x0F:  # def_cfa_expression
                expression = _expression(reader)
            # Passed over: nop, and arm64's notes that the return address is signed; its signature is always masked.
            elif code not in (0x00, 0x2C, 0x2D):
                target = code & 63 if code >= 0x80 else uleb()
                place = self._place(code, reader)
                if target <= _MAX_REGISTER:
                    saved[target] = place
        return (register, offset, expression), saved, location, None

    def _place(self, code: int, reader: Reader) -> Saved:
        if code >= 0x80 or code in (0x05, 0x14):  # offset, offset_extended, val_offset
            return IS_OFFSET if code == 0x14 else AT_OFFSET, reader.uleb() * self.data_unit, b""
        if code in (0x11, 0x15):  # offset_extended_sf, val_offset_sf
            return IS_OFFSET if code == 0x15 else AT_OFFSET, reader.sleb() * self.data_unit, b""
        if code in (0x10, 0x16):  # expression, val_expression
            return IS_EXPRESSION if code == 0x16 else AT_EXPRESSION, 0, _expression(reader)
        if code == 0x07:
            return UNDEFINED, 0, b""
        if code == 0x09:
            return IN_REGISTER, reader.uleb(), b""
        if code == 0x2F:  # GNU_negative_offset_extended
            return AT_OFFSET, -reader.uleb() * self.data_unit, b""
        raise DwarfError(f"unknown call frame instruction {code:#x}")


def _expression(reader: Reader) -> bytes:
    if (length := reader.uleb()) > _MAX_EXPRESSION_BYTES:
        raise DwarfError("an expression is too long")
    return reader.block(length)
