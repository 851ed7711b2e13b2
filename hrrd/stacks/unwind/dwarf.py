"""DWARF's number encodings, and its expressions as far as call frame information uses them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

WORD_MASK = 2**64 - 1
_MAX_STEPS = 256
_POINTER_BYTES = {0: 8, 2: 2, 3: 4, 4: 8}
_SIGNED = 8
_PC_RELATIVE = 0x10


class DwarfError(ValueError):
    """Call frame information is malformed, or uses what hrrd does not implement."""


class Reader:
    """Reads DWARF's encodings from bytes.

    Raises IndexError past the end. `address` is where `data` lies in the file's address space.
    """

    __slots__ = ("address", "at", "data")

    def __init__(self, data: bytes, at: int = 0, address: int = 0) -> None:
        self.data, self.at, self.address = data, at, address

    def byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def block(self, length: int) -> bytes:
        if self.at + length > len(self.data):
            raise IndexError
        self.at += length
        return self.data[self.at - length : self.at]

    def integer(self, length: int, signed: bool = False) -> int:
        return int.from_bytes(self.block(length), "little", signed=signed)

    def uleb(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.data[self.at]
            self.at += 1
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise DwarfError("a number is too long")

    def sleb(self) -> int:
        start, value = self.at, self.uleb()
        bits = 7 * (self.at - start)
        return value - (value >> bits - 1 << bits)

    def pointer(self, encoding: int) -> int:
        base = self.address + self.at if encoding & 0x70 == _PC_RELATIVE else 0
        if encoding & 7 in _POINTER_BYTES:
            return base + self.integer(_POINTER_BYTES[encoding & 7], bool(encoding & _SIGNED))
        if encoding & 7 == 1:
            return base + (self.sleb() if encoding & _SIGNED else self.uleb())
        raise DwarfError("unknown pointer encoding")


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)


def _on_signed(operation: Callable[[int, int], int]) -> Callable[[int, int], int]:
    return lambda left, right: operation(_signed(left), _signed(right))


_BINARY: dict[int, Callable[[int, int], int]] = {
    0x1A: operator.and_,
    0x1C: operator.sub,
    0x1E: operator.mul,
    0x21: operator.or_,
    0x22: operator.add,
    0x24: lambda left, right: left << min(right, 64),
    0x25: operator.rshift,
    0x26: lambda left, right: _signed(left) >> right,
    0x27: operator.xor,
    0x29: operator.eq,
    0x2A: _on_signed(operator.ge),
    0x2B: _on_signed(operator.gt),
    0x2C: _on_signed(operator.le),
    0x2D: _on_signed(operator.lt),
    0x2E: operator.ne,
}
_UNARY: dict[int, Callable[[int], int]] = {0x19: lambda v: abs(_signed(v)), 0x1F: operator.neg, 0x20: operator.invert}
_DEREF, _CONST1U, _CONST8S, _CONSTU, _CONSTS = 0x06, 0x08, 0x0F, 0x10, 0x11
_DUP, _DROP, _OVER, _PICK, _SWAP = range(0x12, 0x17)
_PLUS_UCONST, _BRANCH, _SKIP, _LIT0, _BREG0, _BREGX, _NOP = 0x23, 0x28, 0x2F, 0x30, 0x70, 0x92, 0x96


def evaluate(expression: bytes, registers: Mapping[int, int], load: Callable[[int], int], *initial: int) -> int:
    """Raises KeyError for a register that is unknown, IndexError or DwarfError if malformed, and what `load` does."""
    reader, stack = Reader(expression), list(initial)
    for _ in range(_MAX_STEPS):
        if reader.at >= len(expression):
            return stack[-1]
        code = reader.byte()
        if _BREG0 <= code < _BREG0 + 32 or code == _BREGX:
            value = registers[reader.uleb() if code == _BREGX else code - _BREG0] + reader.sleb()
        elif _LIT0 <= code < _LIT0 + 32:
            value = code - _LIT0
        elif code in _BINARY:
            right = stack.pop()
            value = _BINARY[code](stack.pop(), right)
        elif code == _DEREF:
            value = load(stack.pop())
        elif _CONST1U <= code <= _CONST8S:
            value = reader.integer(1 << (code - _CONST1U) // 2, signed=bool(code & 1))
        elif code in (_CONSTU, _CONSTS):
            value = reader.uleb() if code == _CONSTU else reader.sleb()
        elif code == _PLUS_UCONST:
            value = stack.pop() + reader.uleb()
        elif code in _UNARY:
            value = _UNARY[code](stack.pop())
        elif code in (_DUP, _OVER, _PICK):
            value = stack[-1 - (reader.byte() if code == _PICK else int(code == _OVER))]
        elif code == _SWAP:
            value = stack.pop(-2)
        else:
            _control(code, reader, stack)
            continue
        stack.append(value & WORD_MASK)
    raise DwarfError("an expression does not end")


def _control(code: int, reader: Reader, stack: list[int]) -> None:
    if code == _DROP:
        stack.pop()
    elif code in (_SKIP, _BRANCH):
        distance = reader.integer(2, signed=True)
        if code == _SKIP or stack.pop():
            reader.at = max(0, reader.at + distance)
    elif code != _NOP:
        raise DwarfError(f"unknown operation {code:#x}")
