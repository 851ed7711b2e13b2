"""What unwinding must know about x86-64 and arm64. Registers have their DWARF numbers."""

from __future__ import annotations

import functools
import os
import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hrrd.stacks.unwind.cfi import AT_EXPRESSION, AT_OFFSET, CfiRule

INDIRECT = 0
CALL_BYTES = 8


@dataclass(frozen=True, eq=False)
class Machine:
    """A sample holds the registers of `perf_mask`, which are `sampled` in that order.

    `call_target` is given the `CALL_BYTES` before an address, and the address. It says where the call that ends
    there leads: INDIRECT if a register decides, None if it is no call. `is_stub` is given the bytes at a call's
    target, and says whether they only jump on, as a PLT entry does. `jump_targets` is given a function's code and
    address, and gives where its far jumps may lead. `signal_return` is the code that a signal handler returns to, and
    `signal_rule` its rule, for where the file has none. `thread_entry` is the code with which musl's clone calls a new
    thread's function. `stack_reservations` is given code, and gives each place in it that makes room on the stack, with
    the number of words.
    """

    elf_machine: int
    perf_mask: int
    sampled: tuple[int, ...]
    sp: int
    fp: int
    pc: int
    link: int | None
    callee_saved: tuple[int, ...]
    address_mask: int
    call_target: Callable[[bytes, int], int | None]
    is_stub: Callable[[bytes], bool]
    jump_targets: Callable[[bytes, int], Iterator[int]]
    stack_reservations: Callable[[bytes], list[tuple[int, int]]]
    thread_entry: bytes
    signal_return: bytes
    signal_rule: CfiRule
    trampoline_rules: tuple[CfiRule, CfiRule]
    """For CPython's perf trampolines while they call: without a frame pointer of their own, and with one."""

    @functools.cached_property
    def places(self) -> tuple[int, int, int]:
        """Where among a sample's registers the stack pointer, the frame pointer and the address are."""
        return self.sampled.index(self.sp), self.sampled.index(self.fp), self.sampled.index(self.pc)


def _x86_call_target(code: bytes, address: int) -> int | None:
    if code[-5] == 0xE8:
        return address + int.from_bytes(code[-4:], "little", signed=True)
    for length in (2, 3, 4, 6, 7):
        mode, operation, base = code[1 - length] >> 6, code[1 - length] >> 3 & 7, code[1 - length] & 7
        if code[-length] == 0xFF and operation == 2:
            has_index = mode != 3 and base == 4
            base = code[2 - length] & 7 if has_index else base
            if length == 2 + has_index + (4 if base == 5 else 0, 1, 4, 0)[mode]:
                return INDIRECT
    return None


def _x86_is_stub(code: bytes) -> bool:
    return code.removeprefix(b"\xf3\x0f\x1e\xfa").removeprefix(b"\xf2").startswith(b"\xff\x25")  # endbr64; bnd jmp *


def _x86_jump_targets(code: bytes, address: int) -> Iterator[int]:
    for jump in re.finditer(rb"(?:\xe9|\x0f[\x80-\x8f])(?=(....))", code, re.DOTALL):  # jmp and jcc, with 32 bits
        yield address + jump.end(1) + int.from_bytes(jump[1], "little", signed=True)


def _x86_stack_reservations(code: bytes) -> list[tuple[int, int]]:
    subtractions = re.finditer(rb"\x48(?:\x83\xec([\x08-\x78])|\x81\xec(...)\x00)", code, re.DOTALL)  # sub $N, %rsp
    return [(found.start(), int.from_bytes(found[1] or found[2], "little") // 8) for found in subtractions]


def _arm_jump_targets(code: bytes, address: int) -> Iterator[int]:
    for at, instruction in enumerate(array("I", code[: len(code) // 4 * 4])):
        if instruction >> 26 == 0b000101:  # b
            yield address + 4 * (at + (instruction & 0x1FFFFFF) - (instruction & 0x2000000))


def _arm_call_target(code: bytes, address: int) -> int | None:
    instruction = int.from_bytes(code[-4:], "little")
    if instruction >> 26 == 0b100101:  # bl
        return address - 4 + 4 * ((instruction & 0x1FFFFFF) - (instruction & 0x2000000))
    return INDIRECT if instruction & 0xFEFFF000 == 0xD63F0000 else None  # blr, and its authenticating forms


def _arm_is_stub(code: bytes) -> bool:
    first = int.from_bytes(code.removeprefix(b"\x5f\x24\x03\xd5")[:4], "little")  # after bti c
    return first & 0x9F00001F == 0x90000010  # adrp x16


def _signal_rule(sp: int, pc: int, first_offset: int, registers: tuple[int, ...]) -> CfiRule:
    """The kernel has stored `registers` one after the other, from `first_offset` above the stack pointer."""
    places = {}
    for position, register in enumerate(registers):
        offset = first_offset + 8 * position
        places[register] = bytes([0x70 + sp, offset & 127 | 128, offset >> 7])  # DW_OP_breg
    cfa = places.pop(sp) + b"\x06"  # DW_OP_deref
    return CfiRule(sp, 0, cfa, tuple((register, (AT_EXPRESSION, 0, at)) for register, at in places.items()), pc, True)


def _two_words(sp: int, return_register: int, *others: int) -> CfiRule:
    saved = ((register, (AT_OFFSET, -8 * slot, b"")) for slot, register in enumerate((return_register, *others), 1))
    return CfiRule(sp, 16, b"", tuple(saved), return_register)


X86_64 = Machine(
    elf_machine=62,
    perf_mask=0xFF01FF,
    sampled=(0, 3, 2, 1, 4, 5, 6, 7, 16, *range(8, 16)),
    sp=7,
    fp=6,
    pc=16,
    link=None,
    callee_saved=(3, 6, 12, 13, 14, 15),
    address_mask=2**63 - 1,
    call_target=_x86_call_target,
    is_stub=_x86_is_stub,
    jump_targets=_x86_jump_targets,
    stack_reservations=_x86_stack_reservations,
    thread_entry=bytes.fromhex("31ed5f41ffd1"),  # xor %ebp, %ebp; pop %rdi; call *%r9
    signal_return=bytes.fromhex("48c7c00f0000000f05"),  # mov $15, %rax; syscall
    signal_rule=_signal_rule(7, 16, 40, (*range(8, 16), 5, 4, 6, 3, 1, 0, 2, 7, 16)),
    trampoline_rules=(_two_words(7, 16), _two_words(7, 16, 6)),
)
ARM64 = Machine(
    elf_machine=183,
    perf_mask=2**33 - 1,
    sampled=tuple(range(33)),
    sp=31,
    fp=29,
    pc=32,
    link=30,
    callee_saved=tuple(range(19, 30)),
    address_mask=2**48 - 1,  # pointer authentication keeps its signature above
    call_target=_arm_call_target,
    is_stub=_arm_is_stub,
    jump_targets=_arm_jump_targets,
    stack_reservations=lambda _: [],  # its code keeps frame pointers
    thread_entry=bytes.fromhex("e103c1a820003fd6"),  # ldp x1, x0, [sp], #16; blr x1
    signal_return=bytes.fromhex("681180d2010000d4"),  # mov x8, #139; svc #0
    signal_rule=_signal_rule(31, 32, 312, tuple(range(33))),
    trampoline_rules=(_two_words(31, 30, 29), _two_words(31, 30, 29)),
)
NATIVE = ARM64 if os.uname().machine == "aarch64" else X86_64
