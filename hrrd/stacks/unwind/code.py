"""One process's code as the unwinder sees it: a rule for each address, looked up once."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence
from enum import Enum, IntEnum
from typing import NamedTuple

from hrrd.stacks.elf.file import Elf, address_of
from hrrd.stacks.protocol import MappedFileRef, Region
from hrrd.stacks.unwind.cfi import AT_OFFSET, UNDEFINED, CfiRule
from hrrd.stacks.unwind.eh_frame import FrameTable
from hrrd.stacks.unwind.machines import CALL_BYTES, INDIRECT, Machine

_ENTRY_CODE_BYTES = 128
_FUNCTION_BYTES = 8192
_MAX_RESERVATIONS = 3


class Binary(NamedTuple):
    """An ELF file with its call frame information."""

    elf: Elf
    frames: FrameTable


class Stop(Enum):
    """Why a walk goes no further."""

    OUTERMOST = 1
    NO_RULE = 2
    UNREADABLE = 3
    NOT_CODE = 4
    END_OF_COPY = 5
    BROKEN = 6


class Call(IntEnum):
    """How well a word of the stack would do as the return address of code that has no rules."""

    NONE = 0
    ELSEWHERE = 1  # it follows a direct call to a function that has rules: stale, unless that function jumped on
    POSSIBLE = 2
    DIRECT = 3


class Prologue(NamedTuple):
    """What the code before an address says of its frame.

    `start` is that of its function, if a rule tells. `reservations` are the instructions that may have made room for
    its local variables, the likeliest first, each with its address and the number of words.
    """

    start: int | None
    reservations: list[tuple[int, int]]


Step = tuple[int, int, int, CfiRule | Stop]
"""A rule, after its short form in words: the CFA's distance from the stack pointer or, negated, from the frame
pointer; and how far below the CFA the return address and the frame pointer are. The first is 0 if it has none."""


@functools.lru_cache(maxsize=4096)
def step_of(rule: CfiRule | Stop, machine: Machine) -> Step:
    if isinstance(rule, Stop):
        return 0, 0, 0, rule
    saved = dict(rule.saved)
    returns, frame = saved.get(rule.return_register), saved.get(machine.fp)
    if returns and returns[0] == UNDEFINED:
        return 0, 0, 0, Stop.OUTERMOST
    places = [place for place in (returns, frame) if place]
    if (
        returns is None
        or rule.cfa_expression
        or rule.is_signal_frame
        or rule.cfa_register not in (machine.sp, machine.fp)
        or machine.sp in saved
        or not 0 < rule.cfa_offset < 2**32
        or rule.cfa_offset % 8
        or -returns[1] > rule.cfa_offset
        or any(kind != AT_OFFSET or offset % 8 or not -(2**32) < offset < 0 for kind, offset, _ in places)
    ):
        return 0, 0, 0, rule
    size, fp_slot = rule.cfa_offset // 8, -frame[1] // 8 if frame else 0
    if rule.cfa_register == machine.fp:
        return -size, -returns[1] // 8, fp_slot, rule
    # In an epilogue the rule still names the slot that the frame pointer has been popped from.
    return size, -returns[1] // 8, fp_slot if fp_slot <= size else 0, rule


class Code:
    """Finds and caches the unwinding rule for each address of one process.

    `steps` is keyed by return address, so its rule is that of the byte before. `open_binary` may give None.
    """

    def __init__(self, machine: Machine, open_binary: Callable[[MappedFileRef], Binary | None]) -> None:
        self.machine = machine
        self.steps: dict[int, Step] = {}
        self.calls: dict[int, Call] = {}
        self._prologues: dict[int, Prologue] = {}
        self.lowest = self.highest = 0
        self._open_binary = open_binary
        self.regions: Sequence[Region] = ()
        self._starts: list[int] = []

    @property
    def cached_addresses(self) -> int:
        return len(self.steps) + len(self.calls) + len(self._prologues)

    def forget(self) -> None:
        for cache in (self.steps, self.calls, self._prologues):
            cache.clear()

    def set_regions(self, regions: Sequence[Region]) -> None:
        """They are sorted, and say of every address that had a region before what it said then."""
        self.regions, self._starts = regions, [region.start for region in regions]
        self.lowest, self.highest = (regions[0].start, regions[-1].end) if regions else (0, 0)

    def region(self, address: int) -> Region | None:
        at = bisect.bisect_right(self._starts, address) - 1
        return self.regions[at] if at >= 0 and address < self.regions[at].end else None

    def binary(self, region: Region | None) -> Binary | None:
        return self._open_binary(region.where) if region and region.where else None

    def step(self, return_address: int) -> Step:
        if step := self.steps.get(return_address):
            return step
        region = self.region(return_address - 1)
        if region is None:
            return 0, 0, 0, Stop.NOT_CODE
        step = self.steps[return_address] = step_of(self._rule(region, return_address - 1), self.machine)
        return step

    def _rule(self, region: Region, runtime_address: int) -> CfiRule | Stop:
        if region.where is None:
            return Stop.NO_RULE
        binary = self.binary(region)
        if binary is None or binary.elf.machine != self.machine.elf_machine:
            return Stop.UNREADABLE
        offset = runtime_address - region.start + region.file_offset
        address = address_of(binary.elf.segments, offset)
        if address is None:
            return Stop.NO_RULE
        rule = binary.frames.rule(binary.elf, address)
        if rule is None or rule.is_signal_frame:
            # arm64's vdso has no rule for it, or one that restores too little.
            signature = self.machine.signal_return
            if signature in binary.elf.read_at(max(0, offset + 1 - len(signature)), 2 * len(signature)):
                return self.machine.signal_rule
        if rule is None and binary.elf.entry and 0 <= address - binary.elf.entry < _ENTRY_CODE_BYTES:
            return Stop.OUTERMOST  # the dynamic loader's start, and musl's
        entry = self.machine.thread_entry
        if rule is None and binary.elf.read_at(max(0, offset + 1 - len(entry)), len(entry)) == entry:
            return Stop.OUTERMOST
        return rule or Stop.NO_RULE

    def prologue(self, return_address: int) -> Prologue:
        if return_address not in self._prologues:
            self._prologues[return_address] = self._prologue(return_address - 1)
        return self._prologues[return_address]

    def _prologue(self, runtime_address: int) -> Prologue:
        region = self.region(runtime_address)
        if region is None or (binary := self.binary(region)) is None:
            return Prologue(None, [])
        address = address_of(binary.elf.segments, runtime_address - region.start + region.file_offset) or 0
        stated = binary.frames.start_of(binary.elf, address)
        start = None if stated is None else runtime_address - address + stated
        first = start or max(region.start, runtime_address - _FUNCTION_BYTES)
        code = self._read(first, min(_FUNCTION_BYTES, runtime_address - first))
        found = [(first + at, words) for at, words in self.machine.stack_reservations(code)]
        return Prologue(start, found[:1] if start else found[::-1][:_MAX_RESERVATIONS])

    def is_in_python(self, address: int) -> bool:
        binary = self.binary(self.region(address))
        return binary is not None and binary.elf.is_python

    def call_before(self, address: int) -> Call:
        if (call := self.calls.get(address)) is None:
            region = self.region(address - 1)
            if region is None:
                return Call.NONE
            call = self.calls[address] = self._call_before(region, address)
        return call

    def call_target(self, return_address: int) -> int | None:
        """As for `Machine.call_target`."""
        code = self._read(return_address - CALL_BYTES, CALL_BYTES)
        return self.machine.call_target(code, return_address) if len(code) == CALL_BYTES else None

    def _call_before(self, region: Region, address: int) -> Call:
        if self.binary(region) is None:
            return Call.POSSIBLE
        target = self.call_target(address)
        if target is None or target == INDIRECT:
            return Call.NONE if target is None else Call.POSSIBLE
        if self.machine.is_stub(self._read(target, 8)):
            return Call.POSSIBLE
        rule = self.step(target + 1)[3]
        if rule is Stop.NO_RULE:
            return Call.DIRECT
        return Call.NONE if rule is Stop.NOT_CODE else Call.ELSEWHERE

    def _read(self, address: int, length: int) -> bytes:
        region = self.region(address)
        binary = self.binary(region)
        return binary.elf.read_at(address - region.start + region.file_offset, length) if region and binary else b""
